"""A goal, checked against a model: the menu that suits it, a price for each option, and a budget."""

import copy
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Self

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np

from regraft.errors import UserError
from regraft.exporters.runtimes import Target, check_teacher, require, runtime
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.perf.cost import Cost
from regraft.perf.devices import stated_device, weight_cost
from regraft.perf.goal import Goal
from regraft.selection.cache_menu import CacheMenu
from regraft.selection.config import SearchConfig, has_scorer, kind_of, needs_fit
from regraft.selection.menu import Layout, Menu, full_reach
from regraft.selection.offers import suited_to_target, worth_offering
from regraft.selection.result import Score
from regraft.selection.solver import DamageTable, solve
from regraft.surgery.blueprint import Blueprint

# With no aim, a compressed cache is the smallest that stays within these KLs. docs/results.md has the answers kept.
QUALITY_FLOOR = Score(kl=0.01, recall_kl=0.01)
# The default aim for other mixers. It stays above Apriel-H1's 2.1 times where the cost model is a little off.
DEFAULT_SPEEDUP = 2.25
# The most that a search by head keeps by default, even where the device would reach that speed-up with more.
DEFAULT_CACHE = 0.25
# Where weights outweigh the cache, no hybrid reaches the default speed-up. It then saves this share of what one can.
_FALLBACK_SAVING = 0.75
# A prompt leaves some of the context for its reply, and bounded caches weigh more then. A share must hold from here on.
_PROMPT_SHARE = 0.95
_FINALISTS = 3  # from one table
FRONTIER_LAYOUTS = 3  # measured, where a method has no estimate of the KL
_KL_TRIALS = 3  # that it usually takes to find the smallest share within a KL


