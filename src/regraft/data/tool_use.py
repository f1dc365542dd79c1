"""Tool calls in the form that a chat template takes. Templates differ on ids, arguments and empty content."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from regraft.data.documents import Message

_NAME, _RESULT, _DESCRIPTION = "probe_name", "probe_result", "probe_description"
_TOOL = {"name": _NAME, "description": _DESCRIPTION, "parameters": {"type": "object", "properties": {}}}
_CALL = {"type": "function", "id": "call_1", "function": {"name": _NAME, "arguments": {"probe_argument": "a"}}}
SAMPLE_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_CHAT: list[Message] = [
    {"role": "user", "content": "a"},
    SAMPLE_CALL,
    {"role": "tool", "content": _RESULT},
]


class ToolForm(NamedTuple):
    short_ids: bool
    """Whether an id must be nine letters and digits, as in Mistral's templates."""
    json_arguments: bool
    no_content: bool
    """Whether the content beside a call must be None rather than an empty string."""

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        """Write messages in this form. Every call gets an id; a result without one answers the oldest open call."""
        written, unanswered = [], list[str]()
        for turn, message in enumerate(messages):
            if calls := [self._call(call, f"{turn} {at}") for at, call in enumerate(message.get("tool_calls", ()))]:
                unanswered = [call["id"] for call in calls]
                content = message["content"] or (None if self.no_content else "")
                message = message | {"content": content, "tool_calls": calls}
            elif message["role"] == "tool":
                id = self._id(message.get("tool_call_id") or next(iter(unanswered), None), str(turn))
                message, unanswered = message | {"tool_call_id": id}, [each for each in unanswered if each != id]
            written.append(message)
        return written

    def _call(self, call: dict[str, Any], place: str) -> dict[str, Any]:
        function = call["function"]
        arguments = {"arguments": _json(function["arguments"])} if self.json_arguments else {}
        return call | {"id": self._id(call.get("id"), place), "function": function | arguments}

    def _id(self, given: object, place: str) -> str:
        if given and (not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", str(given))):
            return str(given)
        return hashlib.sha256(str(given or place).encode()).hexdigest()[:9]


def find_tool_form(render: Callable[[list[Message], list[Any]], str]) -> ToolForm | None:
    """The plainest form in which `render` writes both a call and its result. It gives nothing for what it rejects."""
    for no_content, json_arguments, short_ids in product((False, True), repeat=3):
        form = ToolForm(short_ids, json_arguments, no_content)
        text = render(form(_CHAT), [{"type": "function", "function": _TOOL}])
        if "probe_argument" in text and _RESULT in text:
            return form
    return None


def spelled_out(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """Write calls, results and the tools on offer as text in Hermes's tags, for a template that would drop them."""

    def as_text(message: Message) -> Message:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        calls = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ()))
        return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}

    spelled = list(map(as_text, messages))
    if tools:
        offer = f"You may call these functions:\n<tools>\n{_json([tool['function'] for tool in tools])}\n</tools>"
        spelled[0]["content"] = f"{offer}\n\n{spelled[0]['content']}"
    return spelled


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
