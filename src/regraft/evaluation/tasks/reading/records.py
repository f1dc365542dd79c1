"""From a source's rows to one flat record for each question."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from regraft.data.documents import located
from regraft.data.fields import is_blank, normal_fields
from regraft.data.layouts import PROMPT_COLUMNS
from regraft.data.readers.arrow_rows import HubDataset
from regraft.data.readers.files import TABLE_SUFFIXES, open_rows
from regraft.data.readers.rows import Row, all_rows
from regraft.errors import UserError, suggest
from regraft.evaluation.tasks.reading.cells import unpacked
from regraft.evaluation.tasks.reading.columns import LEFT_OUT, SPELLINGS, Columns, Record, usual_spelling

# Objects whose fields are the row's own: OpenAI's evals and batches, LangSmith, promptfoo and ARC.
_WRAPPERS = ("item", "body", "inputs", "input", "outputs", "vars", "question")
# Lists of questions, or of what holds them, which share the fields around them.
_NESTS = ("data", "paragraphs", "qas", "questions", "qa_pairs", "goldens", "test_cases", "samples", "examples", "rows")


class _Within(NamedTuple):
    place: object
    number: int

    def __str__(self) -> str:
        return f"{self.place}, question {self.number}"


def read_records(source: str, files: Collection[Path], columns: Columns) -> list[Record]:
    """The records of `files`, or of the data set `source` if there are none."""
    records = [
        record
        for path in files
        for record in _records(_file_rows(path, columns), columns, path.suffix.lower() in TABLE_SUFFIXES)
    ]
    if not files:
        records = [*_records(all_rows(HubDataset(source, "test", "validation", "dev", "train")), columns, False)]
    if not records:
        raise UserError(f"{source} holds no questions.")
    known = {name for record in records for name in record.named if name}
    if missing := next((name for name in columns.mapped.values() if name not in (*known, LEFT_OUT)), None):
        raise UserError(f"{source} has no column '{missing}'. {suggest(missing, sorted(known))}")
    return records


def _file_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """The Berkeley Function Calling Leaderboard keeps each file's answers in a twin, under `possible_answer`."""
    rows = all_rows(open_rows(path, {*SPELLINGS, *_NESTS, *_WRAPPERS, *columns.mapped.values()} - {LEFT_OUT}))
    if not (twin := path.parent / "possible_answer" / path.name).is_file():
        return rows
    answers = {str(fields.get("id")): fields for fields in map(_fields, all_rows(open_rows(twin, SPELLINGS)))}
    return (Row(row.place, (fields := _fields(row)) | answers.get(str(fields.get("id")), {})) for row in rows)


def _records(rows: Iterable[Row], columns: Columns, is_table: bool) -> Iterator[Record]:
    for row in rows:
        with located(row.place):
            flat = [each for each in _flattened(_fields(row), columns) if not all(map(is_blank, each.values()))]
        for number, fields in enumerate(flat, 1):
            yield Record(fields, columns, _Within(row.place, number) if len(flat) > 1 else row.place, is_table)


def _fields(row: Row) -> dict[str, Any]:
    with located(row.place):
        value = row.value()
        if isinstance(value, str | list):
            value = {"question" if isinstance(value, str) else "messages": value}
        return _named(value)


def _named(value: Any) -> dict[str, Any]:
    return {usual_spelling(name): each for name, each in normal_fields(value).items()}


def _flattened(fields: dict[str, Any], columns: Columns) -> Iterator[dict[str, Any]]:
    for name in _WRAPPERS:
        inner = fields.get(name) if name in PROMPT_COLUMNS else unpacked(fields.get(name))
        if isinstance(inner, Mapping) and "role" not in inner and name not in columns.mapped.values():
            fields = {key: value for key, value in fields.items() if key != name} | _named(inner)
    asking = [*columns.names("question"), *columns.names("messages")]
    nest = next((name for name in _NESTS if isinstance(unpacked(fields.get(name)), list)), None)
    if nest is None or any(not is_blank(fields.get(name)) for name in asking):
        yield fields
        return
    around, items = {key: value for key, value in fields.items() if key != nest}, unpacked(fields[nest])
    if all(isinstance(item, Mapping) for item in items):
        for item in items:
            yield from _flattened(around | _named(item), columns)
        return
    answers = unpacked(around.pop("answers", None)) or [None] * len(items)
    if nest == "questions" and isinstance(answers, list) and len(answers) == len(items):
        yield from (around | {"question": item, "answer": answer} for item, answer in zip(items, answers, strict=True))
    else:
        yield fields
