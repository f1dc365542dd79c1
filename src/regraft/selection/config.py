"""The methods of search, and the settings of one search. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from regraft.errors import UserError, suggest
from regraft.mixers.attention.cache_spec import Lifetimes
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.registry import mixer_class, mixer_classes
from regraft.schema import Count, Invalid, Size, Strict, under, validated
from regraft.training.config import SCORER_TOKENS, FitStage, Stage

MixerSurgery = dict[str, Any]

SINKS = 4
_SHORTEST_ROW = 256
_FEWEST_PLACEMENTS = 24
_GATE_TOKENS = 16_384
_TRACE_TOKENS = 3072  # so that a trace outlives the middle lifetime of the default context


def window(size: int) -> MixerSurgery:
    return {"type": "attention", "window_size": size, "sink_tokens": SINKS}


CACHE: MixerSurgery = {"type": "attention", "cache": {}}
"""A compressed cache, whose counts and bits the search chooses for each KV head."""
GDN: MixerSurgery = {"type": "gdn"}
# Layers are ranked under the first window of a menu, and --layers uses no other.
WINDOWS = tuple(window(size) for size in (256, 128, 512, 1024, 2048))


class Sample(Strict):
    """The rows that layouts are scored on. Lengths are cut to the goal's context and to the model's limit."""

    length: Annotated[int, Field(ge=128)] = 1024
    texts: Count = 2
    """Rows of the data as it is."""
    probes: Count = 1
    """Calibration texts: long text with planted facts, and questions on them at its end."""
    long_probes: Count = 0
    """Calibration texts as long as the goal's whole context."""

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.texts + self.probes + self.long_probes:
            raise Invalid("needs at least one row.", "texts")
        return self

    def scaled(self, effort: float, shortest: int) -> Self:
        """Return fewer rows, but at least one of each kind. Below a tenth of the effort they get shorter too."""
        counts = {name: getattr(self, name) for name in ("texts", "probes", "long_probes")}
        fewer = {name: max(round(count * effort), 1) for name, count in counts.items() if count}
        length = min(max(round(10 * effort * self.length), shortest), self.length)
        return self.model_copy(update=fewer | {"length": length})


_SHORT_SAMPLE = Sample()
_LONG_SAMPLE = Sample(length=2048, texts=0, probes=3)
_LONG_CHECK = Sample(length=2048, texts=1, probes=2, long_probes=1)
CACHE_ROWS = Sample(texts=0, probes=0, long_probes=4)  # passages, tools, examples and documents
_FISHER_PASSES = 2.5  # one forward pass, a short backward pass, and every window from one softmax


def _sweep_passes(config: "SearchConfig", layers: int) -> float:
    """The teacher runs once, and each layer's trial starts at that layer, so it runs half of the model on average."""
    return 1 + layers / 2


@dataclass(frozen=True)
class Method:
    """All that differs between the methods. No other code looks at a method's name."""

    fill: str
    """The function that fills the damage table, as `module:function` in methods/. It is named since it needs torch."""
    menu: tuple[MixerSurgery, ...] = (GDN,)
    """The default of `mixers`."""
    sample: Sample = _SHORT_SAMPLE
    check: Sample = _SHORT_SAMPLE
    align_tokens: int = 0
    options: tuple[str, ...] = ()
    """The settings that it takes, of those that only some methods do."""
    by_head: bool = False
    """Whether it estimates the KL of each KV head, from a backward pass. Otherwise it measures whole layers."""
    only_ranks: bool = False
    """Whether it ranks the layers for the first mixer. Evenly spaced layers are then shown, but never chosen."""
    needs_window: bool = False
    takes_supernets: bool = False
    passes: Callable[["SearchConfig", int], float] = _sweep_passes
    """The forward passes over `sample` that filling takes, given the number of layers to score."""
    trial_tokens: Callable[["SearchConfig", int], int] = lambda config, layers: 0
    """The tokens that filling trains on, besides those of the mixers' fits."""


METHODS = {
    "heads": Method(
        "estimates:fisher_tables",
        menu=(CACHE,),
        sample=Sample(texts=1, probes=0, long_probes=3),
        check=Sample(texts=0, probes=0, long_probes=2),
        options=("whole_layers", "scorer_tokens", "trace_tokens", "gate_tokens"),
        by_head=True,
        passes=lambda config, layers: _FISHER_PASSES,
    ),
    "auto": Method("scaled_sweep:scaled_tables", menu=(*WINDOWS, GDN), sample=_LONG_SAMPLE, check=_LONG_CHECK),
    "loo": Method("sweeps:leave_one_out", options=("task", "whole_layers", "gate_tokens"), only_ranks=True),
    "mmr": Method(
        "sweeps:mmr",
        menu=({"type": "mamba"},),
        options=("steps",),
        only_ranks=True,
        trial_tokens=lambda config, layers: layers * config.steps * config.step_tokens,
    ),
    "swap": Method("sweeps:swap", align_tokens=24_576, only_ranks=True),
    "window": Method(
        "sweeps:swap", menu=WINDOWS[:1], sample=_LONG_SAMPLE, check=_LONG_CHECK, only_ranks=True, needs_window=True
    ),
    "supernet": Method(
        "supernet:surrogate_tables",
        menu=(WINDOWS[0], GDN),
        options=("placements",),
        takes_supernets=True,
        passes=lambda config, layers: config.placements,
    ),
    "uniform": Method("sweeps:uniform", only_ranks=True, passes=lambda config, layers: 0),
}


