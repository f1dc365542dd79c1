"""A model's predictions at a batch's scored positions, without ever holding tokens × vocabulary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.errors import UserError
from regraft.model import RegraftForCausalLM

_LOGITS_AT_ONCE = 1 << 23
_TOKENS_AT_ONCE = 4096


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


def common_limit(*models: RegraftForCausalLM | None) -> int:
    """The longest context that all of `models` can take."""
    return min(model.config.max_position_embeddings for model in models if model is not None)


def log_probabilities(model: RegraftForCausalLM, batch: Batch, vocabulary: int) -> Iterator[Tensor]:
    """Chunks of [tokens, vocabulary] in fp32, for the positions that have a target, row after row."""
    batch = batch.to(model.device)
    used = slice(None), slice(int(batch.real.sum(1).max()))
    output = model.model(batch.input_ids[used], attention_mask=batch.real[used], position_ids=batch.position_ids[used])
    hidden = output.last_hidden_state[batch.targets[used] != IGNORED]
    if not hidden.isfinite().all():
        raise UserError("The model's output is not finite: its weights are damaged, or overflow in this dtype.")
    for chunk in hidden.split(max(_LOGITS_AT_ONCE // vocabulary, 1)):
        yield model.lm_head(chunk)[:, :vocabulary].log_softmax(-1, dtype=torch.float32)


def score_rows(model: RegraftForCausalLM, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each row, the log-probability of its targets, and whether greedy decoding would write them all."""
    scored = batch.targets != IGNORED
    rows = scored.nonzero()[:, 0]
    return _score(model, batch, torch.arange(len(rows)), batch.targets[scored], rows, len(batch))


def score_spans(model: RegraftForCausalLM, spans: Sequence[tuple[Sequence[int], range]]) -> tuple[Tensor, Tensor]:
    """As `score_rows`, for a range of positions in each of many sequences.

    Sequences that differ at most in their last token share a row, so the letters of a question cost one pass.
    """
    sharing: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (tokens, _) in enumerate(spans):
        sharing[tuple(tokens[:-1])].append(index)
    totals, greedy = torch.zeros(len(spans)), torch.zeros(len(spans), dtype=torch.bool)
    waiting = sorted(sharing, key=len)
    while waiting:
        group = [waiting.pop() for _ in range(min(max(_TOKENS_AT_ONCE // len(waiting[-1]), 1), len(waiting)))]
        members = [(row, index) for row, inputs in enumerate(group) for index in sharing[inputs]]
        rows, positions, wanted, owners = torch.tensor(
            [
                (row, at - 1, spans[index][0][at], owner)
                for owner, (row, index) in enumerate(members)
                for at in spans[index][1]
            ]
        ).T
        batch = Batch.from_rows([[Piece.scoring_last(inputs, 0)] for inputs in group])
        batch.targets[rows, positions] = 0  # any token will do to mark a position as scored
        ranks = (batch.targets != IGNORED).flatten().cumsum(0).view_as(batch.targets) - 1
        indices = [index for _, index in members]
        totals[indices], greedy[indices] = _score(model, batch, ranks[rows, positions], wanted, owners, len(members))
    return totals, greedy


def _score(
    model: RegraftForCausalLM, batch: Batch, ranks: Tensor, wanted: Tensor, owners: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Token `wanted[i]` is looked up at the batch's scored position number `ranks[i]`, and counts for `owners[i]`."""
    wanted, owners = wanted.cpu(), owners.cpu()
    totals, misses, done = torch.zeros(count), torch.zeros(count), 0
    with evaluating(model):
        for chunk in log_probabilities(model, batch, model.config.vocab_size):
            here = (ranks >= done) & (ranks < done + len(chunk))
            totals.index_add_(0, owners[here], chunk[ranks[here] - done, wanted[here]].cpu())
            misses.index_add_(0, owners[here], (chunk.argmax(-1).cpu()[ranks[here] - done] != wanted[here]).float())
            done += len(chunk)
    return totals, misses == 0
