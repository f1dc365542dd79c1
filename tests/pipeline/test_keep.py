"""`--task` and `--keep`: a hybrid that is made for the user's own prompts."""

import json
import random

import pytest

import regraft
from regraft.pipeline.task_findings import notes_on_trials
from regraft.surgery.blueprint import open_model
from tests.events import message, stopped_at
from tests.pipeline.test_floor import BRIEF, swap_step
from tests.pipeline.test_retrofit import write_recipe

SMALL = {"answer_tokens": 3, "tokens": 3000}


@pytest.fixture(scope="module", autouse=True)
def in_float32(quick_timing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGRAFT_DTYPE", "float32")
        yield


def write_task(path, documents=6, questions=8, **fields):
    rows = [
        {"context": f"Secret {at}: {random.Random(at).randbytes(150).hex()}", "question": f"Why {item}?", **fields}
        for at in range(documents)
        for item in range(questions)
    ]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return f"clinic={path}"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("private") / "patients.jsonl")


@pytest.fixture(scope="module")
def finished(tiny_llama, task, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "out"
    return out, regraft.retrofit(tiny_llama, out, tasks=task, keep=0.8, **SMALL)


def trials(report):
    return report.steps[0].search.candidates


def test_the_smallest_trial_that_keeps_the_share_is_built_and_judged_on_other_questions(finished):
    _, report = finished
    chosen, passing = report.steps[0].search.chosen, [each for each in trials(report) if each.meets_goal]
    assert 1 < len(trials(report)) <= 5 and chosen.cache_ratio == min(each.cache_ratio for each in passing)
    assert all((each.tasks[0].estimated_kept >= 0.8) == each.meets_goal for each in trials(report))
    assert report.cache_ratio == pytest.approx(chosen.cache_ratio) and report.goal.context == 512
    assert (chosen.tasks[0].questions, report.quality["tasks"]["clinic"]["questions"]) == (16, 24)
    assert report.quality["fail_under"]["threshold"] == 0.8


def test_out_holds_no_text_or_name_of_the_users(finished):
    for path in (path for path in finished[0].rglob("*") if path.is_file()):
        assert not [word for word in (b"Secret", b"Why 1", b"patients", b"clinic") if word in path.read_bytes()], path


def test_eval_leaves_out_the_questions_that_were_used_wherever_they_are_now(finished, tmp_path, capsys):
    regraft.convert(finished[0], tmp_path / "copy")
    longer = write_task(tmp_path / "longer.jsonl", documents=7, answer="yes")
    found = regraft.eval(tmp_path / "copy", tasks=[longer], answer_tokens=1, limit=30)
    assert found["tasks"]["clinic"]["questions"] == 30 and "leaving out 24 questions" in capsys.readouterr().err


def test_a_stopped_run_repeats_no_trial_and_refuses_other_questions(tiny_llama, finished, tmp_path, capsys):
    task = write_task(tmp_path / "moved.jsonl")
    with stopped_at(message("trial 2")):
        regraft.retrofit(tiny_llama, tmp_path / "out", tasks=task, keep=0.8, **SMALL)
    other = write_task(tmp_path / "other.jsonl", questions=9)
    for dry_run in (True, False):
        with pytest.raises(regraft.UserError, match=r"a task.* has changed"):
            regraft.retrofit(tiny_llama, tmp_path / "out", tasks=other, keep=0.8, dry_run=dry_run, **SMALL)
    capsys.readouterr()
    report = regraft.retrofit(tiny_llama, tmp_path / "out", tasks=task, keep=0.8, **SMALL)
    assert trials(report) == trials(finished[1]) and "trial 1" not in capsys.readouterr().err


def test_reuse_keeps_the_trials_and_says_when_no_cache_keeps_the_share(tiny_llama, task, finished, tmp_path, capsys):
    report = regraft.retrofit(tiny_llama, tmp_path / "out", tasks=task, keep=0.9999, reuse=finished[0], **SMALL)
    assert "trial 1" not in capsys.readouterr().err and report.trained_tokens == 0
    assert report.cache_ratio > finished[1].cache_ratio and "No hybrid that was tried" in str(report)
    with pytest.raises(regraft.UserError, match="the task has changed"):
        regraft.retrofit(tiny_llama, cache=0.5, tokens=3000, context=512, reuse=finished[0], dry_run=True)


def test_a_search_keeps_every_task_and_asks_what_is_held_out(tiny_llama, task, tmp_path):
    choosing = write_task(tmp_path / "b.jsonl", 1, 12, choices=["yes", "no"], answer="no").replace("clinic=", "b=")
    config = {"sample": {"texts": 0, "probes": 0, "long_probes": 1}, "scorer_tokens": 512}
    flags = {"method": "heads", "task": [task, choosing], "keep": 0.7, "answer_tokens": 2, "config": config}
    result = regraft.search(tiny_llama, tmp_path / "out", **flags)
    assert len(result.chosen.tasks) == 2 and min(each.estimated_kept for each in result.chosen.tasks) >= 0.7
    assert sum("held-out questions of task" in note for note in result.notes) == 2


def test_the_notes_say_when_the_held_out_questions_disagree(finished):
    steps, quality = finished[1].steps, finished[1].quality
    for kept, disagrees in (0.79, True), (0.81, False), (None, False):
        notes = notes_on_trials(steps, {"fail_under": quality["fail_under"] | {"kept": {"clinic": kept}}})
        assert ("disagree" in notes[-1]) == disagrees


def test_a_recurrent_mixer_is_placed_by_the_task_and_its_training_is_checked(tiny_llama, task, chats, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", swap_step(train=[BRIEF]))
    report = regraft.retrofit(tiny_llama, tmp_path / "out", recipe=recipe, data=chats, tasks=task, answer_tokens=2)
    (step,) = report.steps
    assert report.goal.keep == 0.99 and step.discarded == (step.trained_score.kl >= step.search.chosen.kl)
    assert [spec.label for spec in open_model(tmp_path / "out").architecture.mixers].count("gdn") == 1


def test_the_dry_run_plans_for_the_prompts_and_says_how_many_questions_would_do(tiny_llama, task, tmp_path):
    roomy = tmp_path / "roomy"
    regraft.convert(tiny_llama, roomy, [{"embeddings": {"max_position_embeddings": 8192}}])
    long = write_task(tmp_path / "long.jsonl", system=100 * "Be kind. ")
    forecast, stated = (regraft.retrofit(roomy, tasks=long, dry_run=True, context=size) for size in (None, 4096))
    assert (forecast.goal.context, stated.goal.context) == (1408, 4096) and "need only 1,408" in " ".join(stated.notes)
    assert all(words in " ".join(forecast.notes) for words in ("381 right answers", "at least 762", "About 1,999"))
    tight, ample = (" ".join(regraft.retrofit(tiny_llama, tasks=task, keep=k, dry_run=True).notes) for k in (0.8, 0.6))
    assert "may have too few" in tight and "too few" not in ample


MISTAKES = {
    "no task": (["--keep", 0.99], "Add --task"),
    "a percentage": (["--task", "TASK", "--keep", 99], "such as 0.99"),
    "two aims": (["--task", "TASK", "--keep", 0.9, "--cache", 0.2], "either --cache or --keep"),
    "no name": (["--task", "few.jsonl"], "NAME=FILE"),
    "no file": (["--task", "a=absent.jsonl"], "absent.jsonl"),
    "one name": (["--task", "a=few.jsonl", "--task", "a=long.jsonl"], "one name"),
    "too few": (["--task", "a=few.jsonl"], "too few different questions"),
    "too long": (["--task", "a=long.jsonl"], "long.jsonl, line 1"),
}


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]], ids=["run", "dry run"])
@pytest.mark.parametrize(("flags", "words"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_told_at_once(cli, tiny_llama, task, tmp_path, monkeypatch, flags, words, dry_run):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path / "few.jsonl", 1, 2)
    write_task(tmp_path / "long.jsonl", system=100 * "Be kind. ")
    status, out, err = cli(
        "retrofit", tiny_llama, "out", *(task if word == "TASK" else word for word in flags), *dry_run
    )
    assert (status, out) == (2, "") and words in err and len(list(tmp_path.iterdir())) == 2
