from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.plan.initialiser import Initialiser
from regraft.plan.ranges import format_ranges, parse_ranges
from regraft.plan.tree import format_tree
from regraft.plan.weight import BLOCK_BYTES, Source, concat, decode, encode, take


@dataclass(frozen=True)
class Counting(Source):
    def raw_rows(self, start, stop):
        return np.arange(np.prod(self.shape), dtype=self.dtype).reshape(self.shape)[start:stop]


def source(name, shape=(8, 6)):
    return Counting(shape, "float32", name)


def uniform(shape, seed=0, prefix="", dtype="float32"):
    return Initialiser({"w": shape}, prefix, dtype, seed).uniform("w")


@st.composite
def expressions(draw, depth=3):
    """An expression of width 6, and the array that numpy makes by the same steps."""
    kind = draw(st.sampled_from(["source", "drawn", "concat", "rows", "columns"] if depth else ["source", "drawn"]))
    if kind in ("source", "drawn"):
        weight = source("w") if kind == "source" else uniform((5, 6))
        return weight, weight.read()
    weight, array = draw(expressions(depth - 1))
    if kind == "concat":
        other, other_array = draw(expressions(depth - 1))
        return concat(weight, other), np.concatenate([array, other_array])
    axis = int(kind == "columns")
    indices = draw(st.lists(st.integers(0, array.shape[axis] - 1), min_size=6, max_size=6 if axis else 12))
    return take(weight, np.array(indices), 2, axis), array.take(indices, axis)


@given(expressions(), st.data())
def test_any_range_of_rows_is_that_of_the_whole(case, data):
    weight, array = case
    start = data.draw(st.integers(0, len(array) - 1))
    stop = data.draw(st.integers(start + 1, len(array)))
    assert weight.shape == array.shape
    np.testing.assert_array_equal(weight.rows(start, stop), array[start:stop])


def test_blocks_are_small_and_make_up_the_tensor():
    weight = uniform((700, 1000), dtype="bfloat16")
    blocks = list(weight.raw_blocks())
    assert len(blocks) > 1
    assert max(block.nbytes for block in blocks) <= BLOCK_BYTES
    assert np.concatenate(blocks).tobytes() == weight.read().tobytes()


def test_draws_fill_their_range_and_follow_seed_and_name():
    values = uniform((200, 16)).read()
    assert -0.25 <= values.min() < -0.249 and 0.249 < values.max() <= 0.25
    assert values.std() == pytest.approx(0.25 / 3**0.5, rel=0.03)
    assert np.array_equal(values, uniform((200, 16)).read())
    assert not np.array_equal(values, uniform((200, 16), seed=1).read())
    assert not np.array_equal(values, uniform((200, 16), prefix="other.").read())


def test_bfloat16_is_rounded_as_ml_dtypes_rounds_it():
    ties = 1 + np.arange(8) / 256
    values = np.concatenate([np.random.default_rng(0).normal(size=1000), ties, -ties, [0, 1e-40]]).astype(np.float32)
    np.testing.assert_array_equal(decode(encode(values, "bfloat16"), "bfloat16"), values.astype(ml_dtypes.bfloat16))


def test_parts_of_another_dtype_are_cast():
    half = uniform((2, 6), dtype="bfloat16")
    np.testing.assert_array_equal(concat(half, source("w")).read()[2:].astype("float32"), source("w").read())
    np.testing.assert_array_equal(concat(source("w"), half).read()[8:], half.read().astype("float32"))


@given(st.sets(st.integers(0, 20), min_size=1))
def test_ranges_read_back(layers):
    assert parse_ranges(format_ranges(layers), 21) == sorted(layers)


def test_the_tree_folds_layers_and_siblings_and_tells_copies_from_built_tensors():
    plan = {}
    for layer in range(5):
        q, k = (source(f"layers.{layer}.attn.{name}_proj.weight") for name in "qk")
        if layer == 3:
            fused = concat(
                take(q, np.array([0, 1, 4, 5]), 2), take(k, np.arange(8).reshape(4, 2).repeat(2, 0).ravel(), 2)
            )
            plan |= {"blocks.3.fused.weight": fused, "blocks.3.out": source("layers.0.out")}
        else:
            for mixer in ("full", "window"):
                plan |= {f"blocks.{layer}.{mixer}.q_proj.weight": q, f"blocks.{layer}.{mixer}.k_proj.weight": k}
    assert format_tree(plan).splitlines() == [
        "blocks/",
        "├── [0..2, 4]/[full, window]/[q,k]_proj/weight ← …attn.[q,k]_proj.weight",
        "└── 3/",
        "    ├── fused/weight = [Q[heads 0,2]; K×2]",
        "    └── out ← layers.0.out",
    ]
