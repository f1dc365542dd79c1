"""Compiles our Triton kernels to machine code for an H100, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from regraft.kernels.gpu import attention, decoding, scan

INTEGERS = "length total page_stride row_stride head_stride page_size"


def build(kernel, constants, warps=4, **names_by_type):
    """An argument that is no number is a pointer: to fp32, unless it is listed under another type."""
    types = {name: f"*{kind.removeprefix('to_')}" for kind, names in names_by_type.items() for name in names.split()}
    types |= (
        dict.fromkeys(INTEGERS.split(), "i32")
        | {"scale": "fp32", "softcap": "fp32"}
        | dict.fromkeys(constants, "constexpr")
    )
    source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})


for kernel, options in (scan._forward, {"TRAINING": True}), (scan._backward, {}):
    for size, warps in (16, 1), (64, 8):
        constants = {"GROUPS": 8, "SHARED": 2, "N": size, "BLOCK": size, "CHUNK": scan.CHUNK} | options
        build(kernel, constants, warps, to_u1="starts", to_bf16="x b c y d_x d_c d_y")

for dtype, size, tile in ("bf16", 128, 64), ("fp32", 24, 16):
    sizes = {"SIZE": size, "WIDTH": triton.next_power_of_2(size)}
    heads = {f"to_{dtype}": "q k v keys values out d_out d_q d_k d_v"}
    for kernel in (attention._forward, attention._query_gradients, attention._key_gradients):
        build(kernel, sizes | {"SHARED": 4, "TILE": tile}, to_i32="first expiry met counts", **heads)
    pages = {"to_i64": "table firsts counts heads totals", **heads}
    build(decoding._attend_to_part, sizes | {"SHARED": 4, "ROWS": 16, "TILE": tile}, **pages)
    build(decoding._append, sizes, **pages)
