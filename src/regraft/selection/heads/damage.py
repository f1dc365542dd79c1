"""A table of the estimated damage that each of the menu's mixers would do in each KV head."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.execution.weights import resident
from regraft.mixers.attention.layer import Attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.layer import Mixer
from regraft.selection.config import kind_of
from regraft.selection.heads.context import HeadSearchContext
from regraft.selection.heads.fisher import Sensitivity, sensitivities
from regraft.selection.optimiser import Layout, allocate
from regraft.selection.problem import SearchProblem
from regraft.selection.scorer import Row


class DamageTable:
    """A row is one of the menu's units. The columns are its present mixer, and then the menu's `names`."""

    def __init__(self, search: HeadSearchContext) -> None:
        self._search, self._menu = search, search.menu
        self.prices = self._prices(search.problem)
        self._damage = np.full((2, *self.prices.shape), math.inf)  # to text and to answers; infinite until it is known
        self._damage[:, :, 0] = 0

    def damage(self, margin_weight: float) -> np.ndarray:
        """`margin_weight` is what a squared change in an answer's margin counts for, against the KL on text."""
        return self._damage[0] + margin_weight * self._damage[1]

    def layout(self, damage: np.ndarray, budget: float) -> Layout:
        return self._named(allocate(self.prices, damage, budget)[0])

    def frontier(self, damage: np.ndarray, shares: Iterable[float]) -> list[Layout]:
        """The layout for each share of the teacher's KV cache."""
        problem = self._search.problem
        prices = self._prices(problem.keeping(1))
        return [self._named(allocate(prices, damage, problem.keeping(share).budget)[0]) for share in shares]

    def text_damage(self, layout: Layout) -> float:
        changed = ((unit, name) for unit, name in enumerate(layout) if name != self._menu.present[unit])
        return float(sum(self._damage[0, unit, self._column(name)] for unit, name in changed))

    def score_windows(self) -> None:
        search, menu = self._search, self._menu
        if not (names := [name for name in menu.names if kind_of(menu.mixers[name]) == "window"]):
            return
        with_scorers = search.with_scorers

        def score(layer: int, sensitivity: Sensitivity) -> Tensor:
            units, attention = menu.units_of(layer), cast(Attention, search.model.blocks[layer].mixer)
            scorer = cast(Attention, search.loader.mixer(with_scorers, layer))
            windows = [cast(AttentionSpec, menu.options[units[0]][name]) for name in names]
            with resident(attention), resident(scorer):
                by_head = sensitivity.of_windows(attention, scorer, windows)
            return by_head.unflatten(1, (len(units), -1)).sum(2)

        self._score(f"Scoring {len(names)} windows in every KV head", "windows", names, score)

    def score_recurrent(self, margin_weight: float, budget: float) -> None:
        search, menu = self._search, self._menu
        could_win = self._could_win(margin_weight, budget)
        recurrent = (name for name in menu.names if kind_of(menu.mixers[name]) != "window")
        if not (names := [name for name in recurrent if could_win[:, self._column(name)].any()]):
            return
        students = list(map(search.fitted_by_head, names))

        def score(layer: int, sensitivity: Sensitivity) -> Tensor:
            mixers = [cast(Mixer, search.loader.mixer(student, layer)) for student in students]
            return sensitivity.of_mixers(search.model.blocks[layer].mixer, mixers, len(menu.units_of(layer)))

        # The key has the names, since another budget may prune others.
        self._score(f"Scoring {' and '.join(names)} in every KV head", f"recurrent {names}", names, score)

    def _could_win(self, margin_weight: float, budget: float) -> np.ndarray:
        """Where a mixer that did no damage would have a lower damage + λ · price than all that are known."""
        damage = self.damage(margin_weight)
        _, exchange_rate = allocate(self.prices, damage, budget)
        if math.isinf(exchange_rate):  # those that are known cannot meet the budget
            return np.ones(damage.shape, dtype=bool)
        return exchange_rate * self.prices < (damage + exchange_rate * self.prices).min(1, keepdims=True)

    def _prices(self, problem: SearchProblem) -> np.ndarray:
        rows = zip(self._menu.options, self._menu.present, strict=True)
        specs = [[options.get(name, options[now]) for name in (now, *self._menu.names)] for options, now in rows]
        return np.array([list(map(problem.price, row)) for row in specs])

    def _named(self, columns: list[int]) -> Layout:
        return tuple([now, *self._menu.names][column] for now, column in zip(self._menu.present, columns, strict=True))

    def _column(self, name: str) -> int:
        return 1 + self._menu.names.index(name)

    def _score(self, label: str, key: str, names: list[str], score: Callable[[int, Sensitivity], Tensor]) -> None:
        """`score` gives [2, a layer's units, names], summed over one text's tokens."""
        search, menu = self._search, self._menu
        rows, loader = search.rows(search.config.scoring_rows, "train"), search.loader

        @torch.no_grad()
        def score_text(job: tuple[int, Row]) -> list[list[list[float]]]:
            number, row = job
            found = sensitivities(search.model, row.to(loader.device), hash((search.seed, number)), loader.streamed)
            search.effort.scored_tokens += row.input_ids.numel()
            by_layer = [score(layer, each).cpu() for layer, each in enumerate(found) if layer in menu.open]
            return torch.cat(by_layer, dim=1).nan_to_num(math.inf, posinf=math.inf).tolist()

        sums = search.each(label, {f"{key} {job[0]}": job for job in enumerate(rows)}, score_text, "texts")
        tokens = np.sum([(len(row.text), len(row.answers)) for row in rows], axis=0).clip(min=1)
        units = [unit for layer in menu.open for unit in menu.units_of(layer)]
        cells = np.ix_(range(2), units, list(map(self._column, names)))
        self._damage[cells] = np.sum(list(sums.values()), axis=0) / tokens[:, None, None]
