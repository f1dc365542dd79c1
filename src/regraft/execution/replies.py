"""`regraft generate`: reading a user's prompts, and streaming a model's replies."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from regraft.errors import UserError, check_seed
from regraft.execution.opening import open_any, open_teacher
from regraft.execution.weights import Loader
from regraft.model.decoder import Decoder, DecoderCache
from regraft.model.decoding import stop_tokens, stream
from regraft.model.template_options import TemplateOptions, share_options, with_options
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import Blueprint, ModelSource

Message = dict[str, str]


class ReplyText(str):
    """A piece of a reply, as it is streamed."""

    from_teacher: bool
    ends_reply: bool
    """Whether this is the line end that follows each reply in a chat, or beside a teacher."""

    def __new__(cls, text: str, from_teacher: bool = False, ends_reply: bool = False) -> Self:
        piece = super().__new__(cls, text)
        piece.from_teacher, piece.ends_reply = from_teacher, ends_reply
        return piece


def generate(
    model: ModelSource,
    prompt: str | None = None,
    *,
    prompt_file: str | Path | None = None,
    system: str | None = None,
    chat: Iterable[str] | None = None,
    teacher: ModelSource | None = None,
    overlay: str | Path | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    seed: int = 0,
    raw: bool = False,
    placement: str | Sequence[str] | None = None,
    template_options: TemplateOptions = (),
) -> Iterator[ReplyText]:
    """Stream the model's reply to `prompt`, piece by piece.

    The prompt is a user's turn in the model's chat template. With `raw`, or with no template, it is text to continue.
    `chat` has the user's further turns, and each is taken once the one before is answered. After each reply comes that
    of `teacher` to the same messages. Tokens are sampled as the model's generation config says. `overlay` is attached
    to the model first.
    """
    if prompt_file is not None:
        if prompt is not None:
            raise UserError("Give a prompt or --prompt-file, not both.")
        prompt = _read(Path(prompt_file).expanduser())
    if prompt is None and chat is None:
        raise UserError("Give a prompt, - to read it from standard input, --prompt-file or --chat.")
    if isinstance(chat, str | bool):
        raise UserError("chat takes the user's turns, as a list or any other iterable of strings.")
    if raw and (system is not None or chat is not None):
        raise UserError("--raw leaves out the chat template, which --system and --chat need.")
    if max_new_tokens < 1 or not (temperature is None or temperature >= 0):
        raise UserError("--max-new-tokens must be at least 1, and --temperature at least 0.")
    check_seed(seed)
    messages = [] if system is None else [message("system", system)]
    first = [] if prompt is None else [message("user", prompt)]
    blueprint = open_any(model, overlay)
    loader = Loader(blueprint, decoding=True)
    speakers = [Speaker(blueprint, loader, placement, raw)]
    if teacher is not None:
        other = open_teacher(teacher, blueprint)
        # One loader holds a stock teacher's weights once, for both.
        loader = loader if other.architecture.stock_class else Loader(other, decoding=True)
        speakers.append(Speaker(other, loader, None, raw))
    with_options(speakers[0].tokenizer, template_options)
    for speaker in speakers:
        share_options(speakers[0].tokenizer, speaker.tokenizer)
        if (messages or chat is not None) and not speaker.tokenizer.chat_template:
            raise UserError(f"{speaker.blueprint.location} has no chat template, which --system and --chat need.")
        speaker.encode([*messages, *(first or [message("user", "Hi")])])  # a mistake shows before any weight is read
    for speaker in speakers:
        speaker.model  # noqa: B018  # load now, so that an error is raised by this call and not by the iterator

    def pieces() -> Iterator[ReplyText]:
        for number, turn in enumerate(chain(first, (message("user", text) for text in chat or ()))):
            messages.append(turn)
            said: list[str] = []
            for speaker in speakers:
                from_teacher = speaker is not speakers[0]
                for text in speaker.reply(messages, max_new_tokens, temperature, seed + number, chat is not None):
                    if not from_teacher:
                        said.append(text)
                    yield ReplyText(text, from_teacher)
                if chat is not None or teacher is not None:
                    yield ReplyText("\n", from_teacher, ends_reply=True)
            messages.append({"role": "assistant", "content": "".join(said)})

    return pieces()


class Speaker:
    """A model in a chat. Its cache lasts from turn to turn, so that it reads only what is new."""

    def __init__(self, blueprint: Blueprint, loader: Loader, placement: str | Sequence[str] | None, raw: bool) -> None:
        self.blueprint, self._loader, self._placement, self._raw = blueprint, loader, placement, raw
        self.tokenizer = load_tokenizer(self.blueprint)
        self._limit = self.blueprint.architecture.context_limit
        self._fed: list[int] = []

    @cached_property
    def model(self) -> Decoder:
        return self._loader.decoder(self.blueprint, self._placement)

    @cached_property
    def _cache(self) -> DecoderCache:
        return self.model.new_cache()

    @cached_property
    def _before_reply(self) -> DecoderCache:
        return self.model.new_cache()

    def encode(self, messages: Sequence[Message]) -> list[int]:
        if len(messages) == 1:
            ids = encode_prompt(self.tokenizer, messages[0]["content"], self._raw)
        else:
            ids = encode_chat(self.tokenizer, messages)
        if len(ids) >= self._limit:
            what = "chat" if len(messages) > 2 else "prompt"
            raise UserError(
                f"The {what} has {len(ids):,} tokens, which leaves no room in this model's {self._limit:,}."
            )
        return ids

    def reply(
        self, messages: Sequence[Message], max_new_tokens: int, temperature: float | None, seed: int, goes_on: bool
    ) -> Iterator[str]:
        ids, stop = self.encode(messages), stop_tokens(self.model, self.tokenizer)
        self._go_back(ids)
        if goes_on:
            self._mark(ids, encode_chat(self.tokenizer, messages, opening=False))
        room = min(max_new_tokens, self._limit - len(ids))
        # A character can span tokens, and a token's leading space can depend on the one before it.
        text, self._fed = DecodeStream(ids, skip_special_tokens=True), list(ids)
        for _, token in stream(
            self.model, [ids], room, temperature=temperature, seed=seed, stop=stop, cache=self._cache
        ):
            self._fed.append(token)
            if token not in stop and (piece := text.step(self.tokenizer.backend_tokenizer, token)):
                yield piece

    def _go_back(self, ids: list[int]) -> None:
        """Roll the cache back until it holds a prefix of `ids`. Many templates drop the last reply's reasoning."""

        def begins_ids(cache: DecoderCache) -> bool:
            return cache.columns < len(ids) and self._fed[: cache.columns] == ids[: cache.columns]

        if not begins_ids(self._cache):
            self._cache.restore(self._before_reply if begins_ids(self._before_reply) else self.model.new_cache())

    @torch.no_grad()
    def _mark(self, ids: list[int], closed: list[int]) -> None:
        """Prefill to the end of the user's turn, and fork the cache there. `closed` is the chat up to that point."""
        shared = next((at for at, (a, b) in enumerate(zip(ids, closed, strict=False)) if a != b), len(closed))
        if unread := ids[self._cache.columns : min(shared, len(ids) - 1)]:
            self.model.head_inputs(torch.tensor([unread], device=self.model.device), cache=self._cache)
        self._before_reply = self._cache.fork()


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, raw: bool = False) -> list[int]:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, verbose=False).input_ids
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}])


def _read(path: Path) -> str:
    try:
        return read_prompt(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


def read_prompt(content: bytes, origin: object) -> str:
    """Decode a prompt. The line ends that close a file are dropped, as a shell's `$(cat FILE)` drops them."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte-order mark passes for UTF-8 with NULs
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def read_turns(lines: Iterable[bytes], origin: object) -> Iterator[str]:
    """Yield each line that is not blank as a turn. A line is read only when its turn is wanted."""
    for line in lines:
        yield from filter(str.strip, read_prompt(line, origin).split("\n"))


def message(role: str, text: str) -> Message:
    name = "system prompt" if role == "system" else "prompt"
    if not text.strip():
        raise UserError(f"The {name} is empty.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The {name} is not UTF-8 text.") from None
    return {"role": role, "content": text}


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], opening: bool = True) -> list[int]:
    """Return the chat's tokens. With `opening`, they end with the header of the next reply."""

    def render(messages: Sequence[Message]) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=opening)
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template rejects these messages: {error}") from None

    text = render(messages)
    if messages[0]["role"] == "system" and text == render(messages[1:]) and messages[0]["content"].strip() not in text:
        raise UserError("The model's chat template drops the system prompt. Put its words in the prompt.")
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
