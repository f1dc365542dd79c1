"""The float types of a checkpoint.

A plan moves tensors as raw arrays, in which bfloat16 is 16-bit integers. numpy's own bfloat16 comes from ml_dtypes,
whose import takes longer than planning a large model does, so it is loaded only when someone asks for values.
"""

import numpy as np

RAW_DTYPES: dict[str, np.dtype] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Finite `values` as a raw array of `dtype`, rounded to the nearest (or else the even) number that it has."""
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """A view of a raw array as the numbers that it holds."""
    if dtype != "bfloat16":
        return raw
    import ml_dtypes

    return raw.view(ml_dtypes.bfloat16)
