"""Pretrained models against plain hooks. `make test-models` adds those that need further downloads."""

import numpy as np
import pytest
import torch
from helpers import assert_close
from oracle import Oracle, setting
from plain import Plain

import circuitcheck as cc

others = pytest.mark.other_models


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("openai-community/gpt2", "float32"),
        pytest.param("distilbert/distilgpt2", "float32", marks=others),
        pytest.param("openai-community/gpt2-medium", "float32", marks=others),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", marks=others),
        # Pythia's attention scores are so large that no two float32 implementations agree to 2e-4.
        pytest.param("EleutherAI/pythia-70m", "float64", marks=others),
    ],
)
def test_against_plain_hooks(name, precision, mixed, request):
    model = (
        request.getfixturevalue("gpt2")
        if name.endswith("/gpt2")
        else cc.load_model(name, device="cpu", precision=precision)
    )
    oracle = Oracle(name, revision=model.revision, dtype=getattr(torch, precision))
    some = cc.drop_unpatchable(model, mixed.take([2, 5, 8]).with_bos(True))
    heads = cc.parse_parts(f"L0H1 L3H2 L{model.n_layers - 1}H7")

    def patched(row, head):
        clean = oracle.cache(row.text)
        hooks = setting([head], lambda hook: clean[hook][0])
        return oracle.logit_diff(row, hooks, corrupted=True) - oracle.logit_diff(row, corrupted=True)

    ablated = [oracle.logit_diff(row, setting([*heads, (2, "mlp", 0)], lambda _: 0)) for row in some]
    to_object = [
        oracle.cache(r.text)["blocks.3.attn.hook_pattern"][0, :, -1, oracle.position(r, "object")] for r in some
    ]
    assert_close(cc.logit_diff(model, some), [oracle.logit_diff(row) for row in some])
    assert_close(cc.logit_diff(model, some, cc.ablate([*heads, "L2MLP"])), ablated)
    assert_close(cc.patch_heads(model, some, heads), [[patched(row, head) for head in heads] for row in some])
    assert_close(cc.head_attribution(model, some), [oracle.attribution(row) for row in some])
    assert_close(cc.attention(model, some, to="object")[:, 3], torch.stack(to_object))


def test_greater_than_with_computed_answer_sets(gpt2, tmp_path):
    years = [(13, 52), (16, 42), (14, 57), (17, 23), (12, 68), (15, 31)]
    file = tmp_path / "years.csv"
    file.write_text(
        "clean,label\n" + "".join(f"The war lasted from the year {c}{y} to the year {c},{y}\n" for c, y in years)
    )
    numbers = [f"{year:02d}" for year in range(100)]
    prompts = cc.load_prompts(
        file, answers=lambda row: (numbers[int(row["label"]) + 1 :], numbers[: int(row["label"]) + 1])
    )
    assert [
        gpt2.tokeniser.decode(answers.incorrect[0])[0].isdigit() for answers in gpt2.tokeniser.answers(prompts)
    ] == [True] * 6
    assert np.mean(cc.prob_diff(gpt2, prompts)) > 0.6  # Hanna et al. (2023) report 0.82.


@others
def test_a_pretrained_model_that_only_the_hooked_run_serves():
    """GPT-Neo repeats a list of random words. A few heads are known to do that, and most to play no part."""
    name = "EleutherAI/gpt-neo-125m"
    model, plain = cc.load_model(name, device="cpu"), Plain(name, bos=False)
    nouns = ["lamp", "river", "coat", "apple", "stone", "horse", "chair", "cloud", "piano", "bread", "tiger", "glass"]
    nouns += ["paper", "snow", "wheel", "knife"]
    drawn = [np.random.default_rng(seed).permutation(nouns).tolist() for seed in range(24)]
    prompts = cc.load_prompts(
        {
            "prompt": " ".join(["Words:", *words[:6], *words[:4]]),
            "corrupted": " ".join(["Words:", *words[:4], words[6], words[5], *words[:4]]),
            "correct": words[4],
            "incorrect": words[6],
        }
        for words in drawn
    ).sampling("prompt")
    some, head = prompts.take(range(3)), (6, "z", 3)
    assert model.run == "hooked"
    assert_close(cc.logit_diff(model, some), list(map(plain.logit_diff, some)))
    ablated = [plain.logit_diff(row, [plain.setting(head, plain.constant(6))]) for row in some]
    assert_close(cc.logit_diff(model, some, cc.ablate("L6H3")), ablated)
    written = [
        plain.along_answer(row, 6, plain.of_head(plain.read(row.text, "z", 6)[-1] - plain.constant(6), 3))
        for row in some
    ]
    assert_close(cc.head_attribution(model, some)["L6H3"], written)

    found, evidence = cc.discover(cc.patch_heads(model, prompts, at="last"), 10), cc.Evidence()
    idle = cc.discover(-abs(cc.patch_heads(model, prompts, at="last")), 10).parts
    assert evidence.above(cc.restored_share(model, found.held_out, found.parts, at="last"), 0.5)
    assert evidence.above(cc.restored_share(model, found.held_out, idle, at="last"), 0.5).verdict == "refuted"
