"""What a run would cost. Its time is counted in passes over text, and its memory is that of its largest phase.

The small factors stand for the work around each pass. They were set from runs on a CPU: see `benchmarks/retrofit.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from regraft.data.long_texts import KINDS
from regraft.evaluation.long.suite import plan
from regraft.execution.weights import Loader
from regraft.mixers.attention.spec import AttentionSpec
from regraft.perf.bench import USABLE_MEMORY
from regraft.perf.machine import matmul_flops
from regraft.recipes.schedule import Schedule, Scheduled
from regraft.selection.config import Sample, SearchConfig
from regraft.surgery.blocks import Moe
from regraft.training.config import AlignStage, FitStage, LogitStage, OnPolicyStage, Stage
from regraft.training.end_to_end import training_bytes
from regraft.training.parts import trained_parts
from regraft.training.trainer import TRAINING_SHARE

_FIXED_SECONDS = 45  # imports, compiling the kernels, tokenizing, and the last timing
_LIBRARY_BYTES = 0.8e9
# Of the rate of one large product. On a CPU, attention and decoding are measured against float32's.
_LINEAR, _ATTENTION, _DECODING = 0.7, 0.9, 0.3
_OF_DATA_SHEET = 0.6
_SOFTMAX_WIDTH = 600  # a logit's softmax and KL take as long as a product over this many more channels
_TAIL_TOKENS = 1100  # that a search by head takes its backward pass over


@dataclass(frozen=True)
class Work:
    """In FLOPs, by the kind of kernel."""

    linear: float = 0
    attention: float = 0
    decoding: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.linear + other.linear, self.attention + other.attention, self.decoding + other.decoding)

    def __rmul__(self, times: float) -> "Work":
        return Work(times * self.linear, times * self.attention, times * self.decoding)


class RunModel:
    """Of one rank. The hybrid keeps `share` of the teacher's KV cache at `context`."""

    def __init__(self, loader: Loader, schedule: Schedule, context: int, share: float, reuses_scores: bool) -> None:
        self.loader, self._schedule, self._context, self._share = loader, schedule, context, share
        self._reuses_scores = reuses_scores
        self._teacher = teacher = loader.base.architecture
        self._depth, self._hidden, self._itemsize = len(teacher.mixers), teacher.hidden_size, loader.dtype.itemsize
        routed = [block.mlp for block in teacher.decoder.layers if isinstance(block.mlp, Moe)]
        self._block_parameters = sum(map(math.prod, teacher.decoder.shapes(self._hidden).values()))
        self._active = self._block_parameters - sum(mlp.idle_parameters(self._hidden, 1) for mlp in routed)

    def seconds(self, peak_flops: float | None = None) -> float:
        """On this machine, or on a GPU of `peak_flops`."""
        work = sum(self._phases(), Work())
        if peak_flops is not None:
            linear = other = _OF_DATA_SHEET * peak_flops
        else:
            linear = matmul_flops(self.loader.dtype)
            other = matmul_flops(torch.float32) if self.loader.device.type == "cpu" else linear
        busy = work.linear / (_LINEAR * linear) + (work.attention / _ATTENTION + work.decoding / _DECODING) / other
        return _FIXED_SECONDS + busy

    def peak_bytes(self) -> int:
        loader, steps = self.loader, self._schedule.steps
        held = 2 * self._largest_module if loader.streamed else loader.base_bytes
        phases = [self._search_bytes(each.step.search) for each in steps if each.step.search]
        phases += [self._stage_bytes(each, stage) for each in steps for stage in each.step.train]
        return round(_LIBRARY_BYTES + max(held + max(phases, default=0), self._decoding_bytes()))

    def _phases(self) -> Iterator[Work]:
        yield self._decoded(self._schedule.recipe.generated.tokens or 0)
        for each in self._schedule.steps:
            if (search := each.step.search) is not None:
                yield self._search(search)
                yield each.step.only_if_better * self._rows(search.checking_rows, hybrid=True)
            yield from (self._stage(stage) for stage in each.step.train if self._runs(each, stage))
        yield self._report()

    def _pass(self, tokens: int, hybrid: bool = False) -> Work:
        """Forward, over one text. A head that holds n of T tokens scores T² − (T − n)² halves of pairs."""
        attention = 0.0
        for spec in (member for mixer in self._teacher.mixers for member in mixer.main.members):
            if isinstance(spec, AttentionSpec):
                held = min(tokens, spec.reach, self._share * self._context if hybrid else math.inf)
                attention += 2 * spec.heads * spec.head_size * (tokens**2 - (tokens - held) ** 2)
        return Work(2 * self._active * tokens, attention)

    def _pair(self, tokens: int) -> Work:
        return self._pass(tokens) + self._pass(tokens, hybrid=True)

    def _logits(self, tokens: float) -> Work:
        return Work(2 * tokens * self._teacher.vocab_size * (self._hidden + _SOFTMAX_WIDTH))

    def _decoded(self, tokens: float) -> Work:
        return Work(decoding=2 * tokens * (self._active + self._teacher.vocab_size * self._hidden))

    def _rows(self, sample: Sample, hybrid: bool = False) -> Work:
        short = (sample.texts + sample.probes) * (self._pass(min(sample.length, self._context), hybrid))
        logits = self._logits(1024 * (sample.texts + sample.probes + sample.long_probes))
        return short + sample.long_probes * self._pass(self._context, hybrid) + logits

    def _search(self, search: SearchConfig) -> Work:
        assert self._schedule.problem is not None
        problem = self._schedule.problem.rebound(self._schedule.problem.menu.model, search)
        work = self._rows(search.checking_rows)
        work += problem.measured_layouts * self._rows(search.checking_rows, hybrid=True)
        if problem.fit_tokens:
            work += self._stage(FitStage(tokens=problem.fit_tokens))
        if self._reuses_scores:
            return work
        scorers = 2 * problem.scorer_tokens / (self._context // 2) * self._pass(self._context // 2)
        trials = 4 * problem.trial_tokens / search.step_tokens * self._pass(search.step_tokens)
        return work + scorers + problem.scoring_passes * self._rows(search.scoring_rows) + trials

    def _stage(self, stage: Stage) -> Work:
        rows = stage.tokens / stage.length
        if not isinstance(stage, LogitStage):
            # A fit also solves two systems of the model's width in each layer.
            solving = Work(attention=60 * self._depth * self._hidden**3) if isinstance(stage, FitStage) else Work()
            repeats = (stage.epochs or 1) - 1 if isinstance(stage, AlignStage) else 0
            return (2.5 + repeats) * rows * self._pass(stage.length) + solving
        rolling_out = self._decoded(stage.tokens * isinstance(stage, OnPolicyStage))
        return 4 * rows * self._pass(stage.length) + self._logits(5 * stage.tokens) + rolling_out

    def _report(self) -> Work:
        sizes = self._schedule.recipe.report.within(self._teacher.context_limit)
        longest, jobs = max(sizes.lengths), plan(sizes.long_suite) if sizes.long_suite.questions else []
        texts = [*[longest] * sizes.long_texts, *sizes.lengths * (sizes.depths + sizes.key_rows)]
        work = sum(map(self._pair, [*texts, *(job.length for job in jobs)]), Work())
        scored = sizes.long_texts * longest + 1024 * sum(job.haystack in KINDS for job in jobs)
        # The suite's questions are decoded one at a time, which leaves most of the arithmetic idle.
        written = 2 * (sizes.replies * sizes.reply_tokens + 640) + 200 * sizes.long_suite.questions
        return work + self._logits(2 * scored) + self._decoded(written)

    def _runs(self, scheduled: Scheduled, stage: Stage) -> bool:
        """An optional stage that there is no memory for is skipped."""
        fits = self._optimiser_bytes(scheduled, stage) <= TRAINING_SHARE * self.loader.memory
        return fits or not scheduled.step.only_if_better

    def _optimiser_bytes(self, scheduled: Scheduled, stage: Stage) -> int:
        if not isinstance(stage, LogitStage):
            return 0
        student, search = scheduled.student, scheduled.step.search
        if not (search and search.record.by_head):  # which changes some head in nearly every layer
            stage = stage.model_copy(update={"layers": stage.layers or _bounded_layers(scheduled)})
        return training_bytes(student, trained_parts([stage], student.architecture, self._teacher, same=())[0])

    @cached_property
    def _largest_module(self) -> float:
        return self._itemsize * max(self._block_parameters / self._depth, self._teacher.vocab_size * self._hidden)

    def _activation_bytes(self, tokens: int, recompute: bool) -> float:
        """What autograd keeps. A layer's tensors are about 1.5 times as wide as all its projections."""
        layer = tokens * self._itemsize * (1.5 * self._active / self._depth / self._hidden)
        return layer + tokens * self._depth * self._hidden * self._itemsize if recompute else self._depth * layer

    def _search_bytes(self, search: SearchConfig) -> float:
        if not search.record.backward:
            return 4 * self._activation_bytes(self._context, recompute=False) / self._depth
        inputs = self._depth * self._context * self._hidden * self._itemsize
        cache = self._teacher.cache_bytes(self._context, self._itemsize)
        return 2 * inputs + 3 * cache + self._activation_bytes(min(_TAIL_TOKENS, self._context), self.loader.streamed)

    def _stage_bytes(self, scheduled: Scheduled, stage: Stage) -> float:
        if not (isinstance(stage, LogitStage) and self._runs(scheduled, stage)):
            return 0
        hardware = self._schedule.recipe.hardware
        tokens = min(stage.rows, hardware.micro_batch_rows(stage.length)) * stage.length
        activations = self._activation_bytes(tokens, self.loader.streamed or hardware.activation_checkpointing)
        return self._optimiser_bytes(scheduled, stage) + activations

    def _decoding_bytes(self) -> float:
        """The report's last timing holds the weights and both models' KV caches, as far as they fit."""
        decoding = Loader(self.loader.base, decoding=True)
        cache = (1 + self._share) * self._teacher.cache_bytes(self._context, decoding.dtype.itemsize)
        weights = 2 * self._largest_module if decoding.streamed else decoding.base_bytes
        return min(weights + self._schedule.goal.batch * cache, max(USABLE_MEMORY * decoding.memory, weights))


def _bounded_layers(scheduled: Scheduled) -> tuple[int, ...]:
    mixers = scheduled.student.architecture.mixers
    return tuple(layer for layer, mixer in enumerate(mixers) if any(each.bounded for each in mixer.choices.values()))
