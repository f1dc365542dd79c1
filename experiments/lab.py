"""What the experiments share: one teacher, one mix of data, hybrids, and a journal of what has been run."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from experiments.judge import Judge
from regraft.data.generation import generate_data
from regraft.data.sources import DataSource, mixed_in
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.goal import Goal
from regraft.selection.config import MixerSurgery, SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods import METHODS
from regraft.selection.problem import SearchProblem
from regraft.selection.search import context_for
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import with_mixers_of
from regraft.surgery.placement import per_layer
from regraft.terminal import say
from regraft.training.config import Stage
from regraft.training.trainer import train_quietly

ROOT = Path(__file__).parents[1]
TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIT_TOKENS, ALIGN_TOKENS = 4096, 24_576
_FILES = ("gsm8k/train.jsonl", "wikitext2/valid.txt", "wikitext2/test.txt", "chat/glaive_sharegpt.json")
_GENERATED_TOKENS, _GENERATED_SHARE = 32_768, 0.45

Figures = dict[str, Any]


class Lab:
    """A run that is stopped goes on from its journal. Delete the work folder to measure afresh."""

    def __init__(
        self,
        description: str,
        arguments: Sequence[str] | None = None,
        teacher: str = TEACHER,
        parts: Sequence[str] = (),
    ) -> None:
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        shared = Path(os.environ.get("REGRAFT_SHARED", ROOT.parent / "shared"))
        parser.add_argument("--teacher", default=teacher)
        parser.add_argument("--data", type=Path, default=shared / "data", help="Holds gsm8k/, wikitext2/ and chat/.")
        parser.add_argument("--work", type=Path, default=ROOT / "build/experiments")
        parser.add_argument("--plots", type=Path, help="By default the work folder. The manual's are in docs/plots.")
        parser.add_argument("--scale", type=float, default=1, help="Multiplies every budget of tokens.")
        if parts:
            parser.add_argument(
                "--only", action="append", choices=parts, help="Shares the work among days or machines."
            )
        parser.set_defaults(only=None)
        options = parser.parse_args(arguments)
        self.data, self.scale, self._only = options.data, options.scale, options.only
        if missing := [file for file in _FILES if not (self.data / file).is_file()]:
            parser.error(f"{self.data} lacks {', '.join(missing)}. docs/results.md says where they come from.")
        self.work = options.work / f"{Path(options.teacher).name}-x{self.scale:g}"
        self.plots = options.plots or self.work
        self.work.mkdir(parents=True, exist_ok=True)
        self.journal = Journal(self.work)
        self._scratch = tempfile.TemporaryDirectory(dir=self.work)
        self._searches: dict[str, SearchContext] = {}

        self.source = open_model(options.teacher)
        self.loader, self.tokenizer = Loader(self.source), load_tokenizer(self.source)
        self.teacher, self.layers = self.loader.model(self.source), range(self.source.architecture.decoder.num_blocks)
        self.maths = DataSource(path=str(self.data / "gsm8k/train.jsonl"))
        self.prose = DataSource(path=str(self.data / "wikitext2/valid.txt"))
        self.judge = Judge(self.loader, self.tokenizer, self.data)

    @cached_property
    def mix(self) -> list[DataSource]:
        """As `retrofit` mixes them: the two files, and the teacher's own writing."""
        path = self.work / "generations.jsonl"
        generate_data(self.loader, self.tokenizer, self.journal, path, tokens=self.budget(_GENERATED_TOKENS))
        return mixed_in([self.maths, self.prose], path, _GENERATED_SHARE)

    def budget(self, tokens: int) -> int:
        return round(tokens * self.scale)

    def wants(self, name: str) -> bool:
        return not self._only or name in self._only

    def stored(self, name: str, compute: Callable[[], Any]) -> Any:
        return self.journal.once(name, compute)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        def announced() -> Any:
            say(f"{name}: {(figures := compute())}")
            return figures

        return self.stored(name, announced)

    def student(
        self, mixer: MixerSurgery, layers: Iterable[int], start: Blueprint | None = None, seed: int = 0
    ) -> Blueprint:
        """The teacher with `mixer` in `layers`, as converted or with the weights that it has in `start`."""
        layers = set(layers)
        student = self.source.apply(per_layer([mixer if layer in layers else None for layer in self.layers]), seed)
        return student if start is None else with_mixers_of(start, student, layers)

    def train(
        self, student: Blueprint, *stages: Stage, data: Sequence[DataSource] = (), seed: int = 0, name: str = ""
    ) -> tuple[Blueprint, Figures]:
        """The trained student, and what it cost. With a `name` it is kept, and resumes."""
        data = data or self.mix  # which may have to be generated, and is no part of the time
        started = time.monotonic()
        journal = self.journal.within(name) if name else Journal(Path(tempfile.mkdtemp(dir=self._scratch.name)))
        trained, tokens = train_quietly(self.loader, student, self.tokenizer, stages, data, seed, journal)
        return trained, {"tokens": tokens, "minutes": (time.monotonic() - started) / 60}

    def aligned(self, kind: str) -> Blueprint:
        """A mixer of this kind in every layer. Each learns from the teacher alone, so they serve every layout."""
        context = self._swapping(kind)
        return context.student(context.menu.with_mixer(kind, self.layers))

    def search(
        self,
        name: str,
        config: SearchConfig,
        goal: Goal | None = None,
        model: Blueprint | None = None,
        sources: Sequence[DataSource] = (),
        data: Sequence[DataSource] = (),
    ) -> SearchContext:
        """`data` is the part of `sources` that a user would have brought."""
        problem = SearchProblem(model or self.source, self.source, goal or Goal(layers=1), config)
        journal = self.journal.within(f"search-{name}")
        sources = sources if sources or config.method == "heads" else self.mix  # it has calibration texts of its own
        return context_for(config)(self.loader, problem, config, self.tokenizer, sources, 0, journal, data)

    def ranking(self, name: str, context: Callable[[], SearchContext]) -> list[int]:
        """The layers of full attention, from the one that `regraft search` would convert first."""

        def rank() -> list[int]:
            scores = METHODS[(opened := context()).config.method](opened).scores
            return sorted(scores, key=scores.__getitem__)

        return self.once(f"ranking by {name}", rank)

    def by_swap(self) -> list[int]:
        """Ranked with GDN. The other recurrent mixers borrow its order."""
        return self.ranking("swap", lambda: self._swapping("gdn"))

    def by_loo(self) -> list[int]:
        return self.ranking("loo", lambda: self.search("loo", SearchConfig(method="loo")))

    def evenly(self, count: int) -> list[int]:
        layout = SearchProblem(self.source, self.source, Goal(layers=count), SearchConfig(method="uniform")).evenly(
            "gdn"
        )
        return [layer for layer, name in enumerate(layout) if name == "gdn"]

    def _swapping(self, kind: str) -> SearchContext:
        if kind not in self._searches:
            sizes = {"fit_tokens": self.budget(FIT_TOKENS), "align_tokens": self.budget(ALIGN_TOKENS)}
            self._searches[kind] = self.search(
                f"swap-{kind}", SearchConfig(method="swap", mixers=[{"type": kind}], **sizes)
            )
        return self._searches[kind]
