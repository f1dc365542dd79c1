"""What a release stored opens today. The release's own code, from git history, writes it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import regraft
import regraft.model
from regraft.perf.goal import Goal
from regraft.recipes.recipe import load_recipe
from regraft.recipes.schedule import make_schedule
from regraft.selection.scorer import Scorer
from regraft.surgery.blueprint import open_model
from regraft.training.optimizer import Optimizer
from tests.training.cases import HYBRID, ONE_GDN, assert_same_training, config, stage, weights

RELEASES = ["95da5e3"]
HERE = Path(__file__).parent


def settings(chats):
    rows, every_step = {"length": 128, "texts": 1, "probes": 0}, {"save_minutes": 0}
    mixers = [{"type": "attention", "window_size": 8}]
    step = {"search": {"method": "window", "mixers": mixers, "sample": rows, "check": rows}, "keep": True}
    step["train"] = [stage("distill", 4, rows=1, mixer_rate=1e-3)]
    report = {"lengths": [256], "tokens": 128, "long_texts": 0, "depths": 1, "key_rows": 0, "replies": 0}
    recipe = {"steps": [step | {"up_to": 0.25}, step], "generated": {"tokens": 200}, "held_out": {"tokens": 128}}
    training = config(chats, stage("fit", 2), stage("align", 4), stage("distill", 4), hardware=every_step)
    return {
        "hybrid": HYBRID,
        "student": ONE_GDN,
        "training": training.model_dump(mode="json", exclude_none=True),
        "recipe": recipe | {"report": report, "hardware": every_step},
    }


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize("release", RELEASES)
def test_checkpoints_recipes_and_stopped_runs_open(release, tiny_llama, chats, tmp_path, monkeypatch, subtests):
    """One test, so that the release's code is run once."""
    source = subprocess.run(["git", "archive", release, "src"], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "x"], input=source.stdout, cwd=tmp_path, check=True)
    for name, content in settings(chats).items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")
    command = [sys.executable, HERE / "write_with_release.py", tiny_llama, chats]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "src")}, check=True)

    with subtests.test("a checkpoint"):
        logits = AutoModelForCausalLM.from_pretrained("hybrid")(torch.arange(40)[None]).logits
        torch.testing.assert_close(logits, torch.load("logits.pt"))

    with subtests.test("the recipes that it shipped"):
        recipes = sorted(Path("src/regraft/recipes/library").glob("*.yaml"))
        assert recipes and all(load_recipe(str(path)).steps for path in recipes)

    for path in recipes:
        with subtests.test(f"{path.stem} goes on with the training that it began with"):
            ours = make_schedule(open_model(tiny_llama), Goal(layers=3), None, path.stem, None, version_1=True)
            theirs = make_schedule(open_model(tiny_llama), Goal(layers=3), None, path, None)
            assert [each.step.train for each in ours.steps] == [each.step.train for each in theirs.steps]

    updates, scores = counted(monkeypatch, Optimizer, "step"), counted(monkeypatch, Scorer, "score")
    for out, steps_left in {"in-align": 7, "in-distill": 2}.items():
        with subtests.test(out):
            updates.clear()
            regraft.distill("student", out, teacher=tiny_llama, config="training.yaml")
            assert len(updates) == steps_left
            assert_same_training(tmp_path / out, tmp_path / "distilled", tmp_path / "student")

    expected = json.loads(Path("retrofitted/report.json").read_text())
    for out, steps_left in {"in-step-2": 2, "in-search": 8}.items():
        with subtests.test(out):
            updates.clear(), scores.clear()
            report = regraft.retrofit(tiny_llama, out, recipe="recipe.yaml", layers=2, data=[chats]).to_json()
            assert len(updates) == steps_left and [list(swapped) for _, swapped in scores[:1]] in ([], [[2]])
            assert expected.keys() <= report.keys()
            assert (report["layers"], report["trained_tokens"]) == (expected["layers"], expected["trained_tokens"])
            for kept in (".", *(step["checkpoint"] for step in expected["steps"])):
                ours, theirs = (weights(tmp_path / folder / kept) for folder in (out, "retrofitted"))
                torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)

    with subtests.test("the default goes on by layer, as it began"):
        assert regraft.retrofit(tiny_llama, "default", tokens=1500).steps[0].search.method == "auto"
