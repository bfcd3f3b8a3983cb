"""Plain TransformerLens hooks, one prompt at a time, sharing no code with the engine."""

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

HOOKS = {"z": "attn.hook_z", "q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v"}
HOOKS |= {"mlp": "hook_mlp_out", "neuron": "mlp.out.hook_in"}


class Oracle:
    def __init__(self, name, **options):
        self.bridge = TransformerBridge.boot_transformers(
            str(name), device="cpu", **{"dtype": torch.float32, **options}
        )
        self.bridge.enable_compatibility_mode(disable_warnings=True)

    def ids(self, text):
        return self.bridge.tokenizer.encode(text, add_special_tokens=False)

    def tokens(self, text, bos=True):
        return torch.tensor([[self.bridge.tokenizer.bos_token_id] * bos + self.ids(text)])

    def position(self, row, role):
        return len(self.ids(row.text[: row.text.index(row[role]) + len(row[role])]))

    def answers(self, row):
        return self.ids(row.correct[0])[0], self.ids(row.incorrect[0])[0]

    @torch.no_grad()
    def logits(self, text, hooks=(), bos=True):
        return self.bridge.run_with_hooks(self.tokens(text, bos), fwd_hooks=list(hooks))[0, -1]

    def logit_diff(self, row, hooks=(), corrupted=False, bos=True):
        logits, (right, wrong) = self.logits(row.corrupted if corrupted else row.text, hooks, bos), self.answers(row)
        return float(logits[right] - logits[wrong])

    @torch.no_grad()
    def cache(self, text):
        return self.bridge.run_with_cache(self.tokens(text))[1]

    def attribution(self, row):
        cache, (right, wrong) = self.cache(row.text), self.answers(row)
        direction, config = (self.bridge.W_U[:, right] - self.bridge.W_U[:, wrong]).detach(), self.bridge.cfg
        final = cache[f"blocks.{config.n_layers - 1}.hook_resid_post"][0, -1]
        z = torch.stack([cache[f"blocks.{layer}.attn.hook_z"][0, -1] for layer in range(config.n_layers)])
        written = torch.einsum("lhd,lhdm,m->lh", z, self.bridge.W_O.detach(), direction)
        return np.asarray(written / (final.square().mean() + config.eps).sqrt())


def name(kind, layer):
    return f"blocks.{layer}.{HOOKS[kind]}"


def setting(parts, value, positions=slice(None)):
    """Hooks that set (layer, kind, unit) parts to `value(hook name)`, which is [position, ...] or a number."""

    def hook_for(layer, kind, unit):
        def hook(activation, hook):
            new, activation = torch.zeros_like(activation[0]) + value(name(kind, layer)), activation.clone()
            where = (positions,) if kind == "mlp" else (positions, unit)
            activation[0][where] = new[where]
            return activation

        return name(kind, layer), hook

    return [hook_for(*part) for part in parts]
