"""The fit of a window's sink logits, which stand in for the first token and for all else that has left the window.

With a the log-sum-exp of a query's scores in the window and A their output, a head with the sink logit c gives

    u + σ(a − c) · (A − u)

where u is the sink's value. A stock runtime's sink has a value of zero, so u is taken out of the values by their bias
and put back by the output's. A bias b on the keys adds about q · b to every score, in the channels that RoPE hardly
turns across the window. That makes the logit depend on the query, as the real sink's score does.
"""

from collections.abc import Sequence
from copy import copy
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import calibration_texts
from regraft.data.sources import Sources
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.mixers.attention.layer import Attention
from regraft.mixers.attention.spec import NO_SINK, SINK_LOGITS
from regraft.mixers.span import Span
from regraft.surgery.blueprint import Blueprint
from regraft.training.calibration import calibrated, modules_with

_SHORT_TEXT, _SHORT_TEXTS, _FIRST_TOKENS = 256, 8, 512
_TOKENS_A_QUERY, _QUERIES_AT_ONCE = 8, 64
_EARLY_QUERIES = 32  # all of which are used: they see few keys, so the sink weighs most there
# How far the first token's key moves towards an average one. What is left of its weight depends on the query as the
# teacher's does, which no logit can. On held-out chats 0.15 and 0.25 did alike, and a fitted share or 1 far worse.
_FIRST_KEY_SHARE = 0.15
_LEAK_PENALTY = 100  # on moving another token's key, against leaving the first token's
_RIDGE, _ITERATIONS, _TINY = 1e-3, 30, 1e-12


class _Queries(NamedTuple):
    """What the fit needs to know of n queries. Each field is [G, H / G, n, ·]."""

    log_sums: Tensor
    """a"""
    outputs: Tensor
    """A"""
    wanted: Tensor
    """The output of full attention."""
    shares: Tensor
    """The share of full attention's weight that falls in the window, the first token aside."""
    slopes: Tensor
    """∂a / ∂b"""
    turns: Tensor
    """The key bias adds `turns` · b to a score for each token of distance, which adds `drifts` times that to A."""
    drifts: Tensor


def unfitted_sinks(student: Blueprint) -> list[str]:
    return modules_with(student, SINK_LOGITS, NO_SINK)


