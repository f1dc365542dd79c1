"""What a task gives to whoever asks it: prompts, a limit on the replies, and a way to mark them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat
from regraft.data.documents import Message

Marker = Callable[[str], bool]
"""Whether a reply is right. It takes all that the model wrote, with any reasoning trace."""


@dataclass(frozen=True)
class Question:
    row: int  # from 1, among the task's questions
    place: object  # prints as the file and line
    text: str  # the last turn, without its documents and choices
    messages: list[Message]  # all that the model is shown
    tools: list[Any] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # to show beside a reply
    marker: Marker | None = None  # None for a prompt with no answer
    choices: list[str] = field(default_factory=list)  # if it has any, the reply is the likeliest, and none is written
    template_options: Mapping[str, Any] = field(default_factory=dict)

    def prompt(self, chat: ChatFormat) -> list[int]:
        return chat.prompt(self.messages, self.tools, self.template_options)

    def with_each_choice(self, chat: ChatFormat, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
        """The chat with each choice as its reply, up to the token that ends the turn, so that 7 does not beat 70."""
        history: list[dict[str, Any]] = [message | {"train": False} for message in self.messages]
        chats = ([*history, {"role": "assistant", "content": choice}] for choice in self.choices)
        rendered = (chat.render(each, self.tools, options=self.template_options)[-1] for each in chats)
        texts = [each.text[: each.replies[-1].stop] for each in rendered]
        return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


@dataclass(frozen=True)
class Task:
    """Questions that are put through the chat template, as they would be in use."""

    name: str
    questions: Sequence[Question]
    reply_tokens: int
    match: str | None = None  # how a user's own task is marked; None for a benchmark
    shots: int = 0
    source: str = ""  # a file, a folder or a data set, without any mapping of its columns
    files: tuple[Path, ...] = ()  # those that were read

    @property
    def has_answers(self) -> bool:
        return any(question.marker for question in self.questions)
