"""What a release stored opens today, through the public API. `write_with_release.py` makes the cases."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
import regraft.model
from tests.events import counted, update
from tests.releases.conftest import FIRST, SECOND
from tests.training.cases import assert_same_training, weights

OUT = Path("out")
FINISHED = ["default", "recipe", "distilled", "searched"]
only_second = pytest.mark.parametrize("release", [SECOND])


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def assert_finished():
    assert (OUT / "report.html").is_file() and not list(Path().glob("out.*"))


def losses(report):
    """Of each step of the first training's last stage."""
    return [loss for _, loss in report["steps"][0]["training"]["stages"][-1]["curve"]]


def layer_scores(report):
    return report["steps"][0]["search"]["layer_scores"]


@pytest.mark.parametrize(
    ("release", "case"),
    [
        (FIRST, "first-mixers"),
        *((SECOND, case) for case in ("first-mixers", "kept-tokens", "head-groups", "sink-logits", "mamba2")),
    ],
)
def test_a_checkpoint_gives_the_logits_that_it_gave(cases, case):
    logits = AutoModelForCausalLM.from_pretrained(cases / case / "out")(torch.arange(40)[None]).logits
    torch.testing.assert_close(logits, load_file(cases / case / "out/logits")["logits"])


def test_a_copy_of_each_shipped_recipe_is_accepted(release, cases, subtests):
    recipes = sorted((cases.parent / "inputs/shipped").glob("*.yaml"))
    assert len(recipes) == {FIRST: 4, SECOND: 7}[release]
    for path in recipes:
        with subtests.test(path.stem):
            forecast = regraft.retrofit(cases.parent / "inputs/teacher", recipe=path, cache=0.6, dry_run=True)
            assert forecast.cache_ratio <= 0.6 and forecast.seconds > 0


@pytest.mark.parametrize(("case", "updates_left"), [("distill-in-align", 7), ("distill-in-distill", 2)])
def test_a_stopped_distill_goes_on_from_its_step(release, cases, restore, case, updates_left):
    restore(case)
    with counted(update) as updates:
        regraft.distill("student", OUT, teacher="teacher", config="training.yaml")
    assert updates.count == updates_left and not list(Path().glob("out.*"))
    assert_same_training(OUT, cases / "distilled/out", Path("student"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("release", [FIRST])
def test_the_pickle_in_training_state_of_format_1_runs_nothing(restore):
    restore("distill-in-distill")
    (index,) = Path("out.training").glob("checkpoint-*/.metadata")
    whole = index.read_bytes()
    index.write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(regraft.UserError, match="damaged"):
        regraft.distill("student", OUT, teacher="teacher", config="training.yaml")
    assert not Path("ran").exists()

    next(Path("out.training").rglob(".metadata")).write_bytes(whole)
    with counted(update) as updates:
        regraft.distill("student", OUT, teacher="teacher", config="training.yaml")
    assert updates.count == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokens": 9000}, "tokens was"),
        ({}, "tokens was"),
        ({"tokens": 6400, "mixer": "kda"}, 'recipe was "auto"'),
        ({"tokens": 6400, "cache": 0.5}, "cache was not given"),
        ({"tokens": 6400, "seed": 1}, "seed was 0"),
    ],
)
def test_a_stopped_default_is_not_resumed_with_other_flags(restore, flags, message):
    restore("default-in-training")
    before = {path: path.read_bytes() for path in Path("out.retrofitting").rglob("*.json")}
    with pytest.raises(regraft.UserError, match=message):
        regraft.retrofit("teacher", OUT, **flags)
    assert before == {path: path.read_bytes() for path in Path("out.retrofitting").rglob("*.json")}


def test_a_stopped_search_finds_what_a_new_one_does(restore):
    """Scores from texts that are no longer used must not be ranked against new ones."""
    restore("search-in-scoring")
    flags = {"method": "window", "layers": 2, "data": ["chats.jsonl"], "config": "search.yaml"}
    resumed, new = regraft.search("teacher", OUT, **flags), regraft.search("teacher", "new", **flags)
    assert resumed.layer_scores == pytest.approx(new.layer_scores, rel=1e-3)
    assert resumed.surgery == new.surgery and not list(Path().glob("out.*"))


@pytest.mark.parametrize(("case", "updates_left"), [("recipe-in-search", 8), ("recipe-in-step-2", 2)])
def test_a_stopped_recipe_of_two_steps_ends_as_it_would_have(cases, restore, case, updates_left):
    restore(case)
    with counted(update) as updates:
        report = regraft.retrofit("teacher", OUT, recipe="recipe.yaml", layers=2, data=["chats.jsonl"]).to_json()
    expected = report_of(unbroken := cases / "recipe/out")
    assert updates.count == updates_left and expected.keys() <= report.keys()
    assert (report["layers"], report["trained_tokens"]) == (expected["layers"], expected["trained_tokens"])
    for kept in (".", *(step["checkpoint"] for step in expected["steps"])):
        torch.testing.assert_close(weights(OUT / kept), weights(unbroken / kept), atol=2e-4, rtol=0)
    assert_finished()


