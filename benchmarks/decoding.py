"""A hybrid's decoding and prefill against its teacher's, in regraft and in stock transformers, all in one dtype.

    python benchmarks/decoding.py HYBRID [--teacher TEACHER] [--only decode|generate|prefill] [--json]

The dtype is the one that `regraft bench` uses. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
from functools import partial

import torch

from regraft.execution.opening import in_own_class
from regraft.execution.replies import encode_prompt
from regraft.execution.weights import Loader, load_model
from regraft.model.device import decoding_dtype, default_device
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.bench import time_decoding
from regraft.perf.engines import Engine, Regraft, Stock
from regraft.perf.timing import race, summary
from regraft.surgery.blueprint import open_model

BATCH, CONTEXT = 8, 8000
PROMPT, NEW_TOKENS = "Why is the sky blue?", 64


def decode(engines: dict[str, Engine], prompt: torch.Tensor) -> list[dict]:
    case = time_decoding(engines, BATCH, CONTEXT)
    ours, teacher, stock = (case[name]["step_seconds"] for name in ("model", "teacher", "transformers"))
    floor = {"median": ours["median"] / case["decode_over_floor"]}
    work = f"Decode step, batch {BATCH} at {CONTEXT:,} tokens, synthetic cache"
    return [
        row(work, "teacher in regraft", ours, teacher, case["decode_speedup"], at_least=2.1),
        row(work, "memory floor", ours, floor, case["decode_over_floor"], at_most=2.5),
        row(work, "teacher in transformers", ours, stock, case["decode_speedup_vs_transformers"]),
    ]


def generate(engines: dict[str, Engine], prompt: torch.Tensor) -> list[dict]:
    def reply(model: torch.nn.Module, tokens: int) -> None:
        whole = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, eos_token_id=None)
        assert whole.shape[1] == prompt.shape[1] + tokens

    work = f"generate(), {prompt.shape[1]} tokens in and {NEW_TOKENS} out"
    return against_stock(work, engines, lambda engine, size: reply(engine.model, size), 4, NEW_TOKENS, at_least=2)


def prefill(engines: dict[str, Engine], prompt: torch.Tensor) -> list[dict]:
    return against_stock(f"Prefill of {CONTEXT:,} tokens", engines, Engine.prefill, 1100, CONTEXT, at_least=1.5)


def against_stock(work: str, engines: dict[str, Engine], run, warm_up: int, size: int, at_least: float) -> list[dict]:
    names = "model", "transformers"
    for name in names:
        run(engines[name], warm_up)
    ours, stock = map(summary, race({name: partial(run, engines[name], size) for name in names}, rounds=3).values())
    return [row(work, "teacher in transformers", ours, stock, stock["median"] / ours["median"], at_least)]


def row(work: str, against: str, ours: dict, theirs: dict, ratio: float, at_least=None, at_most=None) -> dict:
    target = f"≥ {at_least}×" if at_least else f"≤ {at_most}×" if at_most else ""
    met = (at_least or 0) <= ratio <= (at_most or float("inf"))
    return {
        "work": work,
        "against": against,
        "hybrid": ours,
        "other": theirs,
        "ratio": ratio,
        "target": target,
        "met": met,
    }


def describe(result: dict) -> str:
    def time(seconds: dict) -> str:
        spread = f" ({seconds['min'] * 1e3:,.0f}–{seconds['max'] * 1e3:,.0f})" if "min" in seconds else ""
        return f"{seconds['median'] * 1e3:,.0f}{spread}"

    times = time(result["hybrid"]), time(result["other"])
    target = result["target"] + ("" if result["met"] else ", missed")
    return (
        f"| {' | '.join([result['work'], result['against'], *times, format(result['ratio'], '.2f') + '×', target])} |"
    )


@torch.no_grad()
def main() -> None:
    cases = {case.__name__: case for case in (decode, generate, prefill)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hybrid")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    hybrid, teacher = open_model(options.hybrid), open_model(options.teacher)
    dtype = decoding_dtype(hybrid.dtype, default_device())
    model = load_model(hybrid, dtype=dtype)
    engines = {
        "model": Regraft(model),
        "teacher": Regraft(load_model(teacher, dtype=dtype)),
        "transformers": Stock(Loader(teacher, dtype).decoder(in_own_class(teacher.location))),
    }
    prompt = torch.tensor([encode_prompt(load_tokenizer(teacher), PROMPT)], device=model.device)
    rows = [each for name in options.only or cases for each in cases[name](engines, prompt)]
    if options.json:
        print(json.dumps({"threads": torch.get_num_threads(), "dtype": str(dtype), "rows": rows}, indent=2))
    else:
        print(f"Median (least–most) milliseconds on {torch.get_num_threads()} threads, in {dtype}\n")
        print("| Work | Against | Hybrid | Other | Ratio | Target |", "|---" * 6 + "|", *map(describe, rows), sep="\n")
    sys.exit(not all(each["met"] for each in rows))


if __name__ == "__main__":
    main()
