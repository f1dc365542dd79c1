"""A goal, checked against a model: which layouts meet it, and which of those some measure of damage prefers."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Self

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np

from regraft.errors import UserError
from regraft.exporters.runtimes import Target, check_teacher, require, runtime
from regraft.mixers.spec import MixerSpec
from regraft.perf.cost import Cost
from regraft.perf.devices import stated_device, weight_cost
from regraft.perf.goal import Goal
from regraft.selection.config import DEFAULT_CACHE, DEFAULT_SPEEDUP, MixerSurgery, SearchConfig, kind_of
from regraft.selection.menu import Grafts, HeadGrafts, Menu, Placements, full_reach
from regraft.selection.optimiser import Damage, Layout, Point, frontier
from regraft.surgery.blueprint import Blueprint

# Where weights outweigh the cache, no hybrid reaches the default speed-up. It then saves this share of what one can.
_FALLBACK_SAVING = 0.75
# A prompt leaves some of the context for its reply, and bounded caches weigh more then. A share must hold from here on.
_PROMPT_SHARE = 0.95


class SearchProblem:
    """Reads no weights, and refuses a goal that cannot be met."""

    def __init__(self, model: Blueprint, teacher: Blueprint, goal: Goal, config: SearchConfig) -> None:
        self.notes: list[str] = []
        self.config, self._asked = config, goal
        self.context = min(goal.context, model.architecture.context_limit)
        if self.context < goal.context and "context" in goal.model_fields_set:
            raise UserError(f"A context of {goal.context:,} tokens is past the model's limit of {self.context:,}.")
        self.teacher, self.goal, self._itemsize = teacher, goal, np.dtype(model.dtype).itemsize
        self._device = stated_device(goal)
        self.target: Target | None = None
        if goal.target is not None:
            check_teacher(teacher.architecture, teacher.folder, goal.target)
            self.target = runtime(goal.target)
        self.menu = self._menu(model, goal, config, full_reach(teacher.architecture, self.context))
        self.share = goal.cache
        """Of the teacher's KV cache, where that is what limits a layout, rather than its speed or its layers."""
        self.goal = self._reachable(goal, config).model_copy(update={"context": self.context})
        if goal.target is not None and not any(self.servable(self.evenly(name)) for name in self.menu.names):
            require(self.menu.architecture(self.evenly(self.menu.names[0])), goal.target)

    @cached_property
    def cost(self) -> Cost:
        """Made when it is first needed, since it may have to measure the machine."""
        goal = self.goal
        return Cost(
            self.teacher.architecture, self.context, goal.batch, self._itemsize, weight_cost(goal, self.teacher)
        )

    @cached_property
    def fastest(self) -> Layout:
        return self._cheapest(self.cost.of_mixer)

    @cached_property
    def smallest_share(self) -> float:
        smallest = self._cheapest(lambda spec: self._cache_bytes([spec]))
        return self._cache_bytes(self.menu.specs(smallest)) / self._cache_bytes(self.teacher.architecture.mixers)

    def rebound(self, model: Blueprint, config: SearchConfig) -> Self:
        """Return the problem for other weights, and for a `config` that differs only in its sizes.

        The menu is built again only if `model` has another architecture.
        """
        if model.architecture != self.menu.model.architecture:
            return type(self)(model, self.teacher, self._asked, config)
        other = copy.copy(self)
        other.config, other.notes, other.menu = config, list(self.notes), copy.copy(self.menu)
        other.menu.model = model
        return other

    def keeping(self, share: float) -> Self:
        """The same problem, with this share of the KV cache as its budget."""
        other = copy.copy(self)
        other.share = share
        vars(other).pop("budget", None)
        return other

    def servable(self, layout: Layout) -> bool:
        return self.target is None or self.target.holds(self.menu.architecture(layout))

    def speedup(self, layout: Layout) -> float:
        return self.cost.speedup(self.menu.architecture(layout))

    def price(self, spec: MixerSpec) -> int:
        """Of one unit's mixer, in what the goal limits."""
        if self.goal.layers is not None:
            return int(spec.reach >= self.menu.reach)
        return self.cost.of_mixer(spec) if self.share is None else self._cache_bytes([spec])

    @cached_property
    def budget(self) -> float:
        """What the prices may add up to, unless the goal is a number of layers."""
        if self.share is None and self.goal.speedup is not None:
            return self.cost.mixer_budget(self.menu.model.architecture, self.goal.speedup)
        return (self.share or 1) * self._cache_bytes(self.teacher.architecture.mixers)

    def meets(self, layout: Layout) -> bool:
        if self.goal.layers is not None:
            return self.menu.converted(layout) == self.goal.layers
        return sum(map(self.price, self.menu.specs(layout))) <= self.budget

    def in_order(self, name: str, layers: Sequence[int]) -> Layout:
        """`name` in as few of `layers`, from the first, as meet the goal."""
        return self._first_to_meet(self.menu.with_mixer(name, layers[:count]) for count in range(1, len(layers) + 1))

    def evenly(self, name: str) -> Layout:
        """`name` in as few layers as meet the goal, with the others evenly spaced among them."""
        layers = self.menu.open
        kept = [
            [layers[(turn + 1) * len(layers) // count - 1] for turn in range(count)]
            for count in reversed(range(len(layers)))
        ]
        return self._first_to_meet(self.menu.with_mixer(name, sorted(set(layers) - set(full))) for full in kept)

    def baseline(self, rivals: Iterable[Layout] = ()) -> Layout:
        """Evenly spaced layers, with the mixer that the `rivals` use most of those that keep no chosen tokens."""
        menu, used = self.menu, Counter(name for layout in rivals for name in layout)
        plain = [name for name in menu.names if not menu.mixers.get(name, {}).get("kept_tokens")] or menu.names
        layouts = {name: layout for name in plain if self.servable(layout := self.evenly(name))}
        return layouts[max(layouts, key=lambda name: (self.meets(layouts[name]), used[name]))]

    def mixes(self) -> list[list[str]]:
        """The largest sets of the menu's mixers that the target can hold together."""
        if self.target is None:
            return [self.menu.names]
        specs = {name: spec for options in self.menu.options for name, spec in options.items()}
        kinds = {name: kind_of({"type": specs[name].type}) for name in self.menu.names}
        sets = [[name for name in kinds if kinds[name] in mix] for mix in self.target.mixes]
        if self.target.one_window_size:
            sets = [[name] for names in sets for name in names]
        return [names for names in sets if names]

    def frontier(self, damage: Damage, reach: int = 0, names: Collection[str] | None = None) -> list[Point]:
        """The least damaging layouts from fastest to slowest, or by their number of full layers if that is the goal."""
        present = self.menu.present
        costs = [
            {
                name: self.price(spec)
                for name, spec in specs.items()
                if names is None or name in names or name == present[layer]
            }
            for layer, specs in enumerate(self.menu.options)
        ]
        return frontier(costs, damage, reach, every_cost=self.goal.layers is not None)

    def best(self, points: Sequence[Point], count: int = 1) -> list[Point]:
        """The least damaging points of a frontier that meet the goal."""
        if self.goal.layers is not None:
            return [point for point in points if self.meets(point.layout)][:count]
        return [point for point in reversed(points) if point.cost <= self.budget][:count]

    def _cache_bytes(self, specs: Iterable[MixerSpec]) -> int:
        return sum(spec.cache_bytes(round(_PROMPT_SHARE * self.context), self._itemsize) for spec in specs)

    def _cheapest(self, price: Callable[[MixerSpec], int]) -> Layout:
        return tuple(min(specs, key=lambda name: price(specs[name])) for specs in self.menu.options)

    def _first_to_meet(self, layouts: Iterable[Layout]) -> Layout:
        """Or the last, which comes nearest."""
        for layout in layouts:
            if self.meets(layout):
                break
        return layout

    def _menu(self, model: Blueprint, goal: Goal, config: SearchConfig, reach: float) -> Menu:
        if model.architecture.is_supernet:
            if config.method != "supernet":
                raise UserError(f"{model.location} is a supernet. Use --method supernet, or extract a placement first.")
            return Placements(model, reach)
        if config.method == "heads" and (goal.layers or goal.has_stock_target):
            flag = "--layers" if goal.layers else f"--target {goal.target}"
            raise UserError(f"The method heads chooses by KV head, so it cannot follow {flag}. Use the method auto.")
        mixers = self._servable_mixers(config.menu, goal)
        if config.method == "window" and kind_of(mixers[0]) != "window":
            raise UserError(f"The method window scores layers under a window, not under {kind_of(mixers[0])}.")
        # A window that holds the whole context, or as much as the teacher's own, saves nothing.
        seen = min(self.context, reach)
        useful = [
            mixer for mixer in mixers if int(mixer.get("window_size", 0)) + int(mixer.get("kept_tokens") or 0) < seen
        ]
        if not useful:
            raise UserError(f"A window of {mixers[0]['window_size']:,} saves nothing at {seen:,} tokens.")
        if goal.layers is not None:  # with no budget to keep it in check, the widest window would always win
            windows = [mixer for mixer in useful if kind_of(mixer) == "window"]
            useful = [mixer for mixer in useful if mixer not in windows[1:]]
        if config.method == "heads":
            return HeadGrafts(model, useful, reach, config.whole_layers)
        return Grafts(model, useful if config.method in ("auto", "supernet") else useful[:1], reach)

    def _servable_mixers(self, mixers: Sequence[MixerSurgery], goal: Goal) -> list[MixerSurgery]:
        if self.target is None:
            return list(mixers)
        kinds = set().union(*self.target.mixes)
        if not (allowed := [mixer for mixer in mixers if kind_of(mixer) in kinds]):
            raise UserError(
                f"{self.target.title} cannot run {kind_of(mixers[0])} layers. "
                f"Use --mixer {' or '.join(sorted(kinds))}, or another target than {goal.target}."
            )
        dropped = set() if self.target.sinks else {"sink_tokens"}
        return [{key: value for key, value in mixer.items() if key not in dropped} for mixer in allowed]

    def _reachable(self, goal: Goal, config: SearchConfig) -> Goal:
        menu = self.menu
        if goal.layers is not None:
            most = sum(any(spec.reach < menu.reach for spec in menu.options[layer].values()) for layer in menu.open)
            if goal.layers > most:
                raise UserError(
                    f"--layers is {goal.layers}, but this model has only {most} that can leave full attention."
                )
            return goal

        if goal.cache is not None and goal.cache < self.smallest_share:
            raise UserError(
                f"At {self.context:,} tokens, no hybrid with {self._offered()} would keep less than "
                f"{self.smallest_share:.3f} of the KV cache. Ask for more, or for a larger --context."
            )
        if goal.max_kl is not None:  # until the search has measured
            self.share = max(DEFAULT_CACHE, self.smallest_share)
        if self.share is not None:
            return goal
        goal = goal.model_copy(update={"speedup": self._reachable_speedup(goal), "weight_cost": self.cost.weight_cost})
        roomy = self.smallest_share < DEFAULT_CACHE < self.cost.share_for(goal.speedup or 1)
        if roomy and config.method == "heads" and self.goal.speedup is None:
            self.share = DEFAULT_CACHE
        return goal

    def _reachable_speedup(self, goal: Goal) -> float:
        ceiling, where = self.speedup(self.fastest), self._device.description if self._device else "this machine"
        limit = (
            f"At batch {goal.batch} and {self.context:,} tokens on {where}, no hybrid with {self._offered()} "
            f"would decode more than {ceiling:.2f} times as fast"
        )
        if (goal.speedup or 1) >= ceiling:
            raise UserError(f"{limit}. Ask for less, for a larger --batch or --context, or for another --device.")
        if goal.speedup is not None or ceiling >= DEFAULT_SPEEDUP * 1.1:
            return goal.speedup or DEFAULT_SPEEDUP
        modest = 1 / (1 - _FALLBACK_SAVING * (1 - 1 / ceiling))
        self.notes.append(f"{limit}, so the aim is {modest:.2f} times rather than {DEFAULT_SPEEDUP}.")
        return modest

    def _offered(self) -> str:
        """The menu in words, or only its smallest mixers if it is long."""
        names, smallest = self.menu.names, self._cheapest(lambda spec: self._cache_bytes([spec]))
        return " or ".join(name for name in names if name in smallest or len(names) <= 6)
