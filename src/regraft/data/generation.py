"""The teacher's own chats and prose: data that needs no files, and is as broad as what the teacher knows."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.output import write_whole
from regraft.data.chat import TRACE_TOKENS, ChatFormat, opening_tokens
from regraft.data.documents import BadRow, Document, Message
from regraft.data.fields import normal_fields
from regraft.data.prompts import unanswered_prompts
from regraft.data.readers.json_rows import JsonLines
from regraft.data.readers.rows import all_rows
from regraft.data.seeds.templates import chat_prompt, follow_up, prose_opening
from regraft.data.sources import Sources
from regraft.errors import UserError, out_of_memory
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader
from regraft.model import RegraftForCausalLM
from regraft.model.decoding import rows_at_once, stop_tokens, stream
from regraft.terminal import Progress, progress, say

Row = dict[str, Any]

_TEMPERATURE = 0.8
_REPLY_TOKENS, _PROSE_TOKENS, _FEWEST_TOKENS = 256, 512, 64
# A decode step reads all the weights whatever the batch, so a small budget buys shorter texts rather than fewer.
_FEWEST_ROWS = 24
_USUAL_TRACE_TOKENS = 1024
_USERS_SHARE = 0.6  # of a round at most, for replies to the user's prompts; the seeds keep the data broad
_LONGEST_PROMPT = 1024  # a training row would cut a longer one off from its reply


def generate_data(
    loader: Loader,
    tokenizer: PreTrainedTokenizerBase,
    journal: Journal,
    path: Path,
    *,
    tokens: int,
    seed: int = 0,
    data: Sources = (),
) -> int:
    """Have `loader.base` write `tokens` tokens to the JSONL file `path`, and return how many the file holds.

    It answers the prompts in `data` that have no reply. A file that is already there is kept as it is.
    """
    if (held := on_first_rank(lambda: _tokens_in(path) if path.exists() else None)) is not None:
        say(f"Reusing the {held:,} generated tokens in {path}")
        return held
    rows = generate_rows(loader, tokenizer, journal, tokens, seed, data)
    on_first_rank(lambda: write_rows(path, rows))
    return sum(row["tokens"] for row in rows)


@out_of_memory("To have the teacher write fewer texts at once, set REGRAFT_MEMORY to less than the device has.")
def generate_rows(
    loader: Loader, tokenizer: PreTrainedTokenizerBase, journal: Journal, tokens: int, seed: int, data: Sources = ()
) -> list[Row]:
    """The ranks share the rounds, and a stopped run loses one on each."""
    if tokens < 1:
        raise UserError(f"The teacher must generate at least one token, not {tokens}.")
    rounds, done = list[list[Row]](), 0
    if prompts := unanswered_prompts(data, math.ceil(tokens / _FEWEST_TOKENS), seed):
        say("The data has prompts with no reply, so the teacher answers some of those too")
    with progress("Generating the teacher's own data", tokens, "tokens") as shown:
        author = _Author(loader.for_decoding().model(loader.base), tokenizer, seed, shown, prompts)
        while done < tokens:  # a round can fall short of its budget
            budgets = enumerate(range(tokens - done, 0, -author.round_tokens), len(rounds))
            jobs = {f"round-{number}": (number, wanted) for number, wanted in budgets}
            for rows, _ in journal.each(jobs, lambda job: author.write_round(*job)):
                rounds.append(rows)
                shown.reach(done := done + sum(row["tokens"] for row in rows))
    return [row for rows in rounds for row in rows]


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    write_whole(path, "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))


def _tokens_in(path: Path) -> int:
    try:
        return sum(normal_fields(row.value())["tokens"] for row in all_rows(JsonLines(path)))
    except (BadRow, KeyError, TypeError) as error:
        raise UserError(f"{path} exists, but does not hold a teacher's generations. Choose another path.") from error


class _Turn(NamedTuple):
    """A chat's row, which gains `messages` and their reply if one is written."""

    chat: Row
    messages: list[Message]
    prompt: list[int]