def _methods_with(option: str) -> str:
    return " or ".join(name for name, method in METHODS.items() if option in method.options)


class _Window(Strict):
    window_size: Size
    kept_tokens: Count | None = None


class _Cache(Strict):
    """The search sets `heads`, and whatever else is left out."""

    block: Size | None = None
    sinks: Count | None = None
    lifetimes: Lifetimes | None = None


class SearchConfig(Strict):
    method: str
    mixers: tuple[MixerSurgery, ...] = ()
    """What a layer may become, each as in a surgery. Methods that only rank layers use the first."""
    sample: Sample | None = None
    """From the training split, to score layers on."""
    check: Sample | None = None
    """From the held-out split, to measure whole candidates on."""
    fit_tokens: Size = 8192
    """For the closed-form fit that a recurrent mixer or a sink logit gets before it is measured."""
    align_tokens: Count | None = None
    """For an alignment after that fit. By default only the method swap has one."""
    scorer_tokens: Size | None = None
    """heads: for the closed-form fit of the scorers that choose tokens, and of a compressed cache's quantisers."""
    trace_tokens: Count | None = None
    """heads: the longest of the traces that a teacher which reasons writes, to calibrate a compressed cache."""
    gate_tokens: Count | None = None
    """heads, loo: for ranking a recurrent mixer's KV heads or layers together. `loo` does so only if it is given."""
    task: str | None = None
    """loo: rank by the loss on a multiple-choice task, given as `regraft eval --task` takes it."""
    whole_layers: bool = False
    """loo: leave out each layer's MLP along with its mixer, as Apriel-H1 did. heads: give a layer's heads one mixer."""
    steps: Size = 100
    """mmr: training steps for each layer."""
    step_tokens: Annotated[int, Field(ge=2)] = 256
    placements: Annotated[int, Field(ge=8)] = 64
    """supernet: how many to score for the surrogate."""

    @field_validator("method")
    @classmethod
    def _is_known(cls, method: str) -> str:
        if method not in METHODS:
            raise Invalid(f"unknown value {method!r}. {suggest(method, METHODS)}")
        return method

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        for name, field in type(self).model_fields.items():
            if _methods_with(name) and name not in self.record.options and getattr(self, name) != field.default:
                raise Invalid(f"only the method {_methods_with(name)} uses this, not {self.method}.", name)
        for number, mixer in enumerate(self.mixers):
            with under("mixers", number):
                if kind_of(mixer) == "cache":
                    self._check_cache(mixer)
                elif mixer_class(mixer.get("type", "attention")) is AttentionSpec:
                    validated(_Window, {key: mixer.get(key) for key in _Window.model_fields})
                if mixer.get("kept_tokens") and "scorer_tokens" not in self.record.options:
                    problem = f"only the method {_methods_with('scorer_tokens')} fits their scorers, not {self.method}."
                    raise Invalid(problem, "kept_tokens")
        return self

    def _check_cache(self, mixer: MixerSurgery) -> None:
        if not self.record.by_head or self.whole_layers:
            raise Invalid("is chosen for each KV head, so it needs the method heads, without whole_layers.", "cache")
        if mixer.keys() - CACHE.keys():
            raise Invalid("stands alone. Give this mixer no other key.", "cache")
        if mixer is not self.mixers[0] or len(self.mixers) > 2 or not all(map(is_recurrent, self.mixers[1:])):
            raise Invalid("comes first, and only one recurrent mixer may follow it.", "cache")
        with under("cache"):
            validated(_Cache, mixer["cache"])

    @property
    def record(self) -> Method:
        return METHODS[self.method]

    @property
    def menu(self) -> tuple[MixerSurgery, ...]:
        """The mixers that were asked for, before the goal's target filters them."""
        return self.mixers or self.record.menu

    @property
    def offers_cache(self) -> bool:
        return kind_of(self.menu[0]) == "cache"

    @property
    def scoring_rows(self) -> Sample:
        return self.sample or (CACHE_ROWS if self.offers_cache else self.record.sample)

    @property
    def checking_rows(self) -> Sample:
        return self.check or (CACHE_ROWS if self.offers_cache else self.record.check)

    @property
    def alignment(self) -> int:
        return self.record.align_tokens if self.align_tokens is None else self.align_tokens

    @property
    def scorer_budget(self) -> int:
        if not any(map(has_scorer, self.menu)):
            return 0
        return self.scorer_tokens or SCORER_TOKENS

    @property
    def trace_length(self) -> int:
        if not self.offers_cache:
            return 0
        return _TRACE_TOKENS if self.trace_tokens is None else self.trace_tokens

    @property
    def gate_budget(self) -> int:
        if "gate_tokens" not in self.record.options or not any(map(is_recurrent, self.menu)):
            return 0
        if self.gate_tokens is not None:
            return self.gate_tokens
        return _GATE_TOKENS if self.record.by_head else 0

    @property
    def gate_probes(self) -> int:
        """The calibration texts that ranking together reads, on half as many tokens as its text."""
        sample = self.scoring_rows
        if not sample.probes + sample.long_probes:
            return 0
        return math.ceil(self.gate_budget / 2 / sample.length)

    @property
    def files(self) -> list[Path]:
        """The files that the search reads besides its data."""
        _, _, source = (self.task or "").partition("=")
        return [Path(source)] if source else []

    def stands_in_for(self, stage: Stage) -> bool:
        """Whether the search's own fit makes `stage` needless: a fit with no data of its own, and no more tokens."""
        return isinstance(stage, FitStage) and not stage.data and stage.tokens <= self.fit_tokens + self.alignment

    def with_mixer(self, flag: str | None) -> Self:
        """Apply `--mixer KIND`: keep the menu's mixers of that kind, or else offer that kind's default."""
        kind = mixer_kind(flag)
        if kind == "auto":
            return self
        own = tuple(mixer for mixer in self.menu if kind_of(mixer) == kind)
        default = WINDOWS if kind == "window" else ({"type": kind},)
        return self.model_copy(update={"mixers": own or default})

    def checking_whole_context(self) -> Self:
        """Measure only rows of the whole context, since shorter ones would dilute a bound on the KL."""
        rows = self.checking_rows
        count = max(rows.long_probes, min(rows.texts + rows.probes + rows.long_probes, 2))
        return self.model_copy(update={"check": Sample(texts=0, probes=0, long_probes=count)})

    def scaled(self, share: float) -> Self:
        """Shrink the search for a budget that is `share` of the usual one. A larger budget does not grow it."""
        effort = min(share, 1)
        shortest = max(_SHORTEST_ROW, *(2 * mixer.get("window_size", 0) for mixer in self.menu))
        sizes = {
            "sample": self.scoring_rows.scaled(effort, shortest),
            "check": self.checking_rows.scaled(effort, shortest),
            "fit_tokens": max(round(self.fit_tokens * effort), 1),
            "align_tokens": round(self.alignment * effort),
        }
        if self.scorer_budget:
            sizes["scorer_tokens"] = max(round(self.scorer_budget * effort), 1)
        if self.trace_length and effort < 1:
            sizes["trace_tokens"] = round(self.trace_length * effort)
        if self.gate_budget and effort < 1:
            sizes["gate_tokens"] = round(self.gate_budget * effort)
        if "steps" in self.record.options:
            sizes["steps"] = max(round(self.steps * effort), 1)
            sizes["step_tokens"] = min(max(round(self.steps * effort * self.step_tokens), 2), self.step_tokens)
        if "placements" in self.record.options:
            sizes["placements"] = max(round(self.placements * effort), min(self.placements, _FEWEST_PLACEMENTS))
        return self.model_copy(update=sizes)


def mixer_kind(flag: str | None) -> str:
    """Return the value of `--mixer` in lower case, or refuse it."""
    recurrent = [name for name in mixer_classes() if name not in ("attention", "stochastic", "per_head")]
    kind, kinds = (flag or "auto").lower(), ["auto", "window", *recurrent]
    if kind not in kinds:
        raise UserError(f"There is no mixer '{flag}'. {suggest(kind, kinds)}")
    return kind


def kind_of(mixer: MixerSurgery) -> str:
    """Return the mixer's kind, as `--mixer` names it, or "cache" for a compressed cache."""
    kind = mixer_class(mixer.get("type", "attention")).model_fields["type"].default
    if kind != "attention":
        return kind
    return "window" if mixer.get("cache") is None else "cache"


def has_scorer(mixer: MixerSurgery) -> bool:
    return kind_of(mixer) == "cache" or bool(mixer.get("kept_tokens"))


def is_recurrent(mixer: MixerSurgery) -> bool:
    return kind_of(mixer) not in ("window", "cache")


def needs_fit(mixer: MixerSurgery) -> bool:
    """Whether the mixer is fitted before it is measured. A window works as it is made, unless it has sink logits."""
    return is_recurrent(mixer) or bool(mixer.get("sink_logit"))
