"""What the experiments share: one teacher, its data, and a work folder that keeps every hybrid and figure."""

import argparse
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import regraft
from experiments.judge import Judge
from regraft.data.generation import generate_data
from regraft.data.sources import DataSource
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import open_model

ROOT = Path(__file__).parents[1]
TEACHER, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
_FILES = ("gsm8k/train.jsonl", "wikitext2/valid.txt", "wikitext2/test.txt", "chat/glaive_sharegpt.json")
# The experiments measure each hybrid themselves.
_SMALLEST_REPORT = {
    "lengths": [256],
    "tokens": 128,
    "long_texts": 0,
    "depths": 1,
    "key_rows": 0,
    "replies": 0,
    "long_suite": {"questions": 0},
}

Figures = dict[str, Any]
Settings = Mapping[str, Any]


class Lab:
    """A stopped experiment goes on from its work folder. Delete that folder to measure afresh."""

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
            parser.add_argument("--only", action="append", choices=parts, help="Run only this part. Repeatable.")
        parser.set_defaults(only=None)
        options = parser.parse_args(arguments)
        self.data, self.scale, self.only = options.data, options.scale, options.only
        if missing := [file for file in _FILES if not (self.data / file).is_file()]:
            parser.error(f"{self.data} lacks {', '.join(missing)}. docs/results.md says where they come from.")
        self.work = options.work / f"{Path(options.teacher).name}-x{self.scale:g}"
        self.plots = options.plots or self.work
        self.work.mkdir(parents=True, exist_ok=True)
        self.journal = Journal(self.work)

        self.teacher_name, self.source = options.teacher, open_model(options.teacher)
        self.loader, self.tokenizer = Loader(self.source), load_tokenizer(self.source)
        self.teacher, self.depth = self.loader.model(self.source), self.source.architecture.decoder.num_blocks
        self.maths = DataSource(path=str(self.data / "gsm8k/train.jsonl"))
        self.prose = DataSource(path=str(self.data / "wikitext2/valid.txt"))
        self.judge = Judge(self.loader, self.tokenizer, self.data)

    def budget(self, tokens: float) -> int:
        return round(tokens * self.scale)

    def wants(self, part: str) -> bool:
        return not self.only or part in self.only

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        return self.journal.once(name, compute)

    def generate(self, name: str, tokens: int) -> tuple[Path, int]:
        """Have the teacher write chats and prose. Return their file and their exact number of tokens."""
        path = self.work / f"{name}.jsonl"
        return path, generate_data(self.loader, self.tokenizer, self.journal.within(name), path, tokens=tokens)

    def retrofit(self, name: str, **flags: Any) -> Path:
        """Run `regraft retrofit` once, and return its OUT."""
        out = self.work / name
        if not (out / "report.json").is_file():
            regraft.retrofit(self.teacher_name, out, **flags)
        return out

    def search(self, name: str, search: Settings, data: Sequence[DataSource], **aim: Any) -> Path:
        """Write the hybrid that a search chooses, with the weights that the search fitted and no other training."""
        recipe = {
            "steps": [{"search": search}],
            "generated": {"share": 0} if data else {"tokens": max(self.budget(4096), 512)},
            "report": _SMALLEST_REPORT,
        }
        path = self.work / f"{name}.yaml"
        path.write_text(json.dumps(recipe))
        return self.retrofit(name, recipe=path, data=data, **aim)

    def train(self, name: str, student: Path, stage: Settings, data: Sequence[DataSource], seed: int) -> Path:
        """Run one stage of `regraft distill` once, and return its OUT.

        Each stage of a hybrid needs a seed of its own, or it would read the rows of the stage before it.
        """
        out = self.work / name
        if not (out / "training.json").is_file():
            config = {"stages": [stage], "generated": {"share": 0}, "held_out": {"tokens": 0}}
            regraft.distill(open_model(student), out, teacher=self.source, data=data, seed=seed, config=config)
        return out


def report_of(out: Path) -> Figures:
    return json.loads((out / "report.json").read_text())


def training_of(out: Path) -> Figures:
    return json.loads((out / "training.json").read_text())
