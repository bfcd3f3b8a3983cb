"""Where a measurement came from: its models, its methods, and any choice of parts that was made on data."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelStamp:
    model: str
    revision: str | None
    weights: str
    precision: str
    device: str
    value_biases: str | None = None
    """Either "folded" or "raw". This and what follows are None in reports that predate them."""
    bos: str | None = None
    """What goes before a prompt by default, which may be nothing."""
    why_hooked: str | None = None
    """If the hooked run serves all of its measurements, the reason."""


@dataclass(frozen=True, eq=False)
class Choice:
    """One call of `.top()`, or with no names the fitting of a direction."""

    names: tuple[str, ...]
    among: int
    seen: frozenset[str]
    """The prompts and clusters that had a say in it."""


class Picked(str):
    """A name that remembers how it was chosen."""

    choice: Choice

    @classmethod
    def by(cls, choice: Choice, name: str) -> Picked:
        picked = cls(name)
        picked.choice = choice
        return picked

    def __str__(self) -> str:
        return self


@dataclass(frozen=True)
class Origin:
    models: tuple[ModelStamp, ...] = ()
    methods: tuple[str, ...] = ()
    """What replaced the parts, in words."""
    choices: tuple[Choice, ...] = ()
    runs: tuple[str, ...] = ()
    """Which of "packed" and "hooked" served."""

    def __or__(self, other: Origin) -> Origin:
        return Origin(
            tuple(dict.fromkeys(self.models + other.models)),
            tuple(dict.fromkeys(self.methods + other.methods)),
            tuple(dict.fromkeys(self.choices + other.choices)),
            tuple(dict.fromkeys(self.runs + other.runs)),
        )

    @classmethod
    def of_names(cls, *names: object) -> Origin:
        return cls(choices=tuple({choice: None for name in names if (choice := getattr(name, "choice", None))}))


@dataclass
class Journal:
    """What one claim has done so far. It covers values and names that have been stripped of their origin."""

    origin: Origin = field(default_factory=Origin)
    choices: dict[tuple[str, ...], Choice] = field(default_factory=dict)

    def note(self, origin: Origin) -> None:
        self.origin |= origin


_JOURNAL: ContextVar[Journal | None] = ContextVar("journal", default=None)


def journal() -> Journal:
    """Outside a claim nothing is kept, so no claim's verdict depends on what ran before it."""
    return _JOURNAL.get() or Journal()


@contextmanager
def keeping(kept: Journal) -> Iterator[None]:
    token = _JOURNAL.set(kept)
    try:
        yield
    finally:
        _JOURNAL.reset(token)
