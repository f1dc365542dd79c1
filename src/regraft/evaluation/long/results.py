"""The suite's figures as JSON: each model's scores, by length and task, and KL on each kind of text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.data.facts import Question
from regraft.data.long_texts import KINDS
from regraft.evaluation.divergence import estimates
from regraft.evaluation.long.key_tokens import TextFigures
from regraft.evaluation.long.plan import Job
from regraft.evaluation.long.questions import TASKS
from regraft.evaluation.panel import Panel, PanelMarks
from regraft.plan.cache_flags import CacheFlag


class Item(NamedTuple):
    job: Job
    question: Question


class ScoredText(NamedTuple):
    job: Job
    ours: TextFigures
    flags: dict[CacheFlag, TextFigures]


def summary(panel: Panel, items: Sequence[Item], marks: PanelMarks, texts: Sequence[ScoredText]) -> dict[str, Any]:
    def at_length(length: int) -> dict[str, Any]:
        chosen = [at for at, item in enumerate(items) if item.job.length == length]
        tasks = {task: [at for at in chosen if items[at].question.task == task] for task in TASKS}
        figures = {"length": length, "longest_text": max(marks.ours.each[at].length for at in chosen)}
        figures |= _tally(panel, marks.part(chosen), length)
        by_task = {task: _tally(panel, marks.part(part)) for task, part in tasks.items() if part}
        return _with_texts(figures | {"tasks": by_task}, [text for text in texts if text.job.length == length])

    return {
        **_tally(panel, marks),
        "by_length": [at_length(length) for length in sorted({item.job.length for item in items})],
        "replies": [_reply(item, marks, at) for at, item in enumerate(items)],
    }


def _tally(panel: Panel, marks: PanelMarks, length: int | None = None) -> dict[str, Any]:
    """Each question scores the share of its answers that were found, and all count alike."""
    return panel.figures(marks, "score", length) | {"contexts": len({mark.text for mark in marks.ours.each})}


def _with_texts(figures: dict[str, Any], texts: Sequence[ScoredText]) -> dict[str, Any]:
    """Add the figures of each kind of text, and each model's KL on all of them."""

    def kl(sums: Sequence[Tensor]) -> dict[str, Any]:
        return {key: each for key, each in _per_token(sums).items() if key == "kl"}

    def of_kind(found: Sequence[TextFigures]) -> dict[str, Any]:
        every_token, key_tokens = zip(*found, strict=True)
        return _per_token(every_token) | {"key_tokens": _per_token(key_tokens)}

    for flag in texts[0].flags if texts else ():
        figures["flags"][flag.name] |= kl([text.flags[flag].every_token for text in texts])
    kinds = {kind: [text.ours for text in texts if text.job.haystack == kind] for kind in KINDS}
    by_kind = {kind: of_kind(found) for kind, found in kinds.items() if found}
    on_all = kl([text.ours.every_token for text in texts])
    return figures | on_all | {"key_tokens": kl([text.ours.key_tokens for text in texts]), "texts": by_kind}


def _per_token(sums: Sequence[Tensor]) -> dict[str, Any]:
    if not (counted := [each for each in sums if each[0]]):
        return {"tokens": 0}
    found = {name: each.to_json() for name, each in estimates(torch.stack(counted)).items()}
    return {"tokens": round(sum(float(each[0]) for each in counted)), **found}


def _reply(item: Item, marks: PanelMarks, at: int) -> dict[str, Any]:
    job, question = item
    reply: dict[str, Any] = {"task": question.task, "length": job.length, "haystack": job.haystack}
    reply |= {"question": question.text, "opening": question.opening, "answers": list(question.answers)}
    for prefix, each in (("", marks.ours), ("teacher_", marks.theirs)):
        if each is not None:
            reply |= {f"{prefix}reply": each.each[at].reply, f"{prefix}score": each.each[at].score}
    return reply
