"""Losses on what the whole student predicts: distillation, on-policy distillation and supervised fine-tuning."""

import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import takewhile
from statistics import fmean

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.data.stream import TokenStream
from regraft.execution.head import Logits, compare_logits
from regraft.execution.ranks import gather_lists, index, own_columns, size, sum_over
from regraft.model.decoding import complete, stop_tokens
from regraft.training.config import Hardware, OnPolicyStage
from regraft.training.losses import DIVERGENCES, logit_losses
from regraft.training.pair import Pair
from regraft.training.placements import mixer_names
from regraft.training.summary import Quality


def mean_losses(
    pair: Pair, batch: Batch, weights: Mapping[str, float], hardware: Hardware, temperature: float = 1.0
) -> dict[str, float]:
    """Each loss as a mean over the supervised tokens of a batch that every rank has.

    If gradients are enabled, this also backpropagates the weighted total.
    """
    count, device = max(int((batch.targets != IGNORED).sum()), 1), pair.ranks.device
    # Autograd would hold on to the weights of every streamed block.
    recompute = torch.is_grad_enabled() and (hardware.activation_checkpointing or pair.loader.streamed)
    sums = torch.zeros(len(weights), device=device)
    for micro, mesh in _own_share(batch, hardware, pair.ranks.data):
        total, losses = pair(partial(_summed_losses, pair, micro.to(device), mesh, weights, temperature, recompute))
        if total.requires_grad:  # a supernet may draw none but frozen mixers
            (total / count).backward()
        sums += torch.stack([losses[name].detach() for name in weights])
    pair.release()
    return dict(zip(weights, (sum_over(pair.ranks.data, sums) / count).tolist(), strict=True))


@torch.no_grad()
def measure(pair: Pair, batch: Batch, hardware: Hardware, placement: str | None = None) -> Quality:
    """Measure the student on `batch`. A supernet is measured in each of its placements, unless one is given."""
    architecture = pair.student.architecture
    if placement is None and (names := mixer_names(architecture)):
        placements = {name: measure(pair, batch, hardware, name) for name in [*names, *architecture.placements]}
        new = [each for name, each in placements.items() if not pair.is_teacher_like(name)] or [*placements.values()]
        kl = None if pair.teacher is None else fmean(each.kl or 0 for each in new)
        return Quality(kl=kl, cross_entropy=fmean(each.cross_entropy for each in new), placements=placements)
    pair.student.set_placement(placement)
    sums = torch.zeros(2, device=pair.ranks.device)
    for micro, mesh in _own_share(batch, hardware, pair.ranks.data):
        sums += pair(partial(_summed_loss_and_kl, pair, micro.to(pair.ranks.device), mesh))
    pair.release()
    count = max(int((batch.targets != IGNORED).sum()), 1)
    loss, kl = (sum_over(pair.ranks.data, sums) / count).tolist()
    return Quality(kl=None if pair.teacher is None else kl, cross_entropy=loss)


def roll_out(pair: Pair, stream: TokenStream, stage: OnPolicyStage, seed: str) -> Batch:
    """The stream's next prompts, with the student's replies as the only targets. The data ranks share the writing."""
    prompts, mesh = stream.prompts(stage.rows), pair.ranks.data
    each = math.ceil(len(prompts) / size(mesh))
    own = prompts[index(mesh) * each :][:each]
    with pair.generating():
        replies = complete(
            pair.student,
            own,
            stage.length - min(map(len, own), default=0),
            temperature=stage.sampling_temperature,
            seed=random.Random(f"{seed} {index(mesh)}").getrandbits(63),
            stop=stop_tokens(pair.student, stream.tokenizer),
            unfiltered=True,  # the loss is an expectation under the student's own distribution
        )
    rows = []
    for prompt, reply in zip(prompts, gather_lists(mesh, replies), strict=True):
        # A head that is padded beyond the teacher's can give a token that the teacher cannot read.
        kept = list(takewhile(lambda token: token < pair.vocabulary, reply[: stage.length - len(prompt)]))
        rows.append([Piece.scoring_last(prompt + kept, len(kept))])
    return Batch.from_rows(rows, stage.length)


def _own_share(batch: Batch, hardware: Hardware, mesh: DeviceMesh | None) -> Iterator[tuple[Batch, DeviceMesh | None]]:
    """Yield this rank's micro-batches, each with the mesh that shares it, if any.

    The ranks take equal numbers of rows. They split the rows that are left over by columns, so that no rank idles.
    """
    each, rows = len(batch) // size(mesh), hardware.micro_batch_rows(batch.real.shape[1])
    yield from ((micro, None) for micro in batch[index(mesh) * each :][:each].split(rows))
    yield from ((micro, mesh) for micro in batch[size(mesh) * each :].split(rows))


def _summed_loss_and_kl(pair: Pair, batch: Batch, mesh: DeviceMesh | None) -> Tensor:
    """The ranks that split the model all have every token's hidden state, so each takes a share of the tokens."""
    hidden, reference, _ = pair.head_inputs(batch, mesh, with_teacher=True, match_activations=False, recompute=False)
    targets = own_columns(batch.targets, mesh)
    scored, own = targets != IGNORED, slice(index(pair.ranks.tensor), None, size(pair.ranks.tensor))
    student, teacher = Logits.of(pair.student, hidden[scored][own], pair.vocabulary), None
    if pair.teacher is not None and reference is not None:
        teacher = Logits.of(pair.teacher, reference[scored][own], pair.vocabulary)
    figures = compare_logits(student, teacher, targets[scored][own])
    kl = figures.get("kl", torch.zeros_like(figures["loss"]))
    return sum_over(pair.ranks.tensor, torch.stack([figures["loss"].sum(), kl.sum()]))


def _summed_losses(
    pair: Pair, batch: Batch, mesh: DeviceMesh | None, weights: Mapping[str, float], temperature: float, recompute: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    compare, match = any(name in weights for name in DIVERGENCES), "activations" in weights
    hidden, reference, distance = pair.head_inputs(batch, mesh, compare or match, match, recompute)
    targets = own_columns(batch.targets, mesh)
    scored = targets != IGNORED
    total, losses = hidden.new_zeros((), dtype=torch.float32), dict[str, Tensor]()
    if on_logits := {name: weight for name, weight in weights.items() if name != "activations"}:
        student, teacher = Logits.of(pair.student, hidden[scored], pair.vocabulary), None
        if compare and pair.teacher is not None and reference is not None:
            teacher = Logits.of(pair.teacher, reference[scored], pair.vocabulary)
        options = temperature, pair.loader.dtype, pair.ranks.tensor
        total, losses = logit_losses(student, teacher, targets[scored], on_logits, *options)
    if match:
        losses["activations"] = distance[scored].sum()
        total = total + weights["activations"] * losses["activations"]
    return total, losses
