"""Gradients with respect to activations, through quantised linear layers whose kernels have none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear

Linear = Callable[[Tensor], Tensor]


def matrix_of(linear: Linear, inputs: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the matrix [inputs, outputs] and the bias of any linear layer, however it stores them."""
    with torch.no_grad():
        outputs = linear(torch.eye(inputs + 1, inputs, dtype=dtype, device=device)[None])[0]  # the last row is zeros
    return outputs[:-1] - outputs[-1], outputs[-1]


@contextmanager
def passing_gradients(model: nn.Module) -> Iterator[None]:
    """Inside the block, quantised layers compute as ever, and pass gradients back as their matrices would."""
    with ExitStack() as undo:
        for module in filter(_is_quantised, model.modules()):
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            module.forward = partial(_Through.apply, module.forward)
        yield


def _is_quantised(module: Any) -> bool:
    """compressed-tensors keeps torch's class and a float weight, and rounds the inputs in a forward of its own."""
    if type(module) is nn.Linear:
        scheme = getattr(module, "quantization_scheme", None)
        return bool(scheme and (scheme.input_activations or scheme.output_activations))
    if isinstance(module, FP8Linear):
        return False  # it has a backward pass of its own
    is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
    held = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return is_linear and any(x.itemsize == 1 or not x.is_floating_point() for x in held)


class _Through(torch.autograd.Function):
    """The matrix is read again in each backward pass, so that only one is ever in memory."""

    @staticmethod
    def forward(context: Any, linear: Linear, x: Tensor) -> Tensor:
        context.matrix = partial(matrix_of, linear, x.shape[-1], x.dtype, x.device)
        return linear(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient @ context.matrix()[0].T.to(gradient.dtype)
