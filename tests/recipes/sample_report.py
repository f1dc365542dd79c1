"""A made-up report with every part, as deep as a large model. It takes no model to make."""

import random
from itertools import pairwise
from types import SimpleNamespace

import torch

from regraft.data.facts import Question
from regraft.evaluation.asking import Mark, Marks
from regraft.evaluation.estimates import proportion
from regraft.evaluation.long.key_tokens import TextFigures
from regraft.evaluation.long.plan import Job
from regraft.evaluation.long.questions import TASKS
from regraft.evaluation.long.results import Item, ScoredText, summary
from regraft.evaluation.panel import Panel, PanelMarks
from regraft.evaluation.requests import Reply
from regraft.evaluation.respondent import Respondent
from regraft.mixers.registry import parse_mixer
from regraft.perf.goal import Goal
from regraft.plan.cache_flags import FLAGS
from regraft.report.layout import head_mixers
from regraft.report.record import CacheSize, Report, StepReport
from regraft.selection.result import Candidate, Effort, FrontierPoint, Score, SearchResult
from regraft.surgery.architecture import Architecture
from regraft.training.summary import Quality, StageSummary, Summary

FULL = parse_mixer({"type": "attention", "heads": 2, "head_size": 8})
GDN = parse_mixer({"type": "gdn", "key_heads": 2, "value_heads": 2, "key_head_dim": 8, "value_head_dim": 8})


def window(size, kept=None, **fields):
    return FULL.model_copy(update={"window_size": size, "sink_tokens": 4, "kept_tokens": kept} | fields)


def split(kv_heads):
    return parse_mixer({"type": "per_head", "kv_heads": {heads: each.model_dump() for heads, each in kv_heads.items()}})


