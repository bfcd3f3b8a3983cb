"""Small models and prompts that need no download."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

ROOT = Path(__file__).parent.parent
ARCHITECTURES = ["gpt2", "neox", "neox-sequential", "llama"]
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


def save_tiny_model(folder, kind, seed=0):
    trained = ByteLevelBPETokenizer()
    text = [row["prompt"] + " he she 13" for row in ROWS] + ["64", "None NA", " None NA true"]
    trained.train_from_iterator(text, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False)
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special).save_pretrained(folder)

    common = {"vocab_size": trained.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    common |= {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 96}
    if kind == "gpt2":
        config = transformers.GPT2Config(**common)
    elif kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=2, **common)
    else:
        config = transformers.GPTNeoXConfig(intermediate_size=48, use_parallel_residual=kind == "neox", **common)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Large weights and non-trivial biases and norms, so that a mistake anywhere shows.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def assert_close(ours, theirs, tolerance=2e-4):
    theirs = np.asarray(theirs)
    assert abs(theirs).max() > 5 * tolerance, "the expected values are too small for this to test anything"
    np.testing.assert_allclose(np.asarray(ours), theirs, atol=tolerance, rtol=0)
