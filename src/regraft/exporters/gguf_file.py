"""A stock config and its tensors as a GGUF file, and those tensors read back out of one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage

from regraft.checkpoint.writer import check_space
from regraft.exporters.configs import GRANITE_HYBRID, GRANITE_SWA, QWEN3_5
from regraft.exporters.gguf_metadata import add_sampling, add_sizes, add_tokenizer
from regraft.exporters.stock_weights import is_centred_norm
from regraft.mixers.attention.rotary import PlainRotary, Rotary
from regraft.plan.weight import Shape, Weight, take
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import progress

# By stock class: llama.cpp's name for it, and the architecture whose tensor names it has.
_ARCHITECTURES = {
    "llama": ("llama", gguf.MODEL_ARCH.LLAMA),
    GRANITE_SWA: (GRANITE_SWA, gguf.MODEL_ARCH.LLAMA),
    GRANITE_HYBRID: ("granitehybrid", gguf.MODEL_ARCH.GRANITE_HYBRID),
    "qwen3": ("qwen3", gguf.MODEL_ARCH.QWEN3),
    QWEN3_5: ("qwen35", gguf.MODEL_ARCH.QWEN35),
}
_LLAMAS = ("llama", GRANITE_SWA, GRANITE_HYBRID)
_STORAGE = {"float32": Storage.F32, "bfloat16": Storage.BF16, "float16": Storage.F16, "q8_0": Storage.Q8_0}
_FILE_TYPES = {"float32": "ALL_F32", "bfloat16": "MOSTLY_BF16", "float16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
# These stay in float32: they are small, and their errors compound along the sequence.
_RECURRENCE = ("conv1d.weight", "in_proj_a.weight", "in_proj_b.weight")


@dataclass(frozen=True)
class _Tensor:
    """How llama.cpp keeps one stock tensor."""

    name: str
    shape: Shape
    storage: Storage
    order: np.ndarray | None
    """For each of llama.cpp's indices along `axis`, the stock one that it holds."""
    axis: int
    centred: bool
    """Whether the stock class stores it less one, which llama.cpp does not."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32).reshape(self.shape)
        if self.order is not None:
            values = values.take(self.order, self.axis)
        values = -np.exp(values) if self.name.endswith("ssm_a") else values + np.float32(self.centred)
        return gguf.quantize(values, self.storage)

    def decode(self, data: np.ndarray) -> np.ndarray:
        values = gguf.dequantize(data, self.storage)
        values = np.log(-values) if self.name.endswith("ssm_a") else values - np.float32(self.centred)
        return values if self.order is None else values.take(np.argsort(self.order), self.axis)

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.storage))


class GgufModel:
    """A stock model in llama.cpp's terms. `dtype` is for the large matrices, and None keeps their own."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Weight], rotary: Rotary, dtype: str | None):
        weights = {own: part for name, weight in weights.items() for own, part in _parts(name, weight).items()}
        self._config, self._weights, self._dtype = config, weights, dtype
        self.model_type, named_like = _ARCHITECTURES[config["model_type"]]
        names = gguf.get_tensor_name_map(named_like, config["num_hidden_layers"])
        # The Qwen classes have no output bias there. A model that needs one has been refused, so these are zeros.
        stored = (name for name in weights if config["model_type"] in _LLAMAS or not name.endswith("o_proj.bias"))
        self._tensors = {name: self._tensor(name, names) for name in stored}
        plain, scaled = (
            np.array(each.frequencies(config["head_dim"])) for each in (PlainRotary(theta=rotary.theta), rotary)
        )
        self._rope_divisors = None if np.array_equal(plain, scaled) else (plain / scaled).astype(np.float32)

    def write(self, path: Path, source: Blueprint) -> None:
        check_space(path.parent, sum(tensor.nbytes for tensor in self._tensors.values()))
        # `is_our_file` knows an export by the order of its first keys, up to the size of the MLP.
        writer = gguf.GGUFWriter(path, self.model_type)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[self._dtype or self._config["dtype"]]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_sizes(writer, self._config)
        add_tokenizer(writer, source)
        add_sampling(writer, source)
        for tensor in self._tensors.values():
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.storage)
        if (divisors := self._rope_divisors) is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with progress("Writing", len(self._tensors), "tensors") as bar:
                for name, tensor in self._tensors.items():
                    writer.write_tensor_data(tensor.encode(self._weights[name].read()))
                    bar.advance()
            if divisors is not None:
                writer.write_tensor_data(divisors)
        finally:
            writer.close()

    def reader(self, path: Path) -> Callable[[str], np.ndarray]:
        """Return a function that reads a tensor of the file by its stock name, in its stock form."""
        stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}

        def read(name: str) -> np.ndarray:
            if (parts := _part_names(name)) != [name]:
                return np.concatenate([*map(read, parts)])
            if (tensor := self._tensors.get(name)) is None:
                return np.zeros(self._weights[name].shape)
            return tensor.decode(stored[tensor.name]).reshape(self._weights[name].shape)

        return read

    def _tensor(self, name: str, names: gguf.TensorNameMap) -> _Tensor:
        shape = self._weights[name].shape
        theirs = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        if name.endswith(".sinks"):
            theirs = f"blk.{name.split('.')[2]}.attn_sinks.weight"
        assert theirs is not None, name
        return _Tensor(
            theirs,
            _shape(name, shape, self._config),
            self._storage(name),
            _order(name, shape, self._config),
            axis=1 if name.endswith("out_proj.weight") else 0,
            centred=is_centred_norm(name, self._config),
        )

    def _storage(self, name: str) -> Storage:
        weight = self._weights[name]
        if len(weight.shape) == 1 or name.endswith(_RECURRENCE):
            return Storage.F32
        storage = _STORAGE[self._dtype or weight.dtype]
        ragged = weight.shape[1] % gguf.GGML_QUANT_SIZES[storage][0]
        return Storage.BF16 if storage == Storage.Q8_0 and ragged else storage


