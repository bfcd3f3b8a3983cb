"""Sweeps, random sets and plain readings, beside the peers."""

import timeit
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peers import PEERS, batches, gathered

import circuitcheck as cc
from circuitcheck.engine.products import product
from circuitcheck.measures.chance import random_head_sets
from circuitcheck.measures.predictions import measure_each
from fixtures.ioi import IOI_CIRCUIT
from fixtures.prompt_sets import prompt_set
from fixtures.study import CIRCUIT

HOOKED = "circuitcheck, hooked run"
SWEEPS = {
    "the author's 17 pairs": lambda: prompt_set("author-implicit"),
    "20 fresh prompts": lambda: prompt_set("fresh-implicit").sample(20),
    "200 pronoun prompts": lambda: prompt_set("fresh-implicit").sample(200),
    "100 IOI prompts": lambda: prompt_set("ioi").sample(100),
}


@pytest.fixture
def race_peer(race, spare, pytestconfig):
    def race_peer(job, contender, prompts, head_sets, patching):
        whole = pytestconfig.getoption("whole") or len(prompts) <= 20 or spare.device != "cpu"
        # Every twelfth, which in a sweep is one head of each layer.
        columns = list(range(0, len(head_sets), 1 if whole else 12))
        peer, buckets = PEERS[contender](spare), batches(spare, prompts, patching)
        for batch in buckets:
            peer.prepare(batch, patching)
        chosen = [head_sets[column] for column in columns]
        gathered(buckets[:1], lambda batch: peer.run(batch, chosen[-1:]))  # Warm up.
        race(
            job,
            contender,
            lambda: gathered(buckets, lambda batch: peer.run(batch, chosen)),
            columns=columns,
            total=len(head_sets),
        )

    return race_peer


def all_heads(model):
    return model.anatomy.parts("z", "a sweep")


def useful_flops(model, prompts):
    """The matrix products that a sweep cannot do without: the two plain runs and the patched ones, each prefix once."""
    pairs = list(zip(model.tokeniser.prompts(prompts), model.tokeniser.corrupted(prompts), strict=True))
    rows = len({(a[:end], b[:end]) for a, b in pairs for end in range(1, len(a) + 1) if a[:end] != b[:end]})
    # In units of d²: an MLP is 8, a layer 12, and the last layer 2 for keys and values, and 10 for the last token.
    units = sum(rows * (8 + 12 * later + 2) + len(pairs) * 10 for later in range(model.n_layers - 1)) + len(pairs) * 8
    plain = len({tokens[:end] for pair in pairs for tokens in pair for end in range(1, len(tokens) + 1)})
    return 2 * (units * model.n_heads + plain * 12 * model.n_layers) * model.anatomy.widths["mlp", 0] ** 2


def matrix_rates(device):
    """Of torch's default routine, and the best of its back ends or our own, in float32."""
    side = 2048 if device == "cpu" else 8192
    x, weight = torch.randn(2, side, side, device=device)
    ways = [lambda: x @ weight, lambda: product(x, weight)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(x, laid_out, None, "none", [], ""))
    rates = [
        2 * side**3 / np.median(timeit.repeat(lambda way=way: way()[0, 0].item(), number=1, repeat=15)) for way in ways
    ]
    return rates[0], max(rates)


@pytest.mark.parametrize("contender", ["circuitcheck", HOOKED, *PEERS])
@pytest.mark.parametrize("name", SWEEPS, scope="module")
def test_sweep(race, race_peer, load, spare, name, contender):
    job, prompts = f"144-head sweep, {name}", cc.drop_unpatchable(spare, SWEEPS[name]())
    if contender in PEERS:
        return race_peer(job, contender, prompts, [[head] for head in all_heads(spare)], True)

    corrupted = cc.measure(load(), prompts, "logit", corrupted=True)  # The peers give the patched value itself.

    run = "hooked" if contender == HOOKED else "packed"

    def sweep(model):
        return cc.patch_heads(model, prompts) + corrupted

    seconds = race(job, contender, sweep, lambda: (load(run=run),), rounds=3 if len(prompts) <= 20 else 1)
    useful, (usual, peak) = useful_flops(spare, prompts) / seconds, matrix_rates(spare.device)
    race.remark(
        job,
        f"{run}: {useful / 1e9:.0f} GFLOP/s, {useful / peak:.0%} of {peak / 1e9:.0f} (default {usual / 1e9:.0f})",
    )


@pytest.mark.parametrize("contender", ["circuitcheck", *PEERS])
def test_random_sets(race, race_peer, load, contender):
    job, prompts = "199 random five-head ablations, 64 prompts", prompt_set("fresh-implicit-64")
    head_sets = random_head_sets(cc.parse_parts(CIRCUIT), 12, 199, seed=0)
    if contender in PEERS:
        return race_peer(job, contender, prompts, head_sets, False)
    edits = [cc.ablate(heads) for heads in head_sets]
    race(job, contender, lambda model: measure_each(model, prompts, "logit", edits), lambda: (load(),))


@pytest.mark.parametrize("contender", ["circuitcheck", *PEERS])
def test_minimality(race, race_peer, load, spare, contender):
    job, prompts = "minimality of 26 heads, 96 IOI prompts", prompt_set("ioi-96")
    circuit = sorted(IOI_CIRCUIT.parts)
    if contender in PEERS:
        others = [head for head in all_heads(spare) if head not in circuit]
        return race_peer(job, contender, prompts, [[*others, head] for head in circuit], True)
    # The peers put clean values into the corrupted run, and give the score itself.
    swapped = prompts.map(lambda row: replace(row, text=row.corrupted, corrupted=row.text))
    whole = cc.logit_diff(load(), swapped, cc.only(circuit, "corrupt"))

    def run(model):
        return np.stack([whole - loss for loss in cc.minimality(model, swapped, circuit, "corrupt").values()], 1)

    race(job, contender, run, lambda: (load(),))


