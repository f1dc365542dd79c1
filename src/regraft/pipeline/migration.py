"""Opens what earlier releases stored: a stopped run's work folder, and the search in a finished run's OUT.

    version 1   one digest for each input, a model's from its files' times; training state in pickled checkpoints
    version 2   a pair of digests for each input; the work of `search` and `distill` at the top of the folder
    version 3   today's, and the first whose settings have a `format_version`

Settings are converted in memory. The files are converted once the run is known to be the same, and the new settings
are saved last, so a migration that is stopped is simply repeated. Imports no torch until it meets training state.
"""

import copy
import json
import math
import re
import shutil
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from regraft.checkpoint.location import read_json
from regraft.checkpoint.output import write_whole
from regraft.data.sources import fingerprint
from regraft.errors import UserError
from regraft.perf.goal import Goal
from regraft.pipeline.former_aims import former_aim
from regraft.pipeline.run import Run
from regraft.pipeline.settings import STUDENT_KEY, TEACHER_KEY, Stored
from regraft.pipeline.work_folder import GENERATIONS
from regraft.recipes.schedule import Schedule
from regraft.selection.config import is_recurrent, kind_of, window
from regraft.training.config import DistillStage, OnPolicyStage, SftStage

FORMAT_VERSION = 3

_UNMEASURED_WEIGHT_COST = 1.5  # version 1 assumed it of every machine, and version 2 stored it as null
_USUAL_RATES = {
    "distill": DistillStage.usual_mixer_rate,
    "on_policy": OnPolicyStage.usual_mixer_rate,
    "sft": SftStage.usual_mixer_rate,
}
# The defaults of the method `heads` in version 2. A run that was stopped under them ends under them.
_VERSION_2_HEADS = {
    "mixers": [window(256), window(64)]
    + [
        window(min(slots // 2, 512)) | {"kept_tokens": slots - min(slots // 2, 512), "half_life": slots * times}
        for slots in (size << doubling for doubling in range(11) for size in (128, 192))
        for times in (1, 4, 32)
    ],
    "sample": {"texts": 1, "probes": 0, "long_probes": 3},
    "check": {"texts": 0, "probes": 0, "long_probes": 2},
}
_STEP_FOLDERS = {"search": "step-1.searching", "distill": "step-1.training"}
_STAYS_ON_TOP = re.compile(r"settings\.json|lock|written\.json|generations\..*|round-\d+\.json|step-.*|\..*")
_OF_A_JOURNAL = re.compile(r"[\w-]+(\.json)?|metrics\.jsonl")


def is_older(stopped: Stored) -> bool:
    """Whether these are the settings of a run that an earlier release stopped."""
    return bool(stopped) and stopped.get("format_version") != FORMAT_VERSION


def with_stored_cost(goal: Goal, stopped: Stored) -> Goal:
    """Give the goal a stopped run's cost model, which it keeps on whatever machine it goes on."""
    if not stopped:
        return goal
    stored = stopped.get("resolved", stopped).get("weight_cost")
    return goal.model_copy(update={"weight_cost": stored or _UNMEASURED_WEIGHT_COST})


def migrated_settings(stopped: Stored, asked: Stored, run: Run) -> Stored:
    """Return a stopped run's settings in today's format. `asked` are those of `run`, which wants to resume it."""
    assert run.output is not None
    if _is_current(stopped, run.output.work.path):
        return stopped
    try:
        return _migrated_settings(copy.deepcopy(stopped), asked, run, run.output.work.path)
    except (LookupError, TypeError, AttributeError) as error:
        raise _damaged(run.output.work.path, error) from None


def migrated_search_settings(saved: Stored, path: Path) -> Stored:
    """Return the settings of a saved search in today's format. Version 2 was the first to save one."""
    if _is_current(saved, path):
        return saved
    try:
        contents = {name: digest for name, (digest, _) in saved["contents"].items()}
        search = saved["search"] | {"task": (saved["search"]["task"] or "").partition("=")[0]}
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path} is damaged. Fetch it again.") from None
    return saved | {"format_version": FORMAT_VERSION, "contents": contents, "search": search, "files": {}}


def is_outdated_search(saved: Stored) -> bool:
    """Whether a saved search scored version 2's default windows, where today's default is a compressed cache."""
    return (
        "format_version" not in saved and isinstance(saved.get("search"), dict) and _offers_kept_tokens(saved["search"])
    )


def migrate_files(work: Path, command: str, kept_generations: Path | None) -> None:
    """Rearrange the work folder of a stopped `command`. `kept_generations` is its config's `generated.path`."""
    if not (work / "settings.json").is_file() or _is_current(read_json(work / "settings.json"), work):
        return
    try:
        _split_version_1_journals(work)
        if command in _STEP_FOLDERS:
            _move_into_step(work, work / _STEP_FOLDERS[command])
        for checkpoint in sorted(work.glob("step-*.training/checkpoint-*")):
            _unpack_checkpoint(checkpoint)
        for folder in sorted(work.glob("step-*")):
            if re.fullmatch(r"step-\d+", folder.name):
                _unpack_finished_step(folder)
        if command == "distill":
            _adopt_generations(work, kept_generations)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(work, error) from None


def _is_current(settings: Stored, origin: Path) -> bool:
    if settings.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{origin} was written by a later release of regraft. Upgrade regraft to open it.")
    return "format_version" in settings


def _damaged(work: Path, error: Exception) -> UserError:
    return UserError(f"The stopped run is damaged ({error!r}). Delete {work} to start afresh.")


def _migrated_settings(old: Stored, asked: Stored, run: Run, work: Path) -> Stored:
    is_version_1 = any(isinstance(digest, str) for digest in old["contents"].values())
    contents = _contents(old.pop("contents"), asked["contents"], run, is_version_1)
    if "generated" in old:
        old["generated"].pop("path", None)

    as_begun = copy.deepcopy(old)
    _unstate_usual_rates(old, asked)
    if not is_version_1:  # which applied every rate as it stood, stated or not
        as_begun = copy.deepcopy(old)
    if is_version_1 or any(read_json(path).get("lone_tokens") is False for path in work.rglob("position.json")):
        for stage in _stages(as_begun):
            if stage["type"] == "align":
                stage["first_tokens"] = 0
    for begun, compared, todays in zip_longest(*map(_searches, (as_begun, old, asked)), fillvalue=dict[str, Any]()):
        if _offers_kept_tokens(begun):
            begun |= {key: begun[key] or usual for key, usual in _VERSION_2_HEADS.items()}
            compared |= {key: todays.get(key) for key in ("sample", "check")}
        elif compared and old.get("max_kl"):  # the rows of a bound were stored in place of the config's
            compared["check"] = todays.get("check")
    resolved = _resolved(as_begun, run)

    settings = {key: old.get(key) for key in asked}
    if run.schedule.problem is not None and not run.schedule.goal.aims:
        resolved["aim"] = former_aim(run.resumed(resolved).schedule, resolved["recipe"].get("layer_share"))
        if resolved["aim"] == {"layers": settings["layers"]}:  # stored as though it had been given
            settings["layers"] = None
    if "dtype" in asked and asked["dtype"] is None:
        settings["dtype"] = None  # `distill` stored the one that it had chosen
    if "tokens" in asked:
        settings |= _shaping_flags(run.resumed(resolved).schedule, run.schedule, asked)
    if any(mixer.get("sink_logit") for mixer in old.get("mixers", ())) and old["target"]:
        settings["mixers"] = asked["mixers"]  # `search` stored its menu as the target had adapted it
    return settings | {"format_version": FORMAT_VERSION, "contents": contents, "resolved": resolved}


def _contents(old: Stored, today: Stored, run: Run, is_version_1: bool) -> Stored:
    """Return the digests of the inputs. Version 1's become today's where they match one of today's inputs."""
    if is_version_1:
        known = fingerprint([*run.sources, *run.task_files], whole_bytes=0)
        todays = {digest: today[name] for name, digest in known.items()}
        for model in (run.model, run.teacher):
            if model is not None and model.sources:
                todays[model.fingerprint(_version_1_file_digest)] = model.fingerprint()
        contents = {name: todays.get(digest, digest) for name, digest in old.items()}
    else:
        contents = {name: pair and pair[0] for name, pair in old.items()}
    student = contents.pop("the model", contents.get(STUDENT_KEY))
    return contents | {STUDENT_KEY: None if student == contents[TEACHER_KEY] else student}


def _version_1_file_digest(path: Path) -> str:
    """Return the commit of a file in the Hub's cache, and the size and time of any other."""
    if path.parent.parent.name == "snapshots" and path.is_symlink():
        return path.parent.name
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"


def _stages(settings: Stored) -> Iterator[Stored]:
    yield from settings.get("stages", ())
    if isinstance(settings.get("recipe"), dict):
        for step in settings["recipe"]["steps"]:
            yield from step["train"]


def _searches(settings: Stored) -> Iterator[Stored]:
    if "method" in settings:
        yield settings
    if isinstance(settings.get("recipe"), dict):
        yield from (step["search"] for step in settings["recipe"]["steps"] if step["search"])


def _offers_kept_tokens(search: Stored) -> bool:
    """Whether a search of version 2 had the default menu by head."""
    return search.get("method") == "heads" and not search.get("mixers")


def _unstate_usual_rates(old: Stored, asked: Stored) -> None:
    """Earlier releases stored the usual `mixer_rate` for a stage that left it out."""
    for stage, todays in zip_longest(_stages(old), _stages(asked), fillvalue=dict[str, Any]()):
        if "mixer_rate" in stage and stage["mixer_rate"] == _USUAL_RATES[stage["type"]]:
            stage["mixer_rate"] = todays.get("mixer_rate") and stage["mixer_rate"]


def _resolved(old: Stored, run: Run) -> Stored:
    if run.training is not None:
        return {"training": old | {"dtype": run.training.dtype}, "dtype": old["dtype"]}
    if "recipe" in old:
        return {"recipe": old["recipe"]}
    recipe = run.schedule.recipe.stored()
    search = recipe["steps"][0]["search"]
    search |= {key: old[key] for key in search if key in old}
    return {"recipe": recipe}


def _shaping_flags(stored: Schedule, today: Schedule, asked: Stored) -> Stored:
    """Infer the flags that shaped a default recipe. Earlier releases stored only the recipe that came of them."""
    stages, todays = stored.recipe.stage_tokens, today.recipe.stage_tokens
    total = stages + stored.search_tokens
    if asked["tokens"] is None:
        # The budgets that shipped are whole numbers of 1,024 tokens, and a scaled one hardly ever is.
        is_same_budget = stages == todays or (stored.problem is not None and stages % 1024 == 0)
    else:
        is_same_budget = stages == todays or math.isclose(total, asked["tokens"], rel_tol=0.02)
    flags = {"tokens": asked["tokens"] if is_same_budget else total}
    if "recipe" not in asked:
        return flags

    first, kinds = stored.recipe.steps[0], _mixer_kinds(stored)
    if first.search is None:
        name = "supernet"
    elif first.search.method == "loo":
        name = "apriel-h1"
    else:
        name = "auto" if first.only_if_better else "recurrent"
    return flags | {"recipe": name, "mixer": asked["mixer"] if _mixer_kinds(today) <= kinds else min(kinds)}


def _mixer_kinds(schedule: Schedule) -> set[str]:
    """Return the kinds of mixer on offer, as `--mixer` names them."""
    mixers = [mixer for step in schedule.recipe.steps if step.search for mixer in step.search.menu]
    return {kind_of(mixer) if is_recurrent(mixer) else "window" for mixer in mixers}


def _split_version_1_journals(work: Path) -> None:
    """Version 1 kept the teacher's rounds in one folder, and all of a search's scores in one file."""
    from regraft.execution.journal import Journal

    journal = Journal(work)
    for path in sorted(work.glob("generations.jsonl.rounds/*.jsonl")):
        journal.write(f"round-{int(path.stem)}", [json.loads(line) for line in path.read_bytes().splitlines()])
    for path in work.glob("*journal.json"):
        step = path.name.removesuffix("journal.json").rstrip("-") or "step-1"
        saved, search = read_json(path), journal.within(f"{step}.searching")
        for key, value in saved["entries"].items():
            # A job's result now comes with the tokens that were scored and trained for it.
            search.write(key, value if key == "errors" else [value, 0, 0])
        search.write("effort", saved["effort"])
        path.unlink()


def _move_into_step(work: Path, step: Path) -> None:
    step.mkdir(exist_ok=True)
    if (work / "long.jsonl").exists():
        (work / "long.jsonl").rename(work / "step-1-long.jsonl")
    for path in list(work.iterdir()):
        if _OF_A_JOURNAL.fullmatch(path.name) and not _STAYS_ON_TOP.fullmatch(path.name):
            path.rename(step / path.name)


def _unpack_checkpoint(checkpoint: Path) -> None:
    from regraft.pipeline.version_1_state import unpack

    position = read_json(checkpoint / "position.json") | {"files": unpack(checkpoint, checkpoint.with_name("tensors"))}
    write_whole(checkpoint.with_name("position.json"), json.dumps(position))
    # Under this name, a half-deleted one is not unpacked again.
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f"unpacked-{checkpoint.name}")))


