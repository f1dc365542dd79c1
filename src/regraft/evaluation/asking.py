"""A task's questions as requests to a model, and its responses as marks."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, shared_start
from regraft.data.documents import after_trace, split_trace
from regraft.errors import UserError
from regraft.evaluation.answering import LIKELIEST
from regraft.evaluation.comparison import Comparison
from regraft.evaluation.prefixes import text_groups
from regraft.evaluation.requests import Passage, Prompt, Reply, Request, Response
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import ChoiceTask, Question, Task, same_reply
from regraft.model.decoding import stop_tokens
from regraft.terminal import say


class Mark(NamedTuple):
    """One model's reply to one question."""

    reply: str
    written: Reply
    """For multiple choice it has one step, whose token is the index of a choice."""
    score: float | None
    """From 0 to 1, or None if the question has no answer."""
    length: int
    """In tokens, of the prompt with the reply."""
    text: Hashable
    """The same for questions about one text."""
    ended: bool = True
    """Whether the reply stopped by itself, within its budget of tokens."""

    def is_same(self, other: "Mark") -> bool:
        return self.written.tokens == other.written.tokens or same_reply(self.reply, other.reply)

    def score_beside(self, teacher: "Mark") -> float:
        """Return the score or, for a question with no answer, whether the reply follows the teacher's."""
        if self.score is not None:
            return self.score
        return float(self.is_same(teacher) or self.written.follows(teacher.written))


@dataclass(frozen=True)
class Marks:
    each: list[Mark]
    loss: float | None = None
    """For a benchmark's multiple choice, the mean of −log p(right choice | one of the choices). It moves smoothly, so
    it can rank models that a few hundred right and wrong answers cannot."""
    hidden: list[Tensor] = field(default_factory=list)
    """The head's inputs for any passages that were read along with the questions."""

    @property
    def counted(self) -> list[int]:
        """The questions that make up the score: those with answers, or all if none has one."""
        return [at for at, mark in enumerate(self.each) if mark.score is not None] or list(range(len(self.each)))

    def part(self, questions: Sequence[int]) -> "Marks":
        return Marks([self.each[at] for at in questions])

    def scores(self, teacher: "Marks") -> list[float]:
        return [self.each[at].score_beside(teacher.each[at]) for at in self.counted]

    def against(self, teacher: "Marks", longer_than: int = 0) -> Comparison:
        """Compare the scores on the questions whose prompt and reply have more than `longer_than` tokens."""
        pairs = [(self.each[at], teacher.each[at]) for at in self.counted if self.each[at].length > longer_than]
        ours = [mark.score_beside(theirs) for mark, theirs in pairs]
        return Comparison.of(ours, [each.score_beside(each) for _, each in pairs], [each.text for _, each in pairs])


class Exam(NamedTuple):
    """The requests that any model gets, and the way to mark its responses, given its stop tokens."""

    name: str
    requests: list[Request]
    mark: Callable[[list[Response], Collection[int]], Marks]

    def put_to(self, respondent: Respondent, tokenizer: PreTrainedTokenizerBase) -> Marks:
        stop = stop_tokens(respondent.model, tokenizer)
        return self.mark(respondent.respond(self.requests, stop, self.name), stop)


def ask(task: Task | ChoiceTask, respondent: Respondent, tokenizer: PreTrainedTokenizerBase) -> Marks:
    return task_exam(task, tokenizer, respondent.model.architecture.context_limit).put_to(respondent, tokenizer)


def task_exam(task: Task | ChoiceTask, tokenizer: PreTrainedTokenizerBase, limit: int) -> Exam:
    """`limit` is the longest text that the models take."""
    if isinstance(task, ChoiceTask):
        return _continuations(task, tokenizer, limit)
    chat = ChatFormat(tokenizer)

    def requests_for(question: Question) -> Sequence[Request]:
        if question.choices:
            return _endings(question.with_each_choice(chat, tokenizer))
        prompt = question.prompt(chat)
        if len(prompt) >= limit:
            raise UserError(f"{task.name}: a prompt of {len(prompt):,} tokens fills the model's limit of {limit:,}.")
        return [Prompt(prompt, min(task.reply_tokens, limit - len(prompt)))]

    asked = [requests_for(question) for question in task.questions]
    texts = text_groups([requests[0].tokens for requests in asked])

    def mark(responses: list[Response], stop: Collection[int]) -> Marks:
        marks = []
        for question, requests, found, text in zip(task.questions, asked, _dealt(responses, asked), texts, strict=True):
            length = max(len(request.tokens) for request in requests)
            if isinstance(written := found[0], Reply):
                reply, ended = chat.reply_text(requests[0].tokens, written.tokens, stop)
                length += len(written.tokens)
            else:  # the prompt lists the choices, so a long one costs little after its first tokens
                written = _choice(_totals(found))
                reply, ended = question.choices[written.tokens[0]], True
            score = None if question.marker is None else float(question.marker(reply))
            marks.append(Mark(reply, written, score, length, text, ended))
        unfinished = [each.reply for each in marks if not each.ended]
        if thinking := sum(split_trace(reply) is not None and not after_trace(reply) for reply in unfinished):
            say(f"{task.name}: {thinking:,} replies ran out of tokens while reasoning. Raise --answer-tokens.")
        return Marks(marks)

    return Exam(task.name, list(chain(*asked)), mark)


def _continuations(task: ChoiceTask, tokenizer: PreTrainedTokenizerBase, limit: int) -> Exam:
    """Compare choices by log-probability per character, so that a long one is at no disadvantage."""
    asked = [[Passage(*span) for span in task.spans(question, tokenizer, limit)] for question in task.questions]
    texts = text_groups([passages[0].tokens for passages in asked])

    def mark(responses: list[Response], _: Collection[int]) -> Marks:
        marks, losses = [], []
        for question, passages, found, text in zip(task.questions, asked, _dealt(responses, asked), texts, strict=True):
            totals, length = _totals(found), max(len(passage.tokens) for passage in passages)
            written = _choice(totals / torch.tensor([max(len(choice), 1) for choice in question.choices]))
            (chosen,) = written.tokens
            marks.append(Mark(question.choices[chosen], written, float(chosen == question.right), length, text))
            losses.append(-float(totals.log_softmax(0)[question.right]))
        return Marks(marks, fmean(losses))

    return Exam(task.name, list(chain(*asked)), mark)


def _endings(texts: Sequence[list[int]]) -> list[Passage]:
    """Score each text after the start that they share."""
    start = min(min(shared_start(text, texts[0]), len(text) - 1) for text in texts)
    return [Passage(text, range(start, len(text))) for text in texts]


def _dealt(responses: list[Response], asked: Sequence[Sequence[Request]]) -> Iterator[list[Response]]:
    """Yield the responses to each question's requests."""
    remaining = iter(responses)
    return (list(islice(remaining, len(requests))) for requests in asked)


def _totals(log_probabilities: list[Response]) -> Tensor:
    return torch.stack([cast(Tensor, each).sum() for each in log_probabilities])


def _choice(scores: Tensor) -> Reply:
    odds, choices = scores.log_softmax(0).topk(min(LIKELIEST, len(scores)))
    return Reply([int(scores.argmax())], [dict(zip(choices.tolist(), odds.tolist(), strict=True))])
