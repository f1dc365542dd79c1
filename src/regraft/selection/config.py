"""What a search is asked for, and how hard it looks. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from regraft.errors import UserError, suggest
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.registry import mixer_class, mixer_classes
from regraft.perf.goal import Goal
from regraft.schema import Count, Invalid, Size, Strict, under, validated
from regraft.training.config import SCORER_TOKENS, FitStage, Stage

Method = Literal["heads", "auto", "loo", "mmr", "swap", "window", "supernet", "uniform"]
MixerSurgery = dict[str, Any]

SINKS = 4
# Enough to stay above Apriel-H1's 2.1 times the teacher's throughput where the cost model is a little off.
DEFAULT_SPEEDUP = 2.25
# The most that a search by head keeps by default, even where the device would reach that speed-up with more.
DEFAULT_CACHE = 0.25


def window(size: int) -> MixerSurgery:
    return {"type": "attention", "window_size": size, "sink_tokens": SINKS}


# The first is the one that layers are probed with, and the only one that --layers may use.
WINDOWS = tuple(map(window, (256, 128, 512, 1024, 2048)))


def keeping(slots: int, half_life: int) -> MixerSurgery:
    recent = min(slots // 2, 512)
    return window(recent) | {"kept_tokens": slots - recent, "half_life": half_life}


# From 128 slots up, two sizes to a doubling. Most heads want recent tokens, and those that retrieve want rare ones
# from anywhere, so each size comes with three half-lives.
_SLOTS = [size << doubling for doubling in range(11) for size in (128, 192)]
KEEPING = tuple(keeping(slots, slots * times) for slots in _SLOTS for times in (1, 4, 32))


class Sample(Strict):
    """The rows that layouts are scored on. Lengths are cut to the goal's context and to the model's limit."""

    length: Annotated[int, Field(ge=128)] = 1024
    texts: Count = 2
    """Rows of the data as it is."""
    probes: Count = 1
    """Rows of one long text, with keys to recall at its end."""
    long_probes: Count = 0
    """The same, at the goal's whole context."""

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.texts + self.probes + self.long_probes:
            raise Invalid("needs at least one row.", "texts")
        return self

    def scaled(self, effort: float, shortest: int) -> Self:
        """Fewer rows, but one at least of each kind that there was. Below a tenth of the effort, shorter ones too."""
        rows = {name: getattr(self, name) for name in ("texts", "probes", "long_probes")}
        sizes = {name: count and max(round(count * effort), 1) for name, count in rows.items()}
        return self.model_copy(
            update=sizes | {"length": min(max(round(10 * effort * self.length), shortest), self.length)}
        )


_SHORTEST_ROW = 256
_SWAP_ALIGN_TOKENS = 24_576
_LONG = Sample(length=2048, texts=0, probes=3)
_SCORING_ROWS = {"heads": Sample(texts=1, probes=0, long_probes=3), "auto": _LONG, "window": _LONG}
_CHECKING_ROWS = dict.fromkeys(("auto", "window"), Sample(length=2048, texts=1, probes=2, long_probes=1))
_CHECKING_ROWS["heads"] = Sample(texts=0, probes=0, long_probes=2)
_ONLY_FOR = {
    "task": ["loo"],
    "whole_layers": ["loo", "heads"],
    "scorer_tokens": ["heads"],
    "steps": ["mmr"],
    "placements": ["supernet"],
}


class _Window(Strict):
    window_size: Size
    kept_tokens: Count | None = None


