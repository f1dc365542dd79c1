"""Greedy replies to chats, in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat
from regraft.data.documents import Message
from regraft.errors import UserError
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.model.decoding import complete, rows_at_once, stop_tokens
from regraft.terminal import progress

_FREE_PADDING = 256  # tokens


class Reply(NamedTuple):
    text: str
    ended: bool
    tokens: list[int]
    prompt_tokens: int = 0

    @property
    def text_length(self) -> int:
        """The tokens of the prompt and the reply together."""
        return self.prompt_tokens + len(self.tokens)


def answer(
    model: RegraftForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    chats: Sequence[Sequence[Message]],
    max_new_tokens: int,
    label: str,
) -> list[Reply]:
    """Write a reply to each chat."""
    return reply_to(model, tokenizer, [*map(ChatFormat(tokenizer).prompt, chats)], max_new_tokens, label)


def reply_to(
    model: RegraftForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    label: str,
) -> list[Reply]:
    """Write a reply to each prompt. Each may run to the model's limit, however long the others in its batch are."""
    chat, limit = ChatFormat(tokenizer), model.config.max_position_embeddings
    longest = max(map(len, prompts))
    if longest >= limit:
        raise UserError(f"{label}: a prompt of {longest:,} tokens leaves no room in the model's limit of {limit:,}.")
    stop, replies = stop_tokens(model, tokenizer), dict[int, Reply]()
    groups = list(_batches(model, [*map(len, prompts)], max_new_tokens))

    def write(group: list[int]) -> list[list[int]]:
        room = min(max_new_tokens, limit - len(prompts[group[-1]]))
        return complete(model, [prompts[index] for index in group], room, stop=stop)

    with progress(label, len(prompts), "replies") as shown:
        for group, written in zip(groups, share(groups, write), strict=True):
            for index, tokens in zip(group, written, strict=True):
                prompt = prompts[index]
                tokens = tokens[: limit - len(prompt)]
                replies[index] = Reply(*chat.reply_text(prompt, tokens, stop), tokens, len(prompt))
            shown.advance(len(group))
    return [replies[index] for index in range(len(prompts))]


def _batches(model: RegraftForCausalLM, lengths: list[int], max_new_tokens: int) -> Iterator[list[int]]:
    """Group the prompts' indices by length, longest first, since a pad costs as much to prefill as a token."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        longest = lengths[waiting[0]]
        most_padding, rows = max(longest // 4, _FREE_PADDING), rows_at_once(model, longest + max_new_tokens)
        group = [index for index in waiting[:rows] if longest - lengths[index] <= most_padding]
        waiting = waiting[len(group) :]
        yield group
