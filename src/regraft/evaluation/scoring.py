"""A model's predictions at a batch's scored positions, without ever holding tokens × vocabulary."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch
from regraft.errors import UserError
from regraft.model import RegraftForCausalLM

_LOGITS_AT_ONCE = 1 << 23


@contextmanager
def evaluating(*models: RegraftForCausalLM | None) -> Iterator[None]:
    """Evaluation mode without gradients. A model that was training goes back to it."""
    training = [model for model in models if model is not None and model.training]
    for model in training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for model in training:
            model.train()


def log_probabilities(model: RegraftForCausalLM, batch: Batch, vocabulary: int) -> Iterator[Tensor]:
    """Chunks of [tokens, vocabulary] in fp32, for the positions that have a target, row after row."""
    batch = batch.to(model.device)
    length = int(batch.real.sum(1).max())
    output = model.model(batch.input_ids[:, :length], position_ids=batch.position_ids[:, :length], use_cache=False)
    hidden = output.last_hidden_state[batch.targets[:, :length] != IGNORED]
    if not hidden.isfinite().all():
        raise UserError("The model's output is not finite: its weights are damaged, or overflow in this dtype.")
    for chunk in hidden.split(max(_LOGITS_AT_ONCE // vocabulary, 1)):
        yield model.lm_head(chunk)[:, :vocabulary].log_softmax(-1, dtype=torch.float32)


def score_rows(model: RegraftForCausalLM, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each row, the log-probability of its targets, and whether greedy decoding would write them all."""
    scored = batch.targets != IGNORED
    rows, targets = scored.nonzero()[:, 0], batch.targets[scored]
    totals, misses = torch.zeros(len(batch)), torch.zeros(len(batch))
    done = 0
    with evaluating(model):
        for chunk in log_probabilities(model, batch, model.config.vocab_size):
            part = slice(done, done := done + len(chunk))
            wanted = targets[part].to(chunk.device)
            totals.index_add_(0, rows[part], chunk.gather(1, wanted[:, None])[:, 0].cpu())
            misses.index_add_(0, rows[part], (chunk.argmax(-1) != wanted).float().cpu())
    return totals, misses == 0
