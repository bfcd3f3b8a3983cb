"""Users' own hooks: where they can go, what they may ask, and how they meet edits."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close, tiny_model
from plain import Plain

import circuitcheck as cc


def silence(head, axis=2):
    def hook(activation, hook):
        return activation.index_fill(axis, torch.tensor([head]), 0)

    return hook


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_points_behind_a_switch_work_and_are_switched_off_again(tiny_folder, mixed, kind):
    model, plain = cc.load_model(tiny_folder(kind), device="cpu", value_biases="raw"), Plain(tiny_folder(kind))

    def with_hook(name, function):
        return cc.logit_diff(model, mixed, cc.hook(f"blocks.1.{name}", function))

    assert_close(with_hook("attn.hook_result", silence(2)), cc.logit_diff(model, mixed, cc.ablate("L1H2")))

    def from_nothing(row, kind, heads):
        """Those heads' outputs, or the MLP's, when their layer's input is zero."""
        value = plain.read(row.text, kind, 1, [plain.on("resid", 1, torch.zeros_like)])
        return plain.logit_diff(row, [plain.setting((1, kind, head), value) for head in heads])

    assert_close(with_hook("hook_attn_in", lambda x, hook: x * 0), [from_nothing(row, "z", range(4)) for row in mixed])
    if kind == "llama":  # With no biases, no input means no query, and no output of the MLP.
        assert_close(with_hook("hook_q_input", silence(2)), cc.logit_diff(model, mixed, cc.ablate("L1H2.q")))
        assert_close(with_hook("hook_mlp_in", lambda x, hook: x * 0), cc.logit_diff(model, mixed, cc.ablate("L1MLP")))
    config = model.bridge.cfg
    assert not any([config.use_attn_result, config.use_split_qkv_input, config.use_hook_mlp_in, config.use_attn_in])


@pytest.mark.parametrize("switched", ["attn.hook_result", "hook_v_input", "hook_mlp_in"])
def test_an_edit_is_not_lost_beside_a_switched_point(pair, mixed, switched):
    model, edit = pair[0], cc.patch("L1H0 L1H1.q L1H2.k L1H3.v L1N4 L0MLP")
    watched = edit + cc.hook(f"blocks.1.{switched}", lambda x, hook: None)
    assert_close(cc.logit_diff(model, mixed, watched), cc.logit_diff(model, mixed, edit))


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_a_hook_can_ask_where_a_role_lies(tiny_folder, mixed, kind):
    def at_the_object(output, hook, batch):
        output[batch.at("object last")] = 0

    model, own = cc.load_model(tiny_folder(kind), device="cpu"), cc.hook("blocks.0.hook_mlp_out", at_the_object)
    edit = cc.ablate("L0MLP", at="object last")
    assert_close(cc.logit_diff(model, mixed, own), cc.logit_diff(model, mixed, edit))
    assert_close(
        cc.patch_effect(model, mixed, cc.patch("L1H1") + own), cc.patch_effect(model, mixed, cc.patch("L1H1") + edit)
    )


def test_a_hook_can_ask_which_prompts_it_sees(tiny, tiny_oracle, mixed):
    seen = {}

    def keep(resid, hook, batch):
        assert [mixed[index] for index in batch.indices] == list(batch.prompts)
        assert batch.tokens.tolist() == [tiny_oracle.tokens(text)[0].tolist() for text in batch.prompts.texts]
        seen.update(zip(batch.indices, resid[batch.at("subject")].clone(), strict=True))

    cc.logit_diff(tiny, mixed, cc.hook("blocks.1.hook_mlp_out", keep))
    plain = Plain(tiny_model("gpt2"), tiny.tokeniser._tokenizer)
    expected = [plain.read(row.text, "mlp", 1)[plain.position(row, "subject")] for row in mixed]
    assert_close(np.stack([seen[index] for index in range(10)]), np.stack(expected))


def test_a_hook_may_be_annotated_with_names_that_only_a_type_checker_imports(tiny, mixed):
    def silence(output: Tensor, hook: HookPoint):  # noqa: F821
        return output * 0

    own = cc.hook("blocks.0.hook_mlp_out", silence)
    assert_close(cc.logit_diff(tiny, mixed, own), cc.logit_diff(tiny, mixed, cc.ablate("L0MLP")))


def test_a_parameter_called_batch_may_be_the_users_own(tiny, mixed):
    own = cc.hook("blocks.0.hook_mlp_out", partial(lambda output, hook, batch: output * batch, batch=0))
    assert_close(cc.logit_diff(tiny, mixed, own), cc.logit_diff(tiny, mixed, cc.ablate("L0MLP")))


def test_a_hook_that_raises_leaves_nothing_attached(tiny_folder, mixed):
    model = cc.load_model(tiny_folder("llama"), device="cpu", run="hooked")
    with pytest.raises(ZeroDivisionError):
        cc.logit_diff(model, mixed, cc.patch("L1H0.k") + cc.hook("blocks.1.attn.hook_result", lambda x, hook: 1 / 0))
    assert_close(cc.logit_diff(model, mixed), list(map(Plain(tiny_folder("llama")).logit_diff, mixed)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, p: cc.logit_diff(m, p, cc.hook("blocks.9.hook_nothing", print)), "no hook"),
        (lambda m, p: cc.logit_diff(m, p, cc.hook("unembed.hook_out", print)), "never ran"),
        (lambda m, p: cc.hook(print, "blocks.0.hook_in"), "expected a hook point's name and a function"),
        (lambda m, p: cc.patch_effect(m, p, cc.hook("blocks.0.hook_in", print)), r"expected a patch\(...\)"),
        (lambda m, p: cc.ablate("L0H0", at=2), "expected roles such as 'subject', 'first\\+2'"),
        (lambda m, p: cc.logit_diff(m, ["Ann saw"]), r"takes prompts from load_prompts"),
        (lambda m, p: cc.patch_effect(m, p, cc.patch("L0MLP L0N3", to="logits")), "count it twice"),
    ],
)
def test_a_mistake_gets_a_clear_message(tiny, mixed, mistake, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        mistake(tiny, mixed)


def test_every_measurement_points_a_transformers_model_to_load_model(mixed):
    public = [getattr(cc, name) for name in cc.__all__]
    takers = [
        each for each in public if inspect.isfunction(each) and [*inspect.signature(each).parameters][:1] == ["model"]
    ]
    assert len(takers) > 20
    for function in takers:
        with pytest.raises(cc.CircuitcheckError, match=r"takes a model from load_model.*found GPT2LMHeadModel"):
            function(tiny_model("gpt2"), mixed)
