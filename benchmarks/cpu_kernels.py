"""The CPU kernels against transformers' PyTorch fallbacks, in float32 at 2 × 1,024 tokens and 9 heads of 64.

    python benchmarks/cpu_kernels.py [--json]

The two take turns on the same inputs, and must agree. Then attention on a written-once cache is timed against that
on a full KV cache, for a decode step and for prompts, with the shape and the layout of granite-4.0-350m at an eighth of
its cache. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from pathlib import Path

import torch
from torch import Tensor
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import mamba2_chunk_scan
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5RMSNormGated,
    causal_conv1d_fn,
    torch_chunk_gated_delta_rule,
)

from regraft import kernels
from regraft.kernels import step, streams
from regraft.kernels.attention import attention
from regraft.perf.timing import race, summary
from regraft.plan.cache_layout import CacheLayout, HeadLayout

BATCH, TOKENS, HEADS, SIZE = 2, 1024, 9, 64
WIDTH = HEADS * SIZE
# The backward pass of transformers' scan is quadratic in the tokens, and too slow to repeat at full length.
# A shorter length favours it.
SCAN_BACKWARD_TOKENS = 128

DECODE_BATCH, DECODE_TOKENS, PROMPTS = 8, 8000, (512, 1500, 8000)
QUERY_HEADS, GROUPS, HIDDEN = 16, 4, 1024
LAYOUTS = [
    CacheLayout(SIZE, tuple(HeadLayout(tuple(kept), keys, values) for *kept, keys, values in layer))
    for layer in json.loads(Path(__file__).with_name("granite_layout.json").read_text())
]
TRANSFORMS = streams.Transforms(*[torch.eye(SIZE).repeat(GROUPS, 1, 1)] * 4, torch.zeros(GROUPS, SIZE))
# The full cache of all layers would take 3.7 GB. That of a few is already far more than a CPU's own cache holds.
FULL_CACHES = 4


@dataclass
class Contest:
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    inputs: list[Tensor]


def delta_rule(fallback: Callable, *decay_axes: int) -> Contest:
    q, k, v = (torch.randn(BATCH, TOKENS, HEADS, SIZE) for _ in range(3))
    log_decay, beta = -0.1 * torch.rand(BATCH, TOKENS, HEADS, *decay_axes), torch.rand(BATCH, TOKENS, HEADS)
    return Contest(
        lambda *inputs: kernels.delta_rule(*inputs)[0],
        lambda *inputs: fallback(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)[0],
        [q, k, v, log_decay, beta],
    )


def linear_attention() -> Contest:
    x, b, c = (torch.randn(BATCH, TOKENS, HEADS, SIZE) for _ in range(3))
    return Contest(
        lambda x, step, rates, b, c: kernels.linear_attention(c, b, x * step[..., None], step * rates)[0],
        partial(mamba2_chunk_scan, chunk_size=64),
        [x, 0.1 * torch.rand(BATCH, TOKENS, HEADS), -torch.rand(HEADS), b, c],
    )


def scan(size: int, tokens: int) -> Contest:
    """transformers' scan has one b and one c for all channels. Ours is also charged for repeating c for each group."""

    def ours(x: Tensor, step: Tensor, rates: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return kernels.selective_scan(x, step, rates, b[:, :, None], c[:, :, None].repeat(1, 1, WIDTH // size, 1))[0]

    def theirs(x: Tensor, step: Tensor, rates: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return mamba_selective_scan(x.mT, step.mT, rates, b.mT, c.mT).mT

    x, step = torch.randn(BATCH, tokens, WIDTH), 0.1 * torch.rand(BATCH, tokens, WIDTH)
    b, c = (torch.randn(BATCH, tokens, size) for _ in range(2))
    return Contest(ours, theirs, [x, step, -4 * torch.rand(WIDTH, size), b, c])


def convolution() -> Contest:
    return Contest(
        kernels.causal_conv,
        lambda x, weight: causal_conv1d_fn(x.mT, weight, activation="silu").mT,
        [torch.randn(BATCH, TOKENS, 3 * WIDTH), torch.randn(3 * WIDTH, 4)],
    )


def norm() -> Contest:
    module = Qwen3_5RMSNormGated(SIZE, eps=1e-5)
    x, gate = (torch.randn(BATCH, TOKENS, HEADS, SIZE) for _ in range(2))
    return Contest(
        partial(kernels.gated_rms_norm, epsilon=1e-5), lambda x, z, _: module(x, z), [x, gate, module.weight]
    )


def contests() -> Iterator[tuple[str, bool, float | None, Contest]]:
    """Each row's name, whether it includes the backward pass, and its target."""
    for backward in False, True:
        tokens = SCAN_BACKWARD_TOKENS if backward else TOKENS
        yield "GDN", backward, 3 if backward else 5, delta_rule(torch_chunk_gated_delta_rule)
        yield "KDA", backward, 3 if backward else 50, delta_rule(chunk_kimi_delta_attention, SIZE)
        yield "Mamba-2", backward, None, linear_attention()
        yield "scan, state 16", backward, 3 if backward else 10, scan(16, tokens)
        yield "scan, state 64", backward, 3 if backward else 10, scan(64, tokens)
        yield "convolution", backward, None, convolution()
        yield "gated norm", backward, None, norm()


def measure(contest: Contest, backward: bool) -> dict:
    inputs = [tensor.requires_grad_(backward) for tensor in contest.inputs]

    def run(kernel: Callable[..., Tensor]) -> list[Tensor]:
        output = kernel(*inputs)
        return [output, *torch.autograd.grad(output, inputs, output.detach())] if backward else [output]

    runs = {"regraft": partial(run, contest.ours), "transformers": partial(run, contest.theirs)}
    # This is also the warm-up.
    for ours, theirs in zip(*(each() for each in runs.values()), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    seconds = {name: summary(times) for name, times in race(runs, rounds=3, seconds=2).items()}
    speedup = seconds["transformers"]["median"] / seconds["regraft"]["median"]
    return {"tokens": inputs[0].shape[1], "seconds": seconds, "speedup": speedup}


def decode_steps() -> dict[str, Callable[[], None]]:
    """All layers' attention for one token a row, on pages and on a full cache."""
    keys, values = torch.randn(2, DECODE_BATCH, GROUPS, DECODE_TOKENS, SIZE)
    full_caches = [(keys.clone(), values.clone()) for _ in range(FULL_CACHES)]
    widths = QUERY_HEADS * SIZE, GROUPS * SIZE, GROUPS * SIZE, HIDDEN
    q, k, v, hidden = (torch.randn(DECODE_BATCH, width) for width in widths)
    scorer = streams.Scorer(hidden, torch.randn(GROUPS, HIDDEN + 2))
    past, paged, full = torch.full((DECODE_BATCH,), DECODE_TOKENS - 1), step.Program(), step.Program()
    for layer, layout in enumerate(LAYOUTS):
        cache = streams.empty_cache(layout, DECODE_BATCH, DECODE_TOKENS, torch.float32)
        streams.update(keys, values, torch.randn(keys.shape[:3]), layout, TRANSFORMS, cache)
        paged.recycle()
        full.recycle()
        streams.record(paged, q, k, v, scorer, layout, TRANSFORMS, cache, past, DECODE_TOKENS)
        step.attend(full, q, k, v, *full_caches[layer % FULL_CACHES], past, sinks=0)
    return {"pages": paged.run, "full": full.run}


def measure_decoding() -> dict:
    seconds = {name: summary(times) for name, times in race(decode_steps(), rounds=5, seconds=2).items()}
    entries = DECODE_BATCH * sum(layout.entries(DECODE_TOKENS) for layout in LAYOUTS)
    return {"entries": entries, "seconds": seconds, "speedup": seconds["full"]["median"] / seconds["pages"]["median"]}


def describe_decoding(result: dict) -> str:
    pages, full = (1e3 * result["seconds"][name]["median"] for name in ("pages", "full"))
    return (
        f"Attention of one decode step, for {DECODE_BATCH} rows of {DECODE_TOKENS:,} tokens: {pages:.1f} ms on pages "
        f"of {result['entries']:,} entries, and {full:.1f} ms on a full cache ({result['speedup']:.1f}×)."
    )


def measure_prefill(tokens: int, dtype: torch.dtype) -> dict:
    """The layers take turns, one a run. Scoring, rounding and storing count, and the full cache's storing does not."""
    heads = torch.randn(1, tokens, QUERY_HEADS + 2 * GROUPS, SIZE, dtype=dtype).transpose(1, 2)
    qkv, layouts = heads.split([QUERY_HEADS, GROUPS, GROUPS], dim=1), cycle(LAYOUTS)
    scorer = streams.Scorer(torch.randn(1, tokens, HIDDEN, dtype=dtype), torch.randn(GROUPS, HIDDEN + 2))

    def on_pages() -> None:
        layout = next(layouts)
        streams.attend(*qkv, scorer, layout, TRANSFORMS, streams.empty_cache(layout, 1, tokens, dtype))

    runs = {"pages": on_pages, "full": partial(attention, *qkv)}
    race(runs, rounds=1)
    seconds = {name: sum(times) for name, times in race(runs, rounds=len(LAYOUTS)).items()}
    speedup = seconds["full"] / seconds["pages"]
    return {"tokens": tokens, "dtype": str(dtype).removeprefix("torch."), "seconds": seconds, "speedup": speedup}


def describe_prefill(result: dict) -> str:
    pages, full = (1e3 * result["seconds"][name] for name in ("pages", "full"))
    return (
        f"Attention of a prompt of {result['tokens']:,} tokens in {result['dtype']}: {pages:,.0f} ms on pages, "
        f"and {full:,.0f} ms on a full cache ({result['speedup']:.2f}×)."
    )


def describe(row: dict) -> str:
    times = (f"{1e3 * t['median']:.1f} ({1e3 * t['min']:.1f}–{1e3 * t['max']:.1f})" for t in row["seconds"].values())
    target = "" if row["target"] is None else f"≥ {row['target']}×{'' if row['met'] else ', missed'}"
    passes = "forward and backward" if row["backward"] else "forward"
    return f"| {row['kernel']} | {passes} | {row['tokens']} | {' | '.join(times)} | {row['speedup']:.1f}× | {target} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    torch.manual_seed(0)
    rows = []
    for name, backward, target, contest in contests():
        row = {"kernel": name, "backward": backward, "target": target} | measure(contest, backward)
        rows.append(row | {"met": target is None or row["speedup"] >= target})
    decoding = measure_decoding()
    prefill = [measure_prefill(*case) for case in product(PROMPTS, (torch.float32, torch.bfloat16))]
    if as_json:
        figures = {"threads": torch.get_num_threads(), "rows": rows, "decoding": decoding, "prefill": prefill}
        print(json.dumps(figures, indent=2))
    else:
        print(f"Median (least–most) milliseconds on {torch.get_num_threads()} threads\n")
        print("| Kernel | Pass | Tokens | regraft | transformers | Speed-up | Target |", "|---" * 7 + "|", sep="\n")
        print(*map(describe, rows), sep="\n")
        print(f"\n{describe_decoding(decoding)}", *map(describe_prefill, prefill), sep="\n")
    sys.exit(not all(row["met"] for row in rows))


if __name__ == "__main__":
    main()
