"""A user's own questions or chats with their answers, in the forms that people keep them in."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from regraft.data.documents import BadRow, Document, Message, after_trace, located
from regraft.data.fields import is_blank, normal_fields
from regraft.data.layouts import CONTENT_COLUMNS, parse_document, row_fields
from regraft.data.readers.files import open_rows
from regraft.data.readers.rows import Row, all_rows
from regraft.evaluation.tasks.forms import NamedValues
from regraft.terminal import say_once

_ANSWER = ["answers", "answer", "answerkey", "reference", "target", "expected", "gold", "label"]
_ANSWER += ["completion", "response", "output", "solution"]
_CONTEXT = ("context", "passage", "document", "text", "content")
_CHOICES = ("choices", "options")
_CHOICE_COLUMN = re.compile(r"(?:option|choice)[ _]?([a-z]|\d{1,2})|([a-z])")
_QUESTION = CONTENT_COLUMNS.difference(_CONTEXT)
_REQUEST = "Reply with one of these options, exactly as it is written:"


@dataclass(frozen=True)
class OwnQuestion:
    row: int  # from 1, among those that are not blank
    place: object  # prints as the file and line
    question: str  # the last turn, without the context and the choices
    chat: list[Message]  # all that the model is shown
    tools: list[Any]
    answers: list[str]  # any one is right; with choices, they are among those
    choices: list[str]


def own_rows(path: Path) -> Iterator[Row]:
    return all_rows(open_rows(path, {*_QUESTION, *_ANSWER, *_CONTEXT, *_CHOICES}))


def parse_questions(rows: Iterable[Row]) -> list[OwnQuestion]:
    questions: list[OwnQuestion] = []
    for row in rows:
        with located(row.place):
            value = row.value()
            fields = normal_fields({"messages": value} if isinstance(value, list) else value)
            if given := {name: value for name, value in fields.items() if not is_blank(value)}:
                questions.append(_question(given, len(questions) + 1, row.place))
    return _with_choices_spelled_out(questions)


def _question(fields: NamedValues, row: int, place: object) -> OwnQuestion:
    document = _document(fields, place)
    chat, answers = document.messages, _answers(fields)
    replies = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    if replies and (not answers or replies[-1] == len(chat) - 1):
        chat, answers = chat[: replies[-1]], answers or [chat[replies[-1]]["content"]]
    if not (answers := [*filter(None, map(after_trace, answers))]):
        raise BadRow("it has no 'answer' or 'answers', and no reply from the assistant to take for one")
    asking = [message for message in chat if message["role"] == "user"]
    if not asking:
        raise BadRow("no message from the user comes before its answer")

    question, choices = asking[-1]["content"], _choices(fields)
    if context := _first(fields, _CONTEXT):
        passages = map(_text, context if isinstance(context, list) else [context])
        asking[0]["content"] = "\n\n".join([*passages, asking[0]["content"]])
    if choices:
        asking[-1]["content"] += f"\n\n{_REQUEST}" + "".join(f"\n- {choice}" for choice in choices)
    return OwnQuestion(row, place, question, chat, document.tools, answers, choices)


def _document(fields: NamedValues, place: object) -> Document:
    asked = {name: value for name, value in fields.items() if name in _QUESTION}
    beside = {name: fields[name] for name in ("system", "history", "tools") if name in fields}
    if not asked:
        raise BadRow(f"it has no 'question', 'prompt' or 'messages', only: {', '.join(list(fields)[:12])}")
    return parse_document(row_fields(asked | beside), place)


def _answers(fields: NamedValues) -> list[str]:
    given = _first(fields, _ANSWER)
    # A single answer may itself look like a list, or hold a "|".
    if "answers" in fields or isinstance(given, list | dict):
        return _texts(given)
    return [] if given is None else [_text(given)]


def _choices(fields: NamedValues) -> list[str]:
    if (given := _first(fields, _CHOICES)) is not None:
        if len(set(choices := _texts(given))) < 2:
            raise BadRow("its choices must be two or more different ones, as a list or with | between them")
        return choices
    columns = {match[1] or match[2]: fields[name] for name in fields if (match := _CHOICE_COLUMN.fullmatch(name))}
    for labels in (ascii_uppercase.lower(), [str(number) for number in range(100)]):
        if len(found := [label for label in labels if label in columns]) > 1 and labels[1] in found:
            return [_text(columns[label]) for label in found]
    return []


def _with_choices_spelled_out(questions: list[OwnQuestion]) -> list[OwnQuestion]:
    """Replace each answer by the choice that it names, by its text, its letter or its index.

    Where the choices are numbers, an answer could be read in two ways. The way that fits most rows is tried first.
    """
    chosen = [each for each in questions if each.choices]
    named = {
        way: [[_named(answer, each.choices, label) for answer in each.answers] for each in chosen]
        for way, label in _LABELS.items()
    }
    fitting = {way: sum(map(all, found)) for way, found in named.items()}
    best, second, _ = ways = sorted(_LABELS, key=lambda way: -fitting[way])
    if fitting[best] == fitting[second] == len(chosen) and named[best] != named[second]:
        say_once(f"The answers could give a choice's {best} or its {second}. They are taken for its {best}.")
    elif best == "index from 0" and not any("0" in each.answers for each in chosen):
        say_once("No answer is 0, but the choices are counted from 0. If yours count from 1, write letters instead.")

    spelled = {}
    for at, each in enumerate(chosen):
        with located(each.place):
            if not (answers := next(filter(all, (named[way][at] for way in ways)), None)):
                raise BadRow(
                    f"its answer {', '.join(each.answers)[:40]!r} is not the text, the letter or the index from 0 "
                    f"of one of its {len(each.choices)} choices"
                )
        spelled[each.row] = replace(each, answers=answers)
    return [spelled.get(each.row, each) for each in questions]


_LABELS: dict[str, Callable[[int, str], str]] = {
    "text": lambda index, choice: choice,
    "letter": lambda index, choice: ascii_uppercase[index : index + 1],
    "index from 0": lambda index, choice: str(index),
}


def _named(answer: str, choices: Sequence[str], label: Callable[[int, str], str]) -> str:
    """The choice that has this label, or nothing. Case counts only where it tells two apart."""
    labels = [label(*pair) for pair in enumerate(choices)]
    loosely = answer.strip("().").removesuffix(".0").casefold()
    for wanted, known in ((answer, labels), (loosely, [each.strip("().").casefold() for each in labels])):
        if wanted and wanted in known:
            return choices[known.index(wanted)]
    return ""


def _texts(value: Any) -> list[str]:
    """A list. SQuAD and ARC keep theirs under "text"; a table's cell has JSON, Python's syntax, or | between items."""
    if isinstance(value, str):
        value = _in_cell(value.strip())
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    return [_text(each) for each in (value if isinstance(value, list) else [value]) if not is_blank(each)]


def _in_cell(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell.split("|")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("text", value.get("content", value))
    if isinstance(value, list | dict | set | bytes) or value is None:
        raise BadRow(f"expected text or a number, not {repr(value)[:60]}")
    if isinstance(value, float) and value.is_integer():  # as a spreadsheet or a data frame stores 7
        value = int(value)
    return str(value).replace("\r\n", "\n").strip()


def _first(fields: NamedValues, names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if name in fields), None)
