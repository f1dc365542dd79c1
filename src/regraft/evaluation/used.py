"""The questions that a hybrid was calibrated or chosen on. Its score on those would flatter it.

OUT knows them by short digests, so that it holds none of their text.
"""

import hashlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path

from regraft.checkpoint.location import read_json
from regraft.checkpoint.side_files import USED_QUESTIONS
from regraft.checkpoint.writer import write_json
from regraft.errors import UserError
from regraft.evaluation.tasks.questions import Question
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say

_DIGITS = 12


def question_digest(question: Question) -> str:
    """Digest all that the model is shown. Case and spacing do not count, and nor do the answer and the row."""
    turns = [[each["role"], str(each.get("content") or "").casefold().split()] for each in question.messages]
    calls = [each.get("tool_calls") for each in question.messages]
    shown = json.dumps([turns, calls, question.tools, question.choices], sort_keys=True, default=str)
    return hashlib.sha256(shown.encode()).hexdigest()[:_DIGITS]


def write_used(questions: Iterable[Question], model: Blueprint, folder: Path) -> None:
    """Record `questions` in `folder`, with any that `model` was made with already."""
    digests = {*map(question_digest, questions), *read_used([model])}
    write_json(folder / USED_QUESTIONS, {"format_version": 1, "digests": sorted(digests)})


def read_used(models: Iterable[Blueprint]) -> set[str]:
    used = set[str]()
    for path in filter(Path.is_file, (model.folder / USED_QUESTIONS for model in models)):
        digests = read_json(path).get("digests")
        if not (isinstance(digests, list) and all(isinstance(each, str) for each in digests)):
            raise UserError(f"{path} is damaged. Fetch it again.")
        used.update(digests)
    return used


def unused(name: str, used: Collection[str], questions: list[Question]) -> list[Question]:
    """Leave out the questions of the task `name` whose digests are `used`, and say so."""
    left = [each for each in questions if question_digest(each) not in used] if used else questions
    if not left:
        raise UserError(f"{name}: the hybrid was calibrated or chosen on every one of these questions. Give others.")
    if len(left) < len(questions):
        say(
            f"{name}: leaving out {len(questions) - len(left):,} questions that the hybrid was calibrated or chosen on."
        )
    return left