def _unpack_finished_step(folder: Path) -> None:
    """Version 1 kept a finished step as a whole checkpoint. Its files become those of a training that has ended."""
    journal = folder.with_name(f"{folder.name}.training")
    summary = read_json(folder / "training.json")
    (journal / "tensors").mkdir(parents=True, exist_ok=True)
    files = {path.name: path.name for path in folder.glob("*.safetensors")}
    for name in files:
        shutil.copyfile(folder / name, journal / "tensors" / name)
    shutil.copyfile(folder / "metrics.jsonl", journal / "metrics.jsonl")
    position = {"stage": len(summary["stages"]), "files": files, "summary": summary}
    write_whole(journal / "position.json", json.dumps(position))
    shutil.rmtree(folder.rename(journal / "unpacked"))


def _adopt_generations(work: Path, kept: Path | None) -> None:
    """`distill` counted the teacher's generations in its training's position, and read `generated.path` in place."""
    position_file, path = work / "step-1.training/position.json", work / GENERATIONS
    position = read_json(position_file) if position_file.is_file() else {}
    if not position.get("generations"):
        return
    read = kept or path
    if not read.is_file() or fingerprint([read], whole_bytes=0)[str(read)] != position["generations"]:
        raise UserError(f"{read} has changed since this run began. Put it back, or delete {work}.")
    if kept is not None:
        shutil.copyfile(kept, path)
    summary = position["summary"]
    made = {"generated_tokens": summary["generated_tokens"], "seconds": summary["generation_seconds"]}
    write_whole(work / "generations.json", json.dumps(made))
