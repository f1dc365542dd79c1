"""Which column is a row's reference, and the answers in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from regraft.data.documents import BadRow, after_trace
from regraft.data.fields import is_blank
from regraft.evaluation.tasks.marking.replies import boxed
from regraft.evaluation.tasks.reading.cells import as_list, scalar_text, unpacked
from regraft.evaluation.tasks.reading.columns import LISTS, OUTPUTS, REFERENCES, Record

_TEXTS = ("text", "aliases", "content", "answer", "value")
_NEGATIVE = re.compile(r"\((\d[\d.,]*\d)\)|(\d[\d.,]*)-")  # as spreadsheets may show one; (1) is an option
_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_WORKED = re.compile(r"\n#### *(\S[^\n]{0,40})\Z")  # as GSM8K ends a solution


def answer_column(record: Record) -> str | None:
    """The column with the right answer, and not one with what some model wrote."""
    names = record.holding("answer")
    if "answer" not in record.columns.mapped:
        if record.knows(["user_input"]) and record.knows(["reference", "retrieved_contexts"]):  # Ragas
            names = sorted((name for name in names if name not in OUTPUTS), key=lambda name: name != "reference")
        elif record.knows(REFERENCES):
            names = [name for name in names if name in REFERENCES]
        elif record.knows(["reference"]):
            names = [name for name in names if name not in OUTPUTS]
    return next(iter(names), None)


def answers_in(record: Record, column: str) -> list[str]:
    value = record.take(column)
    given, is_cell = record.columns.given, record.is_table and isinstance(value, str)
    if column in LISTS or column in (given.get("answers"), given.get("all_answers")):
        value = as_list(value)
    elif is_cell and _lists_answers(inner := unpacked(value)):
        value = inner
    elif is_cell and (loss := _NEGATIVE.fullmatch(value.strip())):
        value = f"-{loss[1] or loss[2]}"
    elif is_cell and _ERROR.fullmatch(value.strip()):
        raise BadRow(f"its answer is a spreadsheet's error, {value.strip()}")
    return answers_of(value)


def answers_of(value: Any) -> list[str]:
    return [*dict.fromkeys(filter(None, map(_result, _texts(value))))]


def _lists_answers(value: Any) -> bool:
    """Whether a cell holds several answers, and not one that looks like a list of numbers or like JSON."""
    if isinstance(value, Mapping):
        return isinstance(value.get("text"), list)
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _texts(value: Any) -> list[str]:
    """SQuAD keeps its answers under `text`, and TriviaQA under `aliases`. Any other object is an answer in JSON."""
    if isinstance(value, list):
        return [text for each in value for text in _texts(each)]
    if isinstance(value, Mapping):
        is_wrapper = len(value) == 1 or value.keys() & {"answer_start", "aliases", "role", "type"}
        if is_wrapper and (names := [name for name in _TEXTS if name in value]):
            return _texts([value[name] for name in names])
        return [json.dumps(value, ensure_ascii=False, default=str)]
    return [] if is_blank(value) else [scalar_text(value)]


def _result(answer: str) -> str:
    """An answer without its reasoning trace or its working."""
    answer = after_trace(answer)
    return worked[1].strip() if (worked := _WORKED.search(answer)) else boxed(answer) or answer
