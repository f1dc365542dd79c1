import json
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft.data.sources import as_sources
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.perf.goal import Goal
from regraft.selection.config import METHODS, SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods.scaled_sweep import scaled_tables
from regraft.selection.methods.sweeps import swap_each
from regraft.selection.problem import SearchProblem
from regraft.surgery.blueprint import open_model
from tests.events import counted, rename, stopped_at

WINDOW = {"type": "attention", "window_size": 32, "sink_tokens": 4}
QUICK = {"sample": {"length": 384, "texts": 1, "probes": 1}, "check": {"length": 384, "texts": 0, "probes": 1}}
SETTINGS = {
    "heads": {"mixers": [WINDOW]},
    "loo": {"fit_tokens": 512},
    "mmr": {"steps": 3, "step_tokens": 64, "fit_tokens": 512},
    "swap": {"fit_tokens": 512, "align_tokens": 1024},
    "window": {"mixers": [WINDOW]},
    "supernet": {"mixers": [WINDOW, {"type": "kda"}], "placements": 16, "fit_tokens": 512},
    "auto": {"mixers": [WINDOW, {"type": "gdn"}], "fit_tokens": 512},
    "uniform": {"fit_tokens": 512},
}


pytestmark = pytest.mark.usefixtures("quick_timing")


def full_layers(architecture):
    return [layer for layer, spec in enumerate(architecture.mixers) if not spec.bounded]


def test_the_fixture_recalls_across_hundreds_of_tokens(recaller):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(recaller), AutoTokenizer.from_pretrained(recaller)
    for digit in "25":
        logits = model(torch.tensor([tokenizer.encode(digit + " and so on" * 40)])).logits
        assert tokenizer.decode(logits[0, -1].argmax()) == digit


@pytest.mark.parametrize("method", METHODS)
def test_each_method_but_uniform_keeps_the_layer_that_recalls(method, recaller, chats, tmp_path):
    config = QUICK | SETTINGS[method]
    result = regraft.search(recaller, tmp_path / "found", method=method, layers=3, data=[chats], config=config)
    regraft.convert(recaller, tmp_path / "hybrid", [tmp_path / "found/surgery.yaml"])
    hybrid = open_model(tmp_path / "hybrid").architecture
    assert full_layers(hybrid) == ([3] if method == "uniform" else [1])
    assert [spec.label for spec in hybrid.mixers] == result.chosen.layers
    assert ["uniform" in each.name for each in result.candidates if each.baseline] == [True]
    scores = json.loads((tmp_path / "found/scores.json").read_text())["layer_scores"]
    assert scores == [None] * 4 if method == "uniform" else max(scores) == scores[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["found", "hybrid"]


def test_a_supernets_placement_is_found_and_extracted(recaller, chats, tmp_path):
    mixer = {"type": "stochastic", "mixers": {"full": {}, "near": WINDOW}}
    regraft.convert(recaller, tmp_path / "supernet", [{"decoder": {"block": {"mixer": mixer}}}])
    config = QUICK | {"placements": 12}
    result = regraft.search(
        tmp_path / "supernet", tmp_path / "found", method="supernet", speedup=2, data=[chats], config=config
    )
    assert result.surgery == {"extract": ["near", "full", "near", "near"]}
    assert result.chosen.predicted_speedup >= 2 and result.decode_speedup > 0


def test_layers_can_be_ranked_by_a_task(cli, recaller, chats, tmp_path):
    """The right choice is the digit in the question, which only layer 1 can see."""
    questions = [{"query": f"Question: {n} is which?", "choices": list("0123"), "gold": n} for n in range(4)]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, questions)))
    (tmp_path / "quick.yaml").write_text(json.dumps(QUICK | SETTINGS["window"]))
    flags = ["--task", f"arc={tmp_path / 'test.jsonl'}", "--config", tmp_path / "quick.yaml", "--data", chats]
    status, out, _ = cli(
        "search", recaller, "--method", "loo", "--layers", 3, "--out", tmp_path / "found", *flags, "--json"
    )
    result = json.loads(out)
    assert status == 0 and "loss on arc" in result["score_meaning"]
    assert result["layer_scores"][1] > 1 > max(result["layer_scores"][:1] + result["layer_scores"][2:])


def test_a_stopped_search_keeps_the_scores_that_it_has(recaller, chats, tmp_path):
    def run(name):
        return regraft.search(
            recaller, tmp_path / name, method="window", layers=2, data=[chats], config=QUICK | SETTINGS["window"]
        )

    with counted(rename("?" * 32 + ".json")) as whole:
        unbroken = run("unbroken")
    with stopped_at(rename("?" * 32 + ".json"), 3):
        run("broken")
    with counted(rename("?" * 32 + ".json")) as rest:
        resumed = run("broken")
    assert rest.count == whole.count - 2
    assert (resumed.layer_scores, resumed.candidates) == (unbroken.layer_scores, unbroken.candidates)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "lo"], "Did you mean 'loo'"),
        (["--method", "loo", "--layers", 5], "only 4"),
        (["--method", "loo", "--layers", 1, "--speedup", 2], "either --layers or --speedup"),
        (["--method", "loo", "--speedup", 500], "Ask for less"),
        (["--method", "loo", "--steps", 5], "only the method mmr"),
        (["--method", "window", "--mixer", "gdn"], "under a window"),
        (["--method", "window", "--context", 200], "saves nothing"),
        (["--method", "loo", "--mixer", "kda", "--target", "transformers"], "cannot run kda"),
    ],
)
def test_bad_requests_write_nothing(cli, tiny_llama, tmp_path, flags, message):
    status, out, err = cli("search", tiny_llama, "--out", tmp_path / "found", *flags)
    assert (status, out) == (2, "") and message in err
    assert not any(tmp_path.iterdir())


def test_a_failed_timing_leaves_the_surgery(cli, recaller, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.pipeline.reporting.compare_decoding", Mock(side_effect=MemoryError))
    with pytest.raises(regraft.UserError, match="could not be timed"):
        regraft.search(
            recaller, tmp_path / "found", method="window", layers=3, data=[chats], config=QUICK | SETTINGS["window"]
        )
    regraft.convert(recaller, tmp_path / "hybrid", [tmp_path / "found/surgery.yaml"])
    assert full_layers(open_model(tmp_path / "hybrid").architecture) == [1]


def test_auto_s_estimate_is_exact_for_the_first_mixer_and_falls_as_a_window_widens(recaller, chats, tmp_path):
    mixers = [WINDOW | {"window_size": size} for size in (32, 8, 256)]
    teacher, config = open_model(recaller), SearchConfig(method="auto", mixers=mixers, **QUICK)
    problem, tokenizer = SearchProblem(teacher, teacher, Goal(), config), AutoTokenizer.from_pretrained(recaller)
    context = SearchContext(Loader(teacher), problem, tokenizer, as_sources([chats]), (), 0, Journal(tmp_path))
    table = scaled_tables(context, problem)[0]
    for (present, first, narrow, wide), score in zip(table.damage, swap_each(context), strict=True):
        assert first == pytest.approx(score.damage) and narrow > first > wide > present == 0
