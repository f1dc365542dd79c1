"""The fast path for one token a row after a filled cache: fused kernels on a CPU, a CUDA graph on a GPU.

Both work on fixed addresses. A step belongs to its cache, which drops it when its own tensors move, and it checks
before each token that the model's have not.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from regraft.kernels.cpu.tensors import empty
from regraft.kernels.step import Formula, Unfusable, combine
from regraft.mixers.span import Span
from regraft.mixers.step import DecodeStep
from regraft.model.backbone import Backbone
from regraft.model.blocks import Moe
from regraft.model.cache import HybridCache
from regraft.model.rollback import Columns
from regraft.surgery.architecture import Architecture
from regraft.terminal import say_once


class CausalLM(Protocol):
    """What a step needs of a `RegraftForCausalLM`."""

    architecture: Architecture
    config: Any
    model: Backbone
    lm_head: nn.Linear

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def modules(self) -> Iterator[nn.Module]: ...


def decode(model: CausalLM, cache: HybridCache, ids: Tensor, positions: Tensor | None) -> Tensor | None:
    """The logits [B, 1, V] after `ids` [B, 1], or None, with the cache untouched, if this takes the ordinary path."""
    if cache.lengths is None or len(ids) != len(cache.lengths) or model.model.placement != cache.placement:
        return None
    cache.reserve(cache.longest + 1)
    if cache.step is None or not cache.step.watch.unchanged(model):
        cache.step = _build(model, cache)
    if cache.step is None:
        return None
    positions = cache.lengths[:, None] if positions is None else positions
    if cache.history:
        cache.history.begin(cache, model.model.replay)
    if model.model.rope_switches:
        model.model.switch_rope(model.model.embed(ids), Span(positions.expand_as(ids)), cache)
        cache.step = cache.step or _build(model, cache)  # a switch moves the tensors of a cache that has a fork
    logits = cache.step(ids, positions, cache.lengths, cache.longest)
    if cache.history:
        inputs = cache.step.block_inputs.to(model.dtype, copy=True)
        cache.history.add(Columns(inputs, positions.expand_as(ids).clone(), torch.ones_like(ids, dtype=torch.bool)))
    cache.advance(cache.lengths + 1, cache.longest + 1, columns=1)
    return logits


def _build(model: CausalLM, cache: HybridCache) -> "FusedStep | GraphedStep | None":
    watch = Watch(model)
    if watch.hooked():
        say_once("This model has hooks on its modules, so it decodes by the slower, ordinary path.")
        return None
    if model.device.type == "cuda":
        return GraphedStep(model, cache, watch)
    try:
        return FusedStep(model, cache, watch)
    except Unfusable:
        say_once(
            f"No fused kernels suit this model ({model.dtype} on {model.device}), so it decodes by the slower path."
        )
        return None


def _room_for_inputs(model: CausalLM, cache: HybridCache, dtype: torch.dtype) -> Tensor:
    """[blocks, B, 1, D], where a step leaves each block's input for the cache's history. Without one it is empty."""
    shape = len(model.model.blocks) if cache.history else 0, cache.batch_size, 1, model.architecture.hidden_size
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=model.device)


class Watch:
    """Notices a module or weight that is replaced, moved or hooked. One that is trained in place needs no notice."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        # Walking the model takes a tenth of a small model's step, so these keep its modules' own dictionaries.
        modules = list(model.modules())
        self._children = [module._modules for module in modules if module._modules]
        self._weights = [module._parameters for module in modules if module._parameters]
        self._attributes = [vars(module) for module in modules[1:]]
        self._hooks = [hooks for module in modules[1:] for hooks in (module._forward_pre_hooks, module._forward_hooks)]
        self._hooks += [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
        self._seen = None if self.hooked() else self._look()

    def hooked(self) -> bool:
        # accelerate's hooks replace a module's `forward`.
        return any(self._hooks) or any("forward" in attributes for attributes in self._attributes)

    def unchanged(self, model: CausalLM) -> bool:
        return model is self._model and not self.hooked() and self._look() == self._seen

    def _look(self) -> tuple[list[Any], ...]:
        children = [child for each in self._children for child in each.values()]
        weights = [weight.data_ptr() for each in self._weights for weight in each.values() if weight is not None]
        return children, weights


class FusedStep:
    def __init__(self, model: CausalLM, cache: HybridCache, watch: Watch) -> None:
        if model.device.type != "cpu" or model.dtype not in (torch.float32, torch.bfloat16):
            raise Unfusable
        self.watch, self._embed, self._dtype = watch, model.model.embed, model.dtype
        self._hidden = empty(cache.batch_size, model.architecture.hidden_size)
        self._step = step = DecodeStep(torch.zeros(cache.batch_size, dtype=torch.long, device="cpu"), model.dtype)
        self.block_inputs = _room_for_inputs(model, cache, torch.float32)
        for layer, (block, state) in enumerate(zip(model.model.blocks, cache.states, strict=True)):
            if cache.history:  # a sum onto zeros, as no kernel copies
                combine(step, Formula.SUM, self.block_inputs[layer, :, 0], self._hidden)
            step.fuse(block, self._hidden, state)
            step.recycle()
        self._logits = step.apply(
            model.lm_head, model.model.record_head_input(step, self._hidden), width=model.config.vocab_size
        )

    def __call__(self, ids: Tensor, positions: Tensor, past: Tensor, longest: int) -> Tensor:
        with torch.inference_mode(self._hidden.is_inference()), torch.no_grad():
            self._hidden.copy_(self._embed(ids[:, 0]))
            self._step.past.copy_(past)
            self.block_inputs.zero_()
            self._step.run(Span(positions.expand_as(ids), past=past, longest_past=longest))
        return self._logits[:, None].to(self._dtype, copy=True)


def _restoring_stream() -> AbstractContextManager[object]:
    """`torch.cuda.graph` stays on its own stream if the capture fails as it ends."""
    return torch.cuda.stream(torch.cuda.current_stream())


class GraphedStep:
    """The ordinary layers, made to run the same operations on the same memory for every token."""

    def __init__(self, model: CausalLM, cache: HybridCache, watch: Watch) -> None:
        self.watch, self._model, self._states = watch, model, cache.states
        with torch.inference_mode(False):
            self.inputs = torch.zeros(3, cache.batch_size, 1, dtype=torch.long, device=model.device)
        self.block_inputs = _room_for_inputs(model, cache, model.dtype)
        self._room = cache.room
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0
        # Which experts run is decided on the host, and a graph would repeat one token's choice.
        self._capturable = not any(isinstance(block.mlp, Moe) for block in model.model.blocks)
        if not self._capturable:
            say_once("A mixture of experts decodes without CUDA graphs, which is slower.")

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, ids: Tensor, positions: Tensor, past: Tensor, longest: int) -> Tensor:
        torch.stack([ids, positions.expand_as(ids), past[:, None]], out=self.inputs)
        self._calls += 1
        # The first call compiles and tunes kernels, which a capture forbids. Beam search never makes a second.
        if self._calls == 2 and self._capturable:
            self._capture()
        if self._graph is None:
            return self.compute()
        self._graph.replay()
        return self._logits.clone()

    def compute(self) -> Tensor:
        """Attention is told that the cache is full, so that it reads every slot, and masks those not yet in use."""
        ids, positions, past = self.inputs
        span = Span(positions, past=past[:, 0], longest_past=self._room - 1)
        hidden = self._model.model.embed(ids)
        for layer, (block, state) in enumerate(zip(self._model.model.blocks, self._states, strict=True)):
            if len(self.block_inputs):
                self.block_inputs[layer] = hidden
            with state.in_place():
                hidden = block(hidden, span, state)
        return self._model.lm_head(self._model.model.head_input(hidden))

    def _capture(self) -> None:
        graph, kind = torch.cuda.CUDAGraph(), self.inputs.device.type
        # autocast frees the casts that it has cached, and the graph would go on reading them.
        casts = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False
        )
        try:
            with torch.cuda.device(self.inputs.device), casts, _restoring_stream(), torch.cuda.graph(graph):
                self._logits = self.compute()
        except RuntimeError as error:
            say_once(f"Decoding runs without CUDA graphs, which is slower: {str(error).splitlines()[0]}")
        else:
            self._graph = graph