def sink_texts(
    tokenizer: PreTrainedTokenizerBase, context: int, tokens: int, data: Sources, seed: int
) -> list[list[list[int]]]:
    """Batches of about `tokens` in all: two long texts, some short ones, and single tokens that could begin a text."""

    def texts(length: int, count: int) -> list[list[int]]:
        supply = calibration_texts(tokenizer, max(length, 16), "train", f"sinks {seed} {length}", data)
        return [text.tokens for text in islice(supply, count)]

    longest = min(context, 2 * tokens // 3)
    batches = [texts(longest, 1), texts(longest // 4, 1), texts(min(_SHORT_TEXT, longest // 4), _SHORT_TEXTS)]
    # The sink forms from the first token's own outputs. Fitted on texts alone, one first token in eight lost it, and
    # the whole text suffered. Low ids are the common tokens, so these are spread evenly over the id's logarithm.
    firsts = np.geomspace(1, len(tokenizer), max(min(_FIRST_TOKENS, tokens // 16), 2)).astype(int) - 1
    return [*batches, firsts[:, None].tolist()]


def with_fitted_sinks(
    loader: Loader, student: Blueprint, teacher: Blueprint, batches: Sequence[list[list[int]]], journal: Journal
) -> Blueprint:
    fits = dict.fromkeys(unfitted_sinks(student), fit_sinks)
    return calibrated(loader, student, teacher, fits, batches, journal, "sinks", "sink logits")


def fit_sinks(attention: Attention, inputs: Sequence[Tensor], spans: Sequence[Span]) -> dict[str, Tensor]:
    spec = attention.spec
    detector, change = _first_key_edit(attention, inputs)
    texts = list(zip(inputs, spans, strict=True))
    found = [_observe(attention, x, span, (x.float() @ detector)[..., None, None] * change) for x, span in texts]
    output = attention.o_proj.weight.float().unflatten(1, (spec.head_groups, -1, spec.head_size))
    queries = _Queries(*(torch.cat(each, dim=2) for each in zip(*found, strict=True)))
    logits, value, key_bias = _solve(queries, torch.einsum("oghi,oghj->ghij", output, output))
    fitted = {
        SINK_LOGITS: logits.flatten(),
        "k_proj.weight": attention.k_proj.weight + torch.outer(change.flatten(), detector),
        "k_proj.bias": attention.k_proj.bias + key_bias.flatten(),
        "v_proj.bias": attention.v_proj.bias - value.flatten(),
        "o_proj.bias": attention.o_proj.bias + torch.einsum("oghi,gi->o", output, value.flatten(1)),
    }
    # The fit takes the key bias for small. A layer with no sink, such as the first, can lead it far from there.
    plain = {name: attention.get_parameter(name).detach().clone() for name in fitted}
    plain[SINK_LOGITS] /= 2  # still no weight, but no longer the mark of a layer that has not been fitted
    return _nearest_to_full_attention(attention, [fitted, plain], texts)


def _nearest_to_full_attention(
    window: Attention, candidates: Sequence[dict[str, Tensor]], texts: Sequence[tuple[Tensor, Span]]
) -> dict[str, Tensor]:
    full, errors = copy(window), torch.zeros(len(candidates))
    for hidden, span in texts:
        full.spec = window.spec.model_copy(update={"window_size": hidden.shape[1]})
        wanted = full(hidden, span)
        for number, tensors in enumerate(candidates):
            rounded = {name: tensor.to(hidden.dtype) for name, tensor in tensors.items()}
            output = functional_call(window, rounded, (hidden, span), tie_weights=False)  # zero biases share memory
            errors[number] += float((output - wanted).float().square().sum())
    return candidates[int(errors.nan_to_num(torch.inf).argmin())]


def _first_key_edit(attention: Attention, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Find a rank-one edit of the keys that lowers the first token's weight, which counts twice while in the window.

    Return the direction [D] that is 1 at a first token and 0 elsewhere, and the change [G, d] of that token's key.
    """
    first = torch.cat([hidden[:, 0] for hidden in inputs]).float()
    others = torch.cat([hidden[:, 1:].flatten(0, 1) for hidden in inputs]).float()
    gram = (first.T @ first / len(first) + _LEAK_PENALTY * others.T @ others / len(others)).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + _TINY)
    detector = torch.linalg.solve(gram, first.mean(0).double()).float()
    change = _FIRST_KEY_SHARE * attention.k_proj.weight.float() @ (others.mean(0) - first.mean(0))
    if attention.spec.qk_norm is not None:  # after a norm, neither this edit nor the key bias would act linearly
        change = torch.zeros_like(change)
    return detector, change.view(attention.spec.head_groups, -1)


def _observe(attention: Attention, hidden: Tensor, span: Span, key_edits: Tensor) -> _Queries:
    spec, length = attention.spec, hidden.shape[1]
    window, tokens = spec.window_size or length, torch.arange(length, device=hidden.device)
    plain_q, plain_k, plain_v = (each.float() for each in attention.project(hidden))
    q, k, v = attention.position(plain_q, plain_k, plain_v, span)
    _, edited, _ = attention.position(plain_q, plain_k + key_edits, plain_v, span)
    q = q.unflatten(1, (spec.head_groups, -1)) * spec.head_size**-0.5
    k, edited, v = (each[:, :, None] for each in (k, edited, v))
    slow_q, turns = _slow_channels(attention, plain_q.transpose(1, 2).reshape(q.shape))
    blocks = []
    for steps in tokens[(tokens < _EARLY_QUERIES) | (tokens.flip(0) % _TOKENS_A_QUERY == 0)].split(_QUERIES_AT_ONCE):
        seen, near = slice(int(steps[-1]) + 1), slice(max(int(steps[0]) - window + 1, 0), int(steps[-1]) + 1)
        own, distances = q[..., steps, :], steps[:, None] - tokens[seen]
        full = (own @ k[..., seen, :].mT).masked_fill_(distances < 0, -torch.inf).softmax(-1)
        distances = distances[:, near]
        inside = (distances >= 0) & (distances < window)
        scores = (own @ edited[..., near, :].mT).masked_fill_(~inside, -torch.inf)
        weights = scores.softmax(-1)
        mean_distance = (weights * distances).sum(-1, keepdim=True)
        block = _Queries(
            log_sums=scores.logsumexp(-1, keepdim=True),
            outputs=weights @ v[..., near, :],
            wanted=full @ v[..., seen, :],
            shares=(full[..., near] * (inside & (tokens[near] > 0))).sum(-1, keepdim=True),
            slopes=slow_q[..., steps, :] + mean_distance * turns[..., steps, :],
            turns=turns[..., steps, :],
            drifts=(weights * (distances - mean_distance)) @ v[..., near, :],
        )
        blocks.append([each.movedim(0, 2).flatten(2, 3) for each in block])
    return _Queries(*(torch.cat(each, dim=2) for each in zip(*blocks, strict=True)))


def _slow_channels(attention: Attention, q: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unrotated queries as they meet the key bias, and their change for each token of distance.

    Both are zero outside the channels that RoPE turns by less than a radian across the window.
    """
    spec, turns, slow = attention.spec, torch.zeros_like(q), q.new_full(q.shape[-1:], attention.spec.qk_norm is None)
    q = q * spec.query_gain * spec.head_size**-0.5
    if size := spec.rotated:
        angles = attention.rotation(Span.plain(1, 2, q.device), torch.float32)[1][0, 1, 0] / spec.rotary.amplitude
        q[..., :size] *= spec.rotary.amplitude**2
        turns[..., :size] = q[..., :size].roll(size // 2, dims=-1) * angles
        slow[:size] *= angles.abs() * (spec.window_size or 0) < 1
    return q * slow, turns * slow


def _solve(queries: _Queries, metric: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the c [G, H / G, 1, 1], u and b [G, 1, 1, d] of least squared error after the output projection.

    Two linear regressions give them in closed form. Since that takes σ for a line, quasi-Newton steps then refine them.
    """
    log_sums, outputs, wanted, shares, slopes, turns, drifts = queries

    def group_sum(x: Tensor) -> Tensor:
        return x.sum((1, 2), keepdim=True)

    def energy(x: Tensor) -> Tensor:
        return (x @ metric * x).sum(-1, keepdim=True)

    value = group_sum((1 - shares) * (wanted - shares * outputs)) / (group_sum((1 - shares) ** 2) + _TINY)
    weights = (shares * (1 - shares)) ** 2 * energy(outputs - value) + _TINY
    missing = shares.logit(1e-4) - log_sums  # which q · b − c should make up
    centre, level = ((weights * x).sum(2, keepdim=True) / weights.sum(2, keepdim=True) for x in (slopes, missing))
    slopes, distortion = slopes - centre, shares**2 * energy(drifts)
    gram = ((weights * slopes).mT @ slopes + (distortion * turns).mT @ turns).sum(1, keepdim=True).double()
    diagonal = gram.diagonal(dim1=2, dim2=3)
    diagonal += _RIDGE * diagonal.mean(-1, keepdim=True) + _TINY
    # In these coordinates the error curves alike in every direction of b.
    basis = (torch.linalg.cholesky(gram).inverse() * group_sum(weights).sqrt()).float()
    coordinates = group_sum(weights * (missing - level) * slopes) @ basis.mT / group_sum(weights)
    unknowns = level, value, coordinates

    def errors() -> Tensor:
        bias = coordinates @ basis
        share = (log_sums + slopes @ bias.mT + level).sigmoid()
        return group_sum(energy(value + share * (outputs + drifts * (turns @ bias.mT) - value) - wanted))

    optimizer = torch.optim.LBFGS(
        [each.requires_grad_() for each in unknowns], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = (errors() + _TINY).log().sum()  # the log makes every group count alike
        total.backward()
        return total.detach()

    optimizer.step(loss)
    bias = coordinates @ basis
    return centre @ bias.mT - level, value.detach(), bias
