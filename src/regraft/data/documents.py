"""What a row of data becomes: a text, or a chat as chat templates take it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from regraft.errors import UserError

Message = dict[str, Any]
"""`role` and `content`, with any of `tool_calls`, `tool_call_id` and `name`. A masked reply has `train: False`."""


class BadRow(Exception):
    """What is wrong with a row. Whoever catches it knows where the row is."""


class SkippedRow(BadRow):
    """One that is no mistake of the user's, and so never stops a command."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Report a bad row inside the block as being at `place`."""
    try:
        yield
    except BadRow as error:
        raise UserError(at_place(place, error)) from error


def at_place(place: object, problem: object) -> str:
    return f"{place}: {problem}{'' if str(problem).endswith('?') else '.'}"


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("train", True)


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

    def __post_init__(self) -> None:
        content = self.text or json.dumps([self.messages, self.tools], ensure_ascii=False, sort_keys=True, default=str)
        try:
            self.key = int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest())
        except UnicodeEncodeError as error:
            raise BadRow(f"it holds half of a character, {content[error.start]!a}") from error