@pytest.mark.parametrize("release", [FIRST])
def test_a_default_that_was_stopped_in_a_search_by_layer_goes_on_by_layer(restore):
    restore("default-in-search")
    report = regraft.retrofit("teacher", OUT, tokens=6400).to_json()
    stored_menu = {"attention", "gdn", *(f"window {size}+4" for size in (128, 256, 512, 1024, 2048))}
    assert set(report["layers"]) <= stored_menu and report["predicted_speedup"] > 1
    assert [stage["type"] for stage in report["steps"][0]["training"]["stages"]] == ["fit", "distill"]
    assert_finished()


@only_second
def test_a_default_that_was_stopped_in_a_search_by_head_keeps_its_scores(cases, restore):
    restore("default-in-search")
    report, expected = regraft.retrofit("teacher", OUT, tokens=6400).to_json(), report_of(cases / "default/out")
    assert layer_scores(report) == pytest.approx(layer_scores(expected), rel=1e-3)
    assert report["cache_ratio"] == pytest.approx(expected["cache_ratio"], rel=0.1)
    assert_finished()


def test_a_default_that_was_stopped_in_training_goes_on_at_its_own_learning_rates(cases, restore):
    restore("default-in-training")
    with counted(update) as updates:
        report = regraft.retrofit("teacher", OUT, tokens=6400).to_json()
    expected = report_of(cases / "default/out")
    assert updates.count == len(losses(expected)) - 1 and losses(report) == pytest.approx(losses(expected), rel=1e-4)
    assert (report["layers"], report["trained_tokens"]) == (expected["layers"], expected["trained_tokens"])
    assert_finished()


def test_a_default_that_was_stopped_before_its_report_is_only_measured(cases, restore):
    restore("default-before-report")
    with counted(update) as updates:
        report = regraft.retrofit("teacher", OUT, tokens=6400).to_json()
    assert updates.count == 0 and report["trained_tokens"] == report_of(cases / "default/out")["trained_tokens"]
    torch.testing.assert_close(weights(OUT), weights(cases / "default/out"), atol=0, rtol=0)
    assert_finished()


@only_second
def test_reusing_a_search_of_kept_tokens_gives_todays_cache_and_says_so(restore, capsys):
    restore("default")
    report = regraft.retrofit("teacher", "larger", tokens=6400, reuse=OUT, cache=0.6)
    assert "Searching afresh" in capsys.readouterr().err
    assert report.cache_ratio <= 0.6 and all(label.startswith("cache") for label in report.layers)


def test_a_finished_default_is_trained_further_with_the_teacher_that_it_names(restore):
    restore("default")
    summary = regraft.distill(OUT, "more", data=["chats.jsonl"], tokens=1024)
    earlier, report = report_of(OUT), report_of(Path("more"))
    assert summary.before.kl is not None and summary.trained_tokens > 0
    assert report["layers"] == earlier["layers"] and layer_scores(report) == layer_scores(earlier)
    assert len(report["steps"]) == len(earlier["steps"]) + 1
    assert report["command"].splitlines()[0] == "regraft retrofit TEACHER OUT --tokens 6400"


def test_a_finished_default_is_not_trained_on_another_model_of_its_teacher_s_name(restore, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # where no run has noted the real one
    restore("default")
    tensors = load_file(path := Path("teacher/model.safetensors"))
    path.unlink()
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(regraft.UserError, match="another model than the teacher"):
        regraft.distill(OUT, "more", data=["chats.jsonl"], tokens=1024)


@pytest.mark.parametrize("case", FINISHED)
def test_overwrite_refuses_what_a_release_wrote_once_the_user_has_added_to_it(restore, case):
    restore(case)
    (OUT / "notes.txt").write_text("Mine")
    before = set(OUT.rglob("*"))
    with pytest.raises(regraft.UserError, match=r"notes\.txt"):
        regraft.convert("teacher", OUT, ["student.yaml"], overwrite=True)
    assert set(OUT.rglob("*")) == before


@pytest.mark.parametrize("case", FINISHED)
def test_overwrite_replaces_all_that_a_release_wrote(restore, case):
    restore(case)
    regraft.convert("teacher", "new", ["student.yaml"])
    regraft.convert("teacher", OUT, ["student.yaml"], overwrite=True)
    assert sorted(path.name for path in OUT.iterdir()) == sorted(path.name for path in Path("new").iterdir())
    torch.testing.assert_close(weights(OUT), weights(Path("new")), atol=0, rtol=0)
