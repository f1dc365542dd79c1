"""Calibration texts that look like use: a long context in a chat, then short questions on it with their replies.

The context is an exchange of its own, and each turn is written as the model meets it when it comes last. So any
question can follow the cached context alone, even where a template would rewrite earlier turns.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, cycle
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.data import task_entries
from regraft.data.calibration import CalibrationText, QuestionTurn
from regraft.data.chat import ChatFormat, encode, shared_start
from regraft.data.corpus import Split, is_held_out, moved_keys
from regraft.data.documents import Message, is_learnt
from regraft.data.facts import Question
from regraft.data.long_texts import KINDS, TextSplit, built_in_text, long_texts
from regraft.data.seeds.templates import sections
from regraft.data.sources import Sources, as_sources
from regraft.data.task_entries import Entry
from regraft.data.tool_use import spelled_out

_QUESTION_TOKENS = 600
_MOST_MISSES = 8  # turns that are too long for the room left, before we stop looking for one that fits
_SAMPLE = 4000  # characters
_SLACK = 0.02  # the share of the length that may stay empty
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_READY: Message = {"role": "assistant", "content": "Ready."}


def task_texts(
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    split: Split,
    seed: str,
    data: Sources = (),
    question_tokens: int = _QUESTION_TOKENS,
) -> Iterator[CalibrationText]:
    """Yield texts of at most `length` tokens for ever. These kinds take turns, the first two only if `data` has them:

    "own chats", "own documents", "passages", "tools", "examples", "documents". Where `length` has no room for a kind's
    question, a "table" stands in, and where the template leaves no room for that either, "prose" with no questions.
    """
    assert split != "all"
    generator, sources = random.Random(f"tasks {seed} {split}"), as_sources(data)
    corpora = [source.open() for source in sources]
    moved = moved_keys(corpora)
    rows = (row for corpus in corpora for row in corpus.checked if is_held_out(row.key, moved) == (split == "held_out"))
    chats = [row for row in rows if any(map(is_learnt, row.messages))]
    with_text = [
        source
        for source, corpus in zip(sources, corpora, strict=True)
        if corpus.texts or not corpus.has_replies or any(row.text for row in corpus.checked)
    ]
    own = long_texts(tokenizer, length, with_text, split, split, generator.getrandbits(32))

    def one_of_each_kind(lap: int, split: TextSplit) -> Iterator[tuple[str, Iterable[Entry]]]:
        if chats:
            yield "own chats", task_entries.own_chats(chats, split, generator)
        if with_text:
            yield "own documents", task_entries.document(tokenizer, next(own), generator)
        yield "passages", task_entries.passages(split, generator)
        yield "tools", task_entries.tools(split, generator)
        yield "examples", task_entries.examples(length, split, generator)
        text = built_in_text(tokenizer, KINDS[lap % len(KINDS)], length, split, generator.getrandbits(32))
        yield "documents", task_entries.document(tokenizer, text, generator)

    writer = TaskWriter(tokenizer, length, split, generator, question_tokens)
    for lap in count():
        for kind, entries in one_of_each_kind(lap, split):
            yield (
                writer.write(kind, entries)
                or writer.write("table", task_entries.table_rows(generator))
                or CalibrationText(writer.prose(length), length, [], "prose")
            )


def besides_own(texts: Iterator[CalibrationText], number: int) -> Iterator[CalibrationText]:
    """Yield `number` built-in texts, and any of the user's own that come among them, so that those displace no kind."""
    while number:
        yield (text := next(texts))
        number -= text.kind not in ("own chats", "own documents")


