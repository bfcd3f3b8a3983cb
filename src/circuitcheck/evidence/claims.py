"""What is known of a test before it runs. pytest imports this on every run, so it needs the standard library only."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ClaimCase:
    """One pytest case of a claim."""

    claim: str
    statement: str
    section: str | None
    headline: bool
    question: str
    aside: str = ""
    """If set, the case is shown under this label and not counted."""
    suite: str
    case: str
    """Its name in the record."""
    test: str
    topic: str
    prompts: str

    @property
    def is_control(self) -> bool:
        return self.claim.startswith("control-")
