"""A run that is stopped at any moment must end as if it had not been."""

import json
import math
import resource
import shutil
import signal

import pytest
import torch
from filelock import FileLock

from regraft import UserError, distill
from regraft.training import prediction
from regraft.training.config import Hardware
from tests.events import stopped_at, update
from tests.training.cases import assert_same_figures, assert_same_training, config, metrics, stage, weights, write_chats
from tests.training.processes import launch, run_until_killed

EVERY_STEP = {"save_minutes": 0}
UPDATE = ("regraft.training.optimizer:Optimizer", "step")


def work_folder(out):
    return out.with_name("out.training")


def saved_at(out):
    """The stage and step that a run would resume from."""
    for path in work_folder(out).rglob("position.json"):
        position = json.loads(path.read_text())
        return position["stage"], position["step"]
    return None


def test_kills_at_any_moment_leave_the_weights_of_an_unbroken_run(tiny_llama, one_gdn, chats, tmp_path):
    stages = stage("fit", 2), stage("align", 4), stage("distill", 4), stage("on_policy", 3, length=48, batch_tokens=192)
    settings = config(chats, *stages, generated={"share": 0.3, "tokens": 200}, hardware=EVERY_STEP)
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama, "config": settings}
    moments = [
        # While the fit solves, with the generations made.
        (("regraft.training.ridge:Regression", "solve", 2), None),
        # While alignment gathers statistics for its last solve.
        ((*UPDATE, 4), (1, 3)),
        # In a save: the tensors are written, and the position is not.
        (("regraft.training.state:TrainingState", "commit", 3), (2, 1)),
        # In a save: the position is written, and the old tensors are still there.
        (("regraft.training.state:TrainingState", "delete_unused", 4), (3, 1)),
        # While OUT is being written.
        (("shutil", "copyfile", 1), (4, 0)),
    ]
    for moment, kept in moments:
        assert launch(1, run_until_killed, run, *moment) == -signal.SIGKILL, moment
        assert saved_at(run["out"]) == kept and not run["out"].exists()

    resumed, unbroken = distill(**run), distill(**run | {"out": tmp_path / "unbroken"})
    torch.testing.assert_close(weights(run["out"]), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert_same_figures(run["out"], tmp_path / "unbroken", tolerance=0)
    assert resumed.trained_tokens == unbroken.trained_tokens
    assert [each.curve for each in resumed.stages] == [each.curve for each in unbroken.stages]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


def test_a_run_resumes_on_other_ranks(tiny_llama, supernet, chats, tmp_path):
    settings = config(chats, stage("distill", 8, layers=[2, 3]), held_out={"tokens": 0})
    run = {"student": supernet, "out": tmp_path / "out", "teacher": tiny_llama}
    for tensor_parallel, saved_step in [(1, 2), (2, 4)]:
        hardware = Hardware(tensor_parallel=tensor_parallel, **EVERY_STEP)
        spread = run | {"config": settings | {"hardware": hardware}}
        assert launch(2, run_until_killed, spread, *UPDATE, 3) != 0
        assert saved_at(run["out"]) == (0, saved_step)
    distill(**run, config=settings)
    distill(**run | {"out": tmp_path / "unbroken"}, config=settings)
    assert_same_training(run["out"], tmp_path / "unbroken", supernet)


def interrupted(run):
    with stopped_at(update, 3):
        distill(**run)


def test_changes_are_named_and_cost_no_work(tiny_llama, one_gdn, hybrid, chats, tmp_path):
    data = shutil.copy(chats, tmp_path)

    def settings(rate=1e-3, more=()):
        return config(data, stage("distill", 4, mixer_rate=rate), *more, hardware=EVERY_STEP)

    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama, "config": settings()}
    interrupted(run)
    for change, message in [
        ({"config": settings(2e-3)}, r"stages\[0\].mixer_rate was 0.001 and is 0.002"),
        ({"config": settings(more=[stage("sft")])}, r"stages\[1\] was added"),
        ({"seed": 5, "overwrite": True}, "seed was not given and is 5"),
        ({"student": hybrid}, "the student has changed"),
    ]:
        with pytest.raises(UserError, match=message):
            distill(**run | change)
    write_chats(tmp_path / chats.name, seed=1)
    with pytest.raises(UserError, match=f"{chats.name} has changed"):
        distill(**run)

    # As the docs say to do for a file that has been repaired.
    saved = json.loads((work_folder(run["out"]) / "settings.json").read_text())
    del saved["contents"][str(data)]
    (work_folder(run["out"]) / "settings.json").write_text(json.dumps(saved))
    assert saved_at(run["out"]) == (0, 2)
    assert distill(**run).stages[0].steps == 4


