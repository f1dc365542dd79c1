"""Time a stock class's decode step on its own KV cache and on an overlay's, in one process.

    python -m benchmarks.attached TEACHER OVERLAY [--batch 8] [--tokens 8000]

Both caches are filled with random keys and values, since a step's time does not depend on what they hold.
"""

import argparse
import statistics
import time

import torch

import regraft
from regraft.checkpoint.reader import locate
from regraft.mixers.span import Span
from regraft.stock.cache import CompressedLayer, cache_bytes
from regraft.stock.hooks import new_cache
from regraft.stock.loading import load_stock
from regraft.stock.survey import survey

WARM_UP, STEPS = 2, 7


def filled_cache(model, batch, tokens):
    cache = new_cache(model)
    for layer, held in zip(survey(model.config).layers, cache.layers, strict=True):
        if layer.kind not in ("full", "window"):
            raise SystemExit(f"This benchmark cannot fill a layer of the kind '{layer.kind}'.")
        k, v = torch.randn(2, 1, layer.kv_heads, tokens, layer.head_size, dtype=model.dtype, device=model.device)
        if isinstance(held, CompressedLayer):
            held.compressor.to(k.device).store(k, v, k[..., 0].float(), Span.plain(1, tokens, k.device), held.state)
            held.real = k.new_ones(1, tokens, dtype=torch.bool)
        else:
            held.update(k, v)
    cache.batch_repeat_interleave(batch)
    return cache


def measure(name, model, batch, tokens):
    cache, token, seconds = filled_cache(model, batch, tokens), torch.ones(batch, 1).long().to(model.device), []
    size = cache_bytes(cache)
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        token = model(token, cache=cache).logits.argmax(-1)
        token.tolist()  # which waits for a GPU
        seconds.append(time.perf_counter() - start)
    step = statistics.median(seconds[WARM_UP:])
    print(f"{name}: {1000 * step:.0f} ms a step, {size / 1e6:,.0f} MB of cache")
    return step


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("overlay")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8000)
    given = parser.parse_args()
    model = load_stock(locate(given.teacher), torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    stock = measure("Its own cache", model, given.batch, given.tokens)
    attached = measure("The overlay", regraft.attach(model, given.overlay), given.batch, given.tokens)
    print(f"{stock / attached:.1f} times as fast")


if __name__ == "__main__":
    main()
