"""Two bfloat16 in each lane of a float32 vector, which some CPUs multiply twice as fast as one float32."""

from typing import Any

import torch
from llvmlite import ir

from regraft.kernels.cpu.simd import LANES, instruction, repeat
from regraft.kernels.cpu.tiles import FEATURES, add_dots_of_pairs, pick

# Intel's CPUs have the same instruction, at a quarter of the rate.
FAST_PAIRS = "+avx512bf16" in FEATURES and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@instruction
def paired(typing: Any, first: Any, second: Any) -> Any:
    """Both vectors, rounded to bfloat16 and packed into one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = ir.VectorType(ir.IntType(32), first.lanes)
        low, high = (builder.add(builder.bitcast(each, bits), bits(1 << 15)) for each in arguments)
        both = builder.or_(builder.lshr(low, bits(16)), builder.and_(high, bits(-1 << 16)))
        return builder.bitcast(both, arguments[0].type)

    return first(first, second), emit


@instruction
def add_pair_products(typing: Any, sums: Any, pair: Any, pairs: Any) -> Any:
    """`sums` plus the dot product of one `pair` with each of `pairs`. It may be reached only with `FAST_PAIRS`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        before, number, vector = arguments
        if "+avx512bf16" not in FEATURES:  # the compiled code is cached, so it may depend only on the CPU
            return before
        number, parts = repeat(builder, number, LANES), []
        for start in range(0, sums.lanes, LANES):
            old, new = (pick(builder, each, each, range(start, start + LANES)) for each in (before, vector))
            parts.append(add_dots_of_pairs(builder, old, number, new))
        while len(parts) > 1:
            parts = [pick(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return sums(sums, pair, pairs), emit
