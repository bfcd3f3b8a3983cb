"""Whether two ways of running a model give the same final logits."""

import math
from typing import Any

from torch import Tensor

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.tensors import distance, widened
from circuitcheck.prompts.tokens import Tokens

PROBE = "When the old ferry reached the island in 1912, Ruth told her brother that the keys to the house were"
# Pythia rounds the most of the models tried. What passes here is added to the allowance for rounding.
# TF32 is off while runs are compared.
TOLERANCE = {"float32": 2e-3, "float64": 2e-3, "tf32": 2e-3, "float16": 0.1, "bfloat16": 0.75}


def probe_tokens(name: str, tokenizer: Any, config: Any) -> Tokens:
    if not getattr(tokenizer, "is_fast", False):
        raise ModelError(f"{name} needs a fast transformers tokenizer, to find roles; found {type(tokenizer).__name__}")
    tokens = tokenizer.encode(PROBE, add_special_tokens=False)
    if len(set(tokens)) < 2:
        raise ModelError(f"the tokenizer of {name} has no vocabulary; save a whole one there, or pass tokenizer=")
    tokens = [*([] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]), *tokens]
    if max(tokens) >= (size := getattr(config, "vocab_size", None) or config.d_vocab):
        raise ModelError(f"the tokenizer has {len(tokenizer):,} tokens and {name} only {size:,}, so it is another's")
    return tuple(tokens[: getattr(config, "max_position_embeddings", None) or getattr(config, "n_ctx", None)])


def disagreement(found: Tensor | None, truth: Tensor | None, precision: str) -> str | None:
    """In words, if the logits differ by more than rounding. A shift of all of them changes no prediction."""
    assert found is not None
    assert truth is not None
    error = distance(*(widened(logits) - widened(logits).mean(-1, keepdim=True) for logits in (found, truth)))
    if math.isnan(error):
        return f"its logits overflow in {precision}"
    return f"its logits differ from the model's own by {error:.2%}" if error > TOLERANCE[precision] else None
