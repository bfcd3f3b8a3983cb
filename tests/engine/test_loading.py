"""Models from folders, from the hub and from memory; and the real cause when one cannot be loaded."""

import copy
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import dispatch_model
from helpers import assert_close, save_tiny_model, tiny_model, tiny_tokenizer
from plain import Plain
from transformer_lens.model_bridge import TransformerBridge

import circuitcheck as cc

EDIT = cc.ablate("L1H2")


def state(model):
    modules = [
        (name, type(module), module.training, len(module._forward_hooks)) for name, module in model.named_modules()
    ]
    weights = [(name, each.dtype, each.requires_grad, each.tolist()) for name, each in model.named_parameters()]
    return modules, weights


def ablated(plain, prompts):
    return [plain.logit_diff(row, [plain.setting((1, "z", 2), plain.constant(1))]) for row in prompts]


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "bloom"])
def test_a_model_in_memory_is_measured_as_its_folder_is_and_left_alone(tiny_folder, mixed, kind):
    own = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder(kind)).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder(kind))
    before = state(own), own.config.to_dict(), own.config._attn_implementation, tokenizer.encode("Ann")
    saved = cc.load_model(tiny_folder(kind), device="cpu")
    for model in (cc.load_model(own), cc.load_model(own, tokenizer=tokenizer)):
        assert (model.weights, model.run) == (saved.weights, saved.run)
        assert np.array_equal(cc.logit_diff(model, mixed, EDIT), cc.logit_diff(saved, mixed, EDIT))
    cc.load_model(own, precision="bfloat16")
    assert (state(own), own.config.to_dict(), own.config._attn_implementation, tokenizer.encode("Ann")) == before


def test_training_afterwards_does_not_reach_the_loaded_copy(mixed):
    own = tiny_model("gpt2")
    model, expected = cc.load_model(own, tokenizer=tiny_tokenizer()), ablated(Plain(own, tiny_tokenizer()), mixed)
    for parameter in own.parameters():
        parameter.data.mul_(2)
    assert_close(cc.logit_diff(model, mixed, EDIT), expected)
    assert cc.load_model(own, tokenizer=tiny_tokenizer()).weights != model.weights


@pytest.mark.parametrize("wrap", ["PeftModel", "add_adapter"])
@pytest.mark.parametrize(("kind", "targets"), [("gpt2", ["c_attn", "c_fc"]), ("qwen2", ["v_proj", "o_proj"])])
def test_an_adapter_counts(mixed, kind, targets, wrap):
    base, tokenizer = tiny_model(kind), tiny_tokenizer(adds_bos=True)
    without = list(map(Plain(base, tokenizer).logit_diff, mixed))
    lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    own = peft.get_peft_model(base, lora) if wrap == "PeftModel" else base.add_adapter(lora) or base
    before, plain = state(own), Plain(base, tokenizer)
    model = cc.load_model(own, tokenizer=tokenizer)
    assert state(own) == before
    assert model.run == "packed"
    assert abs(cc.logit_diff(model, mixed).values - without).max() > 0.05
    assert_close(cc.logit_diff(model, mixed, EDIT), ablated(plain, mixed))


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "mixtral"])
def test_a_bridge_is_copied_too(tiny_folder, mixed, kind):
    own = TransformerBridge.boot_transformers(str(tiny_folder(kind)), device="cpu")
    before, saved = state(own), cc.load_model(tiny_folder(kind), device="cpu")
    model = cc.load_model(own)
    assert state(own) == before
    assert model.weights == saved.weights
    halve = cc.hook("blocks.0.hook_mlp_out", lambda x, hook: x / 2)
    assert_close(cc.logit_diff(model, mixed, EDIT + halve), cc.logit_diff(saved, mixed, EDIT + halve), 1e-6)
    assert_close(cc.logit_diff(cc.load_model(own, precision="float64"), mixed, EDIT), cc.logit_diff(saved, mixed, EDIT))
    own.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * 0)
    with pytest.raises(cc.ModelError, match="has a hook attached"):
        cc.load_model(own)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("attn_only", [False, True])
def test_a_model_that_transformer_lens_built_itself_is_run(mixed, attn_only, precision):
    shape = {"n_layers": 2, "d_model": 32, "d_head": 8, "n_heads": 4, "n_ctx": 96, "d_vocab": len(tiny_tokenizer())}
    own = TransformerBridge.boot_native(shape | {"act_fn": "gelu", "attn_only": attn_only, "seed": 0}, device="cpu")
    model = cc.load_model(own, tokenizer=tiny_tokenizer(), precision=precision)
    zero = ("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([1, 0, 1, 1])[:, None])

    def theirs(row):
        tokens, (correct,), (incorrect,) = map(tiny_tokenizer().encode, (row.text, *row.correct, *row.incorrect))
        logits = own.run_with_hooks(torch.tensor([tokens]), fwd_hooks=[zero])[0, -1]
        return (logits[correct] - logits[incorrect]).item()

    assert_close(cc.logit_diff(model, mixed, cc.ablate("L0H1", "zero")), list(map(theirs, mixed)))


def test_a_bridge_with_processed_weights_gives_the_same_numbers(tiny_folder, tiny, tiny_oracle, mixed):
    model = cc.load_model(tiny_oracle.bridge)
    assert_close(cc.logit_diff(model, mixed, EDIT), cc.logit_diff(tiny, mixed, EDIT))
    assert_close(cc.head_attribution(model, mixed), cc.head_attribution(tiny, mixed))
    with pytest.raises(cc.ModelError, match="folded already"):
        cc.load_model(tiny_oracle.bridge, value_biases="raw")


@pytest.mark.parametrize(("family", "text", "run"), [("gemma3", "gemma3", "packed"), ("mistral3", "mistral", "hooked")])
def test_a_decoder_that_comes_with_a_vision_tower(tmp_path, mixed, family, text, run):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    decoder = tiny_model(text, tie_word_embeddings=True)
    config = transformers.AutoConfig.for_model(family, text_config=decoder.config.to_dict(), vision_config=vision)
    own = transformers.AutoModelForImageTextToText.from_config(config)
    own.model.language_model.load_state_dict(decoder.model.state_dict())
    own.save_pretrained(tmp_path)
    model = cc.load_model(tmp_path, tokenizer=tiny_tokenizer(True), run=run)
    assert_close(cc.logit_diff(model, mixed, EDIT), ablated(Plain(decoder, tiny_tokenizer()), mixed))


def test_accelerate_may_place_the_model(tiny_folder, mixed):
    folder = tiny_folder("llama")
    expected = ablated(Plain(folder), mixed)
    assert_close(cc.logit_diff(cc.load_model(folder, device_map="auto"), mixed, EDIT), expected)
    own = transformers.AutoModelForCausalLM.from_pretrained(folder)
    places = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        "lm_head",
        *(f"model.layers.{i}" for i in range(3)),
    ]
    dispatch_model(own, dict.fromkeys(places, "cpu"), force_hooks=True)
    assert_close(cc.logit_diff(cc.load_model(own, run="hooked"), mixed, EDIT), expected)


