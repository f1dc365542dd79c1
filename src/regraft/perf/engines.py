"""A model as `bench` drives it: in regraft, or in stock transformers.

Decoding starts from a synthetic cache. A step's time depends on the cache's size and not on its values, and filling
one by prefill would take longer than all the timings.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, DynamicCache, PreTrainedConfig
from transformers.models.auto import CONFIG_MAPPING

from regraft.checkpoint.adapter import ADAPTER_CONFIG
from regraft.mixers.attention.spec import AttentionSpec
from regraft.model import HybridCache, RegraftConfig, RegraftForCausalLM
from regraft.surgery.blueprint import Blueprint

STEPS = 3  # in each timed run


class Engine:
    """Runs a transformers model. A subclass knows its cache."""

    steps = STEPS

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache: Any = None
        self._batch = 0

    @property
    def weight_bytes(self) -> int:
        return _size(self.model.parameters())

    @property
    def cache_bytes(self) -> int:
        raise NotImplementedError

    def fill(self, batch: int, context: int) -> None:
        """Make the cache that `decode` runs on."""
        raise NotImplementedError

    def prefill(self, context: int) -> None:
        """Read one prompt, and pick its reply's first token."""
        self.model(self._tokens(1, context), use_cache=True, logits_to_keep=1).logits.argmax(dim=-1).tolist()

    def decode(self) -> None:
        tokens = self._tokens(self._batch, 1)
        for _ in range(self.steps):
            self.model(tokens, cache=self.cache)

    def _tokens(self, batch: int, length: int) -> Tensor:
        ids = torch.arange(batch * length, device=self.model.device).view(batch, length)
        return ids % self.model.config.vocab_size


class Regraft(Engine):
    model: RegraftForCausalLM

    @property
    def cache_bytes(self) -> int:
        return self.cache.nbytes

    @property
    def step_bytes(self) -> int:
        """What a decode step has to read: the weights in use, and the cache."""
        parts = [self.model.lm_head, self.model.model.norm]
        for block in self.model.blocks:
            parts += [getattr(module, "chosen", module) for module in block.children()]
        return sum(_size(part.parameters()) for part in parts) + self.cache_bytes

    def fill(self, batch: int, context: int) -> None:
        self._batch, self._context, self.cache = batch, context, HybridCache()
        self.model(self._tokens(batch, 1), cache=self.cache)
        self.cache.reserve(context + STEPS)
        for state in self.cache.states:
            for tensor in state.tensors().values():
                if tensor.is_floating_point():
                    tensor.copy_(torch.randn(tensor.shape[-1]))

    def decode(self) -> None:
        self.cache.lengths.fill_(self._context)
        self.cache.longest = self._context
        super().decode()


class Transformers(Engine):
    steps = 1  # it is slow, and its cache cannot be wound back

    def __init__(self, blueprint: Blueprint, like: RegraftForCausalLM) -> None:
        # Left to the folder, transformers could unpickle weights, or fetch the attention kernel that a config names.
        safely = {"trust_remote_code": False, "use_safetensors": True, "attn_implementation": "sdpa"}
        model = AutoModelForCausalLM.from_pretrained(blueprint.folder, dtype=like.dtype, **safely)
        super().__init__(model.to(like.device))
        self._mixers = blueprint.architecture.mixers

    @staticmethod
    def runs(blueprint: Blueprint) -> bool:
        """Whether this is an attention model that transformers has a class of its own for."""
        if (blueprint.folder / ADAPTER_CONFIG).exists():  # transformers would apply it, maybe a second time
            return False
        kind = PreTrainedConfig.get_config_dict(blueprint.folder)[0].get("model_type")
        stock = kind != RegraftConfig.model_type and kind in CONFIG_MAPPING
        attention = all(isinstance(mixer, AttentionSpec) for mixer in blueprint.architecture.mixers)
        return stock and attention and CONFIG_MAPPING[kind] in MODEL_FOR_CAUSAL_LM_MAPPING

    @property
    def cache_bytes(self) -> int:
        return _size(tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values))

    def fill(self, batch: int, context: int) -> None:
        self._batch, self.cache = batch, DynamicCache(config=self.model.config)
        for layer, mixer in enumerate(self._mixers):
            assert isinstance(mixer, AttentionSpec)
            pattern = torch.randn(mixer.head_size, dtype=self.model.dtype, device=self.model.device)
            self.cache.update(*[pattern.expand(batch, mixer.head_groups, context, -1)] * 2, layer)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