def test_the_work_folder_is_shared_with_no_one(tiny_llama, one_gdn, chats, tmp_path):
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama, "config": config(chats, stage("fit"))}
    with FileLock(work_folder(run["out"]) / "lock"), pytest.raises(UserError, match="Another run is working"):
        distill(**run)


@pytest.mark.parametrize("name", ["notes.txt", "settings.json"])
def test_a_user_s_folder_is_not_taken_for_the_work_folder(tiny_llama, one_gdn, chats, tmp_path, name):
    (mine := tmp_path / "out.training" / name).parent.mkdir()
    mine.write_text('{"theme": "dark"}')
    with pytest.raises(UserError, match="is in the way"):
        distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=config(chats, stage("fit")))
    assert mine.read_text() == '{"theme": "dark"}'


def test_a_user_s_file_in_the_work_folder_outlives_the_run(tiny_llama, one_gdn, chats, tmp_path):
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama}
    run["config"] = config(chats, stage("distill", 4), hardware=EVERY_STEP)
    interrupted(run)
    (work_folder(run["out"]) / "notes.json").write_text("{}")
    distill(**run)
    assert [path.name for path in work_folder(run["out"]).iterdir()] == ["notes.json"]


def poison(monkeypatch, steps):
    """Make the loss and gradients of these steps NaN, by way of the student's hidden state."""
    calls = iter(range(100))

    def logits(model, hidden, vocabulary, original=prediction.Logits.of):
        return original(
            model, hidden * math.nan if hidden.requires_grad and next(calls) in steps else hidden, vocabulary
        )

    monkeypatch.setattr(prediction.Logits, "of", logits)


def test_a_step_that_is_not_finite_is_skipped(tiny_llama, one_gdn, chats, tmp_path, monkeypatch):
    poison(monkeypatch, {1})
    summary = distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=config(chats, stage("distill")))
    assert summary.stages[0].skipped_steps == 1 and summary.stages[0].held_out.kl < summary.before.kl
    assert [row["loss"] is None for row in metrics(tmp_path / "out") if "loss" in row] == [False, True, False]


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(
    tiny_llama, one_gdn, chats, tmp_path, monkeypatch
):
    settings = config(chats, stage("distill", 9), hardware=EVERY_STEP)
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama, "config": settings}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="5 steps in a row"):
        poison(patch, range(3, 100))
        distill(**run)
    assert saved_at(run["out"]) == (0, 2) and not run["out"].exists()
    assert distill(**run).stages[0].skipped_steps == 0


def test_a_last_update_that_ruins_the_model_is_not_written(tiny_llama, one_gdn, chats, tmp_path):
    settings = config(chats, stage("sft", 1, rate=1e39, mixer_rate=1e39))
    with pytest.raises(UserError, match="not finite"):
        distill(one_gdn, tmp_path / "out", config=settings)
    assert not any(tmp_path.iterdir())


def test_a_full_disk_is_named_and_loses_only_the_last_save(tiny_llama, one_gdn, chats, tmp_path):
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama}
    run["config"] = config(chats, stage("distill", 4), hardware=EVERY_STEP)
    interrupted(run)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not save to .*File too large"):
            distill(**run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_at(run["out"]) == (0, 2) and distill(**run).stages[0].steps == 4


@pytest.mark.parametrize("damaged", ["position.json", "tensors/*"])
def test_a_truncated_save_is_named(tiny_llama, one_gdn, chats, tmp_path, damaged):
    run = {"student": one_gdn, "out": tmp_path / "out", "teacher": tiny_llama}
    run["config"] = config(chats, stage("distill", 4), hardware=EVERY_STEP)
    interrupted(run)
    (path,) = work_folder(run["out"]).rglob(damaged)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"damaged.*to start afresh"):
        distill(**run)
