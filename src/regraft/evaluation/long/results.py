"""The suite's figures as JSON: scores, the share of the teacher's that is kept, and KL on each kind of text."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.facts import Question
from regraft.data.long_texts import KINDS
from regraft.evaluation.divergence import estimates
from regraft.evaluation.estimates import clustered_ratio
from regraft.evaluation.long.key_tokens import TextFigures
from regraft.evaluation.long.questions import TASKS

_FEWEST_ANSWERS = 5  # that the teacher must find, for a share of its score to mean anything


class Job(NamedTuple):
    haystack: str
    length: int
    density: int
    round: int


class Item(NamedTuple):
    job: Job
    question: Question
    reply: str
    teacher_reply: str | None = None


class JobResult(NamedTuple):
    job: Job
    items: list[Item]
    text: TextFigures | None
    longest_text: int = 0  # in tokens: the context, a question and the room for its reply


def summary(results: Sequence[JobResult]) -> dict[str, Any]:
    items = [item for result in results for item in result.items]
    lengths = sorted({item.job.length for item in items})
    return {
        **_tally(items),
        "by_length": [_at_length(results, length) for length in lengths],
        "replies": [_reply(item) for item in items],
    }


def _at_length(results: Sequence[JobResult], length: int) -> dict[str, Any]:
    results = [result for result in results if result.job.length == length]
    items = [item for result in results for item in result.items]
    tasks = {task: [item for item in items if item.question.task == task] for task in TASKS}
    texts = {kind: [each.text for each in results if each.text and each.job.haystack == kind] for kind in KINDS}
    return {
        "length": length,
        "longest_text": max(result.longest_text for result in results),
        **_tally(items),
        "tasks": {task: _tally(chosen) for task, chosen in tasks.items() if chosen},
        "texts": {kind: _text(found) for kind, found in texts.items() if found},
    }


def _tally(items: Sequence[Item]) -> dict[str, Any]:
    """The scores of some questions. Each scores the share of its answers that were found, and all count alike."""
    contexts = [((item.job.haystack, item.job.length), item.job.round) for item in items]

    def score(found: list[list[bool]]) -> dict[str, Any]:
        return clustered_ratio([*map(fmean, found)], [1.0] * len(found), contexts, at_most=1.0).to_json()

    ours = [item.question.found(item.reply) for item in items]
    figures = {"questions": len(items), "contexts": len(set(contexts)), "score": score(ours)}
    if items[0].teacher_reply is None:
        return figures
    theirs = [item.question.found(item.teacher_reply or "") for item in items]
    we_found, they_found = np.concatenate(ours), np.concatenate(theirs)
    kept = None
    if they_found.sum() >= _FEWEST_ANSWERS:
        scores, teacher_scores = [*map(fmean, ours)], [*map(fmean, theirs)]
        kept = clustered_ratio(scores, teacher_scores, contexts, at_most=1 / fmean(teacher_scores)).to_json()
    changes = {"lost": int((they_found > we_found).sum()), "gained": int((we_found > they_found).sum())}
    return figures | {"teacher_score": score(theirs), "kept": kept, **changes}


def _text(texts: Sequence[TextFigures]) -> dict[str, Any]:
    def figures(sums: Sequence[Tensor]) -> dict[str, Any]:
        if not (counted := [each for each in sums if each[0]]):
            return {"tokens": 0}
        found = {name: each.to_json() for name, each in estimates(torch.stack(counted)).items()}
        return {"tokens": round(sum(float(each[0]) for each in counted)), **found}

    every_token, key_tokens = zip(*texts, strict=True)
    return figures(every_token) | {"key_tokens": figures(key_tokens)}


def _reply(item: Item) -> dict[str, Any]:
    question, teacher = item.question, {} if item.teacher_reply is None else {"teacher_reply": item.teacher_reply}
    asked = {"task": question.task, "length": item.job.length, "haystack": item.job.haystack, "question": question.text}
    return asked | {"answers": list(question.answers), "reply": item.reply, **teacher}
