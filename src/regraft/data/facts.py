"""Facts that are planted in a long text, and the questions that they answer.

Calibration, the recall probes and the long-context suite all plant with this module. Each brings its own wording, so
that nothing is tested in the words that it was fitted on.
"""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, encode, opening_tokens, shared_start
from regraft.data.documents import Message

_TEXT = "\ufdd2"  # where the text stands in a chat; Unicode reserves it for a program's internal use


@dataclass(frozen=True)
class Question:
    task: str
    text: str
    answers: tuple[str, ...]
    opening: str = ""
    """The reply's first words, which are written for the model."""
    closing: str = ""
    """What follows the answer, where the whole reply is written out."""

    @property
    def is_exact(self) -> bool:
        """Whether the reply must go on from its opening with the answer. If not, answers may stand anywhere in it."""
        return bool(self.opening) and len(self.answers) == 1

    def found(self, reply: str) -> list[bool]:
        """For each answer, whether `reply` gives it. An exact one may differ in case, spacing and punctuation."""
        if self.is_exact:
            return [letters(reply).startswith(letters(self.answers[0]))]
        return [answer.casefold() in reply.casefold() for answer in self.answers]

    def is_settled(self, reply: str) -> bool:
        """Whether nothing that follows `reply` could change its marks."""
        return all(self.found(reply)) or (self.is_exact and not letters(self.answers[0]).startswith(letters(reply)))


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


class Fact(NamedTuple):
    """Sentences to plant, in this order, and the questions that they answer."""

    sentences: Sequence[str]
    questions: Sequence[Question]


class Insertion(NamedTuple):
    place: int
    tokens: list[int]


EncodedFacts = Sequence[Sequence[list[int]]]
"""The tokens of each sentence of each fact."""


def plant(haystack: list[int], insertions: Sequence[Insertion], before: list[int]) -> tuple[list[int], list[range]]:
    """Return `before` and the haystack with its insertions, and the stretches of that result which are haystack.

    The insertions must be in the order of their places.
    """
    tokens, stretches = list(before), []
    for (start, inserted), (stop, _) in pairwise([Insertion(0, []), *insertions, Insertion(len(haystack), [])]):
        tokens += inserted
        stretches.append(range(len(tokens), len(tokens) + stop - start))
        tokens += haystack[start:stop]
    return tokens, stretches


def anywhere(facts: EncodedFacts, length: int, generator: random.Random) -> list[Insertion]:
    """Give each sentence a uniformly random place in `length` tokens."""
    insertions: list[Insertion] = []
    for sentences in facts:
        insertions += map(Insertion, sorted(generator.sample(range(length), len(sentences))), sentences)
    return sorted(insertions)


def at_depths(facts: EncodedFacts, length: int, depths: Sequence[float]) -> list[Insertion]:
    """Put each fact, of one sentence, at its depth: 0 is the start of `length` tokens and 1 their end."""
    return sorted(Insertion(round(depth * length), tokens) for (tokens,), depth in zip(facts, depths, strict=True))


def spread_evenly(facts: EncodedFacts, length: int, places: list[int], generator: random.Random) -> list[Insertion]:
    """Give each sentence a random place in its own equal share of `length`, moved to the next of `places` if any."""
    total = sum(map(len, facts))
    shares = iter(generator.sample(range(total), total))
    by_share: list[tuple[int, list[int]]] = []
    for sentences in facts:
        by_share += zip(sorted(islice(shares, len(sentences))), sentences, strict=True)

    def place(share: int) -> int:
        wanted = round((share + generator.random()) / total * length)
        return places[min(bisect_left(places, wanted), len(places) - 1)] if places else wanted

    return [Insertion(place(share), tokens) for share, tokens in sorted(by_share)]


class Quiz(NamedTuple):
    """A text with facts in it, followed by their questions and the right replies. One pass scores every answer."""

    tokens: list[int]
    questions_start: int
    answers: list[range]
    """Where in `tokens` each question's answer stands."""


def write_quiz(
    tokenizer: PreTrainedTokenizerBase,
    text: list[int],
    facts: Sequence[Fact],
    place: Callable[[EncodedFacts, int], list[Insertion]],
    chat: ChatFormat | None = None,
    least_text: int = 0,
) -> Quiz | None:
    """Turn `text` into a quiz of the same length, or return None if fewer than `least_text` of its tokens would stay.

    In a `chat` each question is a turn. Without one, only the replies are written.
    """
    opening = opening_tokens(tokenizer)
    before, after, answers = _written_out([question for fact in facts for question in fact.questions], chat)
    head, ending = opening if chat is None else encode(tokenizer, before), encode(tokenizer, after)
    encoded = [[encode(tokenizer, f"\n{sentence}\n") for sentence in fact.sentences] for fact in facts]
    room = len(text) - len(head) - len(ending) - sum(len(tokens) for fact in encoded for tokens in fact)
    if not answers or room < least_text:
        return None
    tokens, _ = plant(text[len(opening) :][:room], place(encoded, room), head)

    def column(character: int) -> int:
        return len(tokens) + shared_start(encode(tokenizer, after[:character]), ending)

    return Quiz(tokens + ending, len(tokens), [range(column(each.start), column(each.stop)) for each in answers])


def _written_out(questions: Sequence[Question], chat: ChatFormat | None) -> tuple[str, str, list[range]]:
    """What stands before the text, what stands after it, and the characters of each answer in the latter."""
    replies = [each.opening + each.answers[0] + each.closing for each in questions]
    before, after = "", "\n\n" + "\n".join(replies)
    if chat is not None:
        messages: list[Message] = []
        for each, reply in zip(questions, replies, strict=True):
            content = each.text if messages else f"{_TEXT}\n\n{each.text}"
            messages += [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]
        before, _, after = chat.render(messages)[-1].text.partition(_TEXT)
    answers, end = [], 0
    for each, reply in zip(questions, replies, strict=True):
        found = after.find(reply, end)
        if found < 0:  # the template has rewritten or dropped it
            return before, after, []
        start = found + len(each.opening)
        end = start + len(each.answers[0])
        answers.append(range(start, end))
    return before, after, answers