class SearchProblem:
    """Reads no weights, and refuses a goal that cannot be met."""

    def __init__(self, model: Blueprint, teacher: Blueprint, goal: Goal, config: SearchConfig) -> None:
        self.teacher, self.goal, self.config, self._asked = teacher, goal, config, goal
        self.notes: list[str] = []
        self.context = min(goal.context, model.architecture.context_limit)
        if self.context < goal.context and "context" in goal.model_fields_set:
            raise UserError(f"A context of {goal.context:,} tokens is past the model's limit of {self.context:,}.")
        if model.architecture.is_supernet and not config.record.takes_supernets:
            raise UserError(f"{model.location} is a supernet. Use --method supernet, or extract a placement first.")
        self._itemsize, self._device = np.dtype(model.dtype).itemsize, stated_device(goal)
        self.target: Target | None = None
        if goal.target is not None:
            check_teacher(teacher.architecture, teacher.folder, goal.target)
            self.target = runtime(goal.target)

        self._full_reach = full_reach(teacher.architecture, self.context)
        self._by_head = config.record.by_head and goal.layers is None and not goal.has_stock_target
        self._mixers = [] if model.architecture.is_supernet else suited_to_target(config, goal, model)
        # Sink logits are fitted into the biases of a whole layer.
        self.whole_layers = not self._by_head or config.whole_layers or self.fits_sink_logits
        offered = worth_offering(self._mixers, config, goal, min(self.context, self._full_reach))
        self.menu: Menu
        if offered and kind_of(offered[0]) == "cache":
            self.menu = CacheMenu(model, offered[0], self._kv_heads(model), self._full_reach, self.context)
        else:
            self.menu = Menu(model, offered, self._convertible(model), self._full_reach)
        self._price_tables: dict[bool, np.ndarray] = {}

        self.bound: Score | None = None
        """The most that held-out texts may measure, if the search is for the smallest share that stays within it."""
        self.share = goal.cache
        """The share of the teacher's KV cache that is the budget. None if speed or a count of layers is."""
        self.goal = self._reachable(goal).model_copy(update={"context": self.context})
        if goal.target is not None and not any(self.servable(self.evenly(name)) for name in self.menu.stand_ins):
            require(self.menu.architecture(self.evenly(self.menu.names[0])), goal.target)

    def rebound(self, model: Blueprint, config: SearchConfig) -> Self:
        """Return the problem for other weights, and for a `config` that differs only in its sizes.

        The menu is built again only if `model` has another architecture.
        """
        if model.architecture != self.menu.model.architecture:
            return type(self)(model, self.teacher, self._asked, config)
        other = copy.copy(self)
        other.config, other.menu = config, copy.copy(self.menu)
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
        return any(mixer.get("sink_logit") for mixer in self._mixers)

    @property
    def fit_tokens(self) -> int:
        """The tokens that all the mixers' fits and alignments read."""
        # A search by head fits a mixer to the whole layer, and then solves its output again for each KV head.
        each = (2 if self._by_head else 1) * self.config.fit_tokens + self.config.alignment
        return each * sum(map(needs_fit, self._mixers))

    @property
    def scorer_tokens(self) -> int:
        return self.config.scorer_budget if any(map(has_scorer, self._mixers)) else 0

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
        if not self.menu.may_keep_attention:  # there is no baseline, and one table
            return _KL_TRIALS if self.bound else 1
        if self.bound:
            return _FINALISTS + _KL_TRIALS
        return _FINALISTS if self.config.record.by_head else _FINALISTS + FRONTIER_LAYOUTS

    # Prices and the budget

    @cached_property
    def cost(self) -> Cost:
        """It is made when it is first needed, since it may have to time the machine."""
        weights = weight_cost(self.goal, self.teacher)
        return Cost(self.teacher.architecture, self.context, self.goal.batch, self._itemsize, weights)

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
        layouts: dict[Layout, tuple[float, float]] = {}
        for names in map(set, [self.menu.names] if self.target is None else self.menu.mixes(self.target)):
            allowed = np.array([True, *(name in names for name in self.menu.names)])
            within_mix = replace(table, damage=np.where(allowed, table.damage, math.inf))
            for choice in solve(within_mix, prices, budget, exactly=self.counts_layers)[:_FINALISTS]:
                overspent = max(prices[range(len(choice)), choice].sum() - budget, 0)
                layouts[self.menu.layout_at(choice)] = overspent, table.total(choice)
        if len(layouts) == 1:
            return list(layouts)
        return sorted(layouts, key=lambda layout: (not self.servable(layout), layouts[layout]))[:_FINALISTS]

    @property
    def fastest(self) -> Layout:
        return self.menu.cheapest(self.cost.of_mixer)

    @cached_property
    def smallest_share(self) -> float:
        return self._cache_bytes(self.menu.specs(self._smallest)) / self._cache_bytes(self.teacher.architecture.mixers)

    def servable(self, layout: Layout) -> bool:
        return self.target is None or self.target.holds(self.menu.architecture(layout))

    def speedup(self, layout: Layout) -> float:
        return self.cost.speedup(self.menu.architecture(layout))

    def evenly(self, name: str) -> Layout:
        """Put `name` in as few layers as meet the goal, or else in all, with the others evenly spaced among them."""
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
        return layouts[max(servable, key=lambda name: (self.meets(layouts[name]), used[name]))]

    @property
    def _smallest(self) -> Layout:
        return self.menu.cheapest(lambda spec: self._cache_bytes([spec]))

    def _cache_bytes(self, specs: Iterable[MixerSpec]) -> int:
        return sum(spec.cache_bytes(round(_PROMPT_SHARE * self.context), self._itemsize) for spec in specs)

    # Setting up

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

    def _reachable(self, goal: Goal) -> Goal:
        """Refuse a goal that no layout meets. Return it with the default aim filled in, and set `share` and `bound`."""
        if goal.layers is not None:
            most = self.menu.converted(self.menu.cheapest(self.price))
            if goal.layers > most:
                raise UserError(
                    f"--layers is {goal.layers}, but this model has only {most} that can leave full attention."
                )
            return goal
        if goal.cache is not None and goal.cache < self.smallest_share:
            raise UserError(
                f"At {self.context:,} tokens, no hybrid with {self._menu_in_words()} would keep less than "
                f"{self.smallest_share:.3f} of the KV cache. Ask for more, or for a larger --context."
            )
        if goal.max_kl is not None:
            self.bound = Score(kl=goal.max_kl, recall_kl=math.inf)
        elif not self.menu.may_keep_attention and not goal.aims:
            self.bound = QUALITY_FLOOR
        if self.bound is not None:  # a guess, until the search has measured
            self.share = max(self.menu.usual_share, self.smallest_share)
        if self.share is not None:
            return goal
        speedup = self._reachable_speedup(goal)
        keeps_too_much = self.smallest_share < DEFAULT_CACHE < self.cost.share_for(speedup)
        if goal.speedup is None and self._by_head and keeps_too_much:
            self.share = DEFAULT_CACHE
        return goal.model_copy(update={"speedup": speedup, "weight_cost": self.cost.weight_cost})

    def _reachable_speedup(self, goal: Goal) -> float:
        ceiling, where = self.speedup(self.fastest), self._device.description if self._device else "this machine"
        limit = (
            f"At batch {goal.batch} and {self.context:,} tokens on {where}, no hybrid with {self._menu_in_words()} "
            f"would decode more than {ceiling:.2f} times as fast"
        )
        if (goal.speedup or 1) >= ceiling:
            raise UserError(f"{limit}. Ask for less, for a larger --batch or --context, or for another --device.")
        if goal.speedup is not None or ceiling >= DEFAULT_SPEEDUP * 1.1:
            return goal.speedup or DEFAULT_SPEEDUP
        modest = 1 / (1 - _FALLBACK_SAVING * (1 - 1 / ceiling))
        self.notes.append(f"{limit}, so the aim is {modest:.2f} times rather than {DEFAULT_SPEEDUP}.")
        return modest

    def _menu_in_words(self) -> str:
        """List the mixers, or only the smallest if there are many."""
        names, smallest = self.menu.description, self._smallest
        return " or ".join(name for name in names if name in smallest or len(names) <= 6)
