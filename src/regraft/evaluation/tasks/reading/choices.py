"""A row's choices, and which of them its answer names."""

import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from regraft.data.documents import BadRow, located
from regraft.data.fields import as_truth, is_blank
from regraft.evaluation.tasks.reading.cells import as_list, scalar_text
from regraft.evaluation.tasks.reading.columns import Record
from regraft.terminal import say

_COLUMN = re.compile(r"(?:option|choice)[ _]?([a-z]|\d{1,2})|([a-z])")


class Choices(NamedTuple):
    texts: list[str]
    keys: Sequence[str] = ()  # the row's own names for them


_WAYS: dict[str, Callable[[Choices], Sequence[str]]] = {
    "own key": lambda choices: choices.keys,
    "text": lambda choices: choices.texts,
    "letter": lambda choices: ascii_uppercase[: len(choices.texts)],
    "letter and text": lambda choices: [
        f"{one}. {text}" for one, text in zip(ascii_uppercase, choices.texts, strict=False)
    ],
    "truth": lambda choices: [str(as_truth(text)) for text in choices.texts],
    "index from 0": lambda choices: [str(index) for index in range(len(choices.texts))],
    "index from 1": lambda choices: [str(index + 1) for index in range(len(choices.texts))],
}


def choices_of(record: Record) -> Choices:
    if (given := record.part("choices")) is None:
        return Choices([]) if "choices" in record.columns.mapped else _in_columns(record)
    given = as_list(given)
    if isinstance(given, Mapping) and isinstance(given.get("text"), list):  # ARC on the Hub
        keys, texts = given.get("label") or [], given["text"]
    elif isinstance(given, Mapping):
        keys, texts = list(given), list(given.values())
    elif isinstance(given, list) and all(isinstance(each, Mapping) for each in given):
        keys, texts = [each.get("label", "") for each in given], [each.get("text", each) for each in given]
    else:
        keys, texts = [], [each for each in (given if isinstance(given, list) else [given]) if not is_blank(each)]
    texts = [str(each) if isinstance(each, bool) else scalar_text(each) for each in texts]
    if len(set(texts)) < 2:
        raise BadRow("its choices must be two or more different ones, as a list or with | between them")
    return Choices(texts, [*map(str, keys)] if len(keys) == len(texts) else ())


def _in_columns(record: Record) -> Choices:
    free = (name for name in record.named if name in record and name not in record.columns.mapped.values())
    columns = {match[1] or match[2]: name for name in free if (match := _COLUMN.fullmatch(name))}
    for keys in (ascii_uppercase.lower(), [str(number) for number in range(100)]):
        if len(found := [key for key in keys if key in columns]) > 1 and keys[1] in found:
            return Choices([scalar_text(record.take(columns[key])) for key in found], found)
    return Choices([])


def spelled_out(rows: Sequence[tuple[object, Choices, Sequence[str]]]) -> list[list[str]]:
    """For each row's place, choices and answers, the choices that its answers name.

    Where the choices are numbers, an answer could be read in two ways. The way that fits most rows is tried first.
    """
    named = {
        way: [[_named(answer, choices.texts, keys(choices)) for answer in answers] for _, choices, answers in rows]
        for way, keys in _WAYS.items()
    }
    fitting = {way: sum(map(all, found)) for way, found in named.items()}
    best, *others = ways = sorted(_WAYS, key=lambda way: -fitting[way])
    rival = next((way for way in others if fitting[way] == len(rows) and named[way] != named[best]), None)
    if rival and best != "own key":
        say(f"The answers could give a choice's {best} or its {rival}. They are taken for its {best}.")
    # Rows of one file do not count in both ways.
    ways.remove([way for way in ways if way.startswith("index")][-1])

    spelled = []
    for at, (place, choices, answers) in enumerate(rows):
        with located(place):
            if not (texts := next(filter(all, (named[way][at] for way in ways)), None)):
                raise BadRow(
                    f"its answer {', '.join(answers)[:40]!r} is not the text, the letter or the index "
                    f"of one of its {len(choices.texts)} choices"
                )
        spelled.append(texts)
    return spelled


def _named(answer: str, texts: Sequence[str], keys: Sequence[str]) -> str:
    """The choice that has this key, or nothing. Case counts only where it tells two apart."""
    loosely = answer.strip("().").removesuffix(".0").casefold()
    for wanted, known in ((answer, list(keys)), (loosely, [each.strip("().").casefold() for each in keys])):
        if wanted and wanted in known:
            return texts[known.index(wanted)]
    return ""
