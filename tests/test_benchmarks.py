"""The benchmarks are too slow for the suite, but each must still import, and fail when it misses a target."""

import importlib
import json
import re
from pathlib import Path

import pytest

from benchmarks import convert, gpu, startup

NAMES = [path.stem for path in sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))]


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_imports_and_names_its_command(name):
    assert re.search(rf"python (-m )?benchmarks.{name}\b", importlib.import_module(f"benchmarks.{name}").__doc__)


def status_of(benchmark):
    with pytest.raises(SystemExit) as stopped:
        benchmark.main()
    return stopped.value.code


@pytest.mark.parametrize(("seconds", "status"), [(0.1, 0), (0.5, 1)])
def test_slow_help_fails(monkeypatch, seconds, status):
    monkeypatch.setattr(startup, "median_seconds", lambda *_: seconds)
    assert status_of(startup) == status


@pytest.mark.parametrize(("bytes_a_layer", "status"), [(0, 0), (10**7, 1)])
def test_a_conversion_whose_memory_grows_with_depth_fails(monkeypatch, bytes_a_layer, status):
    def measure(layers, *_):
        return {"convert_over_copy": 1, "peak_memory_bytes": 5 * 10**7 + layers * bytes_a_layer}

    monkeypatch.setattr("sys.argv", ["convert.py"])
    monkeypatch.setattr(convert, "measure", measure)
    assert status_of(convert) == status


def test_the_gpus_benchmark_gives_the_teacher_its_fastest_attention(monkeypatch, tmp_path, tiny_llama, quick_timing):
    out = tmp_path / "gpu.json"
    flags = "--config", tiny_llama, "--context", 200, "--batch", 2, 10**9, "--out", out, "--any-device"
    monkeypatch.setattr("sys.argv", ["gpu.py", *map(str, flags)])
    gpu.main()
    figures = json.loads(out.read_text())
    assert figures["batches_not_timed"] == [10**9]
    held = [row["cache_bytes"] for row in figures["equal_memory"]]
    assert len(held) == 4 and all(0.6 * held[0] < each < 1.1 * held[0] for each in held)
    for case in *figures["decode"], *figures["prefill"]:
        seconds = {name: each for name, each in case["attention"].items() if isinstance(each, float)}
        assert "MATH, enable_gqa" in seconds and "CUDNN_ATTENTION, enable_gqa" in case["attention"].keys() - seconds
        assert case["teacher_attention"] == min(seconds, key=seconds.get)
