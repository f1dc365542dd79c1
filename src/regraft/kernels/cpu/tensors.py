"""Tensors as the compiled kernels take them."""

import torch
from torch import Tensor


def dense(tensor: Tensor) -> Tensor:
    """`tensor` as vector code reads it: float32, with a dense last axis. A slice of a wider tensor is not copied."""
    tensor = tensor.float()
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def empty(*shape: int) -> Tensor:
    """Room for a kernel's results, whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def no_starts(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:2], dtype=torch.bool)


def needs_gradient(*inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
