"""Calibration texts: real long text with facts planted in it, and at its end questions on those and on the text."""

import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import count, islice, product
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, opening_tokens
from regraft.data.corpus import Split
from regraft.data.facts import Fact, Question, anywhere, write_quiz
from regraft.data.long_texts import KINDS, built_in_text, long_texts
from regraft.data.seeds.templates import fill, sections
from regraft.data.sources import Sources, as_sources

_TOKENS_A_QUESTION, _MOST_QUESTIONS = 320, 16
_QUOTES_EVERY = 4
_QUOTE_CUE, _QUOTE_ANSWER = 12, 10  # tokens
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in ("a", "e", "i", "o", "u", "ar", "el", "on")]


class QuestionTurn(NamedTuple):
    """To ask this question alone, follow a text's `tokens[:questions_start]` with `tokens[start : reply.start]`."""

    start: int
    reply: range
    """Where the reply's tokens stand, with the one that ends its turn."""
    expected: tuple[str, ...]
    """What a right reply contains: the answer, or the name and the arguments of a call."""


class CalibrationText(NamedTuple):
    tokens: list[int]
    questions_start: int
    answers: list[int]
    """The columns that predict a token of an answer."""
    kind: str = "needles"
    turns: tuple[QuestionTurn, ...] = ()
    """Only the texts of `task_texts` list their turns."""


def calibration_texts(
    tokenizer: PreTrainedTokenizerBase, length: int, split: Split, seed: str, data: Sources = (), chats: bool = True
) -> Iterator[CalibrationText]:
    """An endless supply. The kinds of built-in text take turns, with the user's `data` first among them."""
    assert split != "all"
    generator, sources = random.Random(f"{seed} {split}"), as_sources(data)
    own = long_texts(tokenizer, length, sources, split, split, generator.getrandbits(32))

    def one_of_each_kind() -> Iterator[list[int]]:
        if sources:
            yield next(own)
        for kind in KINDS:
            yield built_in_text(tokenizer, kind, length, split, generator.getrandbits(32))

    for lap in count():
        for turn, text in enumerate(one_of_each_kind()):
            yield _with_questions(tokenizer, text, chats and (lap + turn) % 2 == 0, generator)


def _with_questions(
    tokenizer: PreTrainedTokenizerBase, text: list[int], as_chat: bool, generator: random.Random
) -> CalibrationText:
    """Plant as many facts as fit in half of `text`, which keeps its length."""
    most = min(len(text) // _TOKENS_A_QUESTION + 1, _MOST_QUESTIONS)
    facts = list(islice(varied_facts(tokenizer, text[len(opening_tokens(tokenizer)) :], generator), most))
    place = partial(anywhere, generator=generator)
    # In a short text, the questions or the template's own tokens may leave too little room.
    for chat, number in product([ChatFormat(tokenizer), None] if as_chat else [None], range(most, 0, -1)):
        if quiz := write_quiz(tokenizer, text, facts[:number], place, chat, least_text=len(text) // 2):
            predicting = [column - 1 for answer in quiz.answers for column in answer]
            return CalibrationText(quiz.tokens, quiz.questions_start, predicting)
    return CalibrationText(text, len(text), [])


def varied_facts(tokenizer: PreTrainedTokenizerBase, body: list[int], generator: random.Random) -> Iterator[Fact]:
    """The kinds of fact take turns, so that even a few are varied. A quotation of `body` needs nothing planted."""
    kinds = [generator.sample(lines, len(lines)) for lines in sections("facts").values()]
    templates = (lines[lap % len(lines)] for lap in count() for lines in kinds)
    for number in count(1):
        if number % _QUOTES_EVERY:
            # A line is "sentence || sentence | question | the reply, with its <answer> marked".
            *sentences, asked, reply = re.split(r" \|+ ", fill(next(templates), generator, arbitrary_words(generator)))
            opening, answer, closing = re.split("[<>]", reply)
            yield Fact(sentences, [Question("facts", asked, (answer,), opening, closing)])
        else:
            at = generator.randrange(3 * len(body) // 4)
            cue, whole = (tokenizer.decode(body[at : at + size]) for size in (_QUOTE_CUE, _QUOTE_CUE + _QUOTE_ANSWER))
            rest = whole[len(cue) :].rstrip()
            if whole.startswith(cue) and cue.strip() and rest:
                yield Fact([], [Question("quotation", "Quote a line of the text.", (rest,), f"It says: {cue}", " ...")])


def arbitrary_words(generator: random.Random) -> dict[str, str]:
    """Answers that cannot be guessed."""
    return {
        "digits": str(generator.randrange(10**3, 10 ** generator.randint(4, 7))),
        "hex": generator.randbytes(4).hex(),
        "invented": "".join(generator.sample(_SYLLABLES, 3)),
    }
