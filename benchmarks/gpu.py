"""A hybrid of an 8B's shape beside its teacher, on a GPU. The weights are random, and the layout is a real one.

    python -m benchmarks.gpu [--out build/gpu.json] [--config FOLDER] [--context T] [--batch B ...] [--any-device]

For each case, every SDPA backend and our own kernel are first timed alone, and the teacher then uses the fastest. Both
models decode in CUDA graphs, and the run fails if either does not.

Then each gets as many requests as fit in the teacher's KV cache of the largest batch. vLLM's 8-bit and 4-bit caches
are given a bound that they cannot beat: the teacher reading the same bytes, as fewer tokens that need no unpacking.
"""

import argparse
import json
import statistics
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from regraft.execution.weights import Loader
from regraft.kernels.attention import decode_attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.perf.bench import memory_needed, time_decoding, time_prefill
from regraft.perf.display import format_bench
from regraft.perf.engines import STEPS, Regraft
from regraft.perf.timing import race
from regraft.plan.cache_flags import FLAGS
from regraft.plan.weight import Weight, encode
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.outline import outline
from regraft.surgery.placement import per_layer
from regraft.terminal import format_table

# What the search chose for granite-4.0-350m at an eighth of its cache: each KV head's three counts and two bit widths.
GRANITE_LAYOUT = Path(__file__).with_name("granite_layout.json")
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
if not torch.cuda.is_available():  # on a GPU it is ten times slower than these, and takes tens of gigabytes
    BACKENDS.append(SDPBackend.MATH)
CALLS = 8  # in each timed run of one kernel, each on keys of its own so that the GPU's cache does not hold them
DECODE_ATTENTION = "regraft.mixers.attention.attend.decode_attention"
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


def with_a_real_layout(teacher: Blueprint) -> Blueprint:
    """Deal Granite's KV heads to the teacher's, in order, and from the first again when they run out."""
    rows = (head for layer in json.loads(GRANITE_LAYOUT.read_text()) for head in layer)
    heads = cycle({"kept": kept, "key_bits": keys, "value_bits": values} for *kept, keys, values in rows)
    caches = [{"cache": {"heads": list(islice(heads, mixer.head_groups))}} for mixer in teacher.architecture.mixers]
    return teacher.apply(per_layer(caches))


