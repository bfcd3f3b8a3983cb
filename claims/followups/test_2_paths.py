"""The path from the subject through L4H11."""

import pytest

from circuitcheck import discover, head_map, patch, patch_effect, patch_heads, patch_receivers
from fixtures.ioi import NAME_MOVERS, S_INHIBITION
from fixtures.prompt_sets import toward_subject
from fixtures.study import names_heads, on

pytestmark = [pytest.mark.followups, names_heads]


@pytest.mark.claim("followup-path-validation", "Path patching finds the known paths for indirect objects")
@on("ioi")
def test_known_paths(model, prompts, evidence):
    queries = [f"{head}.q" for head in NAME_MOVERS.split()]
    to_logits, to_queries = (
        patch_heads(model, prompts, direction="corrupt", at="last", to=end) for end in ("logits", queries)
    )
    evidence.figure(head_map("Each head to the logits", to_logits, NAME_MOVERS))
    evidence.figure(head_map("Each head to the name movers' queries", to_queries, S_INHIBITION))
    assert evidence.in_top(to_logits, NAME_MOVERS, 3) & evidence.in_top(to_queries, S_INHIBITION, 4)


@pytest.mark.claim("followup-path", "L4H11 reads the subject and writes its gender straight to the logits")
@on("fresh-implicit")
def test_direct_path(model, prompts, evidence):
    active = toward_subject(prompts.where(voice="active"))
    from_subject = patch_effect(model, active, patch("L4H11.v", at="subject"))
    to_logits = patch_effect(model, active, patch("L4H11", to="logits"))
    evidence.show(patch_effect(model, active, patch("L4H11")), label="L4H11 by every path")
    assert evidence.above({"subject into L4H11": from_subject, "L4H11 to the logits": to_logits}, 0)


@pytest.mark.claim("followup-path-receivers", "What L4H11 reads from the subject is used by later heads")
@on("fresh-implicit")
def test_receivers(model, prompts, evidence):
    active, best = toward_subject(prompts.where(voice="active")), []
    for into in "qkv":
        # L4H11 attends to the previous token, so what it reads from the subject lands one token later.
        paths = patch_receivers(model, active.halves()[0], "L4H11", into, at="subject+1")
        evidence.figure(head_map(f"L4H11 into each later head's {into}", paths))
        found = discover(paths, 3, test_on=active)
        best += [(paths[receiver].mean(), receiver) for receiver in found.parts]
    receivers = [receiver for _, receiver in sorted(best, reverse=True)[:3]]
    assert evidence.above(patch_effect(model, found.held_out, patch("L4H11", at="subject+1", to=receivers)), 0)
