"""`--task` in a run: reads and divides the user's questions, plans for them, and says what they can show."""

import hashlib
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import TRACE_TOKENS, ChatFormat
from regraft.errors import UserError
from regraft.evaluation.comparison import answers_needed
from regraft.evaluation.gate import questions_to_ask
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.tasks import BENCHMARKS, Question, Task, load_own_task, load_task
from regraft.evaluation.used import question_digest
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.goal import Goal
from regraft.pipeline.task_flags import TaskFlags
from regraft.selection.problem import MOST_TASK_TRIALS
from regraft.selection.task_parts import USUAL_LIMIT, TaskParts, divided, questions_for
from regraft.surgery.blueprint import Blueprint

USUAL_KEEP = 0.99
# The planned context holds all but the longest few prompts, and a usual reply. It is a round number.
_PLANNED_PERCENTILE, _USUAL_REPLY, _USUAL_TRACE = 95, 64, 1024
_CONTEXT_STEP, _SHORTEST_CONTEXT = 128, 512


@dataclass(frozen=True)
class UserTasks:
    each: list[TaskParts]
    context: int
    """The one that the prompts call for."""

    @classmethod
    def read(cls, flags: TaskFlags, model: Blueprint, template_options: TemplateOptions) -> Self:
        tokenizer, longest = with_options(load_tokenizer(model), template_options), model.architecture.context_limit
        thinks = ChatFormat(tokenizer).thinks
        reply_tokens = flags.answer_tokens or Sizes().answer_tokens + (TRACE_TOKENS if thinks else 0)
        tasks = [_load(spec, tokenizer, flags.match, reply_tokens) for spec in dict.fromkeys(flags.task)]
        if len({task.name for task in tasks}) < len(tasks):
            raise UserError("Two tasks have one name. Give each its own, or put their files in one folder.")
        each = divided(tasks, tokenizer, flags.limit or USUAL_LIMIT, longest)
        lengths = ([len(prompt) for part in task.parts for prompt in part.prompts] for task in each)
        prompt = max(np.percentile(of_task, _PLANNED_PERCENTILE, method="higher") for of_task in lengths)
        whole = prompt + min(_USUAL_TRACE if thinks else _USUAL_REPLY, reply_tokens)
        return cls(each, min(max(_CONTEXT_STEP * math.ceil(whole / _CONTEXT_STEP), _SHORTEST_CONTEXT), longest))

    @property
    def files(self) -> list[Path]:
        return [path for task in self.each for path in task.held_out.task.files]

    @property
    def held_out(self) -> list[Task]:
        return [task.held_out.task for task in self.each]

    @property
    def used(self) -> list[Question]:
        return [each for task in self.each for part in (task.calibration, task.trials) for each in part.task.questions]

    @property
    def digest(self) -> str:
        """Of the questions, their answers, and how they are marked and divided. Names and files do not count."""
        parts = [part.task for task in self.each for part in task.parts]
        rows = [
            [(question_digest(each), each.answers, each.template_options) for each in part.questions] for part in parts
        ]
        content = json.dumps([rows, [(part.match, part.reply_tokens) for part in parts]], default=str)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def filled_in(self, goal: Goal) -> Goal:
        """Return the goal with the context and the aim that the tasks imply, where it states none."""
        context = {} if "context" in goal.model_fields_set else {"context": self.context}
        return goal.model_copy(update=context | ({} if goal.aims else {"keep": USUAL_KEEP}))

    def outlook(self, goal: Goal) -> list[str]:
        """Say what the run will do with the questions, and whether they are enough."""
        lines = [line for task in self.each for line in _outlook(task, goal.keep)]
        plan = f"The hybrid is planned for {goal.context:,} tokens."
        if goal.context > 1.5 * self.context:
            plan += f" The prompts need only {self.context:,}, so their verdict says nothing of longer ones."
        if goal.keep is not None:
            tokens = sum(task.trials.tokens for task in self.each)
            plan += f" Each of at most {MOST_TASK_TRIALS} trials reads {tokens:,} tokens of prompts."
        return [*lines, plan]


def is_benchmark(spec: str) -> bool:
    return spec.partition("=")[0].strip().lower().replace("-", "") in BENCHMARKS


def _load(spec: str, tokenizer: PreTrainedTokenizerBase, match: str | None, reply_tokens: int) -> Task:
    """Read all of a task's questions."""
    name, _, source = (each.strip() for each in spec.partition("="))
    if is_benchmark(spec):
        if isinstance(task := load_task(spec, limit=sys.maxsize, answer_tokens=reply_tokens), Task):
            return task
        raise UserError(f"{name} is not asked in a chat, so no hybrid can be made for it. Give another --task.")
    if not (name and source):
        raise UserError(f"Give the task '{spec}' as NAME=FILE, such as --task support=questions.jsonl.")
    return load_own_task(name, source, tokenizer, match=match, reply_tokens=reply_tokens)


def _outlook(task: TaskParts, keep: float | None) -> list[str]:
    calibrating, choosing, held_out = (len(part.prompts) for part in task.parts)
    how = "The parts share a document." if task.shares_documents else "No document is in two parts."
    lines = [
        f"{task.name}: {calibrating:,} questions calibrate, {choosing:,} choose, and {held_out:,} are held out for the "
        f"verdict. {how}"
    ]
    if task.repeats:
        lines[0] += f" {task.repeats:,} more repeat one of these, and are not asked again."
    if task.past_limit:
        lines[0] += f" {task.past_limit:,} more are past --limit, and are left for `regraft eval`."
    answered = sum(question.marker is not None for question in task.held_out.task.questions)
    if not answered:
        lines.append(
            f"{task.name} has no answers. A reply counts as kept if it is the teacher's, or parts at a near tie."
        )
    return lines + _too_few(task.name, held_out, answered or held_out, keep)


def _too_few(name: str, held_out: int, counted: int, keep: float | None) -> list[str]:
    """Say how many questions would show `keep`, if the `counted` ones among those held out are unlikely to."""
    if keep is None or (needed := answers_needed(keep)) is None or counted >= questions_to_ask(keep) >= needed:
        return []
    fewest, roomy = (questions_for(math.ceil(each * held_out / counted)) for each in (needed, questions_to_ask(keep)))
    takes = f"to show that {100 * keep:g}% is kept. That takes {needed:,} right answers with none lost"
    advice = f" About {roomy:,} would leave room for some to be wrong or lost." if roomy > fewest else ""
    if counted < needed:
        least = f"It needs at least {fewest:,} questions."
        return [f"{name} has too few questions {takes}, and {counted:,} are held out. {least}{advice}"]
    return [f"{name} may have too few questions {takes}, and {counted:,} are held out.{advice}"] if advice else []
