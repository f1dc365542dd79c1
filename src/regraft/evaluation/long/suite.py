"""The suite as an exam, and its figures. Every question goes on from its context's one prefill, unseen by the others.

So it sees only what the cache has kept. The same prefill gives the KL on the end of a real text.
"""

import random
from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, shared_start
from regraft.data.long_texts import KINDS
from regraft.evaluation.asking import Exam, Mark, Marks
from regraft.evaluation.long.contexts import Context, ContextWriter, Query
from regraft.evaluation.long.haystacks import HAYSTACKS
from regraft.evaluation.long.key_tokens import ScoredTail
from regraft.evaluation.long.plan import Job
from regraft.evaluation.long.questions import NeedleMaker
from regraft.evaluation.long.results import Item, ScoredText, summary
from regraft.evaluation.panel import Panel, PanelMarks
from regraft.evaluation.requests import Passage, Prompt, Reply, Request, Response
from regraft.execution.ranks import share
from regraft.terminal import say

_SHORTEST_CONTEXT = 128  # tokens beside the question and the chat template


class _Text(NamedTuple):
    job: Job
    tail: ScoredTail
    passage: Passage
    short_passages: list[Passage]


class LongExam:
    def __init__(self, jobs: Sequence[Job], tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self._tokenizer, self._chat, self._longest = tokenizer, ChatFormat(tokenizer), max(job.length for job in jobs)
        self._items: list[Item] = []
        self._prompts: list[Prompt] = []
        self._texts: list[_Text] = []
        for job in jobs:
            writer = ContextWriter(tokenizer, job.length)
            if writer.room >= _SHORTEST_CONTEXT:
                maker = NeedleMaker(random.Random(f"long suite {seed} {job.haystack} {job.length} {job.round}"))
                self._add(job, HAYSTACKS[job.haystack](writer, maker, job.density, job.questions), writer.opening)
        requests: list[Request] = [*self._prompts, *(text.passage for text in self._texts)]
        self.exam = Exam("Long-context suite", requests, self._mark)

    def measure(self, panel: Panel) -> dict[str, Any]:
        """Measure `long_suite`. The result is empty if no question fits."""
        if not self._items:
            say(f"Leaving out the long-context suite: no question fits in {self._longest:,} tokens.")
            return {}
        marks = panel.ask(self.exam, self._tokenizer)
        return {"long_suite": summary(panel, self._items, marks, self._scored_texts(panel, marks))}

    def _add(self, job: Job, context: Context, opening: list[int]) -> None:
        for query in context.queries:
            prompt = Prompt(context.tokens + query.tokens, query.max_new_tokens, partial(self._is_settled, query))
            self._prompts.append(prompt)
            self._items.append(Item(job, query.question))
        if context.queries and job.haystack in KINDS:
            tail, first = ScoredTail(context, job.density), context.queries[0].tokens
            # The passage runs on as far as the questions begin alike, so that it does not cut their common prefix.
            alike = min(shared_start(first[:-1], query.tokens) for query in context.queries)
            passage = Passage(context.tokens + first[: alike + 1], tail.span, hidden=True)
            self._texts.append(_Text(job, tail, passage, tail.short_passages(opening)))

    def _is_settled(self, query: Query, written: Sequence[int]) -> bool:
        reply, ended = self._chat.reply_text(query.tokens, written, stop=())
        return ended or query.question.is_settled(reply)

    def _mark(self, responses: list[Response], stop: Collection[int]) -> Marks:
        marks, replies = [], cast(list[Reply], responses[: len(self._items)])
        for item, prompt, written in zip(self._items, self._prompts, replies, strict=True):
            reply, _ = self._chat.reply_text(prompt.tokens, written.tokens, stop)
            found = item.question.found(reply)
            marks.append(Mark(reply, written, sum(found) / len(found), len(prompt.tokens + written.tokens), item.job))
        return Marks(marks, hidden=cast(list[Tensor], responses[len(self._items) :]))

    def _scored_texts(self, panel: Panel, marks: PanelMarks) -> list[ScoredText]:
        reference = panel.teacher or panel.model
        passages = [passage for text in self._texts for passage in text.short_passages]
        found = iter(cast(list[Tensor], reference.respond(passages, (), "Key tokens")))
        short = [list(islice(found, len(text.short_passages))) for text in self._texts]

        def score(at: int) -> ScoredText:
            job, tail, *_ = self._texts[at]
            if marks.theirs is None:
                return ScoredText(job, tail.figures([reference.model], [marks.ours.hidden[at]], short[at]), {})
            teacher, theirs = reference.model, marks.theirs.hidden[at]
            flags = {
                flag: tail.figures([teacher, teacher], [flagged.hidden[at], theirs], short[at])
                for flag, flagged in marks.flags.items()
            }
            ours = tail.figures([panel.model.model, teacher], [marks.ours.hidden[at], theirs], short[at])
            return ScoredText(job, ours, flags)

        return list(share(range(len(self._texts)), score))
