"""Chats as a model's template writes them, and where the replies lie in that text.

Templates drop reasoning traces from replies, each by its own tags, and few mark what the assistant wrote. So a
template is shown a numbered slot for each reply, and the reply itself is put in afterwards.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from regraft.data.documents import BadRow, Message
from regraft.terminal import say_once

# For a base model, which has no template.
_PLAIN_TEMPLATE = (
    "{{ opening }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Unicode reserves these two code points for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_SLOT = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_EMPTY_TRACE = re.compile(r"<think>\s*</think>\s*$")

# Made-up chats, from which a template's habits are learned.
_EXCHANGE: list[Message] = [{"role": "user", "content": _OPEN}, {"role": "assistant", "content": _CLOSE}]
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"type": "function", "function": {"name": _CLOSE, "arguments": {"x": 1}}}
_TOOL_USE: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "b"},
    {"role": "assistant", "content": "c"},
]


class Rendered(NamedTuple):
    text: str
    replies: list[range]  # characters, each with the token that ends its turn


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before any text: its beginning-of-text token, or nothing."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else _PLAIN_TEMPLATE
        self._opening = tokenizer.decode(opening_tokens(tokenizer))
        if not (exchange := self._trial(_EXCHANGE, [])):
            say_once("The model's chat template cannot write a question and its answer, so chats get plain turns.")
            self._template = _PLAIN_TEMPLATE
            exchange = self._trial(_EXCHANGE, [])
        between, _, after = exchange.partition(_OPEN)[2].partition(_CLOSE)
        self._before_reply = _EMPTY_TRACE.sub("", between).rstrip(" ")
        self._end_of_turn = next(iter(re.findall(r"<[^<>]*>|\S+", after)), "")
        self._knows_tools = bool(self._trial(_TOOL_USE, [_TOOL]))

    def prompt(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> list[int]:
        """The tokens from which a model writes the next reply, as it would in use."""
        text = self._apply(*self._adapted(messages, tools), add_generation_prompt=True)
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def reply_text(self, prompt: Sequence[int], reply: Sequence[int], stop: Collection[int]) -> tuple[str, bool]:
        """What a model wrote after `prompt` as a message's content, and whether it ended its turn."""
        text = self._tokenizer.decode([token for token in reply if token not in stop], skip_special_tokens=True)
        ended = any(token in stop for token in reply[-1:])
        if self._template is _PLAIN_TEMPLATE:  # a base model goes on to write the user's part too
            text, next_turn, _ = text.partition("\nUser:")
            ended |= bool(next_turn)
        if self._tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>"):  # the template opened the trace
            text = f"<think>\n{text}"
        return text.strip(), ended

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), finished: bool = True) -> Rendered:
        """The whole chat with its traces. If it is not `finished`, the text stops where the last reply does."""
        messages, tools = self._adapted(messages, tools)
        fillings: list[tuple[int, str]] = []

        def slot(turn: int, filling: str) -> str:
            fillings.append((turn, filling))
            return f"{_OPEN}{len(fillings) - 1}{_CLOSE}"

        def with_slots(turn: int, message: Message) -> Message:
            content = message["content"].replace(_OPEN, "")
            if message["role"] != "assistant":
                return message | {"content": content}
            calls = [
                call | {"function": call["function"] | {"name": slot(turn, call["function"]["name"])}}
                for call in message.get("tool_calls", ())
            ]
            if core := content.strip():  # the space around it stays, for a template that trims
                content = content.replace(core, slot(turn, core), 1)
            return message | {"content": content} | ({"tool_calls": calls} if calls else {})

        text, *rest = _SLOT.split(self._apply([with_slots(*pair) for pair in enumerate(messages)], tools))
        written: dict[int, range] = {}
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            turn, filling = fillings[int(number)]
            if "</think>" in filling:  # in place of the empty trace that some templates give a reply without one
                text = _EMPTY_TRACE.sub("", text)
            written[turn] = range(written[turn].start if turn in written else len(text), len(text) + len(filling))
            text += filling + following
        if not finished and len(messages) - 1 in written:
            text = text[: written[len(messages) - 1].stop]
        return Rendered(text, self._whole_turns(text, list(written.values())))

    def _whole_turns(self, text: str, written: list[range]) -> list[range]:
        """Widen each reply to all that the model must write, which includes the wrapping of a tool call."""
        turns: list[range] = []
        for index, reply in enumerate(written):
            header = text.rfind(self._before_reply, turns[-1].stop if turns else 0, reply.start)
            limit = written[index + 1].start if index + 1 < len(written) else len(text)
            ending = text.find(self._end_of_turn, reply.stop, limit)
            start = header + len(self._before_reply) if header >= 0 else reply.start
            turns.append(range(start, ending + len(self._end_of_turn) if ending >= 0 else reply.stop))
        return turns

    def _adapted(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[list[Message], list[Any]]:
        """Many templates drop tool calls in silence. For those they are spelled out, as Hermes does."""
        if self._knows_tools:
            return list(messages), list(tools)
        spelled = [_spelled_out(message) for message in messages]
        if tools:
            offer = f"You may call these functions:\n<tools>\n{_json([tool['function'] for tool in tools])}\n</tools>"
            spelled[0]["content"] = f"{offer}\n\n{spelled[0]['content']}"
        return spelled, []

    def _trial(self, messages: list[Message], tools: list[Any]) -> str:
        """What the template writes for a made-up chat, or nothing if it rejects it or leaves out the marked part."""
        try:
            text = self._apply(messages, tools)
        except BadRow:
            return ""
        return text if _CLOSE in text else ""

    def _apply(self, messages: list[Message], tools: list[Any], add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                opening=self._opening,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template rejects it ({error})") from error


def _spelled_out(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ()))
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
