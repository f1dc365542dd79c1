"""Loading models: their device, dtype and weights. Every model in memory comes from here."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from regraft.checkpoint.sizes import format_size
from regraft.errors import UserError
from regraft.execution.ranks import Ranks, join_ranks, world_size
from regraft.mixers.attention.compressed import CompressedCache
from regraft.mixers.attention.spec import AttentionSpec
from regraft.model import RegraftConfig, RegraftForCausalLM
from regraft.model.causal_lm import FP32_PARAMETERS
from regraft.model.decoder import Decoder
from regraft.model.device import (
    compute_dtype,
    decoding_dtype,
    default_device,
    device_memory,
    keep_freed_memory,
    release_freed_memory,
)
from regraft.plan.weight import Weight
from regraft.stock.blueprint import StockBlueprint
from regraft.stock.decoder import StockDecoder
from regraft.stock.models import StockModels, loaded_bytes
from regraft.surgery.architecture import EMBEDDING, HEAD
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.surgery.heads import is_compressed
from regraft.surgery.parts import mixer_name, parts_of
from regraft.terminal import say_once

# The share of a device that weights and optimiser state may fill. The rest is for activations and KV caches.
_WEIGHT_SHARE, _DECODING_SHARE = 0.6, 0.7
# A CPU takes far longer to run a block on a row of text than to read it, so it holds only small models.
_CPU_WEIGHT_SHARE, _CPU_WEIGHT_BYTES = 0.25, 2 << 30


class Loader:
    """Builds models whose tensors are shared by plan expression, so a student costs only what it has changed.

    The weights of `base` stay once they are read, and any others while a model holds them. If `base` is too large
    for that, models are streamed: each module reads its weights when it is called, and drops them when it returns.
    """

    def __init__(
        self,
        base: Blueprint,
        dtype: torch.dtype | None = None,
        tensor_parallel: int = 1,
        decoding: bool = False,
        gpu_memory: int | None = None,
    ) -> None:
        """A forecast gives `gpu_memory` and a `dtype`, to see what would be done on a GPU that is not here."""
        self.base, self.device = base, torch.device("cuda") if gpu_memory else default_device()
        self._tensor_parallel, self._decoding = tensor_parallel, decoding
        self.dtype = dtype or (decoding_dtype(base.dtype, self.device) if decoding else compute_dtype(self.device))
        self.memory = gpu_memory or device_memory(self.device)
        self.base_bytes = loaded_bytes(base, self.dtype, self.device)
        room = (_DECODING_SHARE if decoding else _WEIGHT_SHARE) * self.memory
        if self.device.type == "cpu" and not decoding:
            room = min(_CPU_WEIGHT_SHARE * self.memory, _CPU_WEIGHT_BYTES)
        self.streamed = self.base_bytes > room and not base.architecture.stock_class
        self._stock = StockModels(self.dtype, self.device)
        self._base_weights, self._kept = set(base.plan.values()), list[nn.Parameter]()
        self._loaded: WeakValueDictionary[tuple[Weight, torch.dtype], nn.Parameter] = WeakValueDictionary()

    @property
    def ranks(self) -> Ranks:
        return join_ranks(self._tensor_parallel) if world_size() > 1 else Ranks(self.device)

    def model(self, blueprint: Blueprint, placement: str | Sequence[str] | None = None) -> RegraftForCausalLM:
        """Build the blueprint's model. It is frozen, since other models may share its tensors."""
        if blueprint.architecture.stock_class:
            raise blueprint.needs_record()
        if self.streamed and self._decoding:
            say_once(f"{format_size(self.base_bytes)} of weights do not fit, so they are read again for every token.")
        model = empty_model(blueprint, placement)
        names = {"lm_head", *(part.name for part in parts_of(blueprint.architecture))}
        if blueprint.architecture.vision_encoder:
            names.add("model.vision_encoder")
        for name in names:
            self.fill(model.get_submodule(name), blueprint, name)
        model.config.dtype = self.dtype
        return model

    def decoder(self, blueprint: Blueprint, placement: str | Sequence[str] | None = None) -> Decoder:
        """Build any blueprint's model, for work that needs none of its blocks."""
        if not isinstance(blueprint, StockBlueprint):
            return self.model(blueprint, placement)
        if placement is not None:
            raise UserError(f"{blueprint.location} is no supernet, so it has no placements.")
        layers = [layer for layer, spec in enumerate(blueprint.architecture.mixers) if is_compressed(spec)]
        caches = {layer: self.cache(blueprint, layer) for layer in layers}
        return StockDecoder(self._stock.load(blueprint), blueprint.architecture, caches, _generation_config(blueprint))

    def mixer(self, blueprint: Blueprint, layer: int) -> nn.Module:
        with torch.device("meta"):
            empty = blueprint.architecture.mixers[layer].build(blueprint.architecture.hidden_size)
        return self.fill(empty.eval(), blueprint, mixer_name(layer))

    def cache(self, blueprint: Blueprint, layer: int) -> CompressedCache:
        """Build one layer's compressed cache. It is small, so it is never streamed."""
        layout = cast(AttentionSpec, blueprint.architecture.mixers[layer]).cache_layout
        assert layout is not None
        with torch.device("meta"):
            cache = CompressedCache(layout, blueprint.architecture.hidden_size)
        home = f"{mixer_name(layer)}.cache"
        assign(cache, {key: self._parameter(blueprint, home, key) for key, _ in cache.named_parameters()})
        return cache

    def fill(self, module: nn.Module, blueprint: Blueprint, name: str) -> nn.Module:
        """Give an empty module the frozen weights of the blueprint's module `name`."""
        fetch = partial(self._parameter, blueprint, name)
        if self.streamed:
            Streamed(module, fetch, self.dtype, self.device)
        else:
            assign(module, {key: fetch(key) for key, _ in module.named_parameters()})
        return module

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which float32 weights that are being trained compute in the loader's dtype."""
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def for_decoding(self) -> "Loader":
        """Return a loader that holds the weights in their stored dtype if it can. Decoding reads all for each token."""
        if not self.streamed:
            return self
        self.release()
        return Loader(self.base, decoding=True)

    def make_room(self, needed: int) -> None:
        """Stream from now on, if `needed` bytes do not fit beside the weights."""
        if self.base_bytes + needed > _WEIGHT_SHARE * self.memory:
            self.streamed = True
            self.release()

    def keep_freed_memory(self) -> None:
        """Save a CPU's training steps from faulting their memory in again. Streaming has none to spare for that."""
        if self.device.type == "cpu" and not self.streamed:
            keep_freed_memory()

    def release(self) -> None:
        """Free the weights that no model holds. They are read again if they are wanted."""
        self._kept.clear()
        self._stock.release()
        gc.collect()
        release_freed_memory()

    def _parameter(self, blueprint: Blueprint, module: str, key: str) -> nn.Parameter:
        name = f"{module}.{key}"
        weight = blueprint.plan[EMBEDDING if name == HEAD and name not in blueprint.plan else name]
        dtype = dtype_of(name, self.dtype)
        parameter = self._loaded.get((weight, dtype))
        if parameter is None:
            parameter = self._loaded[weight, dtype] = nn.Parameter(read_tensor(weight, dtype, self.device), False)
            if weight in self._base_weights and not self.streamed:
                self._kept.append(parameter)
        return parameter


