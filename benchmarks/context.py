"""With no full attention, decode time and cache are flat and prefill is linear, over a tenfold range of context.

    python benchmarks/context.py [MODEL] [--json]

The layers of MODEL, a teacher, become each of the mixers with a bounded cache in turn. They are untrained, since speed
does not depend on the weights' values. The exit status is 1 if the cache grows at all, or a time by more than 15%.
"""

import argparse
import json
import sys
from functools import partial
from itertools import cycle, islice

import torch

from regraft.execution.weights import load_model
from regraft.perf.engines import STEPS, Regraft
from regraft.perf.timing import race, summary
from regraft.selection.config import window
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer

BATCH, CONTEXTS = 8, [800, 2400, 8000]
# The shortest context fills the window.
MIXERS = [window(256), *({"type": kind} for kind in ("gdn", "kda", "mamba", "mamba2"))]
ALLOWED_GROWTH = {"step_seconds": 1.15, "cache_bytes": 1.0, "prefill_seconds_per_token": 1.15}


def measure(model: torch.nn.Module, contexts: list[int]) -> list[dict]:
    engines = {str(context): Regraft(model) for context in contexts}
    for context, engine in engines.items():
        engine.fill(BATCH, int(context))
        engine.decode()
    engine.prefill(1100)
    steps = race({name: engine.decode for name, engine in engines.items()}, rounds=15)
    prefills = race({name: partial(engine.prefill, int(name)) for name, engine in engines.items()}, rounds=3)
    return [
        {
            "context": int(name),
            "step_seconds": summary([time / STEPS for time in steps[name]]),
            "cache_bytes": summary([engine.cache_bytes]),
            "prefill_seconds_per_token": summary([time / int(name) for time in prefills[name]]),
        }
        for name, engine in engines.items()
    ]


def describe(row: dict) -> str:
    step, prefill = (
        "{:.3g} ({:.3g}–{:.3g})".format(*(row[figure][key] * 1e3 for key in ("median", "min", "max")))
        for figure in ("step_seconds", "prefill_seconds_per_token")
    )
    return f"| {row['context']:,} | {step} | {row['cache_bytes']['median'] / 1e6:.1f} | {prefill} |"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    teacher = open_model(options.model)
    bounded = teacher.apply(per_layer([*islice(cycle(MIXERS), teacher.architecture.decoder.num_blocks)]))
    model = load_model(bounded)
    rows = measure(model, CONTEXTS)
    growth = {figure: rows[-1][figure]["median"] / rows[0][figure]["median"] for figure in ALLOWED_GROWTH}
    if options.json:
        print(
            json.dumps(
                {"threads": torch.get_num_threads(), "dtype": str(model.dtype), "rows": rows, "growth": growth},
                indent=2,
            )
        )
    else:
        print(f"Median (least–most) on {torch.get_num_threads()} threads, in {model.dtype}\n")
        print(
            f"| Context | Step at batch {BATCH}, synthetic cache, ms | Cache, MB | Prefill, ms a token |",
            "|---" * 4 + "|",
            sep="\n",
        )
        print(
            *map(describe, rows), "| Last over first | {:.2f}× | {:.2f}× | {:.2f}× |".format(*growth.values()), sep="\n"
        )
    sys.exit(any(growth[figure] > allowed for figure, allowed in ALLOWED_GROWTH.items()))


if __name__ == "__main__":
    main()
