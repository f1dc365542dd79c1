import json
import shutil

import pytest
import torch

import regraft
from regraft.execution.weights import load_model
from regraft.perf import bench as comparison
from regraft.perf import timing
from regraft.perf.bench import compare_decoding
from regraft.perf.display import format_bench
from regraft.perf.engines import STEPS, Regraft
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)


@pytest.fixture(scope="module")
def hybrid(tiny_llama, tmp_path_factory):
    window = {"type": "attention", "window_size": 6, "sink_tokens": 2}
    out = tmp_path_factory.mktemp("speed") / "hybrid"
    open_model(tiny_llama).apply(per_layer([None, window, window, {"type": "gdn"}])).write(out)
    return out


def test_the_command_reports_every_case_and_draws_them(cli, hybrid, tiny_llama, tmp_path):
    sizes = "--batch", 3, "--batch", 1, "--context", 200, "--context", 20
    status, out, _ = cli("bench", hybrid, "--vs", tiny_llama, *sizes, "--json", "--plot", tmp_path / "plot.svg")
    result = json.loads(out)
    assert status == 0 and result["synthetic_cache"]
    assert [(case["batch"], case["context"]) for case in result["decode"]] == [(1, 20), (1, 200), (3, 20), (3, 200)]
    last, prefill = result["decode"][-1], result["prefill"][-1]
    model, teacher = (open_model(each).architecture.cache_bytes(200 + STEPS, 4) for each in (hybrid, tiny_llama))
    assert last["model"]["cache_bytes"] == 3 * model and result["cache_ratio"] == pytest.approx(model / teacher)
    assert last["transformers"]["cache_bytes"] == 3 * open_model(tiny_llama).architecture.cache_bytes(200, 4)
    assert prefill["teacher"]["peak_bytes"] > last["teacher"]["weight_bytes"] + last["teacher"]["cache_bytes"] / 3
    assert "teacher in transformers, batch 3" in (tmp_path / "plot.svg").read_text()
    table = format_bench(result)
    assert "synthetic" in table and f"{result['decode_speedup']:.2f}×" in table


def test_a_teacher_s_config_cannot_name_a_kernel_for_transformers_to_fetch(hybrid, tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "teacher") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": "no such kernel"}))
    assert regraft.bench(hybrid, path.parent, batches=[1], contexts=[4])["decode_speedup_vs_transformers"] > 0


def test_a_model_alone_has_no_ratios_to_a_teacher(cli, hybrid):
    status, out, _ = cli("bench", hybrid, "--batch", 1, "--context", 1)
    assert status == 0 and "over floor" in out and "teacher" not in out


def test_the_ratios_follow_from_the_times(hybrid, tiny_llama, monkeypatch):
    model, teacher = load_model(hybrid).train(), load_model(tiny_llama)
    times = {"model": [9.0, 6.0, 3.0], "teacher": [15.0] * 3, "memory": [4.0] * 3}
    monkeypatch.setattr(comparison, "race", lambda runs, **_: times)
    result = compare_decoding(model, teacher, batch=2, context=100)
    assert result["decode_speedup"] == pytest.approx(2.5) and result["decode_over_floor"] == pytest.approx(1.5)
    read = result["model"]["weight_bytes"] + result["model"]["cache_bytes"]
    assert result["memory_bytes_per_second"] == pytest.approx(read / (4 / STEPS))
    assert model.training


@torch.no_grad()
def test_every_run_decodes_at_the_context_asked_for(hybrid):
    engine = Regraft(load_model(hybrid))
    engine.fill(2, 100)
    for _ in range(2):
        engine.decode()
        assert engine.cache.lengths.tolist() == [100 + STEPS] * 2
        assert engine.cache.states[0].keys.shape[2] == 100 + STEPS


def test_runs_take_turns():
    order = []
    times = timing.race({name: lambda name=name: order.append(name) for name in "ab"}, rounds=3)
    assert "".join(order) == "ababab" and len(times["a"]) == 3


def test_peak_memory_counts_each_storage_once_while_it_lives():
    before = torch.ones(9000)
    with timing.PeakMemory() as memory:
        before.add_(1)
        for _ in range(3):
            (torch.ones(100)[:50] + 1).view(5, 10)
    assert memory.peak == 600


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", 0], "at least 1"),
        (["--batch", 10**12], "Lower --batch or --context"),
        (["--plot", "plot.txt"], "should end in"),
        (["--plot", "absent/plot.png"], "folder that exists"),
    ],
)
def test_bad_requests(cli, hybrid, arguments, message):
    status, out, err = cli("bench", hybrid, *arguments)
    assert (status, out) == (2, "") and message in err
