"""Decoding after long prompts in vLLM and llama.cpp: a teacher, the same with an 8-bit KV cache, and an export.

    tests_serving/install.sh vllm vllm-kernels llama-cpp
    python -m benchmarks.exports [--only CASE]... [--context T] [--json]

The models are those of tests_serving/models.py. The exit status is 1 if a target is missed.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from openai import OpenAI, Stream

from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.perf.bench import time_decoding
from regraft.perf.engines import Regraft
from tests_serving import models, servers

BATCHES, STEPS, REPEATS = (1, 8), 32, 3
THREADS, KV_BUDGET = torch.get_num_threads(), 2**32
# A case, what it is compared with, and the least ratio at each of BATCHES.
TARGETS = [
    ("vllm/stock", "vllm/teacher", (1, 1.8)),
    ("llama.cpp/stock", "llama.cpp/teacher", (1, 1.8)),
    ("regraft/stock", "llama.cpp/stock", (1, 1)),
]


class Timing(NamedTuple):
    rates: dict[int, list[float]]
    """By batch: the tokens a second of each repeat."""
    requests: int | None = None
    """How many fit in KV_BUDGET, by the runtime's own count."""


@torch.no_grad()
def regraft(folder: Path, context: int) -> Timing:
    engines = {"model": Regraft(load_model(folder, dtype=torch.bfloat16))}
    seconds = {batch: time_decoding(engines, batch, context)["model"]["step_seconds"] for batch in BATCHES}
    return Timing({batch: [batch / seconds[batch][each] for each in ("max", "median", "min")] for batch in BATCHES})


def llama_cpp(folder: Path, context: int, scratch: Path, cache_type: str = "f16") -> Timing:
    """One prompt is read, and every sequence gets its own copy of that KV cache."""
    file = export(folder, scratch / "model.gguf", "gguf", dtype="bfloat16", overwrite=True).path
    settings = {
        "--model": file,
        "--threads": THREADS,
        "--ctx-size": max(BATCHES) * (context + 2 * STEPS),
        "--cache-type-k": cache_type,
        "--cache-type-v": cache_type,
        "-npp": context,
        "-ntg": STEPS,
        "-npl": ",".join(map(str, BATCHES * REPEATS)),
        "--output-format": "jsonl",
    }
    command = [servers.program("llama-cpp", "llama-batched-bench"), "-pps"]
    command += [str(word) for pair in settings.items() for word in pair]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    runs = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return Timing({batch: [run["speed_tg"] for run in runs if run["pl"] == batch] for batch in BATCHES})


def vllm(folder: Path, context: int, dtype: str, *flags: str) -> Timing:
    """Through its OpenAI server, without compilation. After the first time, most of each prompt is cached."""
    words = json.loads((folder / "config.json").read_text())["vocab_size"]
    prompts = np.random.default_rng(0).integers(words, size=(max(BATCHES), context)).tolist()
    settings = {"context": context + 4 * STEPS, "cache_bytes": KV_BUDGET, "threads": THREADS}
    with servers.vllm(folder, "--dtype", dtype, *flags, **settings) as client:
        _arrivals(client, prompts, 4)
        rates = {batch: [_throughput(client, prompts[:batch]) for _ in range(REPEATS)] for batch in BATCHES}
        metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    return Timing(rates, int(float(re.search(r'kv_cache_max_concurrency="(.+?)"', metrics)[1])))


def _arrivals(client: OpenAI, prompts: list[list[int]], length: int) -> list[tuple[float, int, int]]:
    """When, for which prompt, and how many tokens came."""
    body = {"model": servers.MODEL, "prompt": prompts, "max_tokens": length, "temperature": 0, "stream": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    chunks = client.post("/completions", body=body, cast_to=object, stream=True, stream_cls=Stream[object])
    return [(time.perf_counter(), c["index"], len(c["token_ids"])) for chunk in chunks for c in chunk["choices"]]


def _throughput(client: OpenAI, prompts: list[list[int]]) -> float:
    """Counted while every request is decoding."""
    events = _arrivals(client, prompts, 2 * STEPS)
    times = [[when for when, index, _ in events if index == prompt] for prompt in range(len(prompts))]
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    return sum(count for when, _, count in events if start < when <= end) / (end - start)


def cases(scratch: Path, context: int, dtype: str) -> dict[str, Callable[[], Timing]]:
    teacher, stock = cache(models.teacher), cache(partial(models.stock_hybrid, scratch))
    return {
        "vllm/teacher": lambda: vllm(teacher(), context, dtype),
        "vllm/teacher-kv8": lambda: vllm(teacher(), context, dtype, "--kv-cache-dtype", "fp8"),
        "vllm/stock": lambda: vllm(Path(export(stock(), scratch / "export", "transformers").path), context, dtype),
        "llama.cpp/teacher": lambda: llama_cpp(teacher(), context, scratch),
        "llama.cpp/teacher-kv8": lambda: llama_cpp(teacher(), context, scratch, "q8_0"),
        "llama.cpp/stock": lambda: llama_cpp(stock(), context, scratch),
        "regraft/stock": lambda: regraft(stock(), context),
    }


def compare(timings: dict[str, Timing]) -> list[dict]:
    return [
        {
            "case": case,
            "against": other,
            "batch": batch,
            "ratio": statistics.median(timings[case].rates[batch]) / statistics.median(timings[other].rates[batch]),
            "target": target,
        }
        for case, other, targets in TARGETS
        if {case, other} <= timings.keys()
        for batch, target in zip(BATCHES, targets, strict=True)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=list(cases(Path(), 0, "")), help="Run just these cases.")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="vLLM's.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = cases(Path(scratch), options.context, options.dtype)
        timings = {}
        for name in options.only or chosen:
            try:
                timings[name] = chosen[name]()
                print(f"{name}: {timings[name]}", file=sys.stderr)  # the whole run takes most of an hour
            except RuntimeError:
                if not name.endswith("kv8"):
                    raise
                print(f"{name} is left out, since its server did not start. Its log is above.", file=sys.stderr)

    ratios = compare(timings)
    if options.json:
        found = {name: each._asdict() for name, each in timings.items()}
        print(json.dumps({"threads": THREADS, "cases": found, "ratios": ratios}, indent=2))
    else:
        print(f"Median (least–most) tokens a second, after {options.context:,} tokens, on {THREADS} threads")
        for name, (rates, requests) in timings.items():
            spans = [f"{n} at once {statistics.median(r):.1f} ({min(r):.1f}–{max(r):.1f})" for n, r in rates.items()]
            spans += [f"{requests} requests in {KV_BUDGET >> 30} GiB"] if requests else []
            print(f"{name:<22}", *spans, sep="   ")
        for each in ratios:
            print("{case} over {against}, {batch} at once: {ratio:.2f}×. The target is {target}×.".format(**each))
    return any(each["ratio"] < each["target"] for each in ratios)


if __name__ == "__main__":
    sys.exit(main())
