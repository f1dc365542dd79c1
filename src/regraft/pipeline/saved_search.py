"""The folder search/ in OUT: what a search learnt of the teacher, which serves a later run with another aim."""

import shutil
from pathlib import Path
from typing import Any

from regraft.checkpoint.digest import file_digest
from regraft.checkpoint.location import read_json
from regraft.checkpoint.writer import write_json
from regraft.errors import UserError
from regraft.pipeline.migration import FORMAT_VERSION, is_outdated_search, migrated_search_settings
from regraft.pipeline.run import Run
from regraft.pipeline.settings import TASKS_KEY, TEACHER_KEY, TOKENIZER_KEY, Stored, describe_changes
from regraft.selection.saved import check_saved_search
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say

_FOLDER = "search"
_SETTINGS = f"{_FOLDER}/settings.json"


def save_search(run: Run, contents: dict[str, Any], journal: Path, out: Path) -> None:
    """Copy a finished search from its journal's folder into `out`. `contents` has the digests of the run's inputs."""
    (out / _FOLDER).mkdir()
    files = {name: file_digest(journal / name) for name in _copy(journal, out / _FOLDER)}
    write_json(out / _SETTINGS, _settings(run, contents) | {"files": files})


def check_reuse(run: Run, contents: dict[str, Any]) -> bool:
    """Refuse a search that is damaged, or made with other settings. Return whether its scores serve this run."""
    assert run.reuse is not None
    if not (run.reuse / _SETTINGS).is_file():
        raise UserError(f"--reuse takes the OUT of a finished retrofit, and {run.reuse} has no {_SETTINGS}.")
    if not run.schedule.reusable:
        raise UserError("--reuse needs a recipe whose only search is of the teacher, in its first step.")
    problem = run.schedule.problem
    has_default_menu = problem is not None and problem.config.offers_cache and not problem.whole_layers
    if has_default_menu and is_outdated_search(read_json(run.reuse / _SETTINGS)):
        say(f"The search in {run.reuse} is of kept tokens, which a compressed cache has replaced. Searching afresh.")
        return False
    saved = _read_settings(run.reuse / _SETTINGS)
    files = saved.pop("files")
    saved.get("search", {}).pop("check", None)  # version 2 stored it, though each score is known by its rows
    if changes := describe_changes(saved, _settings(run, contents)):
        raise UserError(
            f"The search in {run.reuse} was made with other settings: {changes}. "
            "Change only the aim, --batch or the device, or leave out --reuse."
        )
    folder = run.reuse / _FOLDER
    check_saved_search(folder, problem)
    for name, digest in files.items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise UserError(f"{folder / name} is missing or damaged. Fetch it again, or leave out --reuse.")
    return True


def copy_search(earlier: Path, journal: Path) -> None:
    """Put the search of the finished run `earlier` into a journal's folder, over any copy that a stopped run left."""
    _copy(earlier / _FOLDER, journal)


def searched_teacher(hybrid: Blueprint) -> str | None:
    """Return the fingerprint of the teacher that the hybrid's search was made on, if it has kept that search."""
    path = hybrid.location.file(_SETTINGS)
    return None if path is None else _read_settings(path)["contents"].get(TEACHER_KEY)


def _copy(source: Path, target: Path) -> list[str]:
    names = [str(path) for path in check_saved_search(source)]
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
    return names


def _read_settings(path: Path) -> Stored:
    saved = migrated_search_settings(read_json(path), path)
    if not (isinstance(saved.get("contents"), dict) and isinstance(saved.get("files"), dict)):
        raise UserError(f"{path} is damaged. Fetch it again.")
    return saved


def _settings(run: Run, contents: dict[str, Any]) -> Stored:
    """Describe the search. OUT may be published, so data and tasks are known by their digests alone."""
    search, problem = run.schedule.recipe.steps[0].search, run.schedule.problem
    assert search is not None and problem is not None
    digests = {name: digest for name, digest in contents.items() if name in (TEACHER_KEY, TOKENIZER_KEY)}
    digests["the data"] = " ".join(contents[path] for path in dict.fromkeys(source.path for source in run.data))
    digests["the task"] = contents.get(TASKS_KEY) or " ".join(contents[str(path)] for path in search.files)
    scoring = search.model_dump(mode="json", exclude={"task", "check", "gate_tokens"})
    return {
        "format_version": FORMAT_VERSION,
        "contents": digests,
        "context": problem.context,
        "seed": run.seed,
        "search": scoring | {"task": (search.task or "").partition("=")[0]},
        "generated": run.schedule.recipe.generated.model_dump(mode="json"),
        "mixers": problem.menu.description,
    }