class TaskWriter:
    """Writes entries and questions on them as a chat of nearly `length` tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        split: TextSplit,
        generator: random.Random,
        question_tokens: int,
    ) -> None:
        self._tokenizer, self._length, self._split, self._generator = tokenizer, length, split, generator
        self._chat, self._question_tokens = ChatFormat(tokenizer), min(question_tokens, length // 3)
        self._end_of_turn = self._exchange("Hello.", []).rpartition(_READY["content"])[2]

    def write(self, kind: str, supply: Iterable[Entry]) -> CalibrationText | None:
        """Use as many entries of `supply` as fit. Return None if no question fits with them."""
        introduction = self._generator.choice(sections("questions").get(f"before {kind}", [""]))
        room = self._length - self._question_tokens
        entries, tokens = self._fitted(introduction, iter(supply), room)
        turns = self._turns(entries, self._length - len(tokens))
        if not turns:
            return None

        # Entries and turns are whole, so a short text can have a gap. Prose fills it.
        room = self._length - sum(len(asked) + len(reply) for asked, reply, _ in turns)
        size = room - len(tokens)
        prose = self.prose(size) if size > _SLACK * self._length else []
        while prose:
            filler = self._tokenizer.decode(prose, skip_special_tokens=True).rstrip("\ufffd")
            filled = self._context(f"{filler}\n\n{introduction}", entries)
            if len(filled) <= room:
                tokens = filled
                break
            del prose[room - len(filled) :]

        questions_start, placed = len(tokens), []
        for asked, reply, question in turns:
            start = len(tokens)
            tokens += asked + reply
            placed.append(QuestionTurn(start, range(start + len(asked), len(tokens)), question.answers))
        answers = [column - 1 for turn in placed for column in turn.reply]
        return CalibrationText(tokens, questions_start, answers, kind, tuple(placed))

    def prose(self, length: int) -> list[int]:
        return built_in_text(self._tokenizer, "prose", length, self._split, self._generator.getrandbits(32))

    def _fitted(self, introduction: str, supply: Iterator[Entry], room: int) -> tuple[list[Entry], list[int]]:
        """Return the first entries that fit in `room` tokens, and the tokens of their context."""
        entries, ends = list[Entry](), [0]
        # Each pass corrects the estimate of the characters that fit. The first reads only a sample.
        characters = min(room, _SAMPLE)
        for _ in range(3):
            while ends[-1] <= characters and (entry := next(supply, None)):
                entries.append(entry)
                ends.append(ends[-1] + len(entry.text))
            number = min(bisect_right(ends, characters), len(entries))
            tokens = self._context(introduction, entries[:number])
            characters = ends[number] * room // len(tokens)
        while number and len(tokens) > room:
            number = min(number - 1, number * room // len(tokens))
            tokens = self._context(introduction, entries[:number])
        return entries[:number], tokens

    def _context(self, introduction: str, entries: Sequence[Entry]) -> list[int]:
        content = introduction + "".join(entry.text for entry in entries if not entry.tool)
        tools = [entry.tool for entry in entries if entry.tool]
        return encode(self._tokenizer, self._exchange(content.strip(), tools))

    def _exchange(self, content: str, tools: list[Any]) -> str:
        messages = [{"role": "user", "content": content}, _READY]
        text, replies, _ = self._chat.render(messages, tools)[-1]
        if tools and tools[0]["function"]["name"] not in text:  # some templates write calls, but list no tools
            text, replies, _ = self._chat.render(spelled_out(messages, tools))[-1]
        return text[: replies[-1].stop]

    def _turns(self, entries: Sequence[Entry], room: int) -> list[tuple[list[int], list[int], Question]]:
        turns, misses = [], 0
        for entry, question in _spread(entries, self._generator):
            asked, reply = self._turn(entry, question)
            if len(asked) + len(reply) <= room:
                turns.append((asked, reply, question))
                room -= len(asked) + len(reply)
            else:
                misses += 1
                if misses == _MOST_MISSES:
                    break
        return turns

    def _turn(self, entry: Entry, question: Question) -> tuple[list[int], list[int]]:
        """Return the tokens from the end of an earlier reply to the start of this one, and those of this reply."""
        reply: Message = {"role": "assistant", "content": question.opening + question.answers[0] + question.closing}
        if entry.call:
            reply |= {"content": "", "tool_calls": [{"type": "function", "function": entry.call}]}
        messages = [{"role": "user", "content": "Hello."}, _READY, {"role": "user", "content": question.text}, reply]
        text, (*_, written), _ = self._chat.render(messages)[-1]
        earlier = text.partition(_READY["content"])[0] + _READY["content"] + self._end_of_turn
        prompt = text[: written.start] + self._chat.without_trace
        tokens = encode(self._tokenizer, text[: written.stop])
        start, middle = (shared_start(encode(self._tokenizer, part), tokens) for part in (earlier, prompt))
        return tokens[start:middle], tokens[middle:]


def _spread(entries: Sequence[Entry], generator: random.Random) -> Iterator[tuple[Entry, Question]]:
    """Yield each question once. Tasks take turns, and steps of the golden ratio spread any first few evenly."""
    tasks: dict[str, list[tuple[int, Entry, Question]]] = {}
    for end, entry in zip(accumulate(len(entry.text) for entry in entries), entries, strict=True):
        for question in entry.questions:
            tasks.setdefault(question.task, []).append((end, entry, question))
    depth = generator.random()
    for waiting in cycle(tasks.values()):
        if not any(tasks.values()):
            return
        if waiting:
            depth = (depth + _GOLDEN_RATIO) % 1
            first, last = waiting[0][0] - len(waiting[0][1].text), waiting[-1][0]
            nearest = bisect_right(waiting, first + depth * (last - first), key=lambda each: each[0])
            yield waiting.pop(nearest)[1:]
