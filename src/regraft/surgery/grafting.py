"""The weights half of a surgery: an expression for each tensor of a changed block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regraft.mixers.attention.donor import Donor
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.initialiser import Initialiser, filled
from regraft.plan.weight import Shape, Weight
from regraft.schema import Invalid, under
from regraft.surgery.blocks import Block, prefixed, within
from regraft.surgery.changes import BlockChange, Change, no_transfer
from regraft.surgery.heads import OUTPUT_BIAS, slice_of

Weights = Mapping[str, Weight]


def same_shape(name: str, weight: Weight, shape: Shape, fix: str) -> Weight:
    if weight.shape != shape:
        raise Invalid(f"{name} would have shape {list(shape)}, but the source's is {list(weight.shape)}. {fix}")
    return weight


@dataclass(frozen=True)
class Grafter:
    hidden: int
    dtype: str
    seed: int

    def block(self, layer: int, change: BlockChange, source: Block, weights: Weights) -> dict[str, Weight]:
        """Return the tensors of layer `layer`. `weights` are the source layer's, by their names within it."""
        home = f"model.decoder.blocks.{layer}."
        result: dict[str, Weight] = {}
        changes: dict[str, Change[Any]] = {"norms": change.normalization, "mlps": change.mlp}
        parts = {f"{name}.": changes[group] for name, (group, _) in change.block.modules.items() if group in changes}
        for prefix, part in parts.items():
            new = self._initialiser(part, home + prefix)
            with under(*part.path):
                made = new.defaults() if part.init == "random" else _carried(within(prefix, weights), new)
            result |= prefixed(home + prefix, made)
        for name, choice in change.choices.items():
            # A supernet's mixer starts from the source's mixer of the same name, or else from its main mixer.
            namesake = name in source.mixer.choices and choice.config is not change.mixer
            origin = name if namesake else source.mixer.main_name
            donated = within(f"mixer.{source.mixer.prefix(origin)}", weights)
            prefix = f"{home}mixer.{change.mixer.prefix(name)}"
            graft = self._groups if choice.groups else self._mixer
            result |= prefixed(prefix, graft(layer, choice, source.mixer.choices[origin], donated, prefix))
        return result

    def _groups(
        self, layer: int, change: Change[MixerSpec], source: MixerSpec, weights: Weights, prefix: str
    ) -> Weights:
        """Each group of KV heads starts from its slice of the source."""
        assert isinstance(change.config, PerHeadSpec)
        result: dict[str, Weight] = {}
        for index, (group, own) in enumerate(zip(change.config.groups, change.groups, strict=True)):
            with under(*own.path):
                origin, donated = (source, {}) if own.init == "random" else slice_of(source, weights, group.kv_heads)
            # The groups' outputs add up, so only the first to take the source's output bias may have it.
            bias = donated.get(OUTPUT_BIAS)
            if bias and bias in result.values():
                donated[OUTPUT_BIAS] = filled(bias.shape, bias.dtype, 0)
            name = change.config.group_prefix(index)
            result |= prefixed(name, self._mixer(layer, own, origin, donated, prefix + name))
        return result

    def _mixer(
        self, layer: int, change: Change[MixerSpec], source: MixerSpec, weights: Weights, prefix: str
    ) -> Weights:
        spec, new = change.config, self._initialiser(change, prefix)
        with under(*change.path):
            fresh = spec.random_weights(new)
            if change.init == "random":
                return fresh
            if type(source) is type(spec):
                optional = {name: weight for name, weight in fresh.items() if name in spec.optional_weights}
                return _carried({**optional, **weights}, new)
            if not isinstance(source, AttentionSpec):
                raise no_transfer(f"{source.type} in layer {layer}", spec.type)
            return fresh | spec.transferred_weights(Donor(source, weights), new)

    def _initialiser(self, change: Change[Any], prefix: str) -> Initialiser:
        shapes = change.config.shapes(self.hidden)
        return Initialiser(shapes, prefix, self.dtype, self.seed, apriel2=change.init == "apriel2")


def _carried(weights: Weights, new: Initialiser) -> dict[str, Weight]:
    """Return the source's own tensors. A bias that it lacks starts at 0, and a norm at 1."""
    fix = "Keep the source's sizes, or add 'init: random'."
    result = {}
    for name, shape in new.shapes.items():
        if name in weights:
            result[name] = same_shape(name, weights[name], shape, fix)
        elif len(shape) == 1:
            result[name] = new.defaults()[name]
        else:
            raise Invalid(f"the source has no {name}. Add 'init: random'.")
    return result
