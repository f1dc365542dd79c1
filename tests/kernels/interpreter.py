"""Makes the GPU kernels run on a CPU under Triton's interpreter."""

import functools
import sys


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