class _Author:
    """A round is four batches: replies to the user's prompts, to seeds and to follow-ups, and then prose."""

    def __init__(
        self,
        teacher: RegraftForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        seed: int,
        shown: Progress,
        prompts: Sequence[Document],
    ) -> None:
        self._teacher, self._tokenizer, self._seed, self._shown = teacher, tokenizer, seed, shown
        self._chat, self._prompts = ChatFormat(tokenizer), prompts
        self._context = teacher.config.max_position_embeddings
        self._stop = stop_tokens(teacher, tokenizer)
        self._most_rows = rows_at_once(teacher, _PROSE_TOKENS + _FEWEST_TOKENS)
        self.round_tokens = self._most_rows * _REPLY_TOKENS * 2
        self._chat_share = 0.6 if tokenizer.chat_template else 0.25

    def write_round(self, number: int, wanted: int) -> list[Row]:
        """Rows with at most `wanted` new tokens, which depend only on the arguments and the seed."""
        budget = min(wanted, self.round_tokens)
        answered = self._answer_users(number, round(_USERS_SHARE * budget))
        return answered + self._from_seeds(number, budget - sum(chat["tokens"] for chat in answered))

    def _answer_users(self, number: int, quota: int) -> list[Row]:
        # A worked solution is longer than a chat's reply, and worth little if it is cut off.
        rows, limit = self._chat_shape(quota)
        rows, limit = min(rows, math.ceil(quota / _REPLY_TOKENS)), max(limit, min(_PROSE_TOKENS, self._context // 2))
        turns = list(self._users_turns(self._prompts[number * self._most_rows :][: self._most_rows]))
        longest = max((len(turn.prompt) for turn in turns), default=0)
        turns = turns[: min(rows, rows_at_once(self._teacher, longest + limit))]
        self._reply(turns, limit, quota, hash((self._seed, number, 1)) % 2**62)
        return [turn.chat for turn in turns if turn.chat["tokens"]]

    def _users_turns(self, documents: Sequence[Document]) -> Iterator[_Turn]:
        for each in documents:
            try:
                prompt = self._chat.prompt(each.messages, each.tools, each.template_options)
            except BadRow:  # training counts it as skipped
                continue
            if len(prompt) <= _LONGEST_PROMPT:
                chat = {"messages": [], "tools": each.tools, "chat_template_kwargs": each.template_options, "tokens": 0}
                yield _Turn(chat, each.messages, prompt)

    def _from_seeds(self, number: int, budget: int) -> list[Row]:
        first, seeds = number * self._most_rows, count(hash((self._seed, number)) % 2**62)

        quota = round(0.75 * self._chat_share * budget)
        rows, limit = self._chat_shape(quota)
        chats: list[Row] = [{"messages": [], "tokens": 0} for _ in range(rows)]
        turns = [self._ask(chat, chat_prompt(first + row, self._seed)) for row, chat in enumerate(chats)]
        self._reply(turns, limit, quota, next(seeds))
        chats = [chat for chat in chats if chat["tokens"]]

        quota = round(0.25 * self._chat_share * budget)
        ended = sorted((chat for chat in chats if chat["finish_reason"] == "stop"), key=lambda chat: chat["tokens"])
        ended = ended[: rows // 2]
        turns = [self._ask(chat, follow_up(first + row, self._seed)) for row, chat in enumerate(ended)]
        self._reply(turns, limit, quota, next(seeds))

        return chats + self._prose(first, budget - sum(chat["tokens"] for chat in chats), next(seeds))

    def _chat_shape(self, quota: int) -> tuple[int, int]:
        """A model that reasons writes fewer and longer replies, or none would reach its answer."""
        if not self._chat.thinks:
            return self._shape(quota, _REPLY_TOKENS)
        rows = min(max(quota // _USUAL_TRACE_TOKENS, 1), self._most_rows)
        return rows, min(TRACE_TOKENS + _REPLY_TOKENS, self._context // 2)

    def _shape(self, quota: int, longest: int) -> tuple[int, int]:
        """Rows and new tokens a row for one batch, with rows to spare for those that stop early."""
        limit = min(max(2 * quota // _FEWEST_ROWS, _FEWEST_TOKENS), longest, self._context // 2)
        return min(math.ceil(1.5 * quota / limit), self._most_rows), limit

    def _ask(self, chat: Row, question: str) -> _Turn:
        messages = [*chat["messages"], {"role": "user", "content": question}]
        return _Turn(chat, messages, self._chat.prompt(messages))

    def _reply(self, turns: Sequence[_Turn], limit: int, quota: int, seed: int) -> None:
        """Answer each turn that has room for a reply."""
        asked = [turn for turn in turns if len(turn.prompt) + limit <= self._context]
        replies = self._sample([turn.prompt for turn in asked], limit, quota, seed)
        for (chat, messages, prompt), reply in zip(asked, replies, strict=True):
            if reply:
                content, ended = self._chat.reply_text(prompt, reply, self._stop)
                chat["messages"] = [*messages, {"role": "assistant", "content": content}]
                chat.update(tokens=chat["tokens"] + len(reply), finish_reason="stop" if ended else "length")

    def _prose(self, first: int, quota: int, seed: int) -> list[Row]:
        rows, limit = self._shape(quota, _PROSE_TOKENS)
        openings = [prose_opening(first + row, self._seed) for row in range(rows)]
        before = opening_tokens(self._tokenizer)
        encoded = (self._tokenizer(opening, add_special_tokens=False).input_ids for opening in openings)
        prompts = [(before + tokens)[: self._context - limit] for tokens in encoded]
        return [
            {
                "text": self._tokenizer.decode(
                    prompt + [token for token in more if token not in self._stop], skip_special_tokens=True
                ),
                "tokens": len(more),
                "finish_reason": "stop" if more[-1] in self._stop else "length",
            }
            for prompt, more in zip(prompts, self._sample(prompts, limit, quota, seed), strict=True)
            if more
        ]

    def _sample(self, prompts: Sequence[list[int]], limit: int, quota: int, seed: int) -> list[list[int]]:
        """Up to `limit` tokens after each prompt, and `quota` in all."""
        written: list[list[int]] = [[] for _ in prompts]
        tokens = stream(self._teacher, prompts, limit, temperature=_TEMPERATURE, seed=seed, stop=self._stop)
        for _, (row, token) in zip(range(quota), tokens, strict=False):
            written[row].append(token)
            self._shown.advance()
        return written
