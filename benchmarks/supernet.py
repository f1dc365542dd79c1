"""Held-out KL of a supernet's placements before training and after each stage.

python benchmarks/supernet.py [--model ID] [--data PATH]... [--tokens 24576] [--length 512]

Every layer holds the teacher's attention, a window, GDN and KDA. The placements are each mixer in every layer, and
two mixtures. Without --data the teacher generates its own. Rows are short so that two cores finish in minutes, and
the window is a sixteenth of a row so that it differs from the teacher.

Target: the KL falls for each placement that differs from the teacher. The exit status is 1 if it does not.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from regraft import distill
from regraft.surgery.blueprint import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", action="append", default=[])
    parser.add_argument("--tokens", type=int, default=24_576)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    teacher, started = open_model(options.model), time.perf_counter()
    layers = range(len(teacher.architecture.mixers))
    mixers = {
        "attention": {"type": "attention"},
        "window": {"type": "attention", "window_size": options.length // 16, "sink_tokens": 4},
        "gdn": {"type": "gdn"},
        "kda": {"type": "kda"},
    }
    placements = {
        "half_gdn": [["attention", "gdn"][layer % 2] for layer in layers],
        "all_in_turn": [list(mixers)[layer % 4] for layer in layers],
    }
    surgery = {"decoder": {"block": {"mixer": {"type": "stochastic", "mixers": mixers}}}, "placements": placements}
    rows = {"length": options.length, "batch_tokens": options.length}
    # Among other mixers a window learns to make up for them, so it also gets steps of its own.
    drawn = {"strategy": "full_layout", "named": {"window": 0.25}}
    config = {
        "stages": [  # they share --tokens in these proportions
            {"type": "fit", "tokens": 1, **rows},
            {"type": "align", "tokens": 1, "warmup": 0.2, "rate_scale": 0.2, **rows},
            {"type": "distill", "tokens": 2, "mixer_rate": 1e-4, "placements": drawn, **rows},
        ],
        "generated": {"share": 0},
        "held_out": {"tokens": 2 * options.length},
    }
    with tempfile.TemporaryDirectory() as scratch:
        student, out = teacher.apply(surgery), Path(scratch, "out")
        summary = distill(student, out, teacher=teacher, data=options.data, tokens=options.tokens, config=config)

    qualities = {"before": summary.before} | {stage.type: stage.held_out for stage in summary.stages}
    kl = {
        name: {when: round(quality.placements[name].kl, 4) for when, quality in qualities.items()}
        for name in summary.before.placements
    }
    improved = all(each["distill"] < each["before"] for name, each in kl.items() if name != "attention")
    figures = {"tokens": summary.trained_tokens, "seconds": round(time.perf_counter() - started), "kl": kl}
    print(json.dumps(figures | {"all_improved": improved}, indent=2))
    sys.exit(not improved)


if __name__ == "__main__":
    main()
