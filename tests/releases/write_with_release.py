"""Runs under the code of an earlier release, and leaves what its users may have on their disks.

It starts in a folder of inputs, and writes each case as a folder of `../cases`. Every run's OUT is named `out`. A
stopped run is a copy of a running one's files, as a kill would leave them, so one run gives several cases and also the
result that they must reach. A release never changes, so this script may use its internal names.
"""

import shutil
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
import regraft.model

CASES = Path("../cases")
UPDATE = "regraft.training.optimizer.Optimizer.step"
SCORE = "regraft.selection.scorer.Scorer.score"


def save_case(name):
    for folder in Path().glob("out*"):
        shutil.copytree(folder, CASES / name / folder.name)


def saving_before(function, number, name):
    original, calls = resolve_name(function), count(1)

    def watched(*arguments):
        if next(calls) == number:
            save_case(name)
        return original(*arguments)

    return patch(function, watched)


def run(name, command, stops):
    """`stops` maps the name of a case to a function, and the number of the call before which the run is killed."""
    with ExitStack() as stack:
        for case, (function, number) in stops.items():
            stack.enter_context(saving_before(function, number, case))
        command()
    save_case(name)
    shutil.rmtree("out")
    assert all((CASES / case).is_dir() for case in stops), f"{name} never reached one of its stops"


def write_checkpoint(surgery):
    """Surgery leaves token scorers and sink logits at values that do nothing, so every weight is moved."""
    regraft.convert("teacher", "out", [surgery])
    torch.manual_seed(0)
    weights = {name: each + 0.1 * torch.randn_like(each) for name, each in load_file("out/model.safetensors").items()}
    save_file(weights, "out/model.safetensors", {"format": "pt"})
    logits = AutoModelForCausalLM.from_pretrained("out")(torch.arange(40)[None]).logits
    save_file({"logits": logits.detach()}, "out/logits")


def mark_scores_by_head():
    """Other random directions give other scores than a new search would, which shows whether they were kept."""
    name = "regraft.selection.heads.damage.sensitivities"
    original = resolve_name(name)
    patch(name, lambda model, row, seed, streamed: original(model, row, seed + 1, streamed)).start()


def main(release):
    assert Path(regraft.__file__).is_relative_to(Path.cwd().parent), "today's code was imported"
    patch("regraft.evaluation.speed.comparison._DECODE_SECONDS", 0).start()
    for surgery in Path("surgeries").iterdir():
        run(surgery.stem, lambda surgery=surgery: write_checkpoint(surgery), {})

    regraft.convert("teacher", "student", ["student.yaml"])
    run(
        "distilled",
        lambda: regraft.distill("student", "out", teacher="teacher", config="training.yaml"),
        {"distill-in-align": (UPDATE, 2), "distill-in-distill": (UPDATE, 7)},
    )
    run(
        "searched",
        lambda: regraft.search("teacher", "out", method="window", layers=2, data=["chats.jsonl"], config="search.yaml"),
        {"search-in-scoring": (SCORE, 3)},
    )
    run(
        "recipe",
        lambda: regraft.retrofit("teacher", "out", recipe="recipe.yaml", layers=2, data=["chats.jsonl"]),
        {"recipe-in-search": (SCORE, 3), "recipe-in-step-2": (UPDATE, 7)},
    )

    # The default recipe saves every two minutes. Here it does so at every step.
    stops = {"default-in-search": (SCORE, 2), "default-in-training": (UPDATE, 2)}
    if release == "95da5e3":
        patch("regraft.training.trainer.Trainer._save_is_due", lambda _: True).start()
        stops["default-before-report"] = "regraft.recipes.run.measure_result", 1
    else:
        patch("regraft.training.context.TrainingContext.save_is_due", lambda _: True).start()
        stops["default-before-report"] = "regraft.recipes.run.write_report", 1
        mark_scores_by_head()
    run("default", lambda: regraft.retrofit("teacher", "out", tokens=6400), stops)


if __name__ == "__main__":
    main(sys.argv[1])
