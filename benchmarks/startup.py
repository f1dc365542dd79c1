"""Seconds for the commands that read no weights: help, and a dry run on the shapes of a 48-layer 15B model.

python benchmarks/startup.py

Targets: help under 0.3 s, the dry run under 2 s. The exit status is 1 if one is missed.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from regraft.checkpoint.header import WEIGHTS_FILE, Entry, encode_header
from regraft.checkpoint.writer import write_json
from regraft.surgery.families import FAMILIES

SUPERNET = Path(__file__).parents[1] / "examples/surgery/supernet.yaml"
CONFIG = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 14336,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": None,
}


def write_hollow_model(folder: Path) -> int:
    """A checkpoint whose weights are a hole in a sparse file. Returns its number of parameters."""
    family = FAMILIES["mistral"]
    entries, end = {}, 0
    for name, shape in family.architecture(CONFIG, {}).shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        entries[family.layouts[0].theirs(name)] = Entry(shape, "bfloat16", start, end)
    folder.mkdir()
    write_json(folder / "config.json", CONFIG)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        file.truncate(file.write(encode_header(entries)) + end)
    return end // 2


def median_seconds(*arguments: object) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "regraft", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 3)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        source, out = Path(temporary, "source"), Path(temporary, "out")
        results = {
            "parameters": write_hollow_model(source),
            "help_seconds": median_seconds("--help"),
            "convert_help_seconds": median_seconds("convert", "--help"),
            "inspect_seconds": median_seconds("inspect", source),
            "dry_run_seconds": median_seconds("convert", source, out, "-s", SUPERNET, "--dry-run"),
        }
    met = {
        "help under 0.3 s": max(results["help_seconds"], results["convert_help_seconds"]) < 0.3,
        "the dry run under 2 s": results["dry_run_seconds"] < 2,
    }
    print(json.dumps(results | {"met": met}, indent=2))
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
