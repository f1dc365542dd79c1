"""Time and peak memory of `regraft retrofit`, with the memory that was in use beside each line that it prints.

Both are compared with the forecast of `--dry-run`, which should be within a factor of 2 and within 30%.
The exit status is 1 if it is not, or if the peak is above --at-most.

python benchmarks/retrofit.py --at-most 6GB HuggingFaceTB/SmolLM2-1.7B-Instruct out --layers 12 --context 2048 ...
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from regraft.checkpoint.sizes import parse_size


def measured(*arguments: object, **environment: str) -> tuple[float, int]:
    """Run a command of regraft. Returns its seconds, and the peak of its resident memory in bytes."""
    started, command = time.monotonic(), [sys.executable, "-m", "regraft", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        for line in process.stderr:
            sizes = re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            memory = ", now ".join(f"{int(size) * 1024 / 1e9:.2f}" for size in sizes)
            print(f"[{(time.monotonic() - started) / 60:5.1f} min, peak {memory} GB] {line}", end="", file=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return time.monotonic() - started, usage.ru_maxrss * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--at-most", type=parse_size, help="fail if the peak is above this")
    options, rest = parser.parse_known_args()
    dry_run = [sys.executable, "-m", "regraft", "retrofit", *rest, "--dry-run", "--json"]
    forecast = json.loads(subprocess.run(dry_run, stdout=subprocess.PIPE, check=True).stdout)
    seconds, peak = measured("retrofit", *rest)
    print(f"\n{seconds / 60:.1f} minutes, and a peak of {peak / 1e9:.2f} GB")
    time_ratio, memory_ratio = forecast["seconds"] / seconds, forecast["peak_memory_bytes"] / peak
    print(f"The forecast was {time_ratio:.2f} times that time, and {memory_ratio:.2f} times that peak")
    forecast_holds = 0.5 <= time_ratio <= 2 and 0.7 <= memory_ratio <= 1.3
    fits = options.at_most is None or peak <= options.at_most
    sys.exit(not (forecast_holds and fits))
