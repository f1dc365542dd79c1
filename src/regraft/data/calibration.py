"""Calibration texts: real long text with facts planted in it, and at its end questions on those and on the text."""

import random
import re
from collections.abc import Iterator
from itertools import count, islice, product
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, opening_tokens, shared_start
from regraft.data.corpus import Split
from regraft.data.documents import Message
from regraft.data.long_texts import long_tokens
from regraft.data.real_texts import KINDS, real_tokens
from regraft.data.seeds.templates import fill, sections
from regraft.data.sources import Sources, as_sources

_TOKENS_A_QUESTION, _MOST_QUESTIONS = 320, 16
_QUOTES_EVERY = 4
_QUOTE_CUE, _QUOTE_ANSWER = 12, 10  # tokens
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in ("a", "e", "i", "o", "u", "ar", "el", "on")]
_TEXT = "\ufdd2"  # where the text stands in a chat; Unicode reserves it for a program's internal use


class CalibrationText(NamedTuple):
    tokens: list[int]
    questions_start: int
    answers: list[int]
    """The columns that predict a token of an answer."""


class _Question(NamedTuple):
    notes: list[str]
    """What is planted, in this order."""
    question: str
    reply_opening: str
    answer: str
    reply_ending: str


def calibration_texts(
    tokenizer: PreTrainedTokenizerBase, length: int, split: Split, seed: str, data: Sources = (), chats: bool = True
) -> Iterator[CalibrationText]:
    """An endless supply. The kinds of built-in text take turns, with the user's `data` first among them."""
    assert split != "all"
    generator, sources = random.Random(f"{seed} {split}"), as_sources(data)
    own = long_tokens(tokenizer, length, sources, split, generator.getrandbits(32))
    for lap in count():
        for turn, kind in enumerate([None] * bool(sources) + list(KINDS)):
            text = real_tokens(tokenizer, kind, length, split, generator.getrandbits(32)) if kind else next(own)
            yield _with_questions(tokenizer, text, chats and (lap + turn) % 2 == 0, generator)


def _with_questions(
    tokenizer: PreTrainedTokenizerBase, text: list[int], as_chat: bool, generator: random.Random
) -> CalibrationText:
    """As many tokens as `text` has. In a chat each question is a turn, and otherwise its reply alone is written."""
    opening = opening_tokens(tokenizer)

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    body, most = text[len(opening) :], min(len(text) // _TOKENS_A_QUESTION + 1, _MOST_QUESTIONS)
    drawn = list(islice(_questions(tokenizer, body, generator), most))
    # In a short text, the questions or the template's own tokens may leave too little room.
    for chat, number in product([ChatFormat(tokenizer)] * as_chat + [None], range(most, 0, -1)):
        before, after, places = _ask(chat, drawn[:number])
        head, ending = encode(before) if chat else opening, encode(after)
        notes = [[encode(f"\n{note}\n") for note in each.notes] for each in drawn[:number]]
        room = len(text) - len(head) - len(ending) - sum(len(note) for each in notes for note in each)
        if places and room >= len(text) // 2:
            break
    else:
        return CalibrationText(text, len(text), [])

    tokens = body[:room]
    planted = [
        pair for each in notes for pair in zip(sorted(generator.sample(range(room), len(each))), each, strict=True)
    ]
    for at, note in sorted(planted, reverse=True):
        tokens[at:at] = note
    start = len(head) + len(tokens)
    spans = ([shared_start(encode(after[:edge]), ending) for edge in place] for place in places)
    return CalibrationText(head + tokens + ending, start, [start + at - 1 for span in spans for at in range(*span)])


def _questions(tokenizer: PreTrainedTokenizerBase, body: list[int], generator: random.Random) -> Iterator[_Question]:
    """The kinds of fact take turns, so that even a few are varied."""
    kinds = [generator.sample(lines, len(lines)) for lines in sections("facts").values()]
    facts = (lines[lap % len(lines)] for lap in count() for lines in kinds)
    for number in count(1):
        if number % _QUOTES_EVERY:
            *notes, question, reply = re.split(r" \|+ ", fill(next(facts), generator, _arbitrary(generator)))
            yield _Question(notes, question, *re.split("[<>]", reply))
        else:
            at = generator.randrange(3 * len(body) // 4)
            cue, whole = (tokenizer.decode(body[at : at + size]) for size in (_QUOTE_CUE, _QUOTE_CUE + _QUOTE_ANSWER))
            if whole.startswith(cue) and cue.strip() and whole[len(cue) :].strip():
                question = "Quote a line of the text."
                yield _Question([], question, f"It says: {cue}", whole[len(cue) :].rstrip(), " ...")


def _arbitrary(generator: random.Random) -> dict[str, str]:
    """Answers that cannot be guessed."""
    return {
        "digits": str(generator.randrange(10**3, 10 ** generator.randint(4, 7))),
        "hex": generator.randbytes(4).hex(),
        "invented": "".join(generator.sample(_SYLLABLES, 3)),
    }


def _ask(chat: ChatFormat | None, questions: list[_Question]) -> tuple[str, str, list[tuple[int, int]]]:
    """What stands before the text and after it, and where each answer lies in the latter."""
    replies = [each.reply_opening + each.answer + each.reply_ending for each in questions]
    before, after = "", "\n\n" + "\n".join(replies)
    if chat is not None:
        messages: list[Message] = []
        for each, reply in zip(questions, replies, strict=True):
            content = each.question if messages else f"{_TEXT}\n\n{each.question}"
            messages += [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]
        before, _, after = chat.render(messages)[-1].text.partition(_TEXT)
    places, end = [], 0
    for each, reply in zip(questions, replies, strict=True):
        if (found := after.find(reply, end)) < 0:  # the template has rewritten or dropped it
            return before, after, []
        start = found + len(each.reply_opening)
        places.append((start, end := start + len(each.answer)))
    return before, after, places
