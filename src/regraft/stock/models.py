"""Stock models in memory. A checkpoint is loaded once, for its teacher and for every hybrid of it."""

from collections.abc import Mapping
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from regraft.checkpoint.sizes import format_size
from regraft.errors import UserError
from regraft.mixers.attention.compressed import CompressedCache
from regraft.model.device import device_memory
from regraft.stock.architecture import StockArchitecture
from regraft.stock.blueprint import StockBlueprint, StockFiles
from regraft.stock.head import Head
from regraft.stock.hooks import Hooked
from regraft.stock.loading import check_libraries, load_stock, read_config
from regraft.surgery.blueprint import Blueprint

_PACKED = {"cpu": ("awq", "gptq"), "cuda": ("awq", "gptq", "bitsandbytes", "fp8", "fbgemm_fp8", "mxfp4")}
_SMALLER_COPY = "Make the overlay on a GPTQ or AWQ copy of the model. It will fit these weights too."


class LoadedStock:
    """One loaded model. It runs on the caches of whichever of its decoders came last."""

    def __init__(self, model: PreTrainedModel, files: StockFiles) -> None:
        self.model, self.files = model, files
        self.head, self.hooked = Head.of(model), Hooked(model)
        self._caches: Mapping[int, CompressedCache] = {}

    def use(self, caches: Mapping[int, CompressedCache]) -> None:
        if caches != self._caches:
            self.hooked.routes, self._caches = self.hooked.compressing(caches), caches


class StockModels:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._loaded: WeakSet[LoadedStock] = WeakSet()
        self._kept: list[LoadedStock] = []

    def load(self, blueprint: StockBlueprint) -> LoadedStock:
        for loaded in self._loaded:
            if loaded.files.same_as(blueprint.files):
                return loaded
        check_loadable(blueprint, self._dtype, self._device)
        model = load_stock(blueprint.location, self._dtype, self._device)
        _check_finite(model, blueprint)
        self._kept.append(LoadedStock(model, blueprint.files))
        self._loaded.add(self._kept[-1])
        return self._kept[-1]

    def release(self) -> None:
        """Free the models that no decoder holds."""
        self._kept.clear()


def loaded_bytes(blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> int:
    """Return the memory that the weights take. transformers unpacks those that it has no kernels for."""
    architecture, packed = blueprint.architecture, _PACKED.get(device.type, _PACKED["cpu"])
    if isinstance(architecture, StockArchitecture) and architecture.quantisation in packed:
        return blueprint.nbytes
    return architecture.parameters * dtype.itemsize


def check_loadable(blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a stock model that this machine lacks the library or the memory for. No weights are read."""
    if not isinstance(blueprint, StockBlueprint):
        return
    check_libraries(read_config(blueprint.location), str(blueprint.location))
    needed, memory = loaded_bytes(blueprint, dtype, device), device_memory(device)
    if needed > memory:
        remedy = "Set REGRAFT_DTYPE=bfloat16, which halves them." if dtype == torch.float32 else _SMALLER_COPY
        raise UserError(
            f"{blueprint.location} runs in its own class, which holds its {format_size(needed)} of weights at once, "
            f"and this device has {format_size(memory)}. {remedy}"
        )


def _check_finite(model: PreTrainedModel, blueprint: StockBlueprint) -> None:
    for name, weight in model.named_parameters():
        is_plain = weight.is_floating_point() and weight.itemsize > 1 and weight.numel()
        if is_plain and not torch.stack(weight.aminmax()).isfinite().all():
            raise UserError(
                f"{blueprint.location}: tensor {name} has values that are not finite. "
                "The file is damaged, or the training that wrote it diverged."
            )
