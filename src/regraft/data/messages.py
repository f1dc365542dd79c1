"""Messages and tools, from the forms of OpenAI, ShareGPT, axolotl and Ragas to the one that chat templates take."""

from collections.abc import Mapping
from typing import Any

from regraft.data.documents import THINK, BadRow, Message
from regraft.data.fields import Fields, as_text, as_truth, decoded, normal_fields, shown
from regraft.errors import suggest

TRACE = ("reasoning_content", "reasoning", "thinking", "reasoning_trace", "thought")
_CONTENT = ("content", "value", "text")
_MASK = ("weight", "train", "training", "loss")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}


def parse_messages(turns: Any, row: Fields) -> list[Message]:
    turns = [turns] if isinstance(turns, Mapping) else turns
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"expected a list of messages, not {shown(turns)}")
    return [_message(row.inner(turn, "messages.")) for turn in turns]


def parse_tools(tools: Any) -> list[dict[str, Any]]:
    listed = _listed(decoded(tools, "the tools"))
    return [{"type": "function", "function": _without_nulls(_function(tool))} for tool in listed]


def with_trace(content: str, fields: Fields) -> str:
    return THINK.around(as_text(trace), content) if (trace := fields.take(*TRACE)) else content


def _message(fields: Fields) -> Message:
    speaker = fields.take("role", "from", "speaker", "type")
    if speaker == "system" and str(fields.peek("name")).startswith("example_"):  # the examples of OpenAI's evals
        speaker = fields.take("name").removeprefix("example_")
    if not isinstance(speaker, str):
        raise BadRow("a message has no role")
    speaker = speaker.strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"unknown role {shown(speaker)}. {suggest(speaker, _ROLES).removesuffix('.')}")

    role, content, calls = _ROLES[speaker], fields.take(*_CONTENT), fields.take("tool_calls", "function_call")
    if speaker == "function_call":
        content, calls = None, content
    if content is None and not calls and not any(isinstance(fields.named.get(name), str) for name in _CONTENT):
        raise BadRow(f"a message from '{speaker}' has no content")
    message: Message = {"role": role, "content": with_trace("" if content is None else as_text(content), fields)}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in _listed(decoded(calls, "a tool call"))]
    if role == "tool":
        message |= {name: fields.take(name) for name in ("tool_call_id", "name") if name in fields}
    # axolotl can mask part of a reply. That would teach the rest without its start, so all of it is masked.
    parts = _listed(decoded(fields.take("train_detail", "training_detail") or [], "train_detail"))
    masks = [*map(fields.take, _MASK), *(normal_fields(part).get("train") for part in parts)]
    return message | {"train": False} if role == "assistant" and False in map(as_truth, masks) else message


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function(call)
    # Arrow pads objects, but not the JSON in a string, whose nulls are meant.
    arguments = decoded(
        _without_nulls(function.get("arguments", function.get("args"))) or {}, "a tool call's arguments"
    )
    identity = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}, **identity}


def _function(tool: Any) -> dict[str, Any]:
    """A tool or a call of one, which OpenAI's form wraps and ShareGPT's does not."""
    fields = normal_fields(tool)
    function = normal_fields(fields.get("function") or fields)
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool or a tool call has no name")
    return function


def _without_nulls(value: Any) -> Any:
    """Drop null values. Arrow gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
