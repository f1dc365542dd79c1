import json
import shutil
from pathlib import Path

import pytest

import regraft

WEIGHTS, TOKEN = 2 * 8_030_261_248, 2 * 32 * 8 * 128 * 2  # bytes
READ = WEIGHTS - 2 * 128256 * 4096  # a step reads only a row of the embeddings


@pytest.fixture
def config(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "examples/llama-8b/config.json", tmp_path)
    return tmp_path


def test_a_config_alone_gives_the_roofline_s_figures_and_nothing_is_written(cli, config):
    flags = ["--device", "h100", "--batch", 8, "--context", 32000, "--cache", 0.25, "--json"]
    status, out, _ = cli("retrofit", config, config / "out", "--dry-run", *flags)
    found, cache = json.loads(out), 32000 * TOKEN
    assert status == 0 and [path.name for path in config.iterdir()] == ["config.json"]
    assert (found["weight_bytes"], found["teacher_cache_bytes"], found["cache_bytes"]) == (WEIGHTS, cache, cache / 4)
    for key, share in (("speedup", 0.25), ("kv8_speedup", 0.5), ("max_speedup", 133 / 32000)):
        # The fastest hybrid also reads its caches' fitted tensors.
        tolerance = 4e-3 if key == "max_speedup" else 1e-3
        assert found[key] == pytest.approx((READ + 8 * cache) / (READ + 8 * cache * share), rel=tolerance)
    assert [found[key] for key in ("teacher_requests", "kv8_requests", "requests")] == [13, 26, 53]
    assert found["seconds"] > found["device_seconds"] > 0 and found["peak_memory_bytes"] > 0


def test_the_device_decides_what_is_within_reach(cli, config):
    assert "this machine, no hybrid" in cli("retrofit", config, "-n", "--speedup", 1.5)[2]
    for device in (["--device", "a100"], ["--memory", "48GB", "--bandwidth", "900GB/s"]):
        status, out, _ = cli("retrofit", config / "config.json", "-n", "--speedup", 1.5, *device)
        assert status == 0 and "decode about 1.50× as fast" in out


def test_a_workload_with_little_to_gain_is_told_so(config):
    def notes(**workload):
        return " ".join(regraft.retrofit(config, dry_run=True, device="h100", **workload).notes)

    assert all(words in notes(batch=1, context=2048) for words in ("little speed to gain", "8-bit KV cache"))
    assert "little" not in notes(batch=8, context=32000)


@pytest.mark.parametrize("recipe", ["auto", "recurrent", "supernet", "apriel-h1"])
def test_a_larger_budget_takes_longer_in_every_recipe(tiny_llama, recipe):
    small, large = (
        regraft.retrofit(tiny_llama, dry_run=True, recipe=recipe, tokens=tokens, device="h100").device_seconds
        for tokens in (10**4, 10**8)
    )
    assert small < large


def test_a_large_budget_takes_four_passes_over_its_tokens(config, monkeypatch):
    monkeypatch.setenv("REGRAFT_MEMORY", "200GB")  # so that no training is skipped
    found = regraft.retrofit(config, dry_run=True, device="h100", tokens=10**10)
    a_pass = READ + 2 * 32 * 4096 * 3072  # FLOPs a token: two for each bf16 weight, and attention in rows of 3,072
    assert found.device_seconds == pytest.approx(4 * 10**10 * a_pass / (0.6 * 989e12), rel=0.01)


def test_only_a_dry_run_needs_no_out(cli, tiny_llama):
    status, _, err = cli("retrofit", tiny_llama)
    assert status == 2 and "Give OUT" in err


def test_the_manual_s_table_is_what_the_command_prints(config):
    page = (Path(__file__).parents[2] / "docs/forecast.md").read_text()
    table = page.partition("```text\n")[2].partition("```")[0]
    assert len(table) > 500 and table in str(
        regraft.retrofit(config, dry_run=True, device="h100", context=32000, cache=0.125)
    )
