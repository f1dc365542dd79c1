"""What a row of data becomes: a text, or a chat as chat templates take it, with any reasoning traces."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from regraft.errors import UserError

Message = dict[str, Any]
"""`role` and `content`, with any of `tool_calls`, `tool_call_id` and `name`. A masked reply has `train: False`."""

_CHARACTERS_A_MESSAGE = 32  # for its header and its end


class BadRow(Exception):
    """What is wrong with a row. Whoever catches it knows where the row is."""


class SkippedRow(BadRow):
    """A row that is left out through no mistake of the user's. It never stops a command."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Report a bad row inside the block as being at `place`."""
    try:
        yield
    except BadRow as error:
        raise UserError(at_place(place, error)) from error


def at_place(place: object, problem: object) -> str:
    sentence = f"{place}: {problem}"
    return sentence if sentence.endswith("?") else f"{sentence}."


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("train", True)


def message_size(message: Message) -> int:
    """About how many characters a template writes for it."""
    return len(message["content"]) + len(str(message.get("tool_calls", ""))) + _CHARACTERS_A_MESSAGE


@dataclass(slots=True)
class Document:
    """A `text` or a chat of `messages`, never both."""

    place: object  # prints as the file and line
    text: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    finished: bool = True  # False if it breaks off, so that no end token belongs after it
    excerpt: bool = False  # cut from running text with room to spare: only its first row is wanted
    learnt: list[range] | None = None  # the characters of the text that count, if not all do
    template_options: dict[str, Any] = field(default_factory=dict)
    key: int = field(init=False)  # a 64-bit digest, which decides the split: copies of a document stay together

    @property
    def is_prompt(self) -> bool:
        """Whether it is a chat that waits for a reply."""
        return bool(self.messages) and self.messages[-1]["role"] == "user"

    @property
    def size(self) -> int:
        """About how many characters it has."""
        return len(self.text) + sum(map(message_size, self.messages))

    @property
    def system(self) -> list[Message]:
        """The system prompt, as one message or none."""
        return [message for message in self.messages[:1] if message["role"] == "system"]

    def exchanges(self) -> list[list[Message]]:
        """The messages after the system prompt, divided wherever the user speaks after a reply."""
        exchanges: list[list[Message]] = [[]]
        for message in self.messages[len(self.system) :]:
            if message["role"] == "user" and exchanges[-1] and exchanges[-1][-1]["role"] == "assistant":
                exchanges.append([])
            exchanges[-1].append(message)
        return exchanges

    def with_exchanges(self, exchanges: list[list[Message]], finished: bool) -> Self:
        """A chat with the same system prompt and tools, and only these exchanges."""
        messages = [message for exchange in exchanges for message in exchange]
        return replace(self, messages=self.system + messages, finished=finished)

    def __post_init__(self) -> None:
        content = self.text or json.dumps([self.messages, self.tools], ensure_ascii=False, sort_keys=True, default=str)
        try:
            self.key = int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest())
        except UnicodeEncodeError as error:
            raise BadRow(f"it holds half of a character, {content[error.start]!a}") from error


class Markers(NamedTuple):
    """The markers around a reasoning trace, with the white space that goes with them."""

    opening: str
    closing: str
    after_answer: str = ""

    @property
    def opens_with_tag(self) -> bool:
        return self.opening.startswith(("<", "["))

    def around(self, trace: str, answer: str | None) -> str:
        """Write a reply with its trace. A trace with no answer was cut off, and stays open."""
        if answer is None:
            return self.opening + trace
        ending = self.after_answer if answer else ""
        return f"{self.opening}{trace.strip()}{self.closing}{answer}{ending}"

    def split(self, reply: str) -> tuple[str, str | None] | None:
        """The inverse of `around`, if the reply has these markers. The prompt may have held the opening one."""
        opening, text = self.opening.strip(), reply.lstrip()
        trace, closed, answer = text.removeprefix(opening).partition(self.closing.strip())
        if closed:
            return trace, answer.strip().removesuffix(self.after_answer.strip()).rstrip()
        return (trace.lstrip(), None) if opening and text.startswith(opening) else None


THINK = Markers("<think>\n", "\n</think>\n\n")
KNOWN_MARKERS = (
    Markers("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", "\n[END FINAL RESPONSE]"),  # Apriel
    THINK,
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),
)


def split_trace(reply: str) -> tuple[Markers, str, str | None] | None:
    """The markers that a reply uses, its trace and its answer."""
    return next(((markers, *found) for markers in KNOWN_MARKERS if (found := markers.split(reply))), None)


def after_trace(reply: str) -> str:
    """What follows any reasoning trace: nothing, if the reply ran out of tokens while still thinking."""
    found = split_trace(reply)
    return (found[2] or "") if found else reply.strip()
