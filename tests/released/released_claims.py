import pytest

import circuitcheck as cc

pytestmark = pytest.mark.parametrize("prompts", ["animals.toml"], indirect=True)


@pytest.mark.claim("agrees", "The verb agrees")
def test_agrees(model, prompts, evidence):
    evidence.figure(cc.head_map("DLA", cc.head_attribution(model, prompts)[:, 10:]))
    assert evidence.above(cc.score_grid(model, prompts), 0.1) & evidence.in_top(
        cc.attention(model, prompts, to="last-1"), "L4H11", 1
    )


@pytest.mark.claim("disagrees", "The verb does not agree")
def test_disagrees(model, prompts, evidence):
    assert evidence.below(cc.logit_diff(model, prompts), 0) & evidence.reproduces(" are", " are")
