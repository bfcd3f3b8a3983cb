"""Plain PyTorch hooks on a transformers model, one prompt at a time. It uses neither the engine nor TransformerLens."""

from contextlib import ExitStack

import torch
import transformers

_LAYERS = ("transformer.h", "transformer.blocks", "gpt_neox.layers", "model.layers", "model.decoder.layers")
_FINAL_NORMS = ("transformer.ln_f", "transformer.norm_f", "gpt_neox.final_layer_norm", "model.norm")
_FINAL_NORMS += ("model.decoder.final_layer_norm", "model.embedding_norm")
_ATTENTION = ("self_attn", "attn.attention", "attn", "attention", "self_attention")
_PROJECTIONS = {
    "z": ("o_proj", "c_proj", "dense", "out_proj"),
    "neuron": (
        "mlp.down_proj",
        "mlp.c_proj",
        "mlp.dense_4h_to_h",
        "mlp.fc_out",
        "ffn.down_proj",
        "fc2",
        "feed_forward.w2",
    ),
}


def _first(module, names):
    found = dict(module.named_modules())
    return next((found[name] for name in names if name in found), None)


class Plain:
    def __init__(self, source, tokenizer=None, bos=True):
        is_model = isinstance(source, torch.nn.Module)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = source if is_model else load(source, attn_implementation="eager", dtype=torch.float32)
        self.tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(source)
        self.layers, self.final_norm = _first(self.model, _LAYERS), _first(self.model, _FINAL_NORMS)
        self.n_heads, self.start = self.model.config.num_attention_heads, [self.tokenizer.bos_token_id] * bos

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def position(self, row, role):
        return len(self.start) - 1 + len(self.ids(row.text[: row.text.index(row[role]) + len(row[role])]))

    def answers(self, row):
        return self.ids(row.correct[0])[0], self.ids(row.incorrect[0])[0]

    def module(self, kind, layer):
        """The one whose input ("z", "neuron") or output is that activation."""
        block = self.layers[layer]
        attention = _first(block, _ATTENTION)
        if kind in ("q", "k", "v"):
            return getattr(attention, f"{kind}_proj")
        if kind == "mlp":
            return _first(block, ("post_feedforward_layernorm", *_PROJECTIONS["neuron"], "mlp"))
        if kind == "written":  # In these families the second norm's name means what it says.
            is_normed = hasattr(block, "post_feedforward_layernorm")
            return block.post_attention_layernorm if is_normed else self.module("z", layer)
        return _first(attention if kind == "z" else block, _PROJECTIONS[kind])

    def on(self, kind, layer, change):
        """A hook that passes the activation, [position, width], through `change`."""

        def changed(x):
            return change(x.reshape(-1, x.shape[-1]).clone()).reshape(x.shape)

        module = (
            self.final_norm if kind == "final" else self.layers[layer] if kind == "resid" else self.module(kind, layer)
        )
        if kind in ("z", "neuron", "final", "resid"):
            return lambda: module.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))
        return lambda: module.register_forward_hook(lambda _, args, output: changed(output))

    def setting(self, part, value, positions=slice(None)):
        """`value` is [position, width] or a number."""
        layer, kind, unit = part

        def change(x):
            size = {"mlp": x.shape[-1], "neuron": 1}.get(kind, x.shape[-1] // self.n_heads)
            where = (positions, slice(unit * size, (unit + 1) * size))
            x[where] = (torch.zeros_like(x) + value)[where]
            return x

        return self.on(kind, layer, change)

    def run(self, text, hooks=(), gradients=False, **options):
        with ExitStack() as stack, torch.set_grad_enabled(gradients):
            for hook in hooks:
                stack.enter_context(hook())
            return self.model(torch.tensor([self.start + self.ids(text)]), use_cache=False, **options)

    def logit_diff(self, row, hooks=(), corrupted=False):
        logits, (right, wrong) = (
            self.run(row.corrupted if corrupted else row.text, hooks).logits[0, -1],
            self.answers(row),
        )
        return float(logits[right] - logits[wrong])

    def read(self, text, kind, layer, hooks=()):
        seen = []
        self.run(text, [*hooks, self.on(kind, layer, lambda x: seen.append(x.clone()) or x)])
        return seen[0]

    def constant(self, layer):
        """[width]: what the heads give when there is nothing to read. Folding takes this out of them."""
        return self.read("Ann", "z", layer, [self.on("resid", layer, torch.zeros_like)])[-1]

    @torch.no_grad()
    def along_answer(self, row, layer, z):
        """What `z` at the last token adds to the logit difference directly, with every norm's scale held."""
        output, config = self.module("z", layer), self.model.config
        written = (output(z) - output(torch.zeros_like(z))) * getattr(config, "residual_multiplier", 1)
        before = output(self.read(row.text, "z", layer)[-1])
        if self.module("written", layer) is not output:
            written = written * self.module("written", layer)(before) / before
        final = self.read(row.text, "final", None)[-1]
        if "RMS" in type(self.final_norm).__name__:
            written = written * self.final_norm(final) / final
        else:
            written = (written - written.mean()) / (final.var(correction=0) + 1e-5).sqrt() * self.final_norm.weight
        right, wrong = self.model.get_output_embeddings().weight[list(self.answers(row))]
        scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        return float(written @ (right - wrong)) * scale

    def of_head(self, x, head):
        """With the other heads' entries set to zero."""
        return x * (torch.arange(len(x)) // (len(x) // self.n_heads) == head)

    def ungrouped(self):
        """The same model with a copy of its keys and values for every head, so that a plain hook can change one."""
        config = type(self.model.config).from_dict(self.model.config.to_dict() | {"num_key_value_heads": self.n_heads})
        groups, weights = self.model.config.num_key_value_heads, self.model.state_dict()
        for name in (name for name in weights if ".k_proj." in name or ".v_proj." in name):
            weights[name] = (
                weights[name].unflatten(0, (groups, -1)).repeat_interleave(self.n_heads // groups, 0).flatten(0, 1)
            )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.load_state_dict(weights)
        return Plain(model, self.tokenizer, bool(self.start))
