"""The tool calls that a row expects."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from regraft.data.documents import BadRow
from regraft.data.fields import normal_fields, shown
from regraft.data.messages import parse_tools
from regraft.evaluation.tasks.marking.call_formats import BROKEN, calls_in
from regraft.evaluation.tasks.marking.calls import AnyOf, Call, parameters_of
from regraft.evaluation.tasks.reading.cells import as_list, unpacked
from regraft.evaluation.tasks.reading.columns import Record

_ARGUMENTS = ("arguments", "args", "input_parameters", "inputparameters", "parameters", "input")
_ARGUMENT_COLUMNS = ("expected_arguments", "expected_args", "arguments", "args")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def tools_of(record: Record) -> list[Any]:
    """The tools on offer. A `tool` or `function` that is only a name is none."""
    names = (name for name in record.holding("tools") if name.endswith("s") or not _is_name(record.peek(name)))
    return parse_tools(unpacked(record.take(*names)) or [])


def calls_of(record: Record, tools: Sequence[Any]) -> list[Call] | None:
    """The calls in a row's columns for them. If it offers tools and such a column is empty, it wants no call."""
    names = record.holding("tool_calls")
    if not tools and record.holding("answer") and "tool_calls" not in record.columns.mapped:
        # Beside an answer and with no tools on offer, plain `tool_calls` are the log of some run.
        names = [name for name in names if name.startswith(("expected", "reference"))]
    given = record.take(*names)
    if record.knows(_ARGUMENT_COLUMNS) and (given is None or _is_name(given)):
        sole = tools[0]["function"]["name"] if len(tools) == 1 and record.peek(*_ARGUMENT_COLUMNS) else None
        named = (name for name in ("tool", "function") if _is_name(record.peek(name)))
        if name := given or record.take(*named) or sole:
            return [_with_alternatives(Call(name, _arguments(record.take(*_ARGUMENT_COLUMNS) or {})), tools)]
    if given is None:
        return [] if tools and record.knows(record.columns.names("tool_calls")) else None
    if isinstance(given, str) and given is unpacked(given) and (written := calls_in_answer(given, tools)):
        return written
    listed = as_list(given)
    return [_call(each, tools) for each in (listed if isinstance(listed, list) else [listed])]


def calls_in_answer(answer: Any, tools: Sequence[Any]) -> list[Call] | None:
    """The calls that an answer is, if it is any, as an object or as a model would write them."""
    value = unpacked(answer)
    items, names = value if isinstance(value, list) else [value], {tool["function"]["name"] for tool in tools}
    if items and all(isinstance(each, Mapping) and len(each) == 1 and each.keys() <= names for each in items):
        return [_call(each, tools) for each in items]
    if items and all(isinstance(each, str) for each in items):
        text = "\n".join(items)
    else:
        text = json.dumps(value, default=str)
    calls = calls_in(text, tools) if any(mark in text for mark in "{(<") else []
    return calls if calls and BROKEN not in calls else None


def tools_for(calls: Iterable[Call]) -> list[Any]:
    """Tools that these calls would fit, for a file that lists none, as those of Ragas and DeepEval do not."""
    properties: dict[str, dict[str, Any]] = {}
    for call in calls:
        types = {
            name: {"type": _JSON_TYPES.get(type(value), "string")} for name, value in (call.arguments or {}).items()
        }
        properties.setdefault(call.name, {}).update(types)
    return parse_tools(
        [
            {"name": name, "description": name.replace("_", " "), "parameters": {"type": "object", "properties": each}}
            for name, each in sorted(properties.items())
        ]
    )


def _call(given: Any, tools: Sequence[Any]) -> Call:
    if _is_name(given):
        return Call(given.strip(), None)
    if isinstance(given, Mapping) and len(given) == 1 and "name" not in given and "function" not in given:
        ((name, arguments),) = given.items()  # the Berkeley Function Calling Leaderboard's
        return _with_alternatives(Call(name, _arguments(arguments)), tools)
    fields = normal_fields(given)
    fields = normal_fields(fields["function"]) if isinstance(fields.get("function"), Mapping) else fields
    name = fields.get("name") or fields.get("tool") or fields.get("tool_name") or fields.get("function")
    if not isinstance(name, str):
        raise BadRow(f"its expected tool call has no name: {shown(given)}")
    arguments = next((fields[key] for key in _ARGUMENTS if fields.get(key) is not None), None)
    return Call(name, None if arguments is None else _arguments(arguments))


def _arguments(given: Any) -> dict[str, Any]:
    if not isinstance(arguments := unpacked(given), Mapping):
        raise BadRow(f"a tool call's arguments must be a JSON object, not {shown(given)}")
    return dict(arguments)


def _with_alternatives(call: Call, tools: Sequence[Any]) -> Call:
    """Take each argument for a list of right values, if all are lists and the tool's schema shows one too deep."""
    schemas, arguments = parameters_of(call.name, tools), call.arguments

    def is_too_deep(value: Any, schema: Any) -> bool:
        if not isinstance(value, list) or not isinstance(schema, Mapping) or "type" not in schema:
            return False
        is_list = "array" in schema["type"] or schema["type"] in ("tuple", "list")
        return not is_list or any(is_too_deep(item, schema.get("items")) for item in value)

    def alternatives(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: AnyOf(alternatives(each)) if isinstance(each, list) else each for key, each in value.items()}
        return [*map(alternatives, value)] if isinstance(value, list) else value

    are_lists = all(isinstance(value, list) for value in arguments.values())
    if are_lists and any(is_too_deep(value, schemas.get(name)) for name, value in arguments.items()):
        return Call(call.name, alternatives(arguments))
    return call


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value is unpacked(value)
