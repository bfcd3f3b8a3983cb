"""Where gender and the verb's bias sit in the residual stream, and whether both kinds of gender share a direction."""

from dataclasses import replace

import numpy as np
import pytest

from circuitcheck import (
    chance,
    fit_direction,
    interval_chart,
    logit_diff,
    logit_lens,
    measure,
    patch,
    patch_effect,
    patch_heads,
    ratio,
    restored_share,
    trace,
    trace_map,
)
from fixtures.prompt_sets import prompt_set
from fixtures.study import names_heads

pytestmark = [pytest.mark.followups, names_heads, pytest.mark.question("generalises")]
# For each kind of gender: the role that its direction is fitted at, and all the roles that carry it.
KINDS = {"named": ("subject", "subject object"), "stated": ("gender", "gender")}
MOST = 0.8


def halves(kind):
    """Both kinds are split on the same verbs, so nothing chosen on one kind has seen the other's held-out verbs."""
    first, second = prompt_set("fresh-implicit").halves()
    if kind == "stated":
        first, second = (prompt_set("fresh-female").in_clusters(half.clusters) for half in (first, second))
    return first, second.named(f"{second.name}, held-out half")


def hand_over(model, prompts, source):
    """The last layer at which the source still restores most of the gap, and the first at which the last token does."""
    streams = [f"L{layer}RESID" for layer in range(model.n_layers + 1)]
    gap = (logit_diff(model, prompts) - measure(model, prompts, "logit", corrupted=True)).mean()
    at_source, at_last = (patch_heads(model, prompts, streams, at=at).mean() / gap > MOST for at in (source, "last"))
    return int(np.flatnonzero(at_source)[-1]), int(np.flatnonzero(at_last)[0])


def moves(model, evidence, first, held_out, source, roles):
    leaves, arrives = hand_over(model, first, source)
    evidence.figure(trace_map("Logit difference restored, on held-out verbs", trace(model, held_out, roles)))
    evidence.note(
        f"On the other half, it is still at {source} entering layer {leaves}, and at the last token entering {arrives}."
    )
    cells = {
        (layer, at): restored_share(model, held_out, f"L{layer}RESID", at=at)
        for layer in (leaves, arrives)
        for at in (source, "last")
    }
    there = evidence.above(cells[leaves, source], 0.5) & evidence.above(cells[arrives, "last"], 0.5)
    return there & evidence.below(cells[leaves, "last"], 0.5) & evidence.below(cells[arrives, source], 0.5)


@pytest.mark.claim(
    "followup-gender-moves", "Gender sits at its own words, then at the last token, in the layers chosen"
)
@pytest.mark.parametrize("kind", KINDS)
def test_gender_moves(model, kind, evidence):
    first, held_out = halves(kind)
    evidence.figure(interval_chart("Logit difference by the logit lens", logit_lens(model, held_out).each()))
    stated = " gender gender+1" * (kind == "stated")
    assert moves(model, evidence, first, held_out, KINDS[kind][1], f"subject object{stated} verb[-1] last")


def with_the_opposite_verb(prompts):
    """Each twin has a verb that points to the other person. The two verbs are then sampled as one."""
    sides = [sorted(set(prompts.where(referent=referent).column("verb"))) for referent in ("subject", "object")]
    other = {verb: partner for pair in zip(*sides, strict=True) for verb, partner in (pair, pair[::-1])}

    def paired(row):
        verb, twin = row["verb"], row.text.replace(f" {row['verb']} ", f" {other[row['verb']]} ")
        return replace(row, corrupted=twin, cluster=min(verb, other[verb]))

    return prompts.map(paired).sampling("cluster", "women", "men")


@pytest.mark.claim(
    "followup-bias-moves", "The verb's bias sits at the verb, then at the last token, in the layers chosen"
)
def test_bias_moves(model, evidence):
    first, held_out = map(with_the_opposite_verb, halves("named"))
    assert moves(model, evidence, first, held_out, "verb[-1]", "verb[-1] verb+1 last")


def gender_direction(model, kind, layer):
    """Female minus male, at the word that gives it."""

    def is_female(row):
        return (row.correct == (" she",)) == (kind == "stated" or row["referent"] == "subject")

    # Each is fitted to a half of what it is given, and so to none of the held-out verbs.
    given = prompt_set("fresh-implicit") if kind == "named" else halves(kind)[0]
    return fit_direction(model, given, f"L{layer}RESID", is_female, at=KINDS[kind][0], name=f"{kind} gender").direction


@pytest.mark.claim(
    "followup-one-direction",
    "One kind of gender's direction does over half of what the whole stream does for the other",
)
@pytest.mark.parametrize(("fitted", "tested"), [("named", "stated"), ("stated", "named")])
def test_one_direction(model, fitted, tested, evidence):
    # At the words themselves, before gender moves: at the last token any two pathways end in the pronouns' direction.
    layer = min(hand_over(model, halves(kind)[0], KINDS[kind][1])[0] for kind in KINDS)
    theirs, own = (gender_direction(model, kind, layer) for kind in (fitted, tested))
    held_out, at = halves(tested)[1], KINDS[tested][1]
    whole = patch_effect(model, held_out, patch(f"L{layer}RESID", at=at))
    borrowed, native = (ratio(patch_effect(model, held_out, patch(each, at=at)), whole) for each in (theirs, own))
    evidence.show(native, label=f"the same share for the direction of {tested} gender itself")
    cosine = (theirs.vectors @ own.vectors.T).item() / np.linalg.norm(theirs.vectors) / np.linalg.norm(own.vectors)
    evidence.note(f"In L{layer}RESID the two directions have a cosine of {cosine:.2f}.")
    most = evidence.above(borrowed, 0.5, label=f"share of the stream's effect along {theirs.name}")
    assert most & evidence.beats_chance(chance(model, held_out, theirs, "corrupt", at=at))
