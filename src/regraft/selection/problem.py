"""A goal, checked against a model: the menu that suits it, a price for each option, and a budget."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from regraft.errors import UserError
from regraft.exporters.runtimes import Target, check_teacher, require, runtime
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.perf.cost import Cost
from regraft.perf.devices import is_cpu, stated_device, weight_cost
from regraft.perf.goal import Goal
from regraft.selection.cache_menu import CacheMenu
from regraft.selection.config import MixerSurgery, SearchConfig, has_scorer, is_recurrent, kind_of, needs_fit
from regraft.selection.menu import Layout, Menu, full_reach
from regraft.selection.mixed_menu import MixedMenu
from regraft.selection.offers import suited_to_target, worth_offering
from regraft.selection.result import Score
from regraft.selection.solver import DamageTable, solve
from regraft.surgery.blueprint import Blueprint

# With no aim, the hybrid is the smallest that stays within these KLs. docs/results.md has the answers kept.
QUALITY_FLOOR = Score(kl=0.01, recall_kl=0.01)
# A prompt leaves some of the context for its reply, and bounded caches weigh more then. A share must hold from here on.
_PROMPT_SHARE = 0.95
# Of their own bytes, what the heads beside recurrent ones get over the least cache. They are those that need attention.
_BESIDE_RECURRENT = 0.2
_FINALISTS = 3  # from one table
FRONTIER_LAYOUTS = 3  # measured, where a method has no estimate of the KL
USUAL_TRIALS = 3  # that it takes to find the share, under an open goal
MOST_TASK_TRIALS = 5  # under --keep, where each reads all of the documents that choose


class SearchProblem:
    """Reads no weights, and refuses a goal that cannot be met.

    Under an open goal, one step of several may convert layers until `most_layers` are, counting those of earlier steps.
    """

    def __init__(
        self, model: Blueprint, teacher: Blueprint, goal: Goal, config: SearchConfig, most_layers: int | None = None
    ) -> None:
        self.teacher, self.goal, self._asked, self.most_layers = teacher, goal, goal, most_layers
        self.bound: Score | None = None
        """The most that held-out texts may measure, if the search is for the smallest share that stays within it."""
        if goal.is_open and goal.keep is None:
            self.bound = QUALITY_FLOOR if goal.max_kl is None else Score(kl=goal.max_kl, recall_kl=math.inf)
        self.config = self._suited(config)
        self.context = min(goal.context, model.architecture.context_limit)
        if self.context < goal.context and "context" in goal.model_fields_set:
            raise UserError(f"A context of {goal.context:,} tokens is past the model's limit of {self.context:,}.")
        if model.architecture.is_supernet and not config.record.takes_supernets:
            raise UserError(f"{model.location} is a supernet. Use --method supernet, or extract a placement first.")
        self._itemsize, self._device = model.itemsize, stated_device(goal)
        self.target: Target | None = None
        if goal.target is not None:
            check_teacher(teacher.architecture, teacher.folder, goal.target)
            self.target = runtime(goal.target)

        self._full_reach = full_reach(teacher.architecture, self.context)
        shaping = goal if most_layers is None else goal.model_copy(update={"layers": most_layers})
        self._by_head = config.record.by_head and shaping.layers is None and not goal.has_stock_target
        self.mixers = [] if model.architecture.is_supernet else suited_to_target(config, shaping, model)
        # Sink logits are fitted into the biases of a whole layer.
        self.whole_layers = not self._by_head or config.whole_layers or self.fits_sink_logits
        offered = worth_offering(self.mixers, config, shaping, min(self.context, self._full_reach))
        self.menu = self._menu(model, offered)
        self._price_tables: dict[bool, np.ndarray] = {}

        self.goal = self._reachable(goal).model_copy(update={"context": self.context})
        self.share = goal.cache
        """The share of the teacher's KV cache that is the budget. None if speed or a count of layers is."""
        if goal.is_open:  # a guess, until the search has measured
            self.share = min(max(self.menu.usual_share, self.smallest_share), self.largest_share)
        elif goal.recurrent is not None and goal.cache is None:
            self.share = self.smallest_share + _BESIDE_RECURRENT * (1 - goal.recurrent)
        if goal.target is not None and not any(self.servable(self.evenly(name)) for name in self.menu.stand_ins):
            require(self.menu.architecture(self.evenly(self.menu.names[0])), goal.target)

    def rebound(self, model: Blueprint, config: SearchConfig) -> Self:
        """Return the problem for other weights, and for a `config` that differs only in its sizes.

        The menu is built again only if `model` has another architecture.
        """
        if model.architecture != self.menu.model.architecture:
            return type(self)(model, self.teacher, self._asked, config, self.most_layers)
        other = copy.copy(self)
        other.config, other.menu = self._suited(config), copy.copy(self.menu)
        other.menu.model = model
        return other

    def keeping(self, share: float) -> Self:
        """Return the same problem, with this share of the KV cache as its budget."""
        other = copy.copy(self)
        other.share = share
        vars(other).pop("budget", None)
        return other

    # What the search will take, for a recipe's budget and for the forecast

    @property
    def fits_sink_logits(self) -> bool:
        return any(mixer.get("sink_logit") for mixer in self.mixers)

    @property
    def fit_tokens(self) -> int:
        """The tokens that all the mixers' fits and alignments read."""
        # A search by head fits a mixer to the whole layer, and then solves its output again for each KV head.
        each = (2 if self._by_head else 1) * self.config.fit_tokens + self.config.alignment
        return each * sum(map(needs_fit, self.mixers))

    @property
    def scorer_tokens(self) -> int:
        return self.config.scorer_budget if any(map(has_scorer, self.mixers)) else 0

    @property
    def gate_tokens(self) -> int:
        if not any(map(is_recurrent, self.mixers)):
            return 0
        config = self.config
        return config.gate_budget + config.gate_probes * min(config.scoring_rows.length, self.context)

    @property
    def trial_tokens(self) -> int:
        return self.config.record.trial_tokens(self.config, len(self.menu.open))

    @property
    def trained_tokens(self) -> int:
        return self.fit_tokens + self.scorer_tokens + self.trial_tokens

    @property
    def reads_data(self) -> bool:
        """Whether it reads plain rows, which the teacher must write if the user brings none."""
        rows = self.config.scoring_rows.texts + self.config.checking_rows.texts
        return bool(rows or self.fit_tokens or self.trial_tokens)

    @property
    def scoring_passes(self) -> float:
        """The work of filling the damage table, in forward passes over `config.scoring_rows`."""
        return self.config.record.passes(self.config, len(self.menu.open))

    @property
    def measured_layouts(self) -> int:
        """About how many hybrids are run over `config.checking_rows`."""
        if self.goal.keep is not None:  # its trials ask the user's questions instead
            return 0
        if not self.menu.needs_training:  # there is no baseline, and one table
            return USUAL_TRIALS if self.bound else 1
        if self.bound:
            return _FINALISTS + USUAL_TRIALS
        return _FINALISTS if self.config.record.by_head else _FINALISTS + FRONTIER_LAYOUTS

    # Prices and the budget

    @cached_property
    def cost(self) -> Cost:
        """It is made when it is first needed, since it may have to time the machine."""
        weights = weight_cost(self.goal, self.teacher)
        return Cost(
            self.teacher.architecture, self.context, self.goal.batch, self._itemsize, weights, is_cpu(self.goal)
        )

    @property
    def counts_layers(self) -> bool:
        """Whether full attention costs 1 and any other mixer 0. The budget must then be met exactly."""
        return self.share is None and self.goal.layers is not None

    def price(self, spec: MixerSpec) -> int:
        """Return the price of one unit's mixer, in whatever the goal limits."""
        if self.counts_layers:
            return int(spec.reach >= self._full_reach)
        return self.cost.of_mixer(spec) if self.share is None else self._cache_bytes([spec])

    def prices(self) -> np.ndarray:
        """Return the table of prices [units, options]. It is the same for any budget of one kind."""
        is_speed, menu = self.share is None, self.menu
        if is_speed not in self._price_tables:
            rows = {}
            for offered, now in zip(menu.options, menu.present, strict=True):
                if id(offered) not in rows:  # units share their options
                    rows[id(offered)] = [self.price(offered.get(name, offered[now])) for name in (now, *menu.names)]
            prices = np.array([rows[id(offered)] for offered in menu.options], dtype=float)
            if not menu.may_keep_attention:
                prices[menu.open_units, 0] = math.inf
            self._price_tables[is_speed] = prices
        return self._price_tables[is_speed]

    def total_price(self, layout: Layout) -> int:
        return sum(map(self.price, self.menu.specs(layout)))

    @cached_property
    def budget(self) -> float:
        if self.share is not None:
            return self.share * self._cache_bytes(self.teacher.architecture.mixers)
        if self.goal.layers is not None:
            specs, open_layers = self.menu.specs(self.menu.present), self.menu.open
            closed = sum(self.price(spec) for layer, spec in enumerate(specs) if layer not in open_layers)
            return closed + len(open_layers) - self.goal.layers
        return self.cost.mixer_budget(self.menu.model.architecture, self.goal.speedup or 1)

    def meets(self, layout: Layout) -> bool:
        price = self.total_price(layout)
        return price == self.budget if self.counts_layers else price <= self.budget

    # Layouts

    def solutions(self, table: DamageTable, budget: float | None = None) -> list[Layout]:
        """Return the few best layouts within `budget`, by default the goal's. Any that the target refuses come last."""
        prices, budget = self.prices(), self.budget if budget is None else budget
        damage = self.menu.narrowed(table.damage, prices, budget)
        layouts: dict[Layout, tuple[float, float]] = {}
        for names in map(set, [self.menu.names] if self.target is None else self.menu.mixes(self.target)):
            allowed = np.array([True, *(name in names for name in self.menu.names)])
            within_mix = replace(table, damage=np.where(allowed, damage, math.inf))
            for choice in solve(within_mix, prices, budget, exactly=self.counts_layers)[:_FINALISTS]:
                overspent = max(prices[range(len(choice)), choice].sum() - budget, 0)
                layouts[self.menu.layout_at(choice)] = overspent, table.total(choice)
        if len(layouts) == 1:
            return list(layouts)
        return sorted(layouts, key=lambda layout: (not self.servable(layout), layouts[layout]))[:_FINALISTS]

    @property
    def fastest(self) -> Layout:
        return self.menu.cheapest(self.cost.of_mixer)

    def share_of(self, layout: Layout) -> float:
        return self._share_for(self._cache_bytes(self.menu.specs(layout)))

    @cached_property
    def smallest_share(self) -> float:
        return self.share_of(self.smallest)

    @cached_property
    def largest_share(self) -> float:
        """The largest that is worth a trial. It changes something, since the model as it is would pass any."""
        if isinstance(self.menu, CacheMenu):
            most = self._cache_bytes(self.menu.specs(self.menu.dearest))
        else:
            most = self._cache_bytes(self.menu.specs(self.menu.present)) - 1
        return max(self._share_for(most), self.smallest_share)

    @property
    def earlier_layers(self) -> int:
        """How many layers the earlier steps have converted, if this is one step of several under an open goal."""
        if self.most_layers is None:
            return 0
        return sum(spec.reach >= self._full_reach for spec in self.teacher.architecture.mixers) - len(self.menu.open)

    @property
    def smallest(self) -> Layout:
        """The layout with the least KV cache, of those that this step may make."""
        menu, cheapest = self.menu, self.menu.cheapest(lambda spec: self._cache_bytes([spec]))
        if self.most_layers is None:
            return cheapest
        layers = menu.open[: self.most_layers - self.earlier_layers]
        return tuple(cheapest[layer] if layer in layers else now for layer, now in enumerate(menu.present))

    def servable(self, layout: Layout) -> bool:
        return self.target is None or self.target.holds(self.menu.architecture(layout))

    def speedup(self, layout: Layout) -> float:
        return self.cost.speedup(self.menu.architecture(layout))

    def evenly(self, name: str) -> Layout:
        """Put `name` in as few layers as meet the goal, or else in all, with the others evenly spaced among them."""
        if not self.menu.may_keep_attention:
            return self.smallest
        layers = self.menu.open
        for count in reversed(range(len(layers))):
            kept = {layers[(turn + 1) * len(layers) // count - 1] for turn in range(count)}
            layout = self.menu.with_mixer(name, set(layers) - kept)
            if self.meets(layout):
                break
        return layout

    def baseline(self, rivals: Iterable[Layout] = ()) -> Layout | None:
        """Return evenly spaced layers, with the mixer that `rivals` use most among those without kept tokens."""
        if not self.menu.may_keep_attention:
            return None
        menu, used = self.menu, Counter(name for layout in rivals for name in layout)
        plain = [name for name in menu.names if name not in menu.keeping_names] or menu.names
        layouts = {name: self.evenly(name) for name in plain}
        servable = [name for name in plain if self.servable(layouts[name])]
        return layouts[max(servable or plain, key=lambda name: (self.meets(layouts[name]), used[name]))]

    def _share_for(self, cache_bytes: int) -> float:
        """The half byte keeps rounding from putting the budget under `cache_bytes`."""
        return (cache_bytes + 0.5) / self._cache_bytes(self.teacher.architecture.mixers)

    def _cache_bytes(self, specs: Iterable[MixerSpec]) -> int:
        return sum(spec.cache_bytes(round(_PROMPT_SHARE * self.context), self._itemsize) for spec in specs)

    # Setting up

    def _menu(self, model: Blueprint, offered: Sequence[MixerSurgery]) -> Menu:
        if not offered or kind_of(offered[0]) != "cache":
            return Menu(model, offered, self._convertible(model), self._full_reach)
        layers, share = self._kv_heads(model), self.goal.recurrent
        if share is not None:
            return MixedMenu(model, offered, layers, self._full_reach, self.context, share)
        if len(offered) > 1:
            raise UserError(
                "This search has a recurrent mixer beside a compressed cache. Give its share as --recurrent."
            )
        return CacheMenu(model, offered, layers, self._full_reach, self.context)

    def _kv_heads(self, model: Blueprint) -> dict[int, int]:
        """Return the layers that can take a compressed cache, with the number of KV heads in each."""
        return {
            layer: spec.head_groups
            for layer, spec in enumerate(model.architecture.mixers)
            if isinstance(spec, AttentionSpec) and spec.cache is None and spec.reach >= self._full_reach
        }

    def _convertible(self, model: Blueprint) -> dict[int, int]:
        """Return the layers of full attention that the method can score, with the number of units in each."""
        counts = {}
        for layer, spec in enumerate(model.architecture.mixers):
            if spec.reach < self._full_reach:
                continue
            if isinstance(spec, AttentionSpec):
                counts[layer] = 1 if self.whole_layers or spec.norms_across_heads else spec.head_groups
            elif not self.config.record.by_head:
                counts[layer] = 1
        return counts

    def _suited(self, config: SearchConfig) -> SearchConfig:
        return config if self.bound is None else config.checking_whole_context()

    def _reachable(self, goal: Goal) -> Goal:
        """Refuse a goal that no layout meets. Return it with the cost model, if it depends on that."""
        if goal.layers is not None:
            most = self.menu.converted(self.menu.cheapest(lambda spec: int(spec.reach >= self._full_reach)))
            if goal.layers > most:
                raise UserError(
                    f"--layers is {goal.layers}, but this model has only {most} that can leave full attention."
                )
        elif goal.speedup is not None:
            if goal.speedup >= (ceiling := self.speedup(self.fastest)):
                where = self._device.description if self._device else "this machine"
                raise UserError(
                    f"At batch {goal.batch} and {self.context:,} tokens on {where}, no hybrid with "
                    f"{self._menu_in_words()} would decode more than {ceiling:.2f} times as fast. "
                    "Ask for less, for a larger --batch or --context, or for another --device."
                )
            return goal.model_copy(update={"weight_cost": self.cost.weight_cost})
        elif goal.cache is not None and goal.cache < self.smallest_share:
            raise UserError(
                f"At {self.context:,} tokens, no hybrid with {self._menu_in_words()} would keep less than "
                f"{self.smallest_share:.3f} of the KV cache. Ask for more, or for a larger --context."
            )
        elif self.smallest == self.menu.present:
            raise UserError(
                f"At {self.context:,} tokens, {self._menu_in_words()} would save none of the KV cache. "
                "Ask for a larger --context."
            )
        return goal

    def _menu_in_words(self) -> str:
        """List the mixers, or only the smallest if there are many."""
        names, smallest = self.menu.description, self.smallest
        return " or ".join(name for name in names if name in smallest or len(names) <= 6)
