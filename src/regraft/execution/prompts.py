"""What a user says: read from a file or a stream, and written in a model's chat template."""

from collections.abc import Iterable, Iterator, Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from regraft.errors import UserError

Message = dict[str, str]


def read_prompt(content: bytes, origin: object) -> str:
    """Without the line ends that close a file, as a shell's `$(cat FILE)` is."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte-order mark passes for UTF-8 with NULs
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def read_turns(lines: Iterable[bytes], origin: object) -> Iterator[str]:
    """A turn a line, read only when it is wanted. Blank lines are skipped."""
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
    """With the `opening` of the next reply, or without."""

    def render(messages: Sequence[Message]) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=opening)
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template rejects these messages: {error}") from None

    text = render(messages)
    if messages[0]["role"] == "system" and text == render(messages[1:]) and messages[0]["content"].strip() not in text:
        raise UserError("The model's chat template drops the system prompt. Put its words in the prompt.")
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
