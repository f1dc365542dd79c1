"""Tool calls and JSON answers, compared as values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_NOT_TEXT = ("integer", "number", "float", "boolean", "array", "object")
_MOST_PAIRED = 32  # calls; pairing is not linear, so more than these are compared in their order


class Call(NamedTuple):
    name: str
    arguments: Any  # by name; None if any will do

    def __str__(self) -> str:
        arguments = self.arguments.items() if isinstance(self.arguments, Mapping) else ()
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in arguments)})"


class AnyOf:
    """The values that are right for an argument. An empty string among them lets it be left out."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    def __repr__(self) -> str:
        return " or ".join(map(repr, self.values))


class Untyped(str):
    """A value from a format that writes strings, numbers and lists alike."""


def same_calls(given: Sequence[Call], wanted: Sequence[Call], tools: Sequence[Any] = ()) -> bool:
    """Whether the calls can be paired off, in any order."""
    if len(given) != len(wanted):
        return False
    if len(given) > _MOST_PAIRED:
        return all(_same_call(call, each, tools) for call, each in zip(given, wanted, strict=True))
    fits = [[at for at, call in enumerate(given) if _same_call(call, each, tools)] for each in wanted]
    owners: dict[int, int] = {}

    def pair(index: int, tried: set[int]) -> bool:
        for at in fits[index]:
            if at not in tried:
                tried.add(at)
                if at not in owners or pair(owners[at], tried):
                    owners[at] = index
                    return True
        return False

    return all(pair(index, set()) for index in range(len(wanted)))


def same_value(given: Any, wanted: Any) -> bool:
    """Numbers are equal by value, and strings but for case and outer spaces. "1", 1 and true all differ."""
    if isinstance(wanted, AnyOf):
        return any(same_value(given, each) for each in wanted.values)
    if isinstance(given, Untyped) and not isinstance(wanted, str):
        given = _typed(given)
    if isinstance(wanted, Mapping):
        return isinstance(given, Mapping) and _same_arguments(given, wanted, {})
    if isinstance(wanted, list):
        return isinstance(given, list | tuple) and len(given) == len(wanted) and all(map(same_value, given, wanted))
    if isinstance(wanted, str):
        return isinstance(given, str) and given.strip().casefold() == wanted.strip().casefold()
    return isinstance(given, bool) == isinstance(wanted, bool) and given == wanted


def parameters_of(name: str, tools: Sequence[Any]) -> Mapping[str, Any]:
    """The schema of each of a tool's parameters."""
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(properties, Mapping):
        return {}
    return {key: each for key, each in properties.items() if isinstance(each, Mapping)}


def _same_call(given: Call, wanted: Call, tools: Sequence[Any]) -> bool:
    if given.name != wanted.name or not isinstance(given.arguments, Mapping):
        return False
    if wanted.arguments is None:
        return True
    schemas = parameters_of(wanted.name, tools)
    # A table or a format with tags gives the expected values as text.
    typed = {name for name, schema in schemas.items() if schema.get("type") in _NOT_TEXT}
    right = {
        name: _typed(each) if name in typed and isinstance(each, str) else each
        for name, each in wanted.arguments.items()
    }
    return _same_arguments(given.arguments, right, {name: schema.get("default") for name, schema in schemas.items()})


def _same_arguments(given: Mapping[str, Any], wanted: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """An argument that is left out has its default, or else is null."""

    def agrees(name: str) -> bool:
        right = wanted.get(name, defaults.get(name))
        if given.get(name) is not None:
            return same_value(given[name], right)
        return (isinstance(right, AnyOf) and "" in right.values) or same_value(defaults.get(name), right)

    return all(map(agrees, {*given, *wanted}))


def _typed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
