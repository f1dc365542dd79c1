"""`regraft bench` on a random model of an 8B's shape, and a hybrid laid out as the default is. It reads no weights.

python -m benchmarks.gpu [--out build/gpu.json] [--config FOLDER] [--context T] [--any-device]
"""

import argparse
import json
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

import regraft
from regraft.perf.display import format_bench
from regraft.plan.weight import Weight, encode
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.outline import outline
from regraft.surgery.placement import per_layer

POOL = 1_000_003  # a prime, so that no two rows of a matrix begin at one place


@cache
def pool(dtype: str) -> np.ndarray:
    return encode(np.random.default_rng(0).normal(0, 0.02, POOL), dtype)


@dataclass(frozen=True)
class Pooled(Weight):
    """Runs of one pool of random numbers. Drawing eight billion would take most of the time allowed."""

    offset: int

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        width = int(np.prod(self.shape[1:]))
        return np.resize(np.roll(pool(self.dtype), -(self.offset + start * width)), (stop - start, *self.shape[1:]))

    def __str__(self) -> str:
        return "𝒩"


def random_model(config: Path) -> Blueprint:
    model = outline(config)
    plan = {name: Pooled(each.shape, each.dtype, zlib.crc32(name.encode())) for name, each in model.plan.items()}
    return replace(model, plan=plan)


def like_the_default(teacher: Blueprint) -> Blueprint:
    """A compressed cache of about an eighth of the bytes at 8,000 tokens, in which one KV head keeps most."""
    mixers = teacher.architecture.mixers
    heads = [{"kept": [128, 128, 96], "key_bits": 6, "value_bits": 4}]
    heads += [{"kept": [128, 64, 32], "key_bits": 4, "value_bits": 3}] * (mixers[0].head_groups - 1)
    return teacher.apply(per_layer([{"cache": {"heads": heads}}] * len(mixers)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[1] / "examples/llama-8b")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--any-device", action="store_true", help="Run without a GPU too, as with a small --config.")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.any_device):
        parser.error("torch finds no CUDA GPU.")
    teacher = random_model(options.config)
    figures = regraft.bench(like_the_default(teacher), teacher, contexts=[options.context])
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(figures, indent=2))
    print(format_bench(figures), f"Written to {options.out}", sep="\n")
