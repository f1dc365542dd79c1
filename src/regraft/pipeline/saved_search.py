"""The folder search/ in OUT: what a search learnt of the teacher, which serves a later run with another aim."""

import shutil
from pathlib import Path
from typing import Any

from regraft.checkpoint.digest import Fingerprint
from regraft.checkpoint.location import read_json
from regraft.checkpoint.output import staged
from regraft.checkpoint.writer import write_json
from regraft.data.sources import fingerprint
from regraft.errors import UserError
from regraft.execution.journal import Journal, changes
from regraft.pipeline.request import SAVED_SEARCH, Request

_SETTINGS = "settings.json"
# What depends on the aim; and fitted recurrent mixers, which can be as large as the model.
_LEFT_OUT = shutil.ignore_patterns("chosen.json", "effort.json", "fit-*", _SETTINGS)


def save_search(request: Request, tokenizer: Fingerprint, journal: Journal, out: Path) -> None:
    journal.folder.mkdir(exist_ok=True)  # an earlier release kept none once its search was over
    shutil.copytree(journal.folder, out / SAVED_SEARCH, ignore=_LEFT_OUT)
    write_json(out / SAVED_SEARCH / _SETTINGS, _settings(request, tokenizer))


def check_reuse(request: Request, tokenizer: Fingerprint) -> None:
    """Refuse a search whose scores would not be this request's."""
    assert request.reuse is not None
    if not request.schedule.reusable:
        raise UserError("--reuse needs a recipe whose only search is of the teacher, in its first step.")
    if differences := list(changes(read_json(request.reuse / SAVED_SEARCH / _SETTINGS), _settings(request, tokenizer))):
        raise UserError(
            f"The search in {request.reuse} was made with other settings: {'; '.join(differences[:3])}. "
            "Change only --speedup, --cache, --max-kl, --batch or the device, or leave out --reuse."
        )


def restore_search(earlier: Path, journal: Journal) -> None:
    if not journal.folder.exists():
        with staged(journal.folder, overwrite=False) as folder:
            shutil.copytree(earlier / SAVED_SEARCH, folder, ignore=_LEFT_OUT, dirs_exist_ok=True)


def _settings(request: Request, tokenizer: Fingerprint) -> dict[str, Any]:
    search, problem = request.schedule.steps[0].step.search, request.schedule.problem
    assert search is not None and problem is not None
    return {
        "contents": {
            "the teacher": request.teacher.fingerprint(),
            "the tokenizer or its chat template": tokenizer,
            "the data": Fingerprint(" ".join(each.digest for each in fingerprint(request.data).values())),
        },
        "context": problem.context,
        "seed": request.seed,
        "search": search.model_dump(mode="json"),
        "generated": request.schedule.recipe.generated.model_dump(mode="json"),
        "mixers": problem.menu.names,
    }
