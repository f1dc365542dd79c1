"""A haystack with its needles, as the start of a chat in tokens, and the questions that can follow it."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, encode
from regraft.data.facts import Fact, Question, plant, spread_evenly

QUESTION_ROOM = 256  # tokens of a length that are left for a question and its reply
_EXACT_SLACK = 8  # tokens for the punctuation that an exact answer may come with
_FREE_TOKENS = 24  # for the words around answers that may stand anywhere
_BETWEEN_TURNS = "Noted."
_LINES_AT_ONCE = 64


class Query(NamedTuple):
    question: Question
    tokens: list[int]
    """What follows the context: the question, the end of the user's turn, and the reply's opening."""
    max_new_tokens: int


@dataclass(frozen=True)
class Context:
    tokens: list[int]
    stretches: list[range]
    """Where in `tokens` the haystack stands, between what was put into it."""
    queries: list[Query]


class ContextWriter:
    """Writes contexts that take up `length` tokens together with any one question and its reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        self.tokenizer, self.chat = tokenizer, ChatFormat(tokenizer)
        self.opening, self._next_turn, self._closing = _template_parts(self.chat)
        self._closing += self.encode(self.chat.without_trace)  # replies are begun for the model, or are short
        self._question_room = min(QUESTION_ROOM, length // 2)
        self.room = length - self._question_room - len(self.opening)

    def encode(self, text: str) -> list[int]:
        return encode(self.tokenizer, text)

    def lines(self, endless: Iterable[str]) -> list[int]:
        """As many of these lines as fill a context."""
        tokens, remaining = list[int](), iter(endless)
        while len(tokens) < self.room:
            tokens += self.encode("".join(f"{line}\n" for line in islice(remaining, _LINES_AT_ONCE)))
        return tokens

    def write(
        self,
        instruction: str,
        haystack: list[int],
        facts: Iterable[Fact],
        generator: random.Random,
        *,
        turns: int = 1,
        apart: bool = True,
    ) -> Context:
        """Cut `haystack` to fit, and spread the needles evenly over it.

        A fact is left out if none of its questions fits, or if half of the context would be needles. A needle
        gets a blank line beside it if `apart` is set. With several `turns`, the user sends the haystack
        in parts, and asks in the last turn.
        """
        head = self.opening + self.encode(f"{instruction}\n\n")
        room = self.room + len(self.opening) - len(head)
        before, spare = "\n" if apart else "", room // 2
        planted: list[list[list[int]]] = []
        queries: list[Query] = []
        for fact in facts:
            sentences = [self.encode(f"{before}{sentence}\n") for sentence in fact.sentences]
            asked, size = self.queries(fact.questions), sum(map(len, sentences))
            if asked and size <= spare:
                spare -= size
                planted.append(sentences)
                queries += asked
        # A change of turn is planted like a sentence. The last one ends the context.
        breaks = min(turns - 1, spare // len(self._next_turn))
        ending = self._next_turn if breaks > 0 else []
        planted.append([self._next_turn] * (breaks - 1))

        haystack = haystack[: max(room - sum(map(len, chain(*planted))) - len(ending), 0)]
        insertions = spread_evenly(planted, len(haystack), self._line_breaks(haystack, apart), generator)
        tokens, stretches = plant(haystack, insertions, head)
        return Context(tokens + ending, stretches, queries)

    def queries(self, questions: Iterable[Question]) -> list[Query]:
        """Return a query for each question that fits after the context."""
        queries = map(self._query, questions)
        return [each for each in queries if len(each.tokens) + each.max_new_tokens <= self._question_room]

    def _query(self, question: Question) -> Query:
        # A template that ends in "Assistant:" leaves the space to the reply.
        space = " " if question.opening and self.tokenizer.decode(self._closing).endswith(":") else ""
        opening = self.encode(space + question.opening)
        tokens = self.encode(f"\n\nAnswer from the text above. {question.text}") + self._closing + opening
        answers = self.encode(f"{space}{question.opening} {', '.join(question.answers)}")[len(opening) :]
        return Query(question, tokens, len(answers) + (_EXACT_SLACK if question.is_exact else _FREE_TOKENS))

    def _line_breaks(self, tokens: list[int], either_side: bool) -> list[int]:
        """The places just after a newline, or on `either_side` of one: a tokenizer may join it to an indent."""
        texts = {token: self.tokenizer.decode([token]) for token in set(tokens)}
        pairs = enumerate(pairwise(map(texts.__getitem__, tokens)), 1)
        return [
            at for at, (before, after) in pairs if before.endswith("\n") or (either_side and after.startswith("\n"))
        ]


def _template_parts(chat: ChatFormat) -> tuple[list[int], list[int], list[int]]:
    """The tokens before the user's first message, between that and their second, and from there to the reply."""

    def prompt(digit: str) -> list[int]:
        turns = ("user", digit), ("assistant", _BETWEEN_TURNS), ("user", digit)
        return chat.prompt([{"role": role, "content": content} for role, content in turns])

    tokens = prompt("1")
    *_, first, second = (at for at, (one, other) in enumerate(zip(tokens, prompt("2"), strict=True)) if one != other)
    return tokens[:first], tokens[first + 1 : second], tokens[second + 1 :]
