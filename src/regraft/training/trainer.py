"""The training loop: runs the stages in turn, measures, logs and saves."""

import math
import time
from statistics import fmean
from typing import Any

import torch

from regraft.errors import UserError
from regraft.model.allocator import keep_freed_memory
from regraft.terminal import progress, say, say_once
from regraft.training.align import Alignment
from regraft.training.batching import share_batch
from regraft.training.config import AlignStage, FitStage, LogitStage, TrainingConfig
from regraft.training.fit import Fit
from regraft.training.metrics import Metrics
from regraft.training.objective import Objective
from regraft.training.optimizer import Optimizer, rate_factor
from regraft.training.pair import Pair
from regraft.training.parts import describe_parts
from regraft.training.placements import mixer_names
from regraft.training.prediction import Prediction, mean_losses
from regraft.training.ranks import from_first_rank, size, sum_over
from regraft.training.sharding import finish_gradients, local
from regraft.training.snapshots import entries
from regraft.training.streams import Streams
from regraft.training.summary import Position, Quality, StageSummary, Summary
from regraft.training.workspace import Workspace

CURVE_POINTS = 200
MAX_SKIPPED_IN_A_ROW = 5


class Trainer:
    """With no workspace it writes no file. Only the first rank has `metrics`."""

    def __init__(
        self,
        pair: Pair,
        config: TrainingConfig,
        streams: Streams,
        position: Position,
        workspace: Workspace | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.pair, self.config, self.streams = pair, config, streams
        self.position, self.workspace, self.metrics = position, workspace, metrics
        self.summary = position.summary
        self._held_out = streams.held_out()
        self._ticked = self._saved = time.monotonic()

    @torch.enable_grad()
    def run(self) -> Summary:
        position, stages = self.position, self.config.stages
        if self.pair.ranks.device.type == "cpu":
            keep_freed_memory()
        if position.begun and self.workspace:
            say(f"Resuming from {self.workspace.folder}")
            self.workspace.load(position, entries(self.pair.weights))
            self.streams.load_state_dict(position.streams)
        elif (before := self._measure()) is not None:
            self.summary.before = before
            self._log({"held_out": before.model_dump()})
            say(f"Before training: held-out {before}")

        while position.stage < len(stages):
            self._run_stage()
            position.stage, position.step, position.rates = position.stage + 1, 0, {}
            self._save(self.streams.state_dict())
        return self.summary

    @property
    def _label(self) -> str:
        """Such as "2-align"."""
        return f"{self.position.stage + 1}-{self.config.stages[self.position.stage].type}"

    def _run_stage(self) -> None:
        number, pair, hardware = self.position.stage, self.pair, self.config.hardware
        stage, parts, stream = self.config.stages[number], pair.roles.stages[number], self.streams[number]
        if len(self.summary.stages) == number:
            trains = describe_parts(parts, pair.student.architecture)
            self.summary.stages.append(StageSummary(type=stage.type, trains=trains))
        record, weights = self.summary.stages[number], pair.unfreeze(parts)
        say(f"{self._label}: {record.trains}")
        if stage.rows < size(pair.ranks.data):
            say_once(f"{self._label}: some ranks idle, since a step has {stage.rows} row(s). Raise batch_tokens.")

        self._ticked = time.monotonic()
        if parts and isinstance(stage, FitStage):
            fit = Fit(pair, stream, stage, hardware)
            loss = fmean(fit.run(parts, self._label).values() or [math.nan])
            record.tokens, record.curve = fit.tokens, [(fit.tokens, loss)] if math.isfinite(loss) else []
            self._log({"loss": loss})
        elif parts and not isinstance(stage, FitStage):
            common = (pair, parts, weights, stream, hardware, f"{self.config.seed} {number}")
            objective = Alignment(*common, stage) if isinstance(stage, AlignStage) else Prediction(*common, stage)
            self._descend(stage, objective, record)

        record.held_out = self._measure()
        broken = sum(not local(weight.parameter).isfinite().all() for weight in weights)
        if sum_over(pair.ranks.everyone, torch.tensor(broken, device=pair.ranks.device)) or (
            record.held_out and not math.isfinite(record.held_out.cross_entropy)
        ):
            raise self._diverged("ended with a model whose output is not finite")
        if record.held_out is not None:
            self._log({"held_out": record.held_out.model_dump()})
            say(f"{self._label}: held-out {record.held_out}")
        record.seconds += self._tick()

    def _descend(self, stage: AlignStage | LogitStage, objective: Objective, record: StageSummary) -> None:
        position, pair = self.position, self.pair
        position.rates = position.rates or objective.rates()
        optimizer = Optimizer(objective.weights, position.rates, stage, pair.dtype)
        if position.step and self.workspace:
            self.workspace.load(position, entries((), optimizer))

        first, skipped = position.step, 0
        with progress(self._label, stage.steps * stage.step_tokens, "tokens", first * stage.step_tokens) as bar:
            for step in range(first, stage.steps):
                streams = self.streams.state_dict()
                tokens, losses = objective.backward(step)
                pair.release()
                norm = finish_gradients(objective.weights, pair.ranks)
                if math.isfinite(losses["loss"]) and math.isfinite(norm):
                    # Saved before the update, since only now are these weights known to give a finite loss.
                    if step > first and objective.can_resume(step) and self._save_is_due():
                        self._save(streams, optimizer)
                    optimizer.step(step, norm)
                    skipped = 0
                    if step % math.ceil(stage.steps / CURVE_POINTS) == 0 or step == stage.steps - 1:
                        record.curve.append((record.tokens + tokens, losses["loss"]))
                else:
                    skipped, record.skipped_steps = skipped + 1, record.skipped_steps + 1
                    say(f"{self._label}: skipped step {step + 1}, whose loss or gradient is not finite")
                    if skipped == min(MAX_SKIPPED_IN_A_ROW, stage.steps):
                        raise self._diverged(f"had no finite loss and gradient for {skipped} steps in a row")
                optimizer.zero_grad()

                seconds = self._tick()
                position.step = record.steps = step + 1
                record.tokens, record.seconds = record.tokens + tokens, record.seconds + seconds
                pace = {"gradient_norm": norm, "rate_factor": rate_factor(stage, step), "seconds": seconds}
                self._log(losses | pace)
                bar.advance(stage.step_tokens, f"loss {losses['loss']:.4f}")
                due = position.step % self.config.held_out.every == 0 and position.step < stage.steps
                if due and (quality := self._measure()):
                    self._log({"held_out": quality.model_dump()})
                    say(f"{self._label}: held-out {quality} at step {position.step:,}")
            record.tokens += objective.finish()

    @torch.no_grad()
    def _measure(self) -> Quality | None:
        pair = self.pair
        if self._held_out is None:
            return None
        batches = share_batch(self._held_out, self.config.hardware.micro_batch_tokens, pair.ranks)
        weights = {"cross_entropy": 1.0} | ({} if pair.teacher is None else {"forward_kl": 1.0})

        def measure(placement: str | None) -> Quality:
            pair.student.set_placement(placement)
            losses = mean_losses(pair, batches, weights)
            pair.release()
            return Quality(kl=losses.get("forward_kl"), cross_entropy=losses["cross_entropy"])

        architecture = pair.student.architecture
        if not (names := mixer_names(architecture)):
            return measure(None)
        placements = {name: measure(name) for name in [*names, *architecture.placements]}
        learners = [each for name, each in placements.items() if not pair.is_teacher_like(name)] or [
            *placements.values()
        ]
        kl = None if pair.teacher is None else fmean(each.kl or 0 for each in learners)
        return Quality(kl=kl, cross_entropy=fmean(each.cross_entropy for each in learners), placements=placements)

    def _save_is_due(self) -> bool:
        due = time.monotonic() - self._saved >= 60 * self.config.hardware.save_minutes
        return self.workspace is not None and from_first_rank(due)

    def _save(self, streams: dict[int, Any], optimizer: Optimizer | None = None) -> None:
        if self.workspace:
            self.position.streams = streams
            self.position.metrics_bytes = self.metrics.sync() if self.metrics else 0
            self.workspace.save(self.position, entries(self.pair.weights, optimizer))
            self._saved = time.monotonic()

    def _log(self, figures: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.log(self._label, self.position.step, self.summary.trained_tokens, figures)

    def _tick(self) -> float:
        before, self._ticked = self._ticked, time.monotonic()
        return self._ticked - before

    def _diverged(self, problem: str) -> UserError:
        return UserError(
            f"Stage {self._label} {problem}. Nothing of that was saved. "
            "Check that both models give finite logits, or lower the stage's rates and delete the stopped run's folder."
        )
