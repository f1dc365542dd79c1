"""Compiles the Triton scan to machine code for an H100, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from regraft.kernels.gpu import scan

TYPES = {"length": "i32", "starts": "*u1"} | dict.fromkeys(["x", "b", "c", "y", "d_x", "d_c", "d_y"], "*bf16")

for kernel, options in (scan._forward, {"TRAINING": True}), (scan._backward, {}):
    for size, warps in (16, 1), (64, 8):
        constants = {"GROUPS": 8, "SHARED": 2, "N": size, "BLOCK": size, "CHUNK": scan.CHUNK} | options
        signature = {name: "constexpr" if name in constants else TYPES.get(name, "*fp32") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
