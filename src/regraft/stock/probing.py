"""What a stock model's attention reads, and the gradient at what it writes, for fitting and searching its caches.

Layers that share one layer's keys and values are joined to it, as more query heads.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.utils.checkpoint import checkpoint

from regraft.kernels.attention import Softmax
from regraft.mixers.attention.inputs import AttentionInputs, join_heads
from regraft.stock.decoder import StockDecoder
from regraft.stock.gradients import matrix_of, passing_gradients
from regraft.stock.head import head_inputs_of
from regraft.stock.hooks import intercept, output_projection
from regraft.stock.router import Call


@torch.no_grad()
def attention_inputs(
    teacher: StockDecoder, ids: Tensor, layers: Collection[int], moved: Tensor
) -> Iterator[tuple[int, AttentionInputs, AttentionInputs]]:
    """Yield each layer with its inputs on the text `ids` [1, T], and those with its rotations at `moved` [1, T].

    The second pass is given every attention's output from the first. So its hidden states are still those of a text
    in its natural order, and it computes no attention.
    """
    model, survey = teacher.model, teacher.architecture.survey
    wanted = {each for layer in layers for each in _users(teacher, layer)}
    outputs: dict[int, Tensor] = {}
    passes: dict[int, list[AttentionInputs]] = defaultdict(list)

    def attend(call: Call) -> Tensor:
        if call.layer in wanted:
            passes[call.layer].append(_inputs(call).to("cpu"))
        if call.layer in outputs:
            return outputs.pop(call.layer)
        outputs[call.layer] = call.stock()
        return outputs[call.layer]

    attending = [index for index, layer in enumerate(survey.layers) if layer.module]
    with intercept(model, attending, attend), head_inputs_of(model):
        model(input_ids=ids, use_cache=False)
        # With a mask, positions that fall do not count as the start of another document.
        model(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=moved, use_cache=False)
    for layer in layers:
        plain, scattered = zip(*(passes.pop(each) for each in _users(teacher, layer)), strict=True)
        yield layer, AttentionInputs.joined(plain).to(ids.device), AttentionInputs.joined(scattered).to(ids.device)


@torch.no_grad()
def output_matrices(teacher: StockDecoder, layer: int) -> Tensor:
    """Return [H, d, D], which takes each query head's output into the residual stream. Without one, identities."""
    model, surveyed = teacher.model, teacher.architecture.survey.layers[layer]
    users, shape = _users(teacher, layer), (surveyed.heads, surveyed.head_size)
    projections = [projection for each in users if (projection := output_projection(model, each)) is not None]
    if len(projections) < len(users):
        return torch.eye(surveyed.head_size).expand(surveyed.heads, -1, -1)
    width = shape[0] * shape[1]
    matrices = [matrix_of(each, width, model.dtype, model.device)[0].unflatten(0, shape) for each in projections]
    return join_heads(matrices, surveyed.kv_heads)


def attention_gradients(
    teacher: StockDecoder, ids: Tensor, start: int, layers: Collection[int], direction: Callable[[Tensor], Tensor]
) -> Iterator[tuple[int, AttentionInputs, Tensor]]:
    """Yield each layer, its inputs on `ids` [1, T], and the gradient [H, S, d] at its outputs from `start` on.

    `direction` turns the head's inputs [S, D] into the gradient at those.
    """
    model, cache = teacher.model, teacher.new_cache()
    wanted = [each for layer in layers for each in _users(teacher, layer)]
    # All the layers' inputs are larger than the KV cache, so they wait on the host.
    tokens: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
    queries: dict[int, list[Tensor]] = defaultdict(list)
    outputs: dict[int, list[Tensor]] = defaultdict(list)
    softmaxes: dict[int, Softmax] = {}

    def attend(call: Call) -> Tensor:
        if call.donor is None:
            new = slice(-call.hidden.shape[1], None)
            k, v = (each[:, :, new].detach().to("cpu", copy=True) for each in (call.k, call.v))
            tokens[call.layer].append((call.hidden.detach().cpu(), k, v))
        if not torch.is_grad_enabled():
            return call.stock()
        # Running the attention again in the backward pass saves holding its weights, which an eager one would.
        output = checkpoint(call.stock, call.q, call.k, call.v, use_reentrant=False).requires_grad_()
        queries[call.layer].append(call.q.detach())
        outputs[call.layer].append(output)
        softmaxes[call.layer] = Softmax(call.softcap, call.sink_logits)
        return output

    # A stock recurrence overwrites its state, which the backward pass still needs.
    is_recurrent = any(layer.state_bytes(1) for layer in teacher.architecture.survey.layers)
    with intercept(model, wanted, attend):
        if start:
            with torch.no_grad():
                teacher.last_logits(ids[:, :start], cache=cache)
        overwriting = allow_mutation_on_saved_tensors() if is_recurrent else nullcontext()
        with torch.enable_grad(), passing_gradients(model), overwriting:
            hidden = teacher.head_inputs(ids[:, start:], cache=cache)[0]
            with torch.no_grad():
                at_head = direction(hidden.detach())
            pieces = iter(torch.autograd.grad(hidden, [x for each in wanted for x in outputs[each]], at_head))
    gradients = {each: torch.cat([next(pieces) for _ in outputs[each]], dim=2)[0].float() for each in wanted}
    del cache, hidden
    outputs.clear()

    for layer in layers:
        users, (inputs, k, v) = _users(teacher, layer), zip(*tokens.pop(layer), strict=True)
        whole = torch.cat(inputs, dim=1), torch.cat(k, dim=2), torch.cat(v, dim=2)
        seen = [
            AttentionInputs(whole[0], torch.cat(queries[each], dim=2), *whole[1:], softmaxes[each]) for each in users
        ]
        gradient = join_heads([gradients[each] for each in users], whole[1].shape[1])
        yield layer, AttentionInputs.joined(seen).to(ids.device), gradient


def _users(teacher: StockDecoder, layer: int) -> list[int]:
    """Return the layer, and those that read its keys and values."""
    return [layer, *teacher.architecture.survey.readers(layer)]


def _inputs(call: Call) -> AttentionInputs:
    return AttentionInputs(call.hidden, call.q, call.k, call.v, Softmax(call.softcap, call.sink_logits))
