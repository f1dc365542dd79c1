"""A row's or a message's named values. Whatever has content and is never taken is reported as ignored."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from regraft.data.documents import THINK, BadRow

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


class Fields:
    def __init__(self, row: Any, prefix: str = "") -> None:
        self.named, self.prefix = normal_fields(row), prefix
        self._given = {name: value for name, value in self.named.items() if not is_blank(value)}
        self._taken, self._inner = set[str](), list[Fields]()
        self._sources = {name: name for name in self.named}

    def __contains__(self, name: str) -> bool:
        return name in self._sources and self._sources[name] in self._given

    def rename(self, columns: Mapping[str, str]) -> None:
        """Keep only the fields in `columns`, which maps our names to the row's own."""
        self._sources = {ours: theirs.strip().lower() for ours, theirs in columns.items()}

    def peek(self, *names: str) -> Any:
        """The value of the first of these fields that has content, or None."""
        return next((self._given[self._sources[name]] for name in names if name in self), None)

    def take(self, *names: str) -> Any:
        """As `peek`, and count that field as read."""
        self._taken.update([self._sources[name] for name in names if name in self][:1])
        return self.peek(*names)

    def knows(self, names: Iterable[str]) -> bool:
        """Whether the row has one of these fields, even if it is blank."""
        return any(self._sources.get(name) in self.named for name in names)

    def inner(self, row: Any, prefix: str) -> "Fields":
        return self.include(Fields(row, prefix))

    def include(self, fields: "Fields") -> "Fields":
        """Report what is ignored of `fields` with what is ignored here."""
        self._inner.append(fields)
        return fields

    @property
    def read(self) -> set[str]:
        return self._taken

    @property
    def ignored(self) -> set[str]:
        own = {self.prefix + name for name in self._given.keys() - self._taken}
        return own.union(*(fields.ignored for fields in self._inner))


def normal_fields(row: Any) -> dict[str, Any]:
    """`row` under lower-case names without stray spaces."""
    if not isinstance(row, Mapping):
        raise BadRow(f"expected an object with named fields, not {shown(row)}")
    return {str(name).strip().lower(): value for name, value in row.items()}


def is_blank(value: Any) -> bool:
    """Whether a value is empty. That includes NaN, which pandas writes for an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        return "".join(map(_part_text, value))
    raise BadRow(f"expected text, not {shown(value)}")


def as_truth(value: Any) -> bool | None:
    """Read a yes or a no, however a table spells it. Anything else gives None."""
    text = str(value).strip().lower().removesuffix(".0")
    return {"0": False, "1": True, **_TRUTHS}.get(text)


def decoded(value: Any, what: str) -> Any:
    """Parse a nested value if it is JSON in a string, as in tables and ShareGPT."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} must be JSON, not {shown(value)}") from error


def shown(value: Any) -> str:
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _part_text(part: Mapping[str, Any]) -> str:
    if part.get("type") in ("thinking", "reasoning"):
        return THINK.around(as_text(part.get(part["type"]) or part.get("text") or ""), "")
    if (text := part.get("text", part.get("value"))) is None:
        raise BadRow(f"expected text, not {shown(part)}")
    return as_text(text)
