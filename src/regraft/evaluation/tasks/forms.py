"""The benchmarks' rows, as their authors' files and the Hub give them."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from regraft.data.documents import BadRow, located
from regraft.data.fields import normal_fields
from regraft.data.readers.csv_rows import SEPARATORS, records
from regraft.data.readers.files import open_rows
from regraft.data.readers.rows import Line, Row, all_rows
from regraft.errors import UserError
from regraft.evaluation.tasks.choices import ChoiceQuestion
from regraft.evaluation.tasks.problems import Problem

NamedValues = dict[str, Any]

_COLUMNS = ("question", "query", "goal", "problem", "choices", "answer")
_MMLU_CELLS = 6
_TITLE_ROWS = 20


def mmlu_question(fields: NamedValues) -> ChoiceQuestion:
    options = _choices(fields)
    listed = "".join(f"\n{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
    subject = str(fields.get("subject") or "").replace("_", " ")
    letters = list(ascii_uppercase[: len(options)])
    return ChoiceQuestion(
        f"{_text(fields, 'question')}{listed}\nAnswer:", letters, _right(fields, len(options)), subject
    )


def arc_question(fields: NamedValues) -> ChoiceQuestion:
    question, options = _text(fields, "question", "query").removeprefix("Question: "), _choices(fields)
    if isinstance(fields["choices"], dict):  # on the Hub, labelled by letters or by digits from 1
        labels, key = [str(label) for label in fields["choices"].get("label", ())], _text(fields, "answerkey")
        fields = {"answer": labels.index(key) if key in labels else key}
    return ChoiceQuestion(f"Question: {question}\nAnswer:", options, _right(fields, len(options)))


def piqa_question(fields: NamedValues) -> ChoiceQuestion:
    options = [_text(fields, "sol1"), _text(fields, "sol2")]
    return ChoiceQuestion(f"Question: {_text(fields, 'goal')}\nAnswer:", options, _right(fields, len(options)))


def gsm8k_problem(fields: NamedValues) -> Problem:
    working, _, result = _text(fields, "answer").rpartition("####")
    return Problem(_text(fields, "question"), result.strip(), re.sub(r"<<[^<>]*>>", "", working).strip())


def math_problem(fields: NamedValues) -> Problem:
    return Problem(_text(fields, "problem"), _text(fields, "answer"), str(fields.get("solution") or ""))


def plain_rows(path: Path) -> Iterator[Row]:
    return all_rows(open_rows(path, _COLUMNS))


def mmlu_rows(path: Path) -> Iterator[Row]:
    """The authors' files are tables without a header, named for their subject: question, four options, letter."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        yield from plain_rows(path)
        return
    starts = (
        (offset, separator)
        for separator in SEPARATORS
        for offset, cells in islice(records(path, separator, strict=False), _TITLE_ROWS)
        if len(cells) >= _MMLU_CELLS and cells[_MMLU_CELLS - 1].strip().upper() in tuple("ABCD")
    )
    offset, separator = min(starts, default=(0, ","))
    # Anything as wide as a question above the first good one must be a header, or else it is a bad question.
    above = [(at, cells) for at, cells in islice(records(path, separator, strict=False), _TITLE_ROWS) if at < offset]
    wide = (at for at, cells in above if len([*filter(None, cells)]) > 2 and cells[0].strip().lower() not in _COLUMNS)
    subject = re.sub(r"_(dev|val|test)$", "", path.stem.lower())
    for at, cells in records(path, separator, next(wide, offset)):
        if len(cells) < _MMLU_CELLS or any(cell.strip() for cell in cells[_MMLU_CELLS:]):
            raise UserError(
                f"{Line(path, at)}: expected a question, four options and a letter, not {len(cells)} cells."
            )
        yield Row(Line(path, at), {"question": cells[0], "choices": cells[1:5], "answer": cells[5], "subject": subject})


def piqa_rows(path: Path) -> Iterator[Row]:
    """The authors keep the answers in a file of their own, one to a line."""
    rows, answers = plain_rows(path), path.with_name(f"{path.stem}-labels.lst")
    if not answers.is_file():
        yield from rows
        return
    questions, labels = list(rows), answers.read_text(encoding="utf-8-sig", errors="replace").split()
    if len(labels) != len(questions):
        raise UserError(f"{answers} has {len(labels):,} labels, but {path} has {len(questions):,} questions.")
    for row, label in zip(questions, labels, strict=True):
        with located(row.place):
            fields = normal_fields(row.value())
        yield Row(row.place, fields | {"label": label})


def _text(fields: NamedValues, *names: str) -> str:
    for name in names:
        if isinstance(value := fields.get(name), str | int | float) and str(value).strip():
            return str(value).replace("\r\n", "\n").strip()
    raise BadRow(f"it has no '{names[0]}'")


def _choices(fields: NamedValues) -> list[str]:
    choices = fields.get("choices")
    choices = choices.get("text") if isinstance(choices, dict) else choices
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(ascii_uppercase):
        raise BadRow("'choices' must be a list of 2 to 26 options")
    return [str(choice).replace("\r\n", "\n").strip() for choice in choices]


def _right(fields: NamedValues, options: int) -> int:
    given = _text(fields, "answer", "gold", "label").upper().removesuffix(".0")
    for names in (list(ascii_uppercase[:options]), [str(index) for index in range(options)]):
        if given in names:
            return names.index(given)
    raise BadRow(
        f"its answer {given[:20]!r} is neither the letter nor the index from 0 of one of its {options} choices"
    )
