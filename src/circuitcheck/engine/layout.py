"""Which parts a model has, and which questions have no meaning on it. None of this needs its weights."""

from dataclasses import dataclass

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.parts import HEAD_INPUTS, Part
from circuitcheck.engine.jobs import Site

_NOUNS = {"z": "attention heads", "mlp": "MLP", "neuron": "neurons", "pattern": "attention pattern"}
_NOUNS |= {"q": "queries", "k": "keys", "v": "values", "resid": "residual stream"}
_WHY_NOT = {
    "z": "are not one fixed set that feeds an output projection",
    "mlp": "has no output that can be replaced",
    "neuron": "are not one dense layer, as in a mixture of experts",
    "pattern": "is not exposed",
    "resid": "is not one vector for each token",
} | dict.fromkeys(HEAD_INPUTS, "are shared, gated or normalised across heads, so one head's cannot be changed alone")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Found by experiment when the model is loaded."""

    family: str
    n_layers: int
    n_heads: int
    widths: dict[Site, int]
    """Of each activation that can be read and replaced. Keys and values count once for each query head."""
    absent: set[Site]
    """Sites of layers that have no attention, or no MLP, at all."""
    joined: set[Site]
    """Sites that a projection and a norm join to the residual stream."""
    adds_up: bool
    """Whether the unembedding reads the normalised sum of what the layers wrote."""
    is_capped: bool
    """Whether the logits have a soft cap."""
    plain_attention: set[int]
    """Layers in which a head's output is its pattern times its values, with no gate."""
    patterns_act: bool
    """Whether a hook on an attention pattern changes the heads' outputs. In some families it only shows it."""
    unfolded: str | None = None
    """Why the value biases could not be folded, if that was asked for."""

    def units(self, site: Site) -> int:
        return self.widths[site] if site[0] == "neuron" else 1 if site[0] in ("mlp", "resid") else self.n_heads

    def layers(self, kind: str) -> list[int]:
        return [layer for layer in range(self.n_layers) if (kind, layer) in self.widths]

    def parts(self, kind: str, what: str) -> list[Part]:
        """All of a kind, for the measurement `what`. Leaving any out would be an approximation."""
        layers = [layer for layer in range(self.n_layers) if (kind, layer) not in self.absent]
        if not layers:
            raise self._refusal(what, f"none of its layers exposes any {_NOUNS[kind]}")
        for layer in layers:
            self.require((kind, layer), what)
        if len({self.units((kind, layer)) for layer in layers}) > 1:
            raise self._refusal(what, f"its layers have different numbers of {_NOUNS[kind]}")
        return [Part(layer, kind, unit) for layer in layers for unit in range(self.units((kind, layer)))]

    def check(self, part: Part) -> None:
        if part.layer >= self.n_layers + (part.kind == "resid"):
            raise CircuitcheckError(f"{part} does not exist: this model has layers 0 to {self.n_layers - 1}")
        self.require((part.kind, part.layer), str(part))
        if part.unit >= (units := self.units((part.kind, part.layer))):
            what = "neurons" if part.kind == "neuron" else "heads"
            raise CircuitcheckError(f"{part} does not exist: each layer has {what} 0 to {units - 1}")

    def expanded(self, part: Part) -> list[Part]:
        """The plain parts that an edit of this one changes."""
        parts = [Part(part.layer, "z", head) for head in range(self.n_heads)] if part.kind == "attn" else [Part(*part)]
        self.check(parts[0])
        if part.kind == "pattern" and not self.patterns_act:
            self.require_values(part._replace(kind="z"), f"patching {part}")
        return parts

    def require(self, site: Site, what: str) -> None:
        kind, layer = site
        if site in self.absent:
            raise self._refusal(what, f"layer {layer} exposes no {_NOUNS[kind]}")
        if site not in self.widths:
            raise self._refusal(what, f"the {_NOUNS[kind]} of layer {layer} {_WHY_NOT[kind]}")

    def require_path(self, part: Part, what: str) -> None:
        """For following what a part writes to the residual stream, or reads from it."""
        site = (part.kind, part.layer)
        if not self.adds_up:
            raise self._refusal(what, "its final state is not the normalised sum of what its layers write")
        if part.kind not in ("mlp", "resid") and site not in self.joined:
            raise self._refusal(what, f"{part} is not joined to the residual stream by a projection and a norm")

    def require_values(self, head: Part, what: str) -> None:
        """For splitting a head's output by the tokens that it came from."""
        if head.layer not in self.plain_attention:
            raise self._refusal(what, f"the output of {head} is not its attention pattern times its values")

    def require_zero_point(self, what: str) -> None:
        """For whatever depends on how value biases are counted."""
        if self.unfolded:
            raise self._refusal(
                f"{what} with folded value biases", f"{self.unfolded}. Load it with value_biases='raw' instead"
            )

    def _refusal(self, what: str, why: str) -> CircuitcheckError:
        return CircuitcheckError(f"{what} has no meaning on this {self.family} model: {why}")
