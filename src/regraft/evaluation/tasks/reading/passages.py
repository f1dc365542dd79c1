"""A row's documents, as text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from regraft.data.fields import is_blank, normal_fields
from regraft.evaluation.tasks.reading.cells import scalar_text, unpacked
from regraft.evaluation.tasks.reading.columns import IDEAL, RETRIEVED, Record

_BODIES = (
    *("text", "content", "contents", "page_content", "paragraph_text", "passage_text", "sentences", "body"),
    *("context", "contexts", "passage", "document", "snippet", "chunk"),
)
# DeepEval joins passages with a bar, and may put each one's source before it.
_DEEPEVAL_BAR = re.compile(r"(?<![\s|-])\|(?![\s|-])")
_DEEPEVAL_SOURCE = re.compile(r"\Adeepeval_source=([^\n]*?),deepeval_context=")


def documents(record: Record) -> list[str]:
    """The passages that the model is given. Where a row has those that were retrieved, the ideal ones are not."""
    names = record.holding("context")
    if "context" not in record.columns.mapped:
        retrieved = [name for name in names if name in RETRIEVED]
        names = retrieved[:1] or [name for name in names if name not in IDEAL] or names
    passages: list[str] = []
    for name in names:
        earlier = set(passages)
        passages += [passage for passage in passages_in(record, name) if passage not in earlier]
    return passages


def passages_in(record: Record, column: str) -> list[str]:
    value = record.take(column)
    if isinstance(value, str) and _holds_passages(inner := unpacked(value)):
        value = inner
    elif isinstance(value, str) and record.knows(("expected_output", "actual_output")):
        value = _DEEPEVAL_BAR.split(value)
    return [*filter(None, _passages(value))]


def _holds_passages(value: Any) -> bool:
    """Whether this is a list of passages, and not a document that is itself JSON."""
    if isinstance(value, Mapping):
        return any(isinstance(value.get(name), list) for name in _BODIES)
    return isinstance(value, list) and all(isinstance(each, str) or _titled(each) for each in value)


def _passages(value: Any) -> Iterator[str]:
    """A passage's other fields stay out of the prompt, since some say which passage has the answer."""
    if isinstance(value, Mapping) and _holds_passages(value) and not isinstance(value.get("title"), str):
        # The Hub keeps a list of objects as an object of lists.
        lists = {name: items for name, items in value.items() if isinstance(items, list)}
        count = max(map(len, lists.values()))
        value = [{name: items[at] for name, items in lists.items() if at < len(items)} for at in range(count)]
    for each in value if isinstance(value, list) else [value]:
        if titled := _titled(each):
            yield "\n".join(filter(None, titled))
        elif isinstance(each, list) and all(isinstance(part, str) for part in each):
            yield _joined(each)
        elif isinstance(each, Mapping | list):
            yield json.dumps(each, ensure_ascii=False, default=str)
        elif not is_blank(each):
            yield _DEEPEVAL_SOURCE.sub("\\1\n", scalar_text(each))


def _titled(passage: Any) -> tuple[str, str] | None:
    """The title and the text of an object, or of HotpotQA's pair of a title and its sentences."""
    if isinstance(passage, list) and len(passage) == 2 and isinstance(passage[1], list):
        passage = {"title": passage[0], "text": passage[1]}
    fields = normal_fields(passage) if isinstance(passage, Mapping) else {}
    body = next((fields[name] for name in _BODIES if isinstance(fields.get(name), str | list)), None)
    if body is None or (isinstance(body, list) and not all(isinstance(part, str) for part in body)):
        return None
    title = fields.get("title")
    return title.strip() if isinstance(title, str) else "", scalar_text(body) if isinstance(body, str) else _joined(
        body
    )


def _joined(sentences: list[str]) -> str:
    return " ".join(filter(None, map(scalar_text, sentences)))
