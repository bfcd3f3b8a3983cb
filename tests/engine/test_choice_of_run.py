"""The packed run serves only where it agrees, and the hooked run skips layers only where that changes nothing."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_close, save_tiny_model, tiny_model, tiny_tokenizer
from plain import Plain

import circuitcheck as cc
from circuitcheck.engine import choice
from circuitcheck.engine.packed import network


def spoil(monkeypatch, change):
    def read(*args):
        found = network.read_network(*args)
        return replace(found, layers=tuple(replace(layer, **change) for layer in found.layers))

    monkeypatch.setattr(choice, "read_network", read)


@pytest.mark.parametrize(
    ("kind", "change"),
    [("gpt2", {"activation": torch.relu}), ("gemma2", {"score_cap": None}), ("mistral", {"window": 5})],
)
def test_a_packed_run_that_is_wrong_gives_way(tiny_folder, mixed, monkeypatch, kind, change):
    spoil(monkeypatch, change)
    model = cc.load_model(tiny_folder(kind), device="cpu")
    found = cc.logit_diff(model, mixed)
    assert (model.run, found.origin.runs) == ("hooked", ("hooked",))
    assert "in the packed run its logits differ" in model.stamp.why_hooked
    assert_close(found, list(map(Plain(tiny_folder(kind)).logit_diff, mixed)))
    with pytest.raises(cc.ModelError, match="the packed run was asked for, but"):
        cc.load_model(tiny_folder(kind), device="cpu", run="packed")


@pytest.mark.parametrize(("window", "long_run"), [(100, "packed"), (110, "hooked")])
def test_a_window_longer_than_the_probe_is_tried_before_a_prompt_crosses_it(tmp_path, monkeypatch, window, long_run):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=100, max_position_embeddings=400)
    spoil(monkeypatch, {"window": window})
    model = cc.load_model(folder, device="cpu")
    for repeats, run in ((10, "packed"), (50, long_run)):
        prompts = cc.load_prompts([{"prompt": "Ann" + " saw the dog" * repeats, "correct": "he", "incorrect": "she"}])
        found = cc.logit_diff(model, prompts)
        assert found.origin.runs == (run,)
        assert_close(found, [Plain(folder).logit_diff(prompts[0])])


def test_a_rotary_embedding_that_depends_on_the_batch_takes_the_hooked_run(tmp_path, mixed):
    rotary = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
        "factor": 12.0,
    }
    folder = save_tiny_model(tmp_path, "llama", rope_parameters=rotary | {"original_max_position_embeddings": 8})
    model = cc.load_model(folder, device="cpu")
    assert "'longrope' rotary embedding depends on the batch" in model.stamp.why_hooked
    assert_close(cc.logit_diff(model, mixed), list(map(Plain(folder).logit_diff, mixed)))


def test_the_hooked_run_does_not_compute_the_layers_before_an_edit(tiny_folder, mixed):
    model, batches = cc.load_model(tiny_folder("olmo2"), device="cpu"), []
    cc.patch_heads(model, mixed.take([0]), "L2H0")
    first_mlp = model._resident().bridge.blocks[0].mlp.original_component
    with first_mlp.register_forward_hook(lambda module, args, output: batches.append(len(output))):
        cc.patch_heads(model, mixed.take([2]), "L2H0 L2H1 L2H2")
    assert batches == [2]  # The prompt and its twin, once.


def test_layers_that_pass_on_more_than_the_residual_stream_are_not_skipped(mixed):
    class Remembering(type(tiny_model("llama").model.layers[0])):
        shared = {}  # noqa: RUF012

        def forward(self, hidden_states, **options):
            output = super().forward(hidden_states, **options)
            if self.is_first:
                self.shared["first"] = output
            return output + self.shared.pop("first") if self.is_last else output

    own = tiny_model("llama")
    for index, layer in enumerate(own.model.layers):
        layer.__class__, layer.is_first, layer.is_last = Remembering, index == 0, index == 2
    model, plain = cc.load_model(own, tokenizer=tiny_tokenizer(True)), Plain(own, tiny_tokenizer())
    expected = [plain.logit_diff(row, [plain.setting((2, "z", 1), 0)]) for row in mixed]
    assert_close(cc.logit_diff(model, mixed, cc.ablate("L2H1")), expected)
    with pytest.raises(cc.CircuitcheckError, match="DLA has no meaning"):
        cc.head_attribution(model, mixed)
