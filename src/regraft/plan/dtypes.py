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


def is_finite(raw: np.ndarray, dtype: str) -> bool:
    """Whether a raw array has no infinity or NaN. It makes two passes over the bits, and no copy."""
    infinity = encode(np.array([np.inf, -np.inf]), dtype)
    # As signed integers, +inf and the positive NaNs are the largest. As unsigned ones, -inf and the negative NaNs are.
    signed, unsigned = f"i{raw.itemsize}", f"u{raw.itemsize}"
    below_positive = raw.view(signed).max(initial=0) < infinity.view(signed)[0]
    below_negative = raw.view(unsigned).max(initial=0) < infinity.view(unsigned)[1]
    return bool(below_positive and below_negative)


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """A view of a raw array as the numbers that it holds."""
    if dtype != "bfloat16":
        return raw
    import ml_dtypes

    return raw.view(ml_dtypes.bfloat16)
