"""Whether a model can fetch a number from far back: one pass key, or one of several, by length and depth."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.corpus import Split
from regraft.data.facts import Fact, Question, Quiz, at_depths, write_quiz
from regraft.data.long_texts import long_texts, running_text
from regraft.data.sources import DataSource
from regraft.evaluation.estimates import side_by_side
from regraft.evaluation.scoring import NO_MEMO, Memo, score_spans
from regraft.evaluation.sizes import Sizes
from regraft.execution.ranks import share
from regraft.model.decoder import Decoder
from regraft.terminal import progress, say

_SEVERAL = 5
# A note, and the words that call it back. None of them is among calibration's.
_WORDINGS = (
    ("The code for the {thing} is {key}.", "The code for the {thing} is"),
    ("Note that the {thing} opens with {key}.", "As noted, the {thing} opens with"),
    ("The {thing} has serial number {key}.", "Again, the {thing} has serial number"),
    ("Do not forget: the {thing} PIN is {key}.", "The {thing} PIN is"),
    ("The {thing} was registered as number {key}.", "The {thing} was registered as number"),
    ("For the {thing}, dial {key}.", "For the {thing}, dial"),
    ("The combination of the {thing} is {key}.", "The combination of the {thing} is"),
    ("Important: the {thing} ID is {key}.", "Remember, the {thing} ID is"),
)
_THINGS = "safe gate locker vault garage archive elevator warehouse mailbox office cabin tunnel".split()  # noqa: SIM905


class Probe(NamedTuple):
    kind: str
    quiz: Quiz
    depths: list[float]
    """The depth of each key, in the order in which they are asked for."""


class _Trial(NamedTuple):
    length: int
    depth: float
    recalled: bool
    teacher_recalled: bool | None


def measure_recall(
    model: Decoder,
    teacher: Decoder | None,
    tokenizer: PreTrainedTokenizerBase,
    sources: Sequence[DataSource],
    split: Split,
    sizes: Sizes,
    seed: int,
    memo: Memo = NO_MEMO,
) -> dict[str, Any]:
    """Measure `pass_key` and `several_keys`. A key is recalled if greedy decoding would write all of it."""
    probes = [probe for length in sizes.lengths for probe in _probes(tokenizer, sources, split, sizes, length, seed)]

    def recalled(one: Decoder | None, quiz: Quiz) -> list[Any]:
        spans = [(quiz.tokens, answer) for answer in quiz.answers]
        return [None] * len(spans) if one is None else score_spans(one, spans)[1].tolist()

    def by_both(number: int) -> tuple[list[Any], list[Any]]:
        quiz = probes[number].quiz
        return recalled(model, quiz), memo.once(number, recalled, teacher, quiz)

    trials: dict[str, list[_Trial]] = {}
    with progress("Recall", sum(len(probe.quiz.tokens) for probe in probes), "tokens") as shown:
        for probe, (ours, theirs) in zip(probes, share(range(len(probes)), by_both), strict=True):
            length = len(probe.quiz.tokens)
            for marks in zip(probe.depths, ours, theirs, strict=True):
                trials.setdefault(probe.kind, []).append(_Trial(length, *marks))
            shown.advance(length)
    return {kind: _summary(found) for kind, found in trials.items()}


def make_probe(
    tokenizer: PreTrainedTokenizerBase, kind: str, text: list[int], depths: list[float], generator: random.Random
) -> Probe | None:
    """Plant a key at each of `depths`, and ask for them in a shuffled order. Return None if they do not fit."""
    note, cue = generator.choice(_WORDINGS)
    things, keys = generator.sample(_THINGS, len(depths)), generator.sample(range(10_000, 100_000), len(depths))
    facts = [
        Fact([note.format(thing=thing, key=key)], [Question(kind, "", (f" {key}",), cue.format(thing=thing))])
        for thing, key in zip(things, keys, strict=True)
    ]
    shuffled = generator.sample(depths, len(depths))
    quiz = write_quiz(tokenizer, text, facts, partial(at_depths, depths=shuffled))
    return None if quiz is None else Probe(kind, quiz, shuffled)


def _probes(
    tokenizer: PreTrainedTokenizerBase,
    sources: Sequence[DataSource],
    split: Split,
    sizes: Sizes,
    length: int,
    seed: int,
) -> list[Probe]:
    generator = random.Random(f"evaluation {seed} {length}")
    texts = long_texts(tokenizer, length, running_text(sources, split, length), split, "test", seed)
    depths_by_kind = {
        "pass_key": [[depth] for depth in _even_depths(sizes.depths)],
        "several_keys": [_even_depths(_SEVERAL)] * sizes.key_rows,
    }
    probes: list[Probe] = []
    for kind, depths_by_text in depths_by_kind.items():
        made = [make_probe(tokenizer, kind, next(texts), depths, generator) for depths in depths_by_text]
        probes += filter(None, made)
        if None in made:
            say(f"Leaving out {kind} probes that do not fit in {length:,} tokens.")
    return probes


def _even_depths(count: int) -> list[float]:
    """The middles of `count` equal parts of a text."""
    return [round((index + 0.5) / count, 4) for index in range(count)]


def _summary(trials: list[_Trial]) -> dict[str, Any]:
    def tally(**wanted: float) -> dict[str, Any]:
        chosen = [trial for trial in trials if all(getattr(trial, key) == value for key, value in wanted.items())]
        theirs = None if chosen[0].teacher_recalled is None else [bool(trial.teacher_recalled) for trial in chosen]
        return {**wanted, "trials": len(chosen), **side_by_side("recall", [trial.recalled for trial in chosen], theirs)}

    return {
        **tally(),
        "by_length": [tally(length=length) for length in sorted({trial.length for trial in trials})],
        "cells": [tally(length=length, depth=depth) for length, depth in sorted({trial[:2] for trial in trials})],
    }
