"""A user's own task."""

import random
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat
from regraft.data.documents import BadRow, after_trace, located
from regraft.errors import UserError
from regraft.evaluation.tasks.catalogue import scored_rows
from regraft.evaluation.tasks.marking import MATCHERS
from regraft.evaluation.tasks.own_rows import OwnQuestion, own_rows, parse_questions
from regraft.evaluation.tasks.questions import Question, Task
from regraft.terminal import say_once

MATCHES = (*MATCHERS, "choice")


def load_own_task(
    name: str,
    source: str,
    tokenizer: PreTrainedTokenizerBase,
    *,
    match: str | None = None,
    limit: int | None = None,
    reply_tokens: int = 512,
    seed: int = 0,
) -> Task:
    """Read the questions in `source`. If there are over `limit`, draw that many and keep them in their order."""
    if not (rows := parse_questions(scored_rows(source, own_rows))):
        raise UserError(f"{source} holds no questions.")
    match = match or _default_match(rows)
    if match == "choice" and (bare := next((each for each in rows if not each.choices), None)):
        raise UserError(f"{bare.place}: it has no 'choices', which --match choice needs.")
    if limit is not None and len(rows) > limit:
        say_once(f"{name}: asking {limit:,} of its {len(rows):,} questions. Raise --limit for more.")
        rows = sorted(random.Random(seed).sample(rows, limit), key=lambda each: each.row)
    return Task(name, [_question(row, match) for row in rows], reply_tokens, match)


def check_lengths(task: Task, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
    """Refuse a chat that the template rejects, or that leaves no room for a reply. Nothing is cut to fit."""
    chat = ChatFormat(tokenizer)
    for each in task.questions:
        with located(each.place):
            length = max(map(len, each.with_each_choice(chat, tokenizer))) if each.choices else len(each.prompt(chat))
            if length >= limit:
                raise BadRow(f"it has {length:,} tokens, so its reply would run past the model's limit of {limit:,}")


def _question(row: OwnQuestion, match: str) -> Question:
    marker = partial(_is_right, match, row.answers)
    choices = row.choices if match == "choice" else []
    return Question(row.row, row.place, row.question, row.chat, row.tools, row.answers, marker, choices)


def _is_right(match: str, answers: Sequence[str], reply: str) -> bool:
    return reply in answers if match == "choice" else any(MATCHERS[match](after_trace(reply), each) for each in answers)


def _default_match(questions: Sequence[OwnQuestion]) -> str:
    if all(each.choices for each in questions):
        return "choice"
    # Nearly any sentence contains "a" or "I".
    letters = all(len(answer) == 1 and "a" <= answer.lower() <= "z" for each in questions for answer in each.answers)
    return "exact" if letters else "contains"