@pytest.mark.parametrize("contender", ["circuitcheck", "run_with_cache"])
def test_readings(race, load, spare, contender):
    both = prompt_set("fresh-implicit").rows + prompt_set("fresh-female").rows
    prompts = cc.PromptSet(both, "mixed").sample(1000)

    def ours(model):
        parts = (
            cc.logit_diff(model, prompts),
            cc.head_attribution(model, prompts),
            cc.attention(model, prompts, to="first"),
        )
        return np.hstack([np.reshape(part.values, (1000, -1)) for part in parts])

    def theirs(batch):
        wanted = ("hook_z", "hook_pattern", "ln_final.hook_scale")
        logits, cache = bridge.run_with_cache(batch.tokens, names_filter=lambda name: name.endswith(wanted))
        direction = (
            bridge.W_U[:, batch.right] - bridge.W_U[:, batch.wrong]
        ).T * bridge.ln_final.original_component.weight
        direction = (direction - direction.mean(-1, keepdim=True)) / cache["ln_final.hook_scale"][
            batch.rows, batch.last
        ]
        z = torch.stack([cache[f"blocks.{layer}.attn.hook_z"][batch.rows, batch.last] for layer in range(12)], 1)
        written = (z * torch.einsum("lhdm,pm->plhd", output, direction)).sum(-1)
        looks = [cache[f"blocks.{layer}.attn.hook_pattern"][batch.rows, :, batch.last, 0] for layer in range(12)]
        return torch.hstack([batch.logit_diff(logits)[:, None], written.flatten(1), *looks])

    job = "logit difference, DLA and attention, 1,000 prompts"
    if contender == "circuitcheck":
        race(job, contender, ours, lambda: (load(),))
    else:
        bridge, buckets = spare.bridge, batches(spare, prompts)
        output = bridge.W_O
        race(job, contender, lambda: gathered(buckets, theirs))


FOLLOW_UPS = {
    "one logit_diff": cc.logit_diff,
    "paths from 144 heads to the logits": lambda model, prompts: cc.patch_heads(model, prompts, to="logits"),
    "paths from L4H11 to 84 queries": lambda model, prompts: cc.patch_receivers(model, prompts, "L4H11", "q"),
    "12 MLPs at the subject": lambda model, prompts: cc.patch_mlps(model, prompts, at="subject"),
    "screen of 36,864 neurons": lambda model, prompts: cc.screen(model, prompts, "neurons"),
    "OV effect and DLA by source": lambda model, prompts: [
        way(model, prompts, "L9H5", "subject") for way in (cc.ov_effect, cc.source_attribution)
    ],
    "five heads mean-ablated": lambda model, prompts: cc.logit_diff(model, prompts, cc.ablate(CIRCUIT, "mean")),
    "their sufficiency": lambda model, prompts: cc.interval(cc.sufficiency(model, prompts, CIRCUIT)),
    "log-probability": cc.log_prob,
    "KL divergence with five heads ablated": lambda model, prompts: cc.measure(
        model, prompts, "kl", cc.ablate(CIRCUIT)
    ),
    "answers of three tokens": lambda model, prompts: cc.logit_diff(
        model,
        prompts.map(
            lambda row: replace(
                row, correct=(f"{row.correct[0]} was late",), incorrect=(f"{row.incorrect[0]} was late",)
            )
        ),
    ),
    "the logit lens": cc.logit_lens,
    "activations at one role": lambda model, prompts: cc.activations(model, prompts, "L6RESID", at="subject"),
    "five patterns patched": lambda model, prompts: cc.patch_effect(
        model, prompts, cc.patch([f"{head}.pattern" for head in CIRCUIT.split()])
    ),
    "a user's hook": lambda model, prompts: cc.logit_diff(
        model, prompts, cc.hook("blocks.5.hook_mlp_out", lambda x, hook: x / 2)
    ),
}


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_other_measurements(race, load, name):
    prompts = prompt_set("fresh-implicit-96")

    def run(model):
        FOLLOW_UPS[name](model, prompts)

    race("other measurements, 96 prompts", name, run, lambda: (load(),))


@pytest.mark.parametrize("tokens", [125, 500])
@pytest.mark.parametrize("name", ["144-head sweep", "EAP-IG", "sufficiency"])
def test_long_prompts(race, load, name, tokens):
    """The twins differ at the start, so every row is run."""
    rng, words = (
        np.random.default_rng(0),
        sorted({w for text in prompt_set("ioi").texts for w in text.split() if w.isalpha()}),
    )
    texts = [" ".join(rng.choice(words, tokens - 2)) for _ in range(2)]
    rows = (
        {"prompt": f"Mary {text}", "corrupted": f"Tom {text}", "correct": "she", "incorrect": "he"} for text in texts
    )
    prompts, ways = cc.load_prompts(rows), {"144-head sweep": cc.patch_heads, "EAP-IG": cc.score_edges}

    def run(model):
        ways.get(name, partial(cc.sufficiency, circuit=CIRCUIT))(model, prompts)

    race(f"{name}, two long prompts", f"{tokens} tokens", run, lambda: (load(),))