def _part_names(name: str) -> list[str]:
    """The tensors that llama.cpp keeps for a stock one. It splits the MLP projections that Granite's hybrids fuse."""
    layer, _, own = name.partition(".shared_mlp.")
    parts = {"input_linear.weight": ("gate", "up"), "output_linear.weight": ("down",)}
    return [f"{layer}.mlp.{part}_proj.weight" for part in parts[own]] if own else [name]


def _parts(name: str, weight: Weight) -> dict[str, Weight]:
    names = _part_names(name)
    runs = np.split(np.arange(weight.shape[0]), len(names))
    return {own: take(weight, rows, 1) for own, rows in zip(names, runs, strict=True)}


def _shape(name: str, shape: Shape, config: Mapping[str, Any]) -> Shape:
    if name.endswith(("mamba.A_log", "mamba.D")):
        return shape[0], 1
    if name.endswith("mamba.norm.weight"):
        return config["mamba_n_groups"], shape[0] // config["mamba_n_groups"]
    return (shape[0], shape[2]) if len(shape) == 3 else shape


def _order(name: str, shape: Shape, config: Mapping[str, Any]) -> np.ndarray | None:
    """For each of llama.cpp's rows (or `out_proj`'s columns), the stock one that it holds."""
    if config["model_type"] in _LLAMAS and (".q_proj." in name or ".k_proj." in name):
        # Its Llama rotates neighbouring channels, not the two halves of a head.
        return np.arange(shape[0]).reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return None
    # Its value heads take the key heads in turn, not in runs. They come last in every tensor that has them.
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    length = shape[1] if name.endswith("out_proj.weight") else shape[0]
    first = length - min(length, heads * config["linear_value_head_dim"])
    return np.r_[:first, np.arange(first, length).reshape(keys, heads // keys, -1).swapaxes(0, 1).ravel()]