def sdpa(backend: SDPBackend, sharing: str, q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
    """Causal attention with no mask. Backends differ in which ways of `sharing` KV heads they take."""
    queries, causal = q, q.shape[2] > 1
    if sharing == "heads as queries":
        queries = q.reshape(*k.shape[:2], -1, q.shape[3])
    elif sharing == "repeated heads":
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(queries, k, v, is_causal=causal, enable_gqa=sharing == "enable_gqa")
    return out.reshape(q.shape)


def prefill_kernels() -> dict[str, Callable[..., Tensor]]:
    ways = "enable_gqa", "repeated heads"
    return {f"{backend.name}, {way}": partial(sdpa, backend, way) for backend in BACKENDS for way in ways}


def decode_kernels(context: int) -> dict[str, Callable[..., Tensor]]:
    """All rows are as long, so SDPA needs no mask, which is its best case."""

    def unmasked(backend: SDPBackend, way: str, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
        return sdpa(backend, way, q, k[:, :, :context], v[:, :, :context])

    ways = "enable_gqa", "heads as queries"
    kernels = {f"{backend.name}, {way}": partial(unmasked, backend, way) for backend in BACKENDS for way in ways}
    return {**kernels, "regraft": decode_attention}


def fastest(kernels: dict[str, Callable[..., Tensor]], calls: list[tuple[Tensor, ...]]) -> tuple[str, dict]:
    """Return the fastest kernel's name, and for each one its seconds a call or why it cannot run."""
    found: dict[str, float | str] = {}
    for name, kernel in kernels.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # torch lists the reasons of every backend
                run = graphed(lambda kernel=kernel: [kernel(*arguments) for arguments in calls], calls[0][0].is_cuda)
            found[name] = statistics.median(race({name: run}, rounds=5)[name]) / len(calls)
            print(f"  {name}: {1e6 * found[name]:,.0f} µs", flush=True)
        except RuntimeError as error:
            found[name] = str(error).splitlines()[0]
            print(f"  {name} cannot run: {found[name]}", flush=True)
    return min((name for name in found if isinstance(found[name], float)), key=found.__getitem__), found


def graphed(run: Callable[[], object], on_gpu: bool) -> Callable[[], object]:
    run()
    if not on_gpu:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):  # a failed capture leaves its stream
        run()
    return graph.replay


class Graphed(Regraft):
    def decode(self) -> None:
        super().decode()
        if self.model.device.type == "cuda" and not self.cache.step.captured:
            raise SystemExit("A model decodes without a CUDA graph, so the two cannot be compared.")


def random_heads(spec: AttentionSpec, like: Tensor, batch: int, queries: int, keys: int) -> tuple[Tensor, ...]:
    shapes = (spec.heads, queries), (spec.head_groups, keys), (spec.head_groups, keys)
    return tuple(like.new_empty(batch, *shape, spec.head_size).normal_() for shape in shapes)


def in_equal_memory(engines: dict[str, Graphed], spec: AttentionSpec, like: Tensor, largest: dict) -> list[dict]:
    """Time each contender alone, with the requests that fit in the teacher's cache of the `largest` decode case."""
    batch, context, whole = largest["batch"], largest["context"], spec.cache_bytes(largest["context"], like.itemsize)
    flags = {f"{flag.title}, at best": spec.flag_cache_bytes(flag, context, like.itemsize) / whole for flag in FLAGS}
    rows = []
    for name, share in ({"teacher": 1.0} | flags | {"hybrid": largest["cache_ratio"]}).items():
        requests = max(int(batch / share), 1)
        if name == "hybrid":
            timed = time_decoding({"model": engines["model"]}, requests, context)
        else:
            tokens = round(share * context)
            with patch(DECODE_ATTENTION, decode_kernels(tokens)[largest["teacher_attention"]]):
                timed = time_decoding({"model": engines["teacher"]}, requests, tokens)
        rows.append({"name": name, "cache_ratio": share, "requests": requests} | timed["model"])
    return rows


def format_equal_memory(rows: list[dict]) -> str:
    table = [["In equal memory", "cache", "requests", "step, ms", "tokens/s", "over the teacher"]]
    for row in rows:
        step, speed = 1000 * row["step_seconds"]["median"], row["tokens_per_second"]
        cells = f"{row['cache_ratio']:.0%}", f"{row['requests']:,}", f"{step:.1f}", f"{speed:,.0f}"
        table.append([row["name"], *cells, f"{speed / rows[0]['tokens_per_second']:.2f}×"])
    return format_table(table, right=range(1, 6))


@torch.no_grad()
def measure(teacher: Blueprint, batches: list[int], context: int) -> dict:
    blueprints = {"model": with_a_real_layout(teacher), "teacher": teacher}
    loader = Loader(teacher, torch.bfloat16, decoding=True)
    loader.streamed = False
    engines = {name: Graphed(loader.model(each)) for name, each in blueprints.items()}
    spec, like = teacher.architecture.mixers[0], torch.empty(0, dtype=torch.bfloat16, device=loader.device)

    decode, too_large = [], []
    for batch in batches:
        if memory_needed(list(blueprints.values()), batch, context + STEPS, like.dtype) > 0.9 * loader.memory:
            print(f"A batch of {batch} is not timed, since the two models' caches do not fit in this device.")
            too_large.append(batch)
            continue
        print(f"The teacher's attention, decoding {batch} × {context:,} tokens")
        kernels, counts = decode_kernels(context), torch.full([batch], context, device=like.device)
        name, found = fastest(kernels, [(*random_heads(spec, like, batch, 1, context), counts) for _ in range(CALLS)])
        with patch(DECODE_ATTENTION, kernels[name]):
            decode.append(time_decoding(engines, batch, context) | {"teacher_attention": name, "attention": found})
    if not decode:
        raise SystemExit("No batch fits. Lower --context.")

    print(f"The teacher's attention, on a prompt of {context:,} tokens")
    name, found = fastest(kernels := prefill_kernels(), [random_heads(spec, like, 1, context, context)])
    with patch("regraft.mixers.attention.attend.attention", kernels[name]):
        prefill = time_prefill(engines, context) | {"teacher_attention": name, "attention": found}
    return {
        "device": torch.cuda.get_device_name(like.device) if like.is_cuda else "cpu",
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        **{key: decode[-1][key] for key in ("dtype", "memory_bytes_per_second")},
        "decode": decode,
        "batches_not_timed": too_large,
        "prefill": [prefill],
        "equal_memory": in_equal_memory(engines, spec, like, max(decode, key=lambda case: case["batch"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[1] / "examples/llama-8b")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--any-device", action="store_true", help="Run without a GPU too, as with a small --config.")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.any_device):
        parser.error("torch finds no CUDA GPU.")
    figures = measure(random_model(options.config), options.batch, options.context)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(figures, indent=2))
    print(f"\n{format_bench(figures)}\n\n{format_equal_memory(figures['equal_memory'])}\n\nWritten to {options.out}")


if __name__ == "__main__":
    main()
