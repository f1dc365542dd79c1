"""Long bf16 products, on the CPUs that multiply fp32 faster."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regraft.model.device import faster_cpu_dtype

_FEWEST_TOKENS = 96  # with fewer, widening the weights takes longer than it saves


def fastest_products(hidden: Tensor) -> AbstractContextManager[Any]:
    """A context for running layers on `hidden` [B, T, D]. bf16 products sum in fp32, so widening changes only speed."""
    narrow = hidden.is_cpu and hidden.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")
    long = hidden.shape[0] * hidden.shape[1] >= _FEWEST_TOKENS
    if narrow and long and not torch.is_grad_enabled() and faster_cpu_dtype() == torch.float32:
        return _Widened()
    return nullcontext()


class _Widened(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not types and not kwargs:
            wide: Any = (each if each is None else each.float() for each in args)
            return function(*wide).to(args[0].dtype)
        return function(*args, **kwargs or {})
