"""Training on what the whole student predicts: distillation, on-policy distillation and supervised fine-tuning."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.model.decoding import complete, stop_tokens
from regraft.training.batching import micro_batches, own_rows, share_batch
from regraft.training.config import LogitStage, OnPolicyStage
from regraft.training.losses import DIVERGENCES, Logits, logit_losses
from regraft.training.objective import Objective
from regraft.training.pair import Pair
from regraft.training.placements import draw_placement
from regraft.training.ranks import index, sum_over


@dataclass
class Prediction(Objective):
    stage: LogitStage

    def rates(self) -> dict[str, float]:
        stage = self.stage
        return {each.name: stage.mixer_rate if each.part.group == "mixers" else stage.rate for each in self.weights}

    def backward(self, step: int) -> tuple[int, dict[str, float]]:
        pair, stage, seed = self.pair, self.stage, f"{self.seed} {step}"
        pair.student.set_placement(draw_placement(stage.placements, pair.student.architecture, seed))
        if isinstance(stage, OnPolicyStage):
            batches = self._roll_out(stage, seed)
        else:
            batches = share_batch(self.stream.take(stage.rows), self.hardware.micro_batch_tokens, pair.ranks)
        weights = {name: weight for name, weight in stage.losses.model_dump().items() if weight}
        losses = mean_losses(pair, batches, weights, stage.temperature, self.hardware.activation_checkpointing)
        tokens = sum_over(pair.ranks.data, torch.stack([batch.real.sum() for batch in batches]).sum())
        return int(tokens), {"loss": sum(weights[name] * loss for name, loss in losses.items()), **losses}

    def _roll_out(self, stage: OnPolicyStage, seed: str) -> list[Batch]:
        """This rank's share of the prompts, with the student's replies as the only targets."""
        pair = self.pair
        prompts = self.stream.prompts(stage.rows)[own_rows(stage.rows, pair.ranks)]
        with pair.generating(pair.student):
            replies = complete(
                pair.student,
                prompts,
                stage.length - min(map(len, prompts), default=0),
                temperature=stage.sampling_temperature,
                seed=random.Random(f"{seed} {index(pair.ranks.data)}").getrandbits(63),
                stop=stop_tokens(pair.student, self.stream.tokenizer),
            )
        rows = []
        for prompt, reply in zip(prompts, replies, strict=True):
            # A head that is padded beyond the teacher's can give a token that the teacher cannot read.
            kept = list(takewhile(lambda token: token < pair.vocabulary, reply[: stage.length - len(prompt)]))
            rows.append([Piece.scoring_last(prompt + kept, len(kept))])
        own = Batch.from_rows(rows, stage.length)
        return micro_batches(own, stage.rows, self.hardware.micro_batch_tokens, pair.ranks)


def mean_losses(
    pair: Pair,
    batches: Sequence[Batch],
    weights: Mapping[str, float],
    temperature: float = 1.0,
    recompute: bool = False,
) -> dict[str, float]:
    """Each loss as a mean over the supervised tokens of every rank's micro-batches.

    Unless gradients are off, that of the weighted total is added to the trained weights'.
    """
    supervised = torch.stack([(batch.targets != IGNORED).sum() for batch in batches]).sum()
    count = sum_over(pair.ranks.data, supervised).clamp(min=1)
    sums = torch.zeros(len(weights), device=pair.ranks.device)
    for batch in batches:
        total, losses = pair(partial(_summed_losses, pair, batch, weights, temperature, recompute))
        if total.requires_grad:  # a supernet may draw none but frozen mixers
            (total / count).backward()
        sums += torch.stack([losses[name].detach() for name in weights])
    return dict(zip(weights, (sum_over(pair.ranks.data, sums) / count).tolist(), strict=True))


def _summed_losses(
    pair: Pair, batch: Batch, weights: Mapping[str, float], temperature: float, recompute: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    compare, match = any(name in weights for name in DIVERGENCES), "activations" in weights
    hidden, taught, distance = pair.hidden_states(batch, compare or match, match, recompute)
    scored = batch.targets != IGNORED
    total, losses = hidden.new_zeros((), dtype=torch.float32), dict[str, Tensor]()
    if on_logits := {name: weight for name, weight in weights.items() if name != "activations"}:
        student, teacher = Logits(hidden[scored], pair.student.lm_head.weight[: pair.vocabulary]), None
        if compare and pair.teacher is not None and taught is not None:
            teacher = Logits(taught[scored], pair.teacher.lm_head.weight[: pair.vocabulary])
        targets = batch.targets[scored]
        total, losses = logit_losses(student, teacher, targets, on_logits, temperature, pair.dtype, pair.ranks.tensor)
    if match:
        losses["activations"] = distance[scored].sum()
        total = total + weights["activations"] * losses["activations"]
    return total, losses
