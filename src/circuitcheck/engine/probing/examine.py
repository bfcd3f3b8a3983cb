"""Finding a model's anatomy by experiment. A hook's name is trusted only as far as its activations bear it out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from circuitcheck.core.errors import ModelError
from circuitcheck.core.parts import HEAD_INPUTS
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.hooked.bridge import STATE, Bridge, Reached
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.probing.agreement import TOLERANCE
from circuitcheck.engine.tensors import distance, matches, widened
from circuitcheck.engine.weights import Linear, Norm, Reader, Unembedding, Writer
from circuitcheck.prompts.tokens import Tokens

_LOOKS_AHEAD = 0.1
_CAP_NAMES = ("final_logit_softcapping", "logits_soft_cap")
# For each kind of writer: its sublayer, its projection, the norm that may follow it, and the point after both.
_WRITERS = {"z": ("attn", "o", "ln1_post", "hook_attn_out"), "neuron": ("mlp", "out", "ln2_post", "hook_mlp_out")}
_KINDS = {"attn": ("z", "pattern", *HEAD_INPUTS), "mlp": ("mlp", "neuron")}


def examine(bridge: Bridge, probe: Tokens, name: str, precision: str) -> Anatomy:
    try:
        found = _Examination(bridge, probe)
    except (RuntimeError, AttributeError, TypeError) as error:
        raise ModelError(f"TransformerLens cannot run {name}: {error}") from None
    if not found.logits.isfinite().all():
        raise ModelError(f"{name} overflows in {precision}: its activations are not finite; use more precision")
    if distance(*found.logits[:, :-1]) > min(TOLERANCE[precision], _LOOKS_AHEAD):
        raise ModelError(f"{name} is not a causal decoder: its tokens see those that follow them")
    if (unembedding := found.unembedding()) is None:
        raise ModelError(f"{name} cannot be run exactly: its logits are no scaled or capped projection of one state")

    layers, widths = range(len(bridge.blocks)), found.widths()
    absent = {
        (kind, layer)
        for sublayer, kinds in _KINDS.items()
        for layer in layers
        for kind in kinds
        if sublayer not in bridge.blocks[layer].submodules
    }
    readers = {site: reader for site in widths if site[0] in HEAD_INPUTS and (reader := found.reader(site))}
    writers = {site: writer for site in widths if site[0] in _WRITERS and (writer := found.writer(site))}
    final_norm = found.final_norm()
    return Anatomy(
        family=getattr(found.config, "model_type", "native"),
        n_layers=len(layers),
        n_heads=found.n_heads,
        unembedding=unembedding,
        widths=widths,
        absent=absent,
        groups={site[1]: found.group(site) for site in widths if site[0] in ("k", "v")},
        readers=readers,
        writers=writers,
        joined={*readers, *writers},
        final_norm=final_norm,
        adds_up=final_norm is not None,
        is_capped=bool(unembedding.cap),
        patterns_act=any(map(found.pattern_acts, sorted(site for site in widths if site[0] == "pattern")[:1])),
        plain_attention={
            layer for layer in layers if {("v", layer), ("pattern", layer)} <= widths.keys() and found.is_plain(layer)
        },
    )


class _Examination:
    """One pass over the probe, and over the probe with another last token."""

    def __init__(self, bridge: Bridge, probe: Tokens) -> None:
        self._bridge, self._blocks = bridge, bridge.blocks
        self._batch = [probe, (*probe[:-1], next(token for token in probe if token != probe[-1]))]
        self._device = bridge.model.unembed.original_component.weight.device
        self.n_heads: int = bridge.model.cfg.n_heads or 0
        config: Any = getattr(bridge.model.original_model, "config", None)
        self.config = config.get_text_config() if hasattr(config, "get_text_config") else None

        fired: dict[str, list[Tensor]] = defaultdict(list)

        def watch(name: str, activation: Tensor, hook: Any) -> None:
            fired[name].append(activation.to(self._device, copy=True))

        names = {STATE, *(name for layer in range(len(self._blocks)) for name in self._points_of(layer))}
        logits = bridge.run(self._batch, [(name, partial(watch, name)) for name in names & bridge.points.keys()])
        assert logits is not None
        self.logits = logits.to(self._device)
        self._seen = {name: values[0] for name, values in fired.items() if len(values) == 1}

    def at(self, site: Site) -> Tensor:
        return self._seen[self._bridge.point(site)]

    def group(self, site: Site) -> int:
        """How many heads share each query, key or value."""
        return self.n_heads // self.at(site).shape[2]

    def unembedding(self) -> Unembedding | None:
        projection = Linear.of(self._bridge.model.unembed)
        if projection is None or STATE not in self._seen:
            return None
        plain, states = Unembedding(projection.weight, projection.bias), self._seen[STATE][0, -1:]
        caps = [cap for name in _CAP_NAMES if (cap := getattr(self.config, name, None))]
        products, logits = plain.logits(states), self.logits[0, -1:]
        forms = [*(replace(plain, cap=cap) for cap in caps), plain, replace(plain, scale=_ratio(logits, products))]
        return next((form for form in forms if matches(form.finish(products).to(logits), logits.to(states))), None)

    def widths(self) -> dict[Site, int]:
        count = len(self._blocks)
        found = {("state", count): self._seen[STATE].shape[-1]}
        for site in [(kind, layer) for layer in range(count) for kind in ("resid", "mlp", "neuron", "z")]:
            if width := self._width(site):
                found[site] = width
        if count and (width := self._width(("resid", count))):
            found["resid", count] = found["input", 0] = width
        heads = [layer for layer in range(count) if ("z", layer) in found]
        shape = (2, self.n_heads, *[len(self._batch[0])] * 2)
        for layer in heads:
            pattern = self._seen.get(self._bridge.point(("pattern", layer)))
            if pattern is not None and pattern.shape == shape:
                found["pattern", layer] = self.n_heads
            elif pattern is not None:  # This layer has another number of heads.
                del found["z", layer]
        for kind in HEAD_INPUTS:
            sites = {(kind, layer): self._width((kind, layer)) or 0 for layer in heads if ("z", layer) in found}
            # A layer without keys or values of its own uses another's, so there an edit would reach it too.
            if sites and all(sites.values()) and self._acts_alone(min(sites)):
                found |= sites
        return found

    def reader(self, site: Site) -> Reader | None:
        block, resid = self._blocks[site[1]], self._seen.get(self._bridge.point(("resid", site[1])))
        projection = Linear.of(block.attn.submodules.get(site[0]))
        if projection is None or resid is None or projection.weight.shape[1] != resid.shape[-1]:
            return None
        forms = [Reader(norm, projection) for norm in (Norm.of(block.submodules.get("ln1"), resid), None)]
        return next((form for form in forms if matches(form(resid), self.at(site).flatten(2))), None)

    def writer(self, site: Site) -> Writer | None:
        (*_, norm, point), block = _WRITERS[site[0]], self._blocks[site[1]]
        projection, written = self._projection(site), self._seen.get(f"blocks.{site[1]}.{point}")
        if projection is None or written is None:
            return None
        plain, x = Writer(projection, Norm.of(block.submodules.get(norm), written)), self.at(site).flatten(2)
        forms = [plain, replace(plain, scale=_ratio(written, plain(x)))]
        return next((form for form in forms if matches(form(x), written)), None)

    def final_norm(self) -> Norm | None:
        """The norm, if each layer adds its sublayers' outputs to one stream, and only the norm follows."""
        resid = self._seen.get("blocks.0.hook_in")
        for layer in range(len(self._blocks)):
            entering, leaving = (self._seen.get(f"blocks.{layer}.{point}") for point in ("hook_in", "hook_out"))
            written = [self._seen[name] for name in self._outputs_of(layer) if name in self._seen]
            if (
                resid is None
                or entering is None
                or leaving is None
                or {each.shape for each in written} != {resid.shape}
            ):
                return None
            if not (matches(entering, resid) and matches(sum(written, entering), leaving)):
                return None
            resid = leaving
        norm = None if resid is None else Norm.of(getattr(self._bridge.model, "ln_final", None), resid)
        return norm if norm and resid is not None and matches(norm(resid), self._seen[STATE]) else None

    def pattern_acts(self, site: Site) -> bool:
        return not self._outputs_with(site, lambda pattern, hook: pattern * 0).any()

    def is_plain(self, layer: int) -> bool:
        pattern, values, z = (self.at((kind, layer)) for kind in ("pattern", "v", "z"))
        values = values.repeat_interleave(self.n_heads // values.shape[2], 2)
        return matches((pattern.to(values) @ values.transpose(1, 2)).transpose(1, 2).flatten(2), z.flatten(2))

    def _width(self, site: Site) -> int | None:
        kind, activation = site[0], self._seen.get(self._bridge.point(site))
        if activation is None or activation.shape[:2] != (2, len(self._batch[0])):
            return None
        if kind in HEAD_INPUTS:
            heads = activation.shape[2] if activation.ndim == 4 else 0
            fits = heads == self.n_heads or (kind != "q" and heads and self.n_heads % heads == 0)
            return self.n_heads * activation.shape[3] if fits else None
        width = activation[0, 0].numel()
        if kind in _WRITERS:
            projection = self._projection(site)
            fits = projection is not None and projection.weight.shape[1] == width
            return width if fits and (kind == "neuron" or width % self.n_heads == 0) else None
        return width if activation.ndim == 3 else None

    def _acts_alone(self, site: Site) -> bool:
        """Whether a change to the first head's query, key or value reaches the heads that use it, and no others."""

        def disturb(activation: Tensor, hook: Any) -> Tensor:
            noise = torch.randn(activation[:, :, 0].shape, generator=torch.Generator().manual_seed(0))
            return torch.cat([10 * activation.abs().max() * noise.to(activation)[:, :, None], activation[:, :, 1:]], 2)

        groups, outputs = self.n_heads // self.group(site), (self.at(("z", site[1])), self._outputs_with(site, disturb))
        before, after = (each.flatten(2).unflatten(2, (groups, -1)) for each in outputs)
        others_stay = groups == 1 or matches(after[:, :, 1:], before[:, :, 1:])
        return others_stay and not torch.equal(after[:, :, 0], before[:, :, 0])

    def _outputs_with(self, site: Site, disturb: Callable[..., Tensor]) -> Tensor:
        """Of that layer's heads."""
        outputs = []

        def stop(z: Tensor, hook: Any) -> None:
            outputs.append(z.to(self._device))
            raise Reached

        self._bridge.run(self._batch, [(self._bridge.point(site), disturb), (self._bridge.point(("z", site[1])), stop)])
        return outputs[0]

    def _projection(self, site: Site) -> Linear | None:
        sublayer, output, *_ = _WRITERS[site[0]]
        return Linear.of(self._blocks[site[1]].submodules[sublayer].submodules.get(output))

    def _outputs_of(self, layer: int) -> list[str]:
        """Of attention, the MLP, and any other mixer, such as a state-space layer."""
        others = [name for name in self._blocks[layer].submodules if name not in _KINDS and not name.startswith("ln")]
        points = ["hook_attn_out", "hook_mlp_out", *(f"{name}.hook_out" for name in others if "norm" not in name)]
        return [f"blocks.{layer}.{point}" for point in points]

    def _points_of(self, layer: int) -> Iterator[str]:
        yield from (self._bridge.point((kind, layer)) for kind in ("resid", *_KINDS["attn"], *_KINDS["mlp"]))
        yield from (f"blocks.{layer}.hook_out", *self._outputs_of(layer))


def _ratio(found: Tensor, plain: Tensor) -> float:
    """The constant that comes closest to turning `plain` into `found`."""
    found, plain = widened(found).flatten(), widened(plain).flatten()
    return float(found.to(plain) @ plain / (plain @ plain))
