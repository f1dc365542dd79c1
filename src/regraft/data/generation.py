"""The teacher's own chats and prose: data that needs no files, and is as broad as what the teacher knows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import TRACE_TOKENS, ChatFormat, encode, opening_tokens
from regraft.data.documents import BadRow, Document, Message
from regraft.data.generation_files import Generation, can_reuse, origin_of, read_generations, write_rows
from regraft.data.prompts import SHORTEST_REPLY, prompt_tokens, unanswered_prompts
from regraft.data.seeds.templates import chat_prompt, follow_up, prose_opening
from regraft.data.sources import Sources
from regraft.data.tally import by_reason
from regraft.errors import UserError, out_of_memory
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader
from regraft.model.decoder import Decoder
from regraft.model.decoding import rows_at_once, stop_tokens, stream
from regraft.terminal import Progress, progress, say

_TEMPERATURE = 0.8
_REPLY_TOKENS, _PROSE_TOKENS = 256, 512
# A decode step reads all the weights whatever the batch, so a small budget buys shorter texts rather than fewer.
_FEWEST_ROWS = 24
_USUAL_TRACE_TOKENS = 1024
_USERS_SHARE = 0.6  # of a round at most, for replies to the user's prompts; the seeds keep the data broad
_SHORT_PROMPT = 1024  # tokens; up to here, prompts of any length share a batch


def generate_data(
    loader: Loader,
    tokenizer: PreTrainedTokenizerBase,
    journal: Journal,
    path: Path,
    *,
    tokens: int,
    seed: int = 0,
    data: Sources = (),
    keep: Path | None = None,
) -> int:
    """Have `loader.base` write `tokens` tokens to the JSONL file `path`, and return how many the file holds.

    It answers the prompts in `data` that have no reply. `path` belongs to the run, so a file there is its own earlier
    work. `keep` is the user's `generated.path`: it is read in place of generating, or else gets a copy if it is free.
    """

    def reuse() -> int | None:
        if path.exists():
            found, rows = path, read_generations(path)
        elif keep is not None and can_reuse(keep, origin_of(loader.base, tokenizer, data)):
            found, rows = keep, read_generations(keep)
            write_rows(path, rows)
        else:
            return None
        say(f"Reusing the {_tokens(rows):,} generated tokens in {found}")
        return _tokens(rows)

    def write(rows: list[Generation]) -> None:
        if keep is not None and not keep.exists():
            origin = origin_of(loader.base, tokenizer, data)
            rows = [row | {"origin": origin} for row in rows]
            write_rows(keep, rows)
        write_rows(path, rows)

    if (held := on_first_rank(reuse)) is not None:
        return held
    generated = generate_rows(loader, tokenizer, journal, tokens, seed, data)
    on_first_rank(lambda: write(generated))
    return _tokens(generated)


@out_of_memory("To have the teacher write fewer texts at once, set REGRAFT_MEMORY to less than the device has.")
def generate_rows(
    loader: Loader, tokenizer: PreTrainedTokenizerBase, journal: Journal, tokens: int, seed: int, data: Sources = ()
) -> list[Generation]:
    """Generate in rounds, which the ranks share. A stopped run loses at most one round on each rank."""
    if tokens < 1:
        raise UserError(f"The teacher must generate at least one token, not {tokens}.")
    rounds, done = list[list[Generation]](), 0
    if prompts := unanswered_prompts(data, math.ceil(tokens / SHORTEST_REPLY), seed):
        say("The data has prompts with no reply, so the teacher answers some of those too")
    with progress("Generating the teacher's own data", tokens, "tokens") as shown:
        author = _Author(loader.for_decoding().decoder(loader.base), tokenizer, seed, shown, prompts)
        while done < tokens:  # a round can fall short of its budget
            budgets = enumerate(range(tokens - done, 0, -author.round_tokens), len(rounds))
            jobs = {f"round-{number}": (number, wanted) for number, wanted in budgets}
            for rows, _ in journal.each(jobs, lambda job: author.write_round(*job)):
                rounds.append(rows)
                done += _tokens(rows)
                shown.reach(done)
    return [row for rows in rounds for row in rows]


def _tokens(rows: Iterable[Generation]) -> int:
    return sum(row["tokens"] for row in rows)


class _Turn(NamedTuple):
    """A question to answer. Once it has a reply, `messages` and that reply are stored in `chat`."""

    chat: Generation
    messages: list[Message]
    prompt: list[int]


class _Author:
    """Writes in rounds. A round answers the user's prompts, then seeds, then follow-ups, and ends with prose."""

    def __init__(
        self,
        teacher: Decoder,
        tokenizer: PreTrainedTokenizerBase,
        seed: int,
        shown: Progress,
        prompts: Sequence[Document],
    ) -> None:
        self._teacher, self._tokenizer, self._seed, self._shown = teacher, tokenizer, seed, shown
        self._chat, self._prompts = ChatFormat(tokenizer), prompts
        self._context = teacher.architecture.context_limit
        self._stop = stop_tokens(teacher, tokenizer)
        self._most_rows = rows_at_once(teacher, _PROSE_TOKENS + SHORTEST_REPLY)
        self.round_tokens = self._most_rows * _REPLY_TOKENS * 2
        self._chat_share = 0.6 if tokenizer.chat_template else 0.25

    def write_round(self, number: int, wanted: int) -> list[Generation]:
        """Rows with at most `wanted` new tokens, which depend only on the arguments and the seed."""
        budget = min(wanted, self.round_tokens)
        answered = self._answer_users(number, round(_USERS_SHARE * budget))
        return answered + self._from_seeds(number, budget - _tokens(answered))

    def _answer_users(self, number: int, quota: int) -> list[Generation]:
        per_round, _ = self._users_shape(round(_USERS_SHARE * self.round_tokens))
        rows, limit = self._users_shape(quota)
        turns = self._users_turns(self._prompts[number * per_round :][:per_round])[:rows]
        waiting, seeds = len(turns), count(hash((self._seed, number, 1)) % 2**62)
        for batch, room in self._batches(turns, limit):
            self._reply(batch, room, quota * len(batch) // waiting, next(seeds))
            quota -= _tokens(turn.chat for turn in batch)
            waiting -= len(batch)
        return [turn.chat for turn in turns if turn.chat["tokens"]]

    def _users_shape(self, quota: int) -> tuple[int, int]:
        """As `_chat_shape`, with more room: a worked solution is long, and worth little if it is cut off."""
        rows, limit = self._chat_shape(quota)
        return min(rows, math.ceil(quota / _REPLY_TOKENS)), max(limit, min(_PROSE_TOKENS, self._context // 2))

    def _users_turns(self, documents: Sequence[Document]) -> list[_Turn]:
        turns, unanswered = [], Counter[str]()
        for each in documents:
            chat = {"messages": [], "tools": each.tools, "chat_template_kwargs": each.template_options, "tokens": 0}
            try:
                turns.append(_Turn(chat, each.messages, prompt_tokens(each, self._chat, self._context)))
            except BadRow as error:
                unanswered[str(error)] += 1
        if unanswered:
            say(f"Prompts that the teacher does not answer: {by_reason(unanswered)}")
        return turns

    def _batches(self, turns: Sequence[_Turn], limit: int) -> Iterator[tuple[list[_Turn], int]]:
        """Batches that fit in memory, each with the tokens that a reply may take.

        A batch is padded to its longest prompt, so long prompts share one only with those of about their length.
        """

        def shape(turn: _Turn) -> tuple[int, int]:
            doublings = ((len(turn.prompt) - 1) // _SHORT_PROMPT).bit_length()
            return doublings, min(limit, self._context - len(turn.prompt))

        for (_, room), group in groupby(sorted(turns, key=shape), shape):
            alike = list(group)
            rows = rows_at_once(self._teacher, max(len(turn.prompt) for turn in alike) + room)
            for start in range(0, len(alike), rows):
                yield alike[start : start + rows], room

    def _from_seeds(self, number: int, budget: int) -> list[Generation]:
        first, seeds = number * self._most_rows, count(hash((self._seed, number)) % 2**62)

        quota = round(0.75 * self._chat_share * budget)
        rows, limit = self._chat_shape(quota)
        chats: list[Generation] = [{"messages": [], "tokens": 0} for _ in range(rows)]
        turns = [self._ask(chat, chat_prompt(first + row, self._seed)) for row, chat in enumerate(chats)]
        self._reply(turns, limit, quota, next(seeds))
        chats = [chat for chat in chats if chat["tokens"]]

        quota = round(0.25 * self._chat_share * budget)
        ended = sorted((chat for chat in chats if chat["finish_reason"] == "stop"), key=lambda chat: chat["tokens"])
        ended = ended[: rows // 2]
        turns = [self._ask(chat, follow_up(first + row, self._seed)) for row, chat in enumerate(ended)]
        self._reply(turns, limit, quota, next(seeds))

        return chats + self._prose(first, budget - _tokens(chats), next(seeds))

    def _chat_shape(self, quota: int) -> tuple[int, int]:
        """As `_shape`, for chats. A model that reasons writes fewer and longer replies, to reach its answers."""
        if not self._chat.thinks:
            return self._shape(quota, _REPLY_TOKENS)
        rows = min(max(quota // _USUAL_TRACE_TOKENS, 1), self._most_rows)
        return rows, min(TRACE_TOKENS + _REPLY_TOKENS, self._context // 2)

    def _shape(self, quota: int, longest: int) -> tuple[int, int]:
        """The rows of a batch and the most new tokens in each. Some rows are spare, since others stop early."""
        limit = min(max(2 * quota // _FEWEST_ROWS, SHORTEST_REPLY), longest, self._context // 2)
        return min(math.ceil(1.5 * quota / limit), self._most_rows), limit

    def _ask(self, chat: Generation, question: str) -> _Turn:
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

    def _prose(self, first: int, quota: int, seed: int) -> list[Generation]:
        rows, limit = self._shape(quota, _PROSE_TOKENS)
        openings = [prose_opening(first + row, self._seed) for row in range(rows)]
        before = opening_tokens(self._tokenizer)
        prompts = [(before + encode(self._tokenizer, opening))[: self._context - limit] for opening in openings]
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
