"""Small models and prompts that need no download."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors

import circuitcheck as cc

ROOT = Path(__file__).parent.parent
ARCHITECTURES = ["gpt2", "neox", "neox-sequential", "llama"]
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 12, "sliding_window": 4, "query_pre_attn_scalar": 7}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_SHARED_KEYS |= {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8}
# Windows are shorter than the prompts, and caps are low enough to bite.
_CONFIGS = {
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {"intermediate_size": 48}),
    "neox-sequential": ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
    "llama": ("llama", _GROUPED),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 4}),
    "qwen2": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 12}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA | _MIXED_LAYERS),
    "olmo2": ("olmo2", _GROUPED),
    "bloom": ("bloom", {}),
    "mpt": ("mpt", {}),
    "falcon": ("falcon", {}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4}),
    "phi3": ("phi3", _GROUPED),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["local", "global", "local"], 1]], "window_size": 4}),
    "gpt-j": ("gptj", {"rotary_dim": 4}),
    "cohere": ("cohere", _GROUPED | {"logit_scale": 1.5}),
    "granite": ("granite", _GROUPED | {"residual_multiplier": 0.6, "logits_scaling": 2, "attention_multiplier": 0.3}),
    "lfm2": ("lfm2", _GROUPED | {"full_attn_idxs": [0, 2]}),
    "gpt-oss": ("gpt_oss", _GROUPED | _MIXED_LAYERS | {"num_local_experts": 4, "head_dim": 8}),
    "deepseek": ("deepseek_v3", _LATENT | {"intermediate_size": 48, "num_key_value_heads": 4}),
    "gemma4": ("gemma4_text", _GROUPED | _SHARED_KEYS | {"head_dim": 8, "global_head_dim": 8, "num_hidden_layers": 4}),
    "post-norm": ("openai-gpt", {}),
    "mamba": ("mamba", {}),
    "bert": ("bert", {"intermediate_size": 48}),
}
_SENTENCES = [
    "{a} saw {b}",
    "{a} saw {b} because",
    "Then {a} met {b} at home because",
    "Then {a} saw the dog and {b} left so",
    "At home the old dog saw {a} and then {b} because",
]
ROWS = [
    {
        "prompt": sentence.format(a=a, b=b),
        "corrupted": sentence.format(a=b, b=a),
        "correct": right,
        "incorrect": wrong,
        "subject": a,
        "object": b,
    }
    for sentence in _SENTENCES
    for a, b, right, wrong in [("Ann", "Tom", "she", "he"), ("Tom", "Ann", "he", "she")]
]


def tiny_tokenizer(adds_bos=False, **options):
    trained = ByteLevelBPETokenizer()
    text = [row["prompt"] + " he she 13" for row in ROWS] + ["64", "None NA", " None NA true"]
    trained.train_from_iterator(text, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False)
    if adds_bos:
        trained.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special | options)


def tiny_model(kind, seed=0, **changes):
    family, own = _CONFIGS[kind]
    common = {"vocab_size": len(tiny_tokenizer()), "bos_token_id": 0, "eos_token_id": 0}
    common |= {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 96}
    config = transformers.AutoConfig.for_model(family, **common | {"pad_token_id": None} | own | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        # Large weights and non-trivial biases and norms, so that a mistake anywhere shows.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def save_tiny_model(folder, kind, seed=0, **changes):
    tiny_tokenizer(adds_bos=_CONFIGS[kind][0] not in ("gpt2", "gpt_neox")).save_pretrained(folder)
    tiny_model(kind, seed, **changes).save_pretrained(folder)
    return folder


def assert_close(ours, theirs, tolerance=2e-4):
    theirs = np.asarray(theirs)
    assert abs(theirs).max() > 5 * tolerance, "the expected values are too small for this to test anything"
    np.testing.assert_allclose(np.asarray(ours), theirs, atol=tolerance, rtol=0)


def by_prompt(values, clusters=None, prefix="p"):
    rows = [
        {"prompt": f"{prefix}{i}", "correct": "a", "incorrect": "b", "cluster": clusters and clusters[i]}
        for i in range(len(values))
    ]
    return cc.Measurement(np.asarray(values), cc.load_prompts(rows))
