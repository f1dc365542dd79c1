"""What every stage works with. It keeps the run's record: counts steps, measures, logs, and saves the position."""

import math
import time
from contextlib import AbstractContextManager
from typing import Any

from regraft.data.stream import TokenStream
from regraft.execution.journal import METRICS
from regraft.execution.ranks import on_first_rank, rank
from regraft.execution.weights import Loader
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import Progress, progress, say
from regraft.training.config import FitStage, GradientStage, TrainingConfig
from regraft.training.metrics import Metrics
from regraft.training.optimizer import rate_factor
from regraft.training.pair import Pair
from regraft.training.prediction import measure
from regraft.training.state import TrainingState
from regraft.training.streams import Streams
from regraft.training.summary import Quality, StageSummary

CURVE_POINTS = 200
MAX_SKIPPED_IN_A_ROW = 5


class TrainingContext:
    def __init__(
        self,
        loader: Loader,
        teacher: Blueprint | None,
        config: TrainingConfig,
        streams: Streams,
        state: TrainingState,
    ) -> None:
        self.loader, self.teacher, self.config, self.state = loader, teacher, config, state
        self.position, self.streams, self._held_out = state.position, streams, streams.held_out()
        self._metrics, self._skipped = None, 0
        if rank() == 0:
            path, tokens = state.journal.folder / METRICS, self.position.summary.trained_tokens
            self._metrics = Metrics(path, self.position.metrics_bytes, config.tensorboard, tokens)
        self._ticked = self._saved = time.monotonic()

    @property
    def label(self) -> str:
        """Such as "2-align"."""
        return f"{self.position.stage + 1}-{self.config.stages[self.position.stage].type}"

    @property
    def record(self) -> StageSummary:
        return self.position.summary.stages[self.position.stage]

    @property
    def stream(self) -> TokenStream:
        return self.streams[self.position.stage]

    def progress(self, stage: FitStage | GradientStage) -> AbstractContextManager[Progress]:
        return progress(self.label, stage.steps * stage.step_tokens, "tokens", self.position.step * stage.step_tokens)

    def count_step(
        self, stage: GradientStage, tokens: int, losses: dict[str, float], norm: float, seconds: float
    ) -> None:
        """A step whose loss or gradient norm is not finite was skipped."""
        step, record = self.position.step, self.record
        self.position.step = record.steps = step + 1
        record.tokens, record.seconds = record.tokens + tokens, record.seconds + seconds
        self._skipped = 0 if math.isfinite(losses["loss"] + norm) else self._skipped + 1
        if self._skipped:
            record.skipped_steps += 1
            say(f"{self.label}: skipped step {step + 1}, whose loss or gradient is not finite")
            if self._skipped == min(MAX_SKIPPED_IN_A_ROW, stage.steps):
                raise self.state.diverged(f"had no finite loss and gradient for {self._skipped} steps in a row")
        elif step % math.ceil(stage.steps / CURVE_POINTS) == 0 or step == stage.steps - 1:
            record.curve.append((record.tokens, losses["loss"]))
        self.log(losses | {"gradient_norm": norm, "rate_factor": rate_factor(stage, step), "seconds": seconds})

    def measure(self, when: str, pair: Pair | None = None) -> Quality | None:
        """Of `pair`, or else of the weights that have been saved."""
        if self._held_out is None:
            return None
        pair = pair or Pair(self.loader, self.state.model(), self.teacher)
        quality = measure(pair, self._held_out, self.config.hardware)
        self.log({"held_out": quality.model_dump()})
        say(f"{when}: held-out {quality}")
        return quality

    def measure_if_due(self, stage: GradientStage, pair: Pair | None = None, steps: int = 1) -> Quality | None:
        """If it fell due in the last so many `steps`."""
        due = (step := self.position.step) % self.config.held_out.every < steps and step < stage.steps
        return self.measure(f"{self.label}, step {step:,}", pair) if due else None

    def is_new_best(self, quality: Quality | None) -> bool:
        best = self.position.summary.kept
        return bool(self.config.keep_best and quality and (best is None or quality.loss < best.loss))

    def keep_if_best(self, quality: Quality | None) -> None:
        """`quality` is that of the weights that have been saved."""
        if self.is_new_best(quality):
            summary, self.position.best_files = self.position.summary, dict(self.position.files)
            summary.kept, summary.kept_after = quality, summary.trained_tokens - summary.scorer_tokens

    def save_is_due(self) -> bool:
        return on_first_rank(lambda: time.monotonic() - self._saved >= 60 * self.config.hardware.save_minutes)

    def commit(self, streams: dict[int, Any] | None = None) -> None:
        """`streams` is where the data stood at the position's step, if it has moved on since."""
        self.position.streams = streams or self.streams.state_dict()
        self.position.metrics_bytes = self._metrics.sync() if self._metrics else 0
        self.state.commit()
        self._saved = time.monotonic()

    def log(self, figures: dict[str, Any]) -> None:
        if self._metrics:
            self._metrics.log(self.label, self.position.step, self.position.summary.trained_tokens, figures)

    def tick(self) -> float:
        """The seconds since the last call."""
        before, self._ticked = self._ticked, time.monotonic()
        return self._ticked - before

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
