"""Time and memory of `regraft convert` to Apriel 2's draft supernet, against copying the result.

python benchmarks/convert.py [--layers 12] [--repeats 3] [--scratch FOLDER]

Targets: at most 1.5 times the copy (both synced), at most 500 MB, and at most 10% more memory than for two layers.
The exit status is 1 if one is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DRAFT_SUPERNET = """
decoder:
  type: fixed
  block:
    mixer:
      type: stochastic
      main_mixer_name: attention
      mixers:
        attention: {type: attention}
        sliding_window: {type: attention, sliding_window: 4096}
        gated_delta_net: {type: gated_delta_net, conv_kernel_size: 4}
"""
# Run in a process of its own, since a child's peak memory starts from its parent's.
MAKE_SOURCE = """
import json, pathlib, sys
from regraft.checkpoint.writer import write_json, write_weights
from regraft.plan.initialiser import Initialiser
from regraft.surgery.families import FAMILIES

folder, config, llama = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]), FAMILIES["llama"]
shapes = {llama.layouts[0].theirs(name): shape for name, shape in llama.architecture(config, {}).shapes().items()}
folder.mkdir()
write_json(folder / "config.json", config)
write_weights(folder, Initialiser(shapes, "", "bfloat16", 0).defaults())
"""
LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def run_synced(*command: object) -> tuple[float, int]:
    """Seconds until the command's output is on disk, and its peak memory in bytes."""
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    os.sync()
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def measure(layers: int, repeats: int, scratch: Path | None) -> dict[str, object]:
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        source, out, copy, surgery = (Path(temporary, name) for name in ("source", "out", "copy", "supernet.yaml"))
        run_synced(sys.executable, "-c", MAKE_SOURCE, source, json.dumps(LLAMA | {"num_hidden_layers": layers}))
        surgery.write_text(DRAFT_SUPERNET)
        converts, copies, peaks = [], [], []
        for _ in range(repeats):
            seconds, peak = run_synced(sys.executable, "-m", "regraft", "convert", source, out, "-s", surgery)
            converts.append(round(seconds, 2))
            peaks.append(peak)
            copies.append(round(run_synced("cp", "-r", out, copy)[0], 2))
            result_bytes = size(out)
            shutil.rmtree(out)
            shutil.rmtree(copy)
        return {
            "layers": layers,
            "source_bytes": size(source),
            "result_bytes": result_bytes,
            "convert_seconds": converts,
            "copy_seconds": copies,
            "convert_over_copy": round(statistics.median(converts) / statistics.median(copies), 2),
            "peak_memory_bytes": max(peaks),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    options = parser.parse_args()
    whole = measure(options.layers, options.repeats, options.scratch)
    shallow = measure(2, 1, options.scratch)
    peak, shallow_peak = whole["peak_memory_bytes"], shallow["peak_memory_bytes"]
    met = {
        "at most 1.5 times the copy": whole["convert_over_copy"] <= 1.5,
        "at most 500 MB": peak <= 500e6,
        "no more memory for more layers": peak <= 1.1 * shallow_peak,
    }
    print(json.dumps(whole | {"peak_memory_bytes_with_2_layers": shallow_peak, "met": met}, indent=2))
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
