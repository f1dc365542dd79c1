"""The mixers that each layer may have. A layout names one for every layer, or for every KV head."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from regraft.errors import UserError
from regraft.mixers.attention.donor import narrowed
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges, parse_ranges
from regraft.selection.config import MixerSurgery
from regraft.selection.optimiser import Layout
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.placement import per_layer

_LONG_WINDOW = 4096


def full_reach(teacher: Architecture, context: int) -> float:
    """A teacher's long windows stand for full attention, and so do its widest if it has nothing longer."""
    sizes = [mixer.main.reach for mixer in teacher.mixers if mixer.main.reach]
    return min((size for size in sizes if size >= min(context, _LONG_WINDOW)), default=max(sizes, default=math.inf))


class Menu:
    """`options[unit]` has the specs by name. A unit is a layer, unless `layers` gives the layer of each.

    `present` is the layout that the model has now.
    Attention counts as full if it looks back `reach` tokens or more.
    """

    def __init__(
        self,
        model: Blueprint,
        options: Sequence[dict[str, MixerSpec]],
        present: Layout,
        reach: float,
        layers: Sequence[int] = (),
    ) -> None:
        self.model, self.options, self.present, self.reach = model, options, present, reach
        self._layers = layers or range(len(options))
        self.open = sorted({layer for layer, specs in zip(self._layers, options, strict=True) if len(specs) > 1})
        offered = (name for specs, now in zip(options, present, strict=True) for name in specs if name != now)
        self.names = list(dict.fromkeys(offered))
        self.mixers: dict[str, MixerSurgery] = {}
        """How each of `names` is made, unless the model has it already."""

    def units_of(self, layer: int) -> range:
        return range(bisect_left(self._layers, layer), bisect_right(self._layers, layer))

    def specs(self, layout: Layout) -> list[MixerSpec]:
        return [specs[name] for specs, name in zip(self.options, layout, strict=True)]

    def architecture(self, layout: Layout) -> Architecture:
        return self.model.architecture.with_mixers(self.specs(layout))

    def converted(self, layout: Layout) -> int:
        """How many of the open layers are without full attention."""
        specs = self.specs(layout)
        return sum(all(specs[unit].reach < self.reach for unit in self.units_of(layer)) for layer in self.open)

    def changed_layers(self, layout: Layout) -> list[int]:
        return [
            layer for layer in self.open if any(layout[unit] != self.present[unit] for unit in self.units_of(layer))
        ]

    def with_mixer(self, name: str, layers: Sequence[int]) -> Layout:
        """The present layout, with `name` in those of `layers` that offer it."""
        units = zip(self._layers, self.options, self.present, strict=True)
        return tuple(name if layer in layers and name in specs else now for layer, specs, now in units)

    def surgery(self, layout: Layout) -> dict[str, Any]:
        raise NotImplementedError

    def layout_of(self, surgery: Mapping[str, Any]) -> Layout:
        """Invert `surgery`. A unit whose new mixer is not on the menu counts as unchanged."""
        if "extract" in surgery:
            return tuple(surgery["extract"])
        layout, depth = list(self.present), self.model.architecture.decoder.num_blocks
        for layers, block in surgery["decoder"]["layers"].items():
            for units in map(self.units_of, parse_ranges(layers, depth)):
                groups = block["mixer"].get("kv_heads") or {format_ranges(range(len(units))): block["mixer"]}
                for (heads, mixer), (name, offered) in product(groups.items(), self.mixers.items()):
                    if mixer == offered:
                        for head in parse_ranges(heads, len(units)):
                            layout[units[head]] = name
        return tuple(layout)


class Grafts(Menu):
    """Each layer of full attention may keep it, or have one of `mixers` made from its weights."""

    def __init__(self, model: Blueprint, mixers: Sequence[MixerSurgery], reach: float) -> None:
        specs = model.architecture.mixers
        full = [spec.reach >= reach for spec in specs]
        named, options = _graft_each(model, specs, mixers, lambda mixer: [mixer if each else None for each in full])
        super().__init__(model, options, tuple(spec.label for spec in specs), reach)
        self.mixers = named

    def surgery(self, layout: Layout) -> dict[str, Any]:
        pairs = zip(layout, self.present, strict=True)
        return per_layer([None if name == now else self.mixers[name] for name, now in pairs])


