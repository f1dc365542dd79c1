"""The benchmarks that are built in, and how one is read from files or from the Hub."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from regraft.data.documents import located
from regraft.data.fields import normal_fields
from regraft.data.readers.arrow_rows import HubDataset
from regraft.data.readers.files import data_files, files_of_split, held_out_files, is_dataset
from regraft.data.readers.rows import Row, all_rows
from regraft.errors import UserError, suggest
from regraft.evaluation.tasks import forms
from regraft.evaluation.tasks.choices import ChoiceQuestion, ChoiceTask
from regraft.evaluation.tasks.problems import problem_task
from regraft.evaluation.tasks.questions import Task

_SCORED_SPLITS = ("test", "validation", "valid", "val")


@dataclass(frozen=True)
class Benchmark:
    parse: Callable[[forms.NamedValues], Any]
    hub: str  # owner/name:subset
    scored: str  # the split that has public answers
    solved: str | None  # the split from which examples are shown
    read: Callable[[Path], Iterator[Row]] = forms.plain_rows


BENCHMARKS = {
    "mmlu": Benchmark(forms.mmlu_question, "cais/mmlu:all", "test", "dev", forms.mmlu_rows),
    "arc": Benchmark(forms.arc_question, "allenai/ai2_arc:ARC-Easy", "test", "train"),
    "piqa": Benchmark(forms.piqa_question, "baber/piqa", "validation", "train", forms.piqa_rows),
    "gsm8k": Benchmark(forms.gsm8k_problem, "openai/gsm8k:main", "test", "train"),
    "math500": Benchmark(forms.math_problem, "HuggingFaceH4/MATH-500", "test", None),
}


def load_task(
    spec: str, *, limit: int = 200, shots: int = 0, answer_tokens: int = 512, seed: int = 0
) -> Task | ChoiceTask:
    """`spec` is a benchmark's name, for its copy on the Hub, or `name=source`: a file, a folder or another data set.

    The task has `limit` questions drawn at random, or all if there are no more.
    """
    name, _, source = spec.partition("=")
    name = name.strip().lower().replace("-", "")
    if name not in BENCHMARKS:
        raise UserError(f"Unknown task '{name}'. {suggest(name, BENCHMARKS)}")
    benchmark = BENCHMARKS[name]
    source = source or benchmark.hub
    files = () if is_dataset(source) else tuple(scored_files(data_files(source), benchmark.scored).values())
    rows = chain.from_iterable(map(benchmark.read, files)) if files else all_rows(HubDataset(source, benchmark.scored))
    questions = _parsed(benchmark, rows)
    if not questions:
        raise UserError(f"{source} holds no questions.")
    solved = _parsed(benchmark, _solved_rows(benchmark, source)) if shots else []
    if len(solved) < shots:
        where = f"its '{benchmark.solved}' split" if benchmark.solved else "a split that it does not have"
        raise UserError(f"{name} takes its {shots} examples from {where}, and {source} has {len(solved)} of them.")
    questions = random.Random(seed).sample(questions, min(limit, len(questions)))
    if isinstance(questions[0], ChoiceQuestion):
        return ChoiceTask(name, questions, solved, shots)
    return replace(problem_task(name, questions, solved[:shots], answer_tokens), source=source, files=files)


def scored_files(files: dict[str, Path], scored: str = "test") -> dict[str, Path]:
    """Of a folder's files, those of its first split with public answers, or else all of them."""
    named = (files_of_split(files, split) for split in (scored, *_SCORED_SPLITS))
    held_out = [files[name] for name in held_out_files(files)]
    chosen = set(next(filter(None, named), held_out or files.values()))
    return {name: path for name, path in files.items() if path in chosen}


def _solved_rows(benchmark: Benchmark, source: str) -> Iterator[Row]:
    if benchmark.solved is None:
        return iter(())
    if is_dataset(source):
        return all_rows(HubDataset(":".join(source.split(":")[:2]), benchmark.solved))
    return chain.from_iterable(map(benchmark.read, files_of_split(data_files(source), benchmark.solved)))


def _parsed(benchmark: Benchmark, rows: Iterator[Row]) -> list[Any]:
    parsed = []
    for row in rows:
        with located(row.place):
            parsed.append(benchmark.parse(normal_fields(row.value())))
    return parsed
