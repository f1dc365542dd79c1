"""Tensors as the compiled kernels take them."""

import torch
from torch import Tensor


def dense(tensor: Tensor) -> Tensor:
    """`tensor` in float32, with a dense last axis. A slice of a wider tensor is not copied."""
    return readable(tensor.float())


def readable(tensor: Tensor) -> Tensor:
    """As `dense`, for a kernel that only `read`s it. That widens bfloat16 as it goes, with no pass of its own."""
    tensor = tensor.to(_stored_dtype(tensor))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def writable(like: Tensor) -> Tensor:
    """Room for results that a kernel only `write`s, in the shape and as near as it can be in the dtype of `like`."""
    return torch.empty(like.shape, dtype=_stored_dtype(like), device="cpu")


def _stored_dtype(tensor: Tensor) -> torch.dtype:
    return torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32


def empty(*shape: int) -> Tensor:
    """Room for a kernel's results, whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def no_starts(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:2], dtype=torch.bool)


def needs_gradient(*inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
