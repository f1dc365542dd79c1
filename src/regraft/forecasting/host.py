"""The machine that serves a model: its rates, its weights' bytes, and the memory that vLLM leaves for the KV cache."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from regraft.errors import UserError
from regraft.forecasting.deployment import WEIGHT_BITS, Deployment
from regraft.perf.devices import GPUS, Device, is_cpu, serving_device
from regraft.perf.goal import Goal
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.vllm.pool_plan import splits_evenly

GIB = 2**30
MOST_GPUS = 16  # that a message suggests

# The shares of a data sheet's figures that good kernels reach.
OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 0.6, 0.8
USUAL_FLOPS_A_BYTE = 200  # the median of `GPUS`, for a device of which only the bandwidth is known
_PCIE_LINK = 32e9
_EVERY_EXPERT = 2**20  # a batch that picks them all

# What vLLM holds besides weights and cache. These are typical of the figures in its start-up logs.
_CONTEXT_AND_GRAPHS, _COLLECTIVES = 1.3 * GIB, 1.4 * GIB
_BYTES_A_LOGIT = 39  # at the sampler's peak
# vLLM keeps its peak of activations free, and this margin on top.
_MARGIN_SHARE, _LEAST_MARGIN = 0.75, GIB


class Rates(NamedTuple):
    """What one GPU reaches in a second."""

    flops: float
    bandwidth: float
    link: float


class Limits(NamedTuple):
    """vLLM's default --max-num-seqs and --max-num-batched-tokens, which depend on the device."""

    requests: int
    step_tokens: int


@dataclass(frozen=True)
class Host:
    """`gpus` like devices, which share each layer by tensor parallelism."""

    device: Device
    gpus: int
    on_cpu: bool
    rates: Rates
    itemsize: int
    """Of activations, and of an unquantised KV cache."""
    weight_bits: float
    """The mean in the layers. The embeddings, the head and any vision tower are never quantised."""
    multiplies_in_8_bits: bool
    stated_kv_memory: int | None

    @classmethod
    def of(cls, goal: Goal, deployment: Deployment, teacher: Blueprint) -> Self:
        device, on_cpu = serving_device(goal, teacher, remember=False), is_cpu(goal)
        if on_cpu and deployment.gpus > 1:
            raise UserError("This machine has no GPU, so --gpus needs a --device, such as h100.")
        _check_split(teacher.architecture, deployment.gpus)
        stored = teacher.itemsize
        itemsize = stored if on_cpu else 2  # vLLM narrows float32 as it loads
        in_layers = _layer_parameters(teacher.architecture)
        others = teacher.architecture.parameters - in_layers
        bits = min(8 * (teacher.nbytes - stored * others) / in_layers, 8 * itemsize)
        nominal_bits = teacher.architecture.weight_bits or bits
        if deployment.weights is not None:
            bits = nominal_bits = WEIGHT_BITS[deployment.weights]
        in_8_bits = round(nominal_bits, 1) == 8 and device.gpu is not None and device.gpu.has_fp8
        return cls(device, deployment.gpus, on_cpu, _rates(device), itemsize, bits, in_8_bits, deployment.kv_memory)

    @property
    def limits(self) -> Limits:
        if self.on_cpu:
            return Limits(128, 2048)
        if self.device.memory < 70 * GIB or self.device.gpu == GPUS["a100"]:
            return Limits(256, 2048)
        return Limits(1024, 8192 if self.device.memory < 160 * GIB else 16384)

    def weight_bytes(self, model: Architecture) -> float:
        """Return the bytes of the weights, over all GPUs."""
        in_layers = _layer_parameters(model)
        return in_layers * self.weight_bits / 8 + (model.parameters - in_layers) * self.itemsize

    def own_bytes(self, model: Architecture) -> float:
        """Estimate what vLLM keeps from the KV cache on each GPU, besides the weights."""
        in_sampler = _BYTES_A_LOGIT * self.limits.requests * model.vocab_size
        # A token's activations in a layer are about as wide as all of that layer's projections.
        width = model.active_parameters / len(model.mixers) / model.hidden_size
        peak = max(in_sampler, self.limits.step_tokens * width * self.itemsize / self.gpus)
        resident = _CONTEXT_AND_GRAPHS + (_COLLECTIVES if self.gpus > 1 else 0)
        return resident + peak + max(_MARGIN_SHARE * peak, _LEAST_MARGIN)

    def kv_memory(self, model: Architecture) -> float:
        """Return the bytes of KV cache on each GPU. They are 0 if the model does not fit."""
        left = self.device.memory - self.weight_bytes(model) / self.gpus
        if self.stated_kv_memory is None:
            return max(left - self.own_bytes(model), 0)
        return self.stated_kv_memory if left > 0 else 0


def in_gibibytes(size: float) -> str:
    """Format a GPU's memory in the unit of vLLM's log."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB or not size else f"{size / GIB:.2g} GiB"


def peak_flops(device: Device) -> float:
    """Return the FLOPS of a device that was stated."""
    return device.gpu.teraflops * 1e12 if device.gpu else USUAL_FLOPS_A_BYTE * (device.bandwidth or 0)


def can_split(model: Architecture, gpus: int) -> bool:
    return all(splits_evenly(spec, gpus) for spec in model.attentions)


def _check_split(model: Architecture, gpus: int) -> None:
    if not can_split(model, gpus):
        spec, counts = model.attentions[0], [str(count) for count in range(1, MOST_GPUS + 1) if can_split(model, count)]
        raise UserError(
            f"{spec.heads} heads with {spec.head_groups} KV heads cannot be split among {gpus} GPUs. "
            f"--gpus may be {' or '.join(counts)}."
        )


def _layer_parameters(model: Architecture) -> float:
    return model.weights_read(_EVERY_EXPERT) - model.vocab_size * model.hidden_size


def _rates(device: Device) -> Rates:
    if device.bandwidth is None:
        from regraft.model.device import compute_dtype, default_device  # which import torch
        from regraft.perf.machine import matmul_flops, memory_bandwidth

        # Weight costs are relative to the KV cache's, and one row's weights are read at the memory's own speed.
        cache_bandwidth = memory_bandwidth() * device.weight_cost(1)
        return Rates(matmul_flops(compute_dtype(default_device())), cache_bandwidth, _PCIE_LINK)
    link = device.gpu.link * 1e9 if device.gpu else _PCIE_LINK
    return Rates(OF_PEAK_FLOPS * peak_flops(device), _OF_PEAK_BANDWIDTH * device.bandwidth, _OF_PEAK_BANDWIDTH * link)