class HeadGrafts(Menu):
    """The same for each KV head. A layer whose heads cannot or should not be separated is one unit."""

    def __init__(self, model: Blueprint, mixers: Sequence[MixerSurgery], reach: float, whole_layers: bool) -> None:
        specs = model.architecture.mixers
        counts, present = [1] * len(specs), list(specs)
        full = [isinstance(spec, AttentionSpec) and spec.reach >= reach for spec in specs]
        for layer, spec in enumerate(specs):
            if full[layer] and isinstance(spec, AttentionSpec) and not (whole_layers or spec.norms_across_heads):
                counts[layer], present[layer] = spec.head_groups, narrowed(spec, 1)

        def first_units(mixer: MixerSurgery) -> list[MixerSurgery | None]:
            return [_by_head({0: mixer}, count) if each else None for each, count in zip(full, counts, strict=True)]

        named, options = _graft_each(model, present, mixers, first_units)
        for name, mixer in named.items():
            _require_divisible(model, name, mixer, counts, options)
        layers = [layer for layer, count in enumerate(counts) for _ in range(count)]
        layout = tuple(present[layer].label for layer in layers)
        super().__init__(model, [options[layer] for layer in layers], layout, reach, layers)
        self.mixers = named

    def architecture(self, layout: Layout) -> Architecture:
        return self.model.apply(self.surgery(layout)).architecture

    def surgery(self, layout: Layout) -> dict[str, Any]:
        layers = []
        for units in map(self.units_of, range(self.model.architecture.decoder.num_blocks)):
            changed = {
                head: self.mixers[layout[unit]] for head, unit in enumerate(units) if layout[unit] != self.present[unit]
            }
            layers.append(_by_head(changed, len(units)) if changed else None)
        return per_layer(layers)


def _graft_each(
    model: Blueprint,
    present: Sequence[MixerSpec],
    mixers: Sequence[MixerSurgery],
    spread: Callable[[MixerSurgery], list[MixerSurgery | None]],
) -> tuple[dict[str, MixerSurgery], list[dict[str, MixerSpec]]]:
    """The mixers by name, and each layer's options: the first group of what `spread` makes of it, if anything."""
    named, options = dict[str, MixerSurgery](), [{spec.label: spec} for spec in present]
    for mixer in mixers:
        surgeries = spread(mixer)
        if not (layers := [layer for layer, surgery in enumerate(surgeries) if surgery]):
            raise UserError(
                f"{model.location} has no layer of full attention. To change its mixers, use `regraft convert`."
            )
        grafted = model.apply(per_layer(surgeries)).architecture.mixers
        if len(grafted[layers[0]].choices) > 1 or not (example := grafted[layers[0]].members[0]).bounded:
            raise UserError(f"A search cannot offer the mixer {mixer}. Give a window_size, or a recurrent type.")
        name = example.label if example.label not in named else f"{example.label} #{len(named) + 1}"
        named[name] = mixer
        for layer in layers:
            options[layer][name] = grafted[layer] if surgeries[layer] == mixer else grafted[layer].members[0]
    return named, options


def _require_divisible(
    model: Blueprint, name: str, mixer: MixerSurgery, counts: Sequence[int], options: Sequence[dict[str, MixerSpec]]
) -> None:
    """A recurrent mixer is fitted to a whole layer once, and each KV head's is cut from that."""
    layer = max(range(len(counts)), key=counts.__getitem__)
    if counts[layer] == 1 or (one := options[layer][name]).reach:
        return
    with suppress(UserError):
        whole = model.apply(per_layer([mixer if index == layer else None for index in range(len(counts))]))
        if whole.architecture.mixers[layer].split(counts[layer]) == one:
            return
    raise UserError(
        f"The mixer {mixer} cannot be divided among a layer's {counts[layer]} KV heads. "
        "Leave out its sizes, or set whole_layers."
    )


def _by_head(mixers: Mapping[int, MixerSurgery], kv_heads: int) -> MixerSurgery:
    """The surgery of a layer in which these KV heads change. Those that change alike are one group."""
    groups = {
        format_ranges(head for head, other in mixers.items() if other == mixer): dict(mixer)
        for mixer in mixers.values()
    }
    if len(groups) == 1 and len(mixers) == kv_heads:
        return mixers[0]
    return {"type": "per_head", "kv_heads": groups}


class Placements(Menu):
    """A supernet's own mixers."""

    def __init__(self, model: Blueprint, reach: float) -> None:
        specs = model.architecture.mixers
        super().__init__(model, [dict(spec.choices) for spec in specs], tuple(model.architecture.main_placement), reach)

    def surgery(self, layout: Layout) -> dict[str, Any]:
        return {"extract": self.model.architecture.placement(layout)}
