"""A model as `bench` drives it: in our class, or in its stock class.

Decoding starts from a synthetic cache. A step's time depends on the cache's size and not on its values, and filling
one by prefill would take longer than all the timings.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from regraft.mixers.state import MixerState
from regraft.model import RegraftForCausalLM
from regraft.model.decoder import Decoder
from regraft.stock.cache import CompressedLayer
from regraft.stock.decoder import StockDecoder

STEPS = 3  # in each timed run
_MOST_STEPS = 32  # in all the runs of one timing


class Engine:
    """Runs a model on made-up tokens. A subclass knows its cache."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.cache: Any = None
        self._batch = 0

    @staticmethod
    def of(model: Decoder) -> "Engine":
        return Stock(model) if isinstance(model, StockDecoder) else Regraft(model)

    @property
    def steps(self) -> int:
        """The decode steps in each timed run."""
        return STEPS

    @property
    def weight_bytes(self) -> int:
        raise NotImplementedError

    @property
    def cache_bytes(self) -> int:
        return self.cache.nbytes

    @property
    def step_bytes(self) -> int:
        """What a decode step has to read: the weights in use, and the cache."""
        raise NotImplementedError

    def fill(self, batch: int, context: int) -> None:
        """Make the cache that `decode` runs on."""
        self._batch, self.cache = batch, self.model.new_cache()
        self.model.last_logits(self._tokens(batch, 1), cache=self.cache)

    def prefill(self, context: int) -> None:
        """Read one prompt, and pick its reply's first token."""
        self.model.last_logits(self._tokens(1, context), cache=self.model.new_cache()).argmax(dim=-1).tolist()

    def decode(self) -> None:
        tokens = self._tokens(self._batch, 1)
        for _ in range(self.steps):
            self.model.last_logits(tokens, cache=self.cache)

    def _tokens(self, batch: int, length: int) -> Tensor:
        ids = torch.arange(batch * length, device=self.model.device).view(batch, length)
        return ids % self.model.architecture.vocab_size


class Regraft(Engine):
    model: RegraftForCausalLM

    @property
    def weight_bytes(self) -> int:
        return _size(self.model.parameters())

    @property
    def step_bytes(self) -> int:
        parts = [self.model.lm_head, self.model.model.norm]
        for block in self.model.blocks:
            parts += [getattr(module, "chosen", module) for module in block.children()]
        return sum(_size(part.parameters()) for part in parts) + self.cache_bytes

    def fill(self, batch: int, context: int) -> None:
        super().fill(batch, context)
        self._context = context
        self.cache.reserve(context + STEPS)
        for state in self.cache.states:
            _randomise(state)

    def decode(self) -> None:
        self.cache.lengths.fill_(self._context)
        self.cache.longest = self._context
        super().decode()


class Stock(Engine):
    """A stock cache cannot be wound back, so it grows by a token with every step."""

    model: StockDecoder

    @property
    def steps(self) -> int:
        return 1

    @property
    def weight_bytes(self) -> int:
        model = self.model.model
        return _size([*model.parameters(), *model.buffers()])

    @property
    def step_bytes(self) -> int:
        architecture = self.model.architecture
        share = architecture.weights_read(self._batch) / architecture.parameters
        return round(share * self.weight_bytes) + self.cache_bytes

    def fill(self, batch: int, context: int) -> None:
        super().fill(batch, context)
        context = max(min(context, self.model.architecture.context_limit - _MOST_STEPS), 1)
        self.cache.real = self.cache.real.new_ones(batch, context)
        for layer in self.cache.layers.layers:
            if isinstance(layer, CompressedLayer):
                layer.real = layer.real.new_ones(batch, context) if layer.real is not None else None
                layer.state.reserve(context + _MOST_STEPS)
                _randomise(layer.state)
            elif isinstance(layer, DynamicLayer) and layer.is_initialized:
                layer.update(*(each.expand(-1, -1, context - 1, -1) for each in (layer.keys, layer.values)))


def _randomise(state: MixerState) -> None:
    for tensor in state.tensors().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape[-1]))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