class SearchConfig(Strict):
    method: Method
    mixers: tuple[MixerSurgery, ...] = ()
    """What a layer may become, each as in a surgery. Methods that only rank layers use the first."""
    sample: Sample | None = None
    """From the training split, to score layers on."""
    check: Sample | None = None
    """From the held-out split, to measure whole candidates on."""
    fit_tokens: Size = 8192
    """For the closed-form fit that a recurrent mixer gets before it is measured."""
    align_tokens: Count | None = None
    """For an alignment after that fit. By default only the method swap has one."""
    scorer_tokens: Size | None = None
    """heads: for the closed-form fit of the scorers that choose kept tokens."""
    task: str | None = None
    """loo: rank by the loss on a multiple-choice task, given as `regraft eval --task` takes it."""
    whole_layers: bool = False
    """loo: leave out each layer's MLP along with its mixer, as Apriel-H1 did. heads: give a layer's heads one mixer."""
    steps: Size = 100
    """mmr: training steps for each layer."""
    step_tokens: Annotated[int, Field(ge=2)] = 256
    placements: Annotated[int, Field(ge=8)] = 64
    """supernet: how many to score for the surrogate."""

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        for name, methods in _ONLY_FOR.items():
            if getattr(self, name) != type(self).model_fields[name].default and self.method not in methods:
                raise Invalid(f"only the method {' or '.join(methods)} uses this, not {self.method}.", name)
        for number, mixer in enumerate(self.mixers):
            with under("mixers", number):
                if mixer_class(mixer.get("type", "attention")) is AttentionSpec:
                    validated(_Window, {key: mixer.get(key) for key in _Window.model_fields})
                    if mixer.get("kept_tokens") and self.method != "heads":
                        raise Invalid(f"only the method heads fits their scorers, not {self.method}.", "kept_tokens")
                    if mixer.get("sink_logit") and self.method == "heads":
                        raise Invalid("is for whole layers. The method heads has sink_tokens.", "sink_logit")
        return self

    @property
    def menu(self) -> tuple[MixerSurgery, ...]:
        defaults: dict[str, tuple[MixerSurgery, ...]] = {
            "heads": (WINDOWS[0], window(64), *KEEPING),
            "auto": (*WINDOWS, {"type": "gdn"}),
            "window": WINDOWS[:1],
            "supernet": (WINDOWS[0], {"type": "gdn"}),
            "mmr": ({"type": "mamba"},),
        }
        return self.mixers or defaults.get(self.method, ({"type": "gdn"},))

    @property
    def files(self) -> list[Path]:
        """What the search reads besides its data."""
        _, _, source = (self.task or "").partition("=")
        return [Path(source)] if source else []

    @property
    def fits(self) -> int:
        """How many of the menu's mixers are fitted before they are measured."""
        return sum(kind_of(mixer) != "window" for mixer in self.menu) + self.sink_fits

    @property
    def sink_fits(self) -> int:
        return sum(bool(mixer.get("sink_logit")) for mixer in self.menu)

    @property
    def fit_passes(self) -> int:
        """A search by head solves a mixer's output for the whole layer, and then again for each KV head."""
        return 2 if self.method == "heads" else 1

    @property
    def alignment(self) -> int:
        default = _SWAP_ALIGN_TOKENS if self.method == "swap" else 0
        return default if self.align_tokens is None else self.align_tokens

    @property
    def scorer_budget(self) -> int:
        return (self.scorer_tokens or SCORER_TOKENS) * any(mixer.get("kept_tokens") for mixer in self.menu)

    @property
    def scoring_rows(self) -> Sample:
        return self.sample or _SCORING_ROWS.get(self.method, Sample())

    @property
    def checking_rows(self) -> Sample:
        return self.check or _CHECKING_ROWS.get(self.method, Sample())

    def stands_in_for(self, stage: Stage) -> bool:
        """Whether the stage is a fit that would read no more than the search's mixers have."""
        return isinstance(stage, FitStage) and not stage.data and stage.tokens <= self.fit_tokens + self.alignment

    def with_mixer(self, kind: str | None) -> Self:
        """Limited to `--mixer KIND`: the menu's own mixers of that kind, or else the default one."""
        if (kind := mixer_kind(kind)) == "auto":
            return self
        own = tuple(mixer for mixer in self.menu if kind_of(mixer) == kind)
        return self.model_copy(update={"mixers": own or (WINDOWS if kind == "window" else ({"type": kind},))})

    def with_sink_logits(self) -> Self:
        """For a runtime that has those in place of sink tokens."""
        logit = {"sink_tokens": 0, "sink_logit": True}
        mixers = tuple(mixer | logit if mixer.get("sink_tokens") else mixer for mixer in self.menu)
        return self.model_copy(update={"mixers": mixers})

    def for_goal(self, goal: Goal) -> Self:
        """A bound on the KL is about the whole context, so no shorter row may dilute the measure."""
        if goal.max_kl is None:
            return self
        rows = Sample(texts=0, probes=0, long_probes=max(self.checking_rows.long_probes, 2))
        return self.model_copy(update={"check": rows})

    def scaled(self, share: float) -> Self:
        """For a budget that is this share of the usual one. A larger one buys more training, not more scoring."""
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
        if self.method == "mmr":
            sizes["steps"] = max(round(self.steps * effort), 1)
            sizes["step_tokens"] = min(max(round(self.steps * effort * self.step_tokens), 2), self.step_tokens)
        if self.method == "supernet":
            sizes["placements"] = max(round(self.placements * effort), min(self.placements, 24))
        return self.model_copy(update=sizes)


def is_version_1(saved: Mapping[str, Any]) -> bool:
    """Whether these are the settings of a run that the first release stopped. It goes on with that one's defaults."""
    return bool(saved) and "cache" not in saved


def mixer_kind(flag: str | None) -> str:
    """The value of `--mixer`, checked."""
    kinds = (
        "auto",
        "window",
        *(name for name in mixer_classes() if name not in ("attention", "stochastic", "per_head")),
    )
    if (kind := (flag or "auto").lower()) not in kinds:
        raise UserError(f"There is no mixer '{flag}'. {suggest(kind, kinds)}")
    return kind


def kind_of(mixer: MixerSurgery) -> str:
    """As `--mixer` calls it."""
    kind = mixer_class(mixer.get("type", "attention")).model_fields["type"].default
    return "window" if kind == "attention" else kind
