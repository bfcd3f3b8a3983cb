"""What L7H3 and L9H5 write."""

import pytest

from circuitcheck import ablation_effect, interval_chart, ov_effect, source_attribution
from fixtures.prompt_sets import toward_subject
from fixtures.study import CIRCUIT, SHARED, names_heads, on

pytestmark = [pytest.mark.followups, names_heads]


@pytest.mark.claim("followup-ov-validation", "The method finds that L10H7 suppresses the name it reads")
@on("ioi")
def test_copy_suppression(model, prompts, evidence):
    written = [
        way(model, prompts, "L10H7", "indirect_object", toward="source") for way in (ov_effect, source_attribution)
    ]
    copier = ov_effect(model, prompts, "L9H9", "indirect_object", toward="source")
    assert evidence.below(dict(zip(("OV circuit", "as attended"), written, strict=True)), 0) & evidence.above(copier, 0)


def for_own_pronoun(way, model, prompts, head):
    """What the head writes from a name toward that person's pronoun, averaged over the two names."""
    prompts = toward_subject(prompts)
    mean = (way(model, prompts, head, "subject") - way(model, prompts, head, "object")) / 2
    return mean.labelled(f"{head} {'OV effect' if way is ov_effect else 'DLA'} from a name toward its own pronoun")


@pytest.mark.claim("followup-ov", "L7H3 and L9H5 suppress the pronoun of the name they read")
@on("fresh-implicit")
def test_suppression(model, prompts, evidence):
    for head in SHARED.split():
        sources = ("first", "subject", "verb", "object", "last")
        split = {source: source_attribution(model, toward_subject(prompts), head, source) for source in sources}
        evidence.figure(interval_chart(f"{head}: DLA toward the subject's pronoun, by source token", split))
        evidence.show(ov_effect(model, prompts, head, "subject object", toward="source"))
    written = [
        for_own_pronoun(way, model, prompts, head) for head in SHARED.split() for way in (ov_effect, source_attribution)
    ]
    assert evidence.below({each.label: each for each in written}, 0)


@pytest.mark.claim(
    "followup-ov-object-lean",
    "In active sentences the five heads lean toward the object, whichever way the verb points",
)
@on("fresh-implicit")
def test_object_lean(model, prompts, evidence):
    shift = ablation_effect(model, toward_subject(prompts), CIRCUIT).labelled("shift toward the subject on ablation")
    evidence.show(shift.where(voice="passive"), label="the same in passives, where the doer comes second")
    verbs = {
        f"verbs pointing to the {side}": shift.where(voice="active", referent=side) for side in ("subject", "object")
    }
    assert evidence.above(verbs, 0)
