import json
from pathlib import Path

import pytest

import regraft
from regraft import UserError
from regraft.perf.cost import GPU_TOKEN_COST
from tests.forecasting.conftest import LLAMA_8B

WEIGHTS, TOKEN = 2 * 8_030_261_248, 2 * 32 * 8 * 128 * 2  # bytes
READ = WEIGHTS - 2 * 128256 * 4096  # a step reads only a row of the embeddings


@pytest.fixture
def shallow(teacher):
    """A search's menu and solver take seconds for a whole model, and this has an eighth of its layers."""
    return teacher(num_hidden_layers=4, vocab_size=16_000)


def test_a_config_alone_gives_the_roofline_s_figures_and_nothing_is_written(cli, teacher):
    config, flags = teacher(), ["--device", "h100", "--batch", 8, "--context", 32000, "--cache", 0.25, "--json"]
    status, out, _ = cli("retrofit", config, config / "out", "--dry-run", *flags)
    found, cache = json.loads(out), 32000 * TOKEN
    assert status == 0 and [path.name for path in config.iterdir()] == ["config.json"]
    assert (found["weight_bytes"], found["teacher_cache_bytes"]) == (WEIGHTS, cache)
    assert 0.24 < found["cache_ratio"] == found["cache_bytes"] / cache <= 0.25

    def speedup(share):
        return (READ + 8 * cache) / (READ + 8 * cache * share)

    for key, share in ("kv8_speedup", 0.5), ("max_speedup", 133 / 32000):
        assert found[key] == pytest.approx(speedup(share), rel=0.01)
    # The hybrid's time goes by its tokens. It has more than would fit in 8 bits, and no more than the teacher.
    assert speedup(GPU_TOKEN_COST) < found["speedup"] < speedup(GPU_TOKEN_COST * 2 * found["cache_ratio"])
    assert [found[key] for key in ("teacher_requests", "kv8_requests")] == [14, 28] and 50 <= found["requests"] < 58
    assert found["seconds"] > found["device_seconds"] > 0 and found["peak_memory_bytes"] > 0


def test_every_row_is_the_one_hybrid_which_is_larger_at_short_lengths_as_real_ones_are(shallow):
    found = regraft.retrofit(shallow, dry_run=True, device="h100", cache=0.125)
    shares = {each.context: each.cache_bytes / each.teacher_cache_bytes for each in found.capacities}
    # Granite's and SmolLM2's hybrids have 29% and 36% at 1,024 tokens, and 10% and 8% at 32,000.
    assert 0.27 < shares[1024] < 0.38 and 0.12 < shares[8000] <= 0.125 and 0.075 < shares[32_000] < 0.105


def test_the_device_decides_what_is_within_reach(cli, shallow):
    assert "this machine, no hybrid" in cli("retrofit", shallow, "-n", "--speedup", 1.5)[2]
    for device in (["--device", "a100"], ["--memory", "48GB", "--bandwidth", "900GB/s"]):
        status, out, _ = cli("retrofit", shallow / "config.json", "-n", "--speedup", 1.5, *device, "--json")
        assert status == 0 and json.loads(out)["speedup"] == pytest.approx(1.5, rel=0.01)


def test_a_light_load_with_little_to_gain_is_told_so(shallow):
    def notes(**workload):
        return " ".join(regraft.retrofit(shallow, dry_run=True, device="h100", **workload).notes)

    assert "little speed to gain" in notes(batch=1, context=2048)
    assert "little" not in notes(batch=8, context=32000)


def test_requests_far_longer_than_the_context_are_pointed_out(shallow):
    found = regraft.retrofit(shallow, dry_run=True, device="h100", lengths="1k:90%,64k")
    assert "Give --context 64000" in " ".join(found.notes)


def test_a_quantised_source_needs_only_its_config(teacher):
    config = teacher(num_hidden_layers=4, quantization_config={"quant_method": "fp8"})
    found = regraft.retrofit(config, dry_run=True, device="h100")
    tables = 2 * 128256 * 4096
    assert found.weight_bytes == pytest.approx(2 * tables + found.parameters - tables, rel=1e-3)


def test_the_run_s_memory_is_compared_with_the_device_s_and_not_this_machine_s(shallow, monkeypatch):
    def warnings(here, **device):
        monkeypatch.setenv("REGRAFT_MEMORY", here)
        found = regraft.retrofit(shallow, dry_run=True, context=128_000, **device)
        return [note for note in found.notes if "may need more" in note]

    assert not warnings("2GB", device="h100")
    assert "2 GB of this machine" in warnings("2GB")[0]
    assert "4 GB of one such device" in warnings("500GB", device="h100", memory="4GB")[0]


@pytest.mark.parametrize("recipe", ["auto", "recurrent", "supernet", "apriel-h1"])
def test_a_larger_budget_takes_longer_in_every_recipe(tiny_llama, recipe):
    small, large = (
        regraft.retrofit(tiny_llama, dry_run=True, recipe=recipe, tokens=tokens, device="h100").device_seconds
        for tokens in (10**4, 10**8)
    )
    assert small < large


def test_a_large_budget_takes_four_passes_over_its_tokens():
    found = regraft.retrofit(
        LLAMA_8B, dry_run=True, device="h100", memory="200GB", tokens=10**10
    )  # no stage is skipped
    a_pass = READ + 2 * 32 * 4096 * 3072  # FLOPs a token: two for each bf16 weight, and attention in rows of 3,072
    assert found.device_seconds == pytest.approx(4 * 10**10 * a_pass / (0.6 * 989e12), rel=0.01)


def test_only_a_dry_run_needs_no_out_and_takes_a_workload(cli, tiny_llama, tmp_path):
    status, _, err = cli("retrofit", tiny_llama)
    assert status == 2 and "Give OUT" in err
    with pytest.raises(UserError, match="Add --dry-run"):
        regraft.retrofit(tiny_llama, tmp_path / "out", gpus=2)


def test_the_manual_s_forecast_is_what_the_command_prints():
    page = (Path(__file__).parents[2] / "docs/forecast.md").read_text()
    printed = page.partition("```text\n")[2].partition("```")[0]
    flags = {"device": "h100", "context": 32000, "lengths": "2k+300:70%,30k+1k:30%", "shared_prefix": "1k"}
    assert len(printed) > 500 and printed in str(regraft.retrofit(LLAMA_8B, dry_run=True, **flags))
