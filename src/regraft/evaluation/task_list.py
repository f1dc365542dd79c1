"""What `--task` asks for, with its data read, so that a mistake in any task stops the run before a model loads."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from regraft.errors import UserError, suggest
from regraft.evaluation import harness
from regraft.evaluation.metrics import HARNESS_PREFIX
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.tasks import BENCHMARKS, ChoiceTask, Task, load_own_task, load_task
from regraft.evaluation.tasks.own import check_lengths
from regraft.evaluation.used import unused

DEFAULT_TASKS = ("likelihood", "recall", "generation", "long")


@dataclass(frozen=True)
class TaskList:
    built_in: set[str]
    scored: list[Task | ChoiceTask]
    harness_tasks: list[harness.HarnessTask]

    @classmethod
    def read(
        cls,
        specs: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        sizes: Sizes,
        limit: int,
        seed: int,
        match: str | None = None,
        chat_template: bool = False,
        used: Collection[str] = (),
    ) -> "TaskList":
        """Load the tasks that `specs` name. `limit` is the longest text that the models take.

        Questions whose digests are `used` are left out.
        """
        if chat_template and not tokenizer.chat_template:
            raise UserError("--chat-template needs a model that has one, and this is a base model.")
        tasks = cls(set(), [], [])
        for spec in dict.fromkeys(specs):
            given, equals, source = spec.partition("=")
            name = given.strip().lower().replace("-", "")
            if spec.lower().startswith(HARNESS_PREFIX):
                name = spec[len(HARNESS_PREFIX) :]
                tasks.harness_tasks.append(harness.HarnessTask(name, sizes.questions, sizes.shots, seed, chat_template))
            elif name in DEFAULT_TASKS and equals:
                raise UserError(f"The task {name} is built in, and takes no file. Give your own task another name.")
            elif name in DEFAULT_TASKS:
                tasks.built_in.add(name)
            elif name in BENCHMARKS:
                options = {"limit": sizes.questions, "shots": sizes.shots or 0, "answer_tokens": sizes.answer_tokens}
                task = load_task(spec, **options, seed=seed)
                if isinstance(task, Task):
                    task = replace(task, questions=unused(name, used, list(task.questions)))
                tasks._add(task)
            elif name and source:
                options = {"limit": sizes.questions, "reply_tokens": sizes.answer_tokens, "seed": seed}
                select = partial(unused, given.strip(), used)
                own = load_own_task(given.strip(), source, tokenizer, match=match, select=select, **options)
                check_lengths(own, tokenizer, limit)
                tasks._add(own)
            else:
                raise UserError(f"Unknown task '{spec}'. {_hint(name, spec)}")
        if match and not any(isinstance(task, Task) and task.match for task in tasks.scored):
            raise UserError("--match is for a task of your own. Add --task NAME=FILE.")
        if chat_template and not tasks.harness_tasks:
            raise UserError(f"--chat-template is for lm-eval. Add --task {HARNESS_PREFIX}NAME.")
        return tasks

    @property
    def has_scores(self) -> bool:
        return bool("long" in self.built_in or self.scored or self.harness_tasks)

    @property
    def decodes(self) -> bool:
        return self.has_scores or "generation" in self.built_in

    def _add(self, task: Task | ChoiceTask) -> None:
        if any(other.name == task.name for other in self.scored):
            raise UserError(f"The task {task.name} is given twice. Put its files in one folder, or run twice.")
        self.scored.append(task)


def split_long_lengths(specs: Sequence[str]) -> tuple[list[str], list[int]]:
    """Take the lengths out of a task such as `long=8000,32000`. Return the plain tasks, and those lengths."""
    plain, lengths = list[str](), list[int]()
    for spec in specs:
        name, equals, value = spec.partition("=")
        if equals and name.strip().lower() == "long":
            if not re.fullmatch(r" *[1-9]\d+ *(, *[1-9]\d+ *)*", value):
                raise UserError(
                    f"'{spec}' should give lengths in tokens, such as long=8000,32000. "
                    "A task of your own needs another name."
                )
            spec, lengths = name, [*lengths, *map(int, value.split(","))]
        plain.append(spec)
    return plain, lengths


def _hint(name: str, spec: str) -> str:
    own = "For questions of your own, write --task NAME=FILE."
    if "=" in spec or Path(spec).suffix:
        return own
    return f"{suggest(name, [*DEFAULT_TASKS, *BENCHMARKS, f'{HARNESS_PREFIX}NAME'])} {own}"
