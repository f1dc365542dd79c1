"""Makes the GPU kernels run on a CPU under Triton's interpreter."""

import functools
import os
import sys

import pytest
import torch

from regraft.kernels import gpu

# Triton reads this when it is first imported, so it has to be set from outside.
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
needs_triton = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(),
    reason="needs a GPU; `make test-gpu-paths` runs it under Triton's interpreter",
)
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU, and not the interpreter; `make test-gpu` runs it")


class Counter(int):
    """Compiled, a loop counter is a tensor, and fla casts it. Interpreted, it is a Python integer."""

    def to(self, dtype):
        return self


@functools.cache
def adjust_interpreter():
    """It gives a comparison the type of its operands, and then refuses it as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    combine = InterpreterBuilder.binary_op

    def keep_booleans(self, *arguments):
        result = combine(self, *arguments)
        return TensorHandle(result.data, int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = keep_booleans


def route_to_triton(monkeypatch):
    """Have the interpreter take the CPU's tensors where a GPU would run Triton."""
    if DEVICE == "cpu":
        adjust_interpreter()
        monkeypatch.setattr(gpu, "suits", lambda x: x.dtype != torch.float64)


def import_interpreted_kernels():
    from triton.runtime.autotuner import Autotuner

    # Choosing among configurations means timing them on a GPU.
    tune = Autotuner.__init__

    def keep_first(self, function, names, configs, *arguments, **options):
        tune(self, function, names, configs[:1], *arguments, **options)

    Autotuner.__init__ = keep_first
    adjust_interpreter()

    from regraft.kernels.gpu import library

    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops", "fla.modules")):
            module.range = lambda *bounds: map(Counter, range(*bounds))
    return library
