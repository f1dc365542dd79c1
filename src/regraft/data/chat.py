"""Chats as a model meets them.

A training text is the prompt that the template writes for a turn, followed by the reply as the model would write it.
The template's own rendering of a finished chat can differ from that: it may drop a trace, add an empty one, move the
system prompt or leave the last turn open. So we use that rendering only to learn what surrounds a reply. Turns share
one text as long as each prompt extends the text before it.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from regraft.data.documents import KNOWN_MARKERS, THINK, BadRow, Markers, Message, is_learnt, split_trace
from regraft.data.tool_use import SAMPLE_CALL, find_tool_form, spelled_out
from regraft.errors import UserError
from regraft.terminal import say_once

TRACE_TOKENS = 4096
"""The room that a model gets to reason in, beside that for its answer."""

# For a base model, which has no template.
_PLAIN_TEMPLATE = (
    "{{ opening }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# These stand for a message's text. Unicode reserves them for a program's internal use.
_QUESTION, _ANSWER, _TRACE = "\ufdd0", "\ufdd1", "\ufdd2"
_ASKED: Message = {"role": "user", "content": _QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_FIRST_TAG = re.compile(r"\s*(<[^<>]*>|\S+)")
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")

Options = Mapping[str, Any] | None


class Rendered(NamedTuple):
    text: str
    replies: list[range]
    """The characters of each reply, including the token that ends its turn."""
    repeated: int = 0
    """How many characters at its start repeat the chat's previous text."""


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before any text: its beginning-of-text token, or nothing."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text` alone, with no opening token and no warning about its length."""
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def shared_start(question: Sequence[int], answered: Sequence[int]) -> int:
    """Where an answer's tokens begin. Its first may have merged with the last of the question."""
    differing = (at for at, (one, other) in enumerate(zip(question, answered, strict=False)) if one != other)
    return next(differing, len(question))


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else _PLAIN_TEMPLATE
        self._opening = tokenizer.decode(opening_tokens(tokenizer))
        if _ANSWER not in self._trial([_ASKED, _ANSWERED]):
            say_once("The model's chat template cannot write a question and its answer, so chats get plain turns.")
            self._template = _PLAIN_TEMPLATE
        self._tool_form = find_tool_form(self._trial)

        # After a question, a prompt is header + primer, and a finished chat is header + lead + answer + ending.
        prompt, finished = self._after_question([], True), self._after_question([_ANSWERED])
        self._header = _common_start(prompt, finished)
        if self._header != prompt:
            self._header = _HALF_A_TAG.sub("", self._header)
        self._primer = prompt[len(self._header) :]
        self._lead, _, ending = finished[len(self._header) :].partition(_ANSWER)
        self._ends_last_turn = bool(ending.strip())
        if not self._ends_last_turn:
            ending = self._after_question([_ANSWERED, _ASKED], True).partition(_ANSWER)[2].partition(_QUESTION)[0]
        first_tag = _FIRST_TAG.match(ending)
        self._end_of_turn = first_tag[0] if first_tag else ""

        self._own_markers = self._find_markers()
        self._markers = self._own_markers or THINK
        self.thinks = self._own_markers is not None and not self._has_closed(prompt)
        """Whether a reply may begin with a reasoning trace."""
        self.without_trace = self._before_plain_answer(prompt) if self.thinks else ""
        """What follows a prompt where the model is to answer at once."""
        self._call_markers = self._find_call_markers(finished)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Any] = (), options: Options = None) -> list[int]:
        """The tokens from which a model writes the next reply, as it would in use."""
        return encode(self._tokenizer, self._apply(*self._adapted(messages, tools), True, options))

    def reply_text(self, prompt: Sequence[int], reply: Sequence[int], stop: Collection[int]) -> tuple[str, bool]:
        """What a model wrote after `prompt` as a message's content, and whether it ended its turn."""
        markers, special = "".join(self._markers) + self._call_markers, self._tokenizer.added_tokens_decoder
        hidden = {id for id in set(reply) & special.keys() if special[id].special and str(special[id]) not in markers}
        text = self._tokenizer.decode([token for token in reply if token not in stop and token not in hidden])
        ended = any(token in stop for token in reply[-1:])
        if self._template is _PLAIN_TEMPLATE:  # a base model goes on to write the user's part too
            text, next_turn, _ = text.partition("\nUser:")
            ended |= bool(next_turn)
        return (self._opened(self._tokenizer.decode(prompt[-64:])) + text).strip(), ended

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), finished: bool = True, options: Options = None
    ) -> list[Rendered]:
        """Texts that hold each reply that is to be learnt. If the chat is not `finished`, its last reply breaks off."""
        turns = [at for at, message in enumerate(messages) if is_learnt(message) and at > 0]
        messages, tools = self._adapted(messages, tools)
        texts: list[Rendered] = []

        def add(prompt: str, reply: str = "", rest: str = "") -> None:
            replies = [range(len(prompt), len(prompt) + len(reply))] if reply else []
            last = texts[-1] if texts else Rendered("", [])
            if last.replies and prompt.startswith(last.text[: last.replies[-1].stop]):
                texts[-1] = Rendered(prompt + reply + rest, last.replies + replies, last.repeated)
            else:
                texts.append(Rendered(prompt + reply + rest, replies, len(_common_start(last.text, prompt))))

        for at in turns:
            prompt = self._apply(messages[:at], tools, True, options)
            add(prompt, *self._reply(prompt, messages[at], finished or at < len(messages) - 1))
        if len(messages) - 1 not in turns:
            add(self._apply(messages, tools, False, options))
        return texts

    def _reply(self, prompt: str, message: Message, finished: bool) -> tuple[str, str]:
        """What the model would write after `prompt`, and what the template puts after the end of its turn."""
        trace, answer = self._split(message["content"] or "")
        if trace and self._has_closed(prompt):
            say_once("Reasoning traces are left out, since the prompts of this chat template close them.")
            trace = ""
        core, written = answer.strip(), _ANSWER
        if finished or message.get("tool_calls"):
            slotted = answer.replace(core, _ANSWER, 1) if core else message["content"] and ""
            written = self._after_question([message | {"content": slotted}])
            written = written[len(_common_start(self._header, written)) :]
            if not self._ends_last_turn:
                written += self._end_of_turn
            if core and _ANSWER not in written:
                say_once("The text beside a tool call is left out, since the chat template has no place for it.")

        space = self._lead if self._lead.isspace() and (written.startswith(self._lead) or not finished) else ""
        if trace:
            start = space + trace.removeprefix(self._opened(prompt).strip()).lstrip()
        elif finished and not space:
            start = self._before_plain_answer(prompt)
        else:
            start = space
        body, end, rest = written.removeprefix(self._lead).partition(self._end_of_turn.strip() or _QUESTION)
        return start + body.replace(_ANSWER, core) + end, rest

    def _split(self, content: str) -> tuple[str, str]:
        """Split a reply into its trace, including the model's own markers, and its answer."""
        if not self._own_markers or self._markers.split(content) is None:
            return "", content
        opening, closing = self._markers.opening, self._markers.closing.strip()
        trace, closed, answer = content.lstrip().partition(closing)
        if self._markers.opens_with_tag and not trace.startswith(opening.strip()):
            trace = opening + trace
        return trace + closed + answer[: len(answer) - len(answer.lstrip())], answer.lstrip()

    def _opened(self, prompt: str) -> str:
        """The end of `prompt` with which it has opened a trace, or nothing."""
        opening = self._markers.opening.strip()
        if opening and prompt.rstrip().endswith(opening):
            return prompt[prompt.rindex(opening) :]
        primed = self._own_markers and self._primer.strip() and prompt.endswith(self._primer)
        return self._primer if primed and not self._has_closed(prompt) else ""

    def _has_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self._markers.closing.strip())

    def _before_plain_answer(self, prompt: str) -> str:
        if self._opened(prompt):
            return self._markers.closing
        return "" if self._has_closed(prompt) or self._lead.isspace() else self._lead

    def _find_markers(self) -> Markers | None:
        """The model's markers for a trace: known ones that its template names, or those it puts around `thinking`."""
        for markers in KNOWN_MARKERS:
            if markers.closing.strip() in self._template:
                return markers if markers.after_answer.strip() in self._template else markers._replace(after_answer="")
        written = self._after_question([_ANSWERED | {"reasoning_content": _TRACE, "thinking": _TRACE}])
        match = re.match(f"(.*){_TRACE}(.*\\S.*){_ANSWER}", written.removeprefix(self._header), re.DOTALL)
        return match and Markers(match[1], match[2])

    def _find_call_markers(self, plain_turn: str) -> str:
        """The special tokens that the template writes only in a tool call, without which it could not be read."""
        turn = self._trial(self._tool_form([_ASKED, SAMPLE_CALL])).partition(_QUESTION)[2] if self._tool_form else ""
        tokens = (str(token) for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        return "".join(token for token in tokens if token in turn and token not in plain_turn) if turn else ""

    def _adapted(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[list[Message], list[Any]]:
        """The messages and tools, with traces in the model's own markers and tool calls in the template's form."""

        def with_own_markers(message: Message) -> Message:
            found = split_trace(message["content"]) if self._own_markers and message["role"] == "assistant" else None
            if found is None or found[0].closing == self._markers.closing:
                return message
            markers, trace, answer = found
            is_trace = answer is not None or markers.opens_with_tag  # any reply could open with a phrase
            return message | {"content": self._markers.around(trace, answer)} if is_trace else message

        messages = list(map(with_own_markers, messages))
        return (self._tool_form(messages), list(tools)) if self._tool_form else (spelled_out(messages, tools), [])

    def _after_question(self, messages: list[Message], prompting: bool = False) -> str:
        return self._apply([_ASKED, *messages], [], prompting).partition(_QUESTION)[2]

    def _trial(self, messages: list[Message], tools: Sequence[Any] = ()) -> str:
        """What the template writes for a sample chat, or nothing if it rejects it."""
        try:
            return self._apply(messages, list(tools))
        except BadRow:
            return ""

    def _apply(
        self, messages: list[Message], tools: list[Any], prompting: bool = False, options: Options = None
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._template,
                add_generation_prompt=prompting,
                tokenize=False,
                opening=self._opening,
                **(options or {}),
            )
        except TemplateSyntaxError as error:
            raise UserError(f"The model's chat template is broken at line {error.lineno}: {error.message}") from None
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise BadRow(f"the chat template rejects it ({error})") from error


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071  # these are not paths
