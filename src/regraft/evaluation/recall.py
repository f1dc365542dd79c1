"""Whether a model can fetch a number from far back: one pass key, or one of several, by length and depth."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.corpus import Split
from regraft.data.long_texts import long_tokens
from regraft.data.probes import Probe, even_depths, make_probe
from regraft.data.sources import DataSource
from regraft.evaluation.estimates import side_by_side
from regraft.evaluation.likelihood import running_text
from regraft.evaluation.memo import NO_MEMO, Memo
from regraft.evaluation.scoring import score_spans
from regraft.evaluation.sizes import Sizes
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.terminal import progress, say

_SEVERAL = 5


class _Trial(NamedTuple):
    length: int
    depth: float
    recalled: bool
    teacher_recalled: bool | None


def measure_recall(
    model: RegraftForCausalLM,
    teacher: RegraftForCausalLM | None,
    tokenizer: PreTrainedTokenizerBase,
    sources: Sequence[DataSource],
    split: Split,
    sizes: Sizes,
    seed: int,
    memo: Memo = NO_MEMO,
) -> dict[str, Any]:
    """`pass_key` and `several_keys`. A key is recalled if greedy decoding would write all of it."""
    layouts = {
        "pass_key": [[depth] for depth in even_depths(sizes.depths)],
        "several_keys": [even_depths(_SEVERAL)] * sizes.key_rows,
    }
    probes: list[tuple[str, list[float], Probe]] = []
    for length in sizes.lengths:
        generator = random.Random(f"evaluation {seed} {length}")
        prose = running_text(sources, split, length)
        fillers = long_tokens(tokenizer, length, prose, split if prose else "held_out", seed)
        for kind, texts in layouts.items():
            made = [(depths, make_probe(tokenizer, next(fillers), depths, generator)) for depths in texts]
            probes += [(kind, depths, probe) for depths, probe in made if probe]
            if not all(probe for _, probe in made):
                say(f"Leaving out {kind} probes that do not fit in {length:,} tokens.")

    def recalled(one: RegraftForCausalLM | None, probe: Probe) -> list[Any]:
        spans = [(probe.tokens, answer) for answer in probe.answers]
        return [None] * len(spans) if one is None else score_spans(one, spans)[1].tolist()

    def by_both(number: int) -> tuple[list[Any], list[Any]]:
        *_, probe = probes[number]
        return recalled(model, probe), memo.once(number, recalled, teacher, probe)

    trials: dict[str, list[_Trial]] = {}
    with progress("Recall", sum(len(probe.tokens) for _, _, probe in probes), "tokens") as shown:
        for (kind, depths, probe), both in zip(probes, share(range(len(probes)), by_both), strict=True):
            found = zip(depths, *both, strict=True)
            trials.setdefault(kind, []).extend(_Trial(len(probe.tokens), *outcome) for outcome in found)
            shown.advance(len(probe.tokens))
    return {kind: _summary(found) for kind, found in trials.items()}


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