def test_offloaded_weights_are_refused(tiny_folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    with pytest.raises(cc.ModelError, match="offloaded"):
        cc.load_model(tiny_folder("llama"), device_map=places | {"model.layers": "disk"})


def test_a_folder_comes_before_a_short_name(tiny_folder, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny_folder("gpt2"), tmp_path / "pythia-70m")
    monkeypatch.chdir(tmp_path)
    assert cc.load_model("pythia-70m").weights == cc.load_model("./pythia-70m").weights == tiny.weights


def test_transformerlens_short_names_work(gpt2):
    assert cc.load_model("gpt2-small", device="cpu").weights == gpt2.weights


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    save_tiny_model(tmp_path, "llama")
    body = tiny_model("llama").model
    body.save_pretrained(tmp_path)
    with pytest.raises(cc.ModelError, match=r"saved without lm_head\.weight, which would be random"):
        cc.load_model(tmp_path)
    with pytest.raises(cc.ModelError, match="no language-model head"):
        cc.load_model(body, tokenizer=tiny_tokenizer())


def test_a_folder_without_a_tokenizer_needs_one(tmp_path, tiny_folder, mixed):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(cc.ModelError, match="holds no tokenizer"):
        cc.load_model(tmp_path)
    # Both are fresh, as what a model measured before can move its last bits.
    given, own = cc.load_model(tmp_path, tokenizer=tiny_tokenizer()), cc.load_model(tiny_folder("gpt2"))
    assert np.array_equal(cc.logit_diff(given, mixed), cc.logit_diff(own, mixed))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "'t5', which is not a causal decoder"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "not a causal decoder"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "needs code of its own"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "gpt2", "auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "no file named model.safetensors"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused_and_no_code_is_run(tmp_path, config, message):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(cc.ModelError, match=message):
        cc.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def hooked_by_its_owner():
    own = tiny_model("gpt2")
    own.transformer.h[1].register_forward_hook(lambda module, args, output: output)
    return own


def overflowing():
    own = tiny_model("neox")
    own.gpt_neox.layers[1].attention.query_key_value.weight.data.mul_(1000)
    return own


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: tiny_model("bert"), {}, "not a causal decoder: its tokens see those that follow"),
        (hooked_by_its_owner, {}, "a hook attached at 'transformer.h.1'"),
        (overflowing, {"precision": "float16"}, "overflows in float16"),
        (lambda: tiny_model("gpt2"), {"tokenizer": None}, "pass tokenizer="),
        (lambda: tiny_model("gpt2", vocab_size=100), {}, "so it is another's"),
        (lambda: tiny_model("gpt2"), {"value_biases": "none"}, "expected one of folded, raw"),
        (lambda: tiny_model("gpt2"), {"revision": "main"}, "for a name or a folder"),
        (lambda: torch.nn.Linear(2, 2), {}, "expected a name on the hub.*found Linear"),
        (
            lambda: peft.get_peft_model(tiny_model("gpt2"), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)),
            {},
            "adds virtual tokens",
        ),
    ],
)
def test_a_model_in_memory_is_refused_with_its_cause(make, options, message):
    with pytest.raises(cc.ModelError, match=message):
        cc.load_model(make(), **{"tokenizer": tiny_tokenizer()} | options)


def test_a_model_that_transformerlens_would_change_is_refused():
    own = tiny_model("gpt2", scale_attn_weights=False)  # Its attention ignores this setting.
    assert copy.deepcopy(own).transformer.h[0].attn.scaling == 1
    with pytest.raises(cc.ModelError, match="under TransformerLens's hooks its logits differ"):
        cc.load_model(own, tokenizer=tiny_tokenizer())


def test_the_hubs_own_reason_is_given(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403 if "Gated" in self.path else 404)
            self.send_header("X-Error-Code", self.path.split("/")[2])
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *args):
            pass

    code = """if True:
        import circuitcheck as cc
        for name in ("a/GatedRepo", "a/RepoNotFound", "a/RevisionNotFound", "no/such/folder"):
            try:
                cc.load_model(name)
            except cc.ModelError as error:
                print(error)
    """
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        local = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        found = subprocess.run([sys.executable, "-c", code], env=os.environ | local, capture_output=True, text=True)
        hub.shutdown()
    causes = ["it is gated", "no such model on the hub", "no such revision", "no such folder"]
    assert [cause in line for cause, line in zip(causes, found.stdout.splitlines(), strict=True)] == [True] * 4