def load_model(
    source: ModelSource, *, dtype: torch.dtype | None = None, placement: str | Sequence[str] | None = None
) -> RegraftForCausalLM:
    """Load one model, ready to decode."""
    blueprint = as_blueprint(source)
    return Loader(blueprint, dtype, decoding=True).model(blueprint, placement)


def empty_model(blueprint: Blueprint, placement: str | Sequence[str] | None = None) -> RegraftForCausalLM:
    """Build the blueprint's model on the meta device, with its generation config."""
    with torch.device("meta"):
        model = RegraftForCausalLM(RegraftConfig.from_architecture(blueprint.architecture), placement)
    model.generation_config = _generation_config(blueprint)
    return model.eval().requires_grad_(False)


def _generation_config(blueprint: Blueprint) -> GenerationConfig:
    try:
        return GenerationConfig(**blueprint.generation_config)
    except (ValueError, TypeError) as error:
        raise UserError(f"The generation config of {blueprint.location} is not valid: {error}") from None


def read_tensor(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Read a weight a few rows at a time, so that it is never in memory twice."""
    # Made by torch, whose memory begins on a cache line. numpy's does not, which slows decoding by a tenth.
    tensor, start = torch.empty(weight.shape, dtype=dtype, device=device), 0
    for raw in weight.raw_blocks():
        tensor[start : start + len(raw)] = torch.from_numpy(raw).view(getattr(torch, weight.dtype))
        start += len(raw)
    return tensor


def dtype_of(name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that this parameter has in a model of `dtype`."""
    return torch.promote_types(dtype, torch.float32) if name.endswith(FP32_PARAMETERS) else dtype


class Streamed:
    """Makes `module` fetch each parameter by name when it is called, and drop them all when it returns."""

    def __init__(
        self, module: nn.Module, fetch: Callable[[str], nn.Parameter], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._module, self._fetch, self._users = module, fetch, 0
        # Stand-ins that take no memory, and that spoil any result which reads them by mistake.
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        self._absent = {key: nn.Parameter(nan.expand(each.shape), False) for key, each in module.named_parameters()}
        assign(module, self._absent)
        vars(module)["streamed"] = self
        module.register_forward_pre_hook(self.__enter__)
        module.register_forward_hook(self.__exit__, always_call=True)

    def __enter__(self, *_: object) -> None:
        self._users += 1
        if self._users == 1:
            assign(self._module, {key: self._fetch(key) for key in self._absent})

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            assign(self._module, self._absent)


@contextmanager
def resident(module: nn.Module) -> Iterator[None]:
    """Hold whatever is streamed within `module`, so that many calls read it once."""
    with ExitStack() as stack:
        for each in module.modules():
            if streamed := vars(each).get("streamed"):
                stack.enter_context(streamed)
        yield


def assign(module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        owner, _, key = name.rpartition(".")
        module.get_submodule(owner).register_parameter(key, parameter)