DEPTH = 80
LAYERS = [FULL if n % 8 == 7 else GDN if n < 6 else window(256 << n // 40) for n in range(DEPTH)]
SPLIT_LAYERS = [
    split({"0": FULL, "1..2": window(256, 768)}),
    window(256, 768),
    split({"0, 2": window(64), "1": GDN}),
    FULL,
    split({"0": window(128, 128), "1": window(1024), "2": window(64)}),
] * 6
GOAL = Goal(speedup=2.2)


def sample_report(layers=LAYERS, **changes):
    speed = {
        "batch": 8,
        "context": 8000,
        "dtype": "bfloat16",
        "decode_speedup": 2.5,
        "model": _timing(0.04),
        "teacher": _timing(0.1),
    }
    fields = {
        "version": "0.1.0",
        "command": "regraft retrofit acme/Teacher-70B out --speedup 2.2",
        "teacher": "acme/Teacher-70B",
        "recipe": "auto",
        "goal": GOAL,
        "layers": [spec.label for spec in layers],
        "mixers": head_mixers(layers, GOAL.context, 2),
        "layer_map": "",
        "context_limit": 32768,
        "cache": [CacheSize(context=n, bytes=10**7 + 4000 * n, teacher_bytes=21000 * n) for n in (512, 2048, 8000)],
        "predicted_speedup": 2.3,
        "speed": speed,
        "quality": sample_quality(),
        "steps": [sample_step()],
        "generated_tokens": 12_288,
        "seconds": 1200,
        "hardware": "2 threads of an x86_64 CPU, in float32",
        "notes": ["No layout that was found meets the request. This one comes nearest."],
    }
    return Report(**fields | changes)


def sample_step(chosen_layers=LAYERS):
    generator = random.Random(0)

    def candidate(name, speedup, kl, layers, chosen=False):
        figures = {"predicted_speedup": speedup, "cache_ratio": 0.6 / speedup, "kl": kl, "recall_kl": 2 * kl}
        figures["layers"] = [spec.label for spec in layers]
        figures["cached_tokens"] = [
            [head.cached_tokens for head in heads] for heads in head_mixers(layers, GOAL.context, 2)
        ]
        return Candidate(name=name, **figures, meets_goal=speedup >= 2.2, baseline=name == "uniform", chosen=chosen)

    def stage(kind, steps, kl):
        curve = [(1024 * n, kl * (1 + 9 / n) * generator.uniform(0.8, 1.2)) for n in range(1, steps + 1)]
        done = {"tokens": 1024 * steps, "steps": steps, "seconds": 2 * steps, "curve": curve}
        return StageSummary(type=kind, trains="70 of 80 mixers", **done, held_out=Quality(kl=kl, cross_entropy=2))

    search = SearchResult(
        method="auto",
        goal=GOAL,
        score_meaning="KL with the layer under window 256+4",
        layer_scores=[generator.lognormvariate(-3 if spec == FULL else -6, 1) for spec in chosen_layers],
        candidates=[
            candidate("mix of 3", 2.3, 0.04, chosen_layers, chosen=True),
            candidate("uniform", 2.25, 0.15, [window(256) if n % 7 else FULL for n in range(DEPTH)]),
            candidate("frontier 1", 1.4, 0.01, LAYERS[:40] + [FULL] * 40),
            candidate("frontier 2", 3.6, 0.3, [window(128)] * DEPTH),
        ],
        frontier=[
            FrontierPoint(cache_ratio=0.6 / speedup, predicted_speedup=speedup, estimated_kl=kl)
            for speedup, kl in ((4, 0.5), (3, 0.12), (2.3, 0.04), (1.5, 0.006), (1, 0))
        ],
        surgery={},
        effort=Effort(scored_tokens=400_000, trained_tokens=4096, seconds=300),
    )
    stages = [stage("fit", 1, 0.08), stage("align", 60, 0.05), stage("distill", 24, 0.03)]
    training = Summary(before=Quality(kl=0.2, cross_entropy=2), stages=stages)
    return StepReport(search=search, training=training, trained_score=Score(kl=0.02, recall_kl=0.03))


def sample_quality(prompt="How do I boil an egg?", reply="Put it in boiling water for seven minutes."):
    def band(start, end, kl):
        figures = {"kl": kl, "agreement": 0.9, "perplexity": 12.5, "teacher_perplexity": 12.0}
        estimates = {name: {"value": x, "low": 0.9 * x, "high": 1.1 * x} for name, x in figures.items()}
        return {"start": start, "end": end, "tokens": end - start, **estimates}

    def text(name, kl, *edges):
        bands = [band(start, end, kl * (end / edges[-1]) ** 0.5) for start, end in pairwise(edges)]
        return {"text": name, **band(0, edges[-1], kl), "by_position": bands}

    def share(name, hits, trials):
        return {name: proportion(hits, trials).to_json(), f"teacher_{name}": proportion(trials, trials).to_json()}

    def tally(hits, trials, **place):
        return {**place, "trials": trials, **share("recall", hits, trials)}

    found = {(2048, 0.25): 2, (2048, 0.75): 2, (8000, 0.25): 0, (8000, 0.75): 1}
    recall = {
        **tally(5, 8),
        "by_length": [tally(4, 4, length=2048), tally(1, 4, length=8000)],
        "cells": [tally(hits, 2, length=length, depth=depth) for (length, depth), hits in found.items()],
    }
    replies = [{"prompt": prompt, "reply": reply, "teacher_reply": "Boil it for seven minutes."}] * 4
    shares = share("correct", 15, 20) | share("ended", 3, 4) | share("looping", 0, 4)
    return {
        "likelihood": text("chats.jsonl", 0.03, 0, 128, 256, 512),
        "long_context": text("made-up prose", 0.06, 0, 128, 256, 512, 1024, 2048, 4096, 8000),
        "recall": {"pass_key": recall},
        "generation": {"questions": 20, "reply_tokens": 96, "replies": replies, **shares},
    }


def sample_long_suite():
    """The hybrid loses one question of each task in one context, and the teacher fails every count of words."""
    real = ["single_2", "single_3", "multikey_1", "multivalue", "multiquery", "quotation", "facts"]
    jobs = {Job(kind, 8000, 2, 0, 28): real for kind in ("prose", "code", "manual")}
    jobs |= {Job(task, 2048, 2, 0, 4): [task] for task in TASKS if task not in (*real, "next_word")}
    asked = [(Item(job, Question(task, "?", ("yes",))), n) for job in jobs for task in jobs[job] for n in range(4)]
    knows = ["words" not in item.question.task for item, _ in asked]
    ours = [known and (n > 0 or item.job.haystack != "code") for known, (item, n) in zip(knows, asked, strict=True)]

    sums = torch.tensor([[1000, 2000, 1990, 12, 950], [20, 30, 20, 5, 15]], dtype=torch.float64)
    figures = {job: TextFigures(sums[0], sums[1] * (job.haystack != "manual")) for job in jobs if job.length == 8000}
    texts = [ScoredText(job, each, dict.fromkeys(FLAGS, each)) for job, each in figures.items()]
    return _summary([item for item, _ in asked], [ours, knows, knows, ours], texts)


def suite_of(marks, length=8000, contexts=4, window=1000):
    """A question for each of `marks`: whether the hybrid answers it, then the teacher, and then any flags."""
    jobs = [Job("prose", length, 1, number, 0) for number in range(contexts)]
    items = [Item(jobs[n % contexts], Question("facts", f"Question {n}?", ("yes",))) for n in range(len(marks))]
    return _summary(items, list(zip(*marks, strict=True)), [], window)


def _summary(items, right, texts, window_size=1000):
    def marks(column):
        pairs = zip(items, map(int, column), strict=True)
        return Marks([Mark(("no", "yes")[n], Reply([n], []), n, item.job.length, item.job) for item, n in pairs])

    def architecture(**mixer):
        block = {"mixer": {"type": "attention", "heads": 2, "head_size": 64, **mixer}, "mlp": {"intermediate_size": 8}}
        return Architecture.model_validate(
            {"hidden_size": 8, "vocab_size": 8, "decoder": {"num_blocks": 1, "block": block}}
        )

    ours, theirs, *flags = map(marks, right)
    teacher = Respondent(SimpleNamespace(architecture=architecture()), "teacher")
    panel = Panel(None, teacher, architecture(window_size=window_size), 2)
    return summary(panel, items, PanelMarks(ours, theirs, dict(zip(FLAGS, flags, strict=False))), texts)


def _timing(seconds):
    return {"step_seconds": {"median": seconds, "min": 0.8 * seconds, "max": 1.25 * seconds, "runs": 7}}
