"""What a run has trained so far: a file for each part, laid over the student that it began with."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from regraft.checkpoint.output import sync
from regraft.checkpoint.reader import Stored, file_tensors
from regraft.errors import UserError
from regraft.execution.journal import TENSORS, Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import read_tensor
from regraft.model.causal_lm import FP32_PARAMETERS
from regraft.plan.weight import cast
from regraft.schema import parse_config
from regraft.surgery.blueprint import Blueprint
from regraft.training.summary import Position

POSITION = "position"
_SCALAR = "[]"  # ends the name of a scalar, which is stored as a vector since tensors are read by rows


class TrainingState:
    """Tensors are whole and float32, so any number of ranks can resume. A file never changes once it is written.

    It counts from when the journal's position names it, and is deleted when that no longer does.
    """

    def __init__(self, student: Blueprint, journal: Journal) -> None:
        self.student, self.journal, self._folder = student, journal, journal.folder / TENSORS
        self.position = parse_config(Position, journal.read(POSITION) or {}, str(journal.folder / f"{POSITION}.json"))
        self.committed, self._committed_best = dict(self.position.files), self.position.best_files or {}

    def model(self, files: Mapping[str, str] | None = None) -> Blueprint:
        """The student with the weights in `files`, by default the position's."""
        plan = dict(self.student.plan)
        for file in (self.position.files if files is None else files).values():
            plan |= {name: stored for name, stored in self._tensors(file).items() if name in plan}
        return replace(self.student, plan=plan)

    def result(self) -> Blueprint:
        """The best `model` if one is kept, and else the last, rounded to the dtypes that the student is stored in."""
        plan = dict(self.model(self.position.best_files).plan)
        for name, weight in self.student.plan.items():
            plan[name] = plan[name] if name.endswith(FP32_PARAMETERS) else cast(plan[name], weight.dtype)
        return self.student.changed(self.student.architecture, plan)

    def extras(self, part: str, device: torch.device) -> dict[str, Tensor]:
        """What this stage has saved beside a part's weights."""
        tensors = self._tensors(self.position.files[part]) if part in self.position.files else {}
        extras = {name: stored for name, stored in tensors.items() if name not in self.student.plan}
        return {
            name.removesuffix(_SCALAR): read_tensor(stored, torch.float32, device)[0 if name.endswith(_SCALAR) else ...]
            for name, stored in extras.items()
        }

    def save(self, tensors: Mapping[str, Tensor]) -> str:
        """Write one part's tensors, on any rank, and return the file's name."""
        if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name in self.student.plan):
            raise self.diverged("left weights that are not finite")
        return save_tensors(self._folder, tensors)

    def commit(self) -> None:
        self.journal.write(POSITION, self.position.model_dump(mode="json"))
        self.committed, self._committed_best = dict(self.position.files), self.position.best_files or {}
        self.delete_unused()

    def delete_unused(self) -> None:
        used = {*self.committed.values(), *self.position.files.values(), *self._committed_best.values()}

        def delete() -> None:
            for path in self._folder.glob("*"):
                if path.name not in used:
                    path.unlink()

        on_first_rank(delete)

    def diverged(self, problem: str) -> UserError:
        return UserError(
            f"Stage {self.position.stage + 1} {problem}. Nothing of that was saved. Check that both models give finite "
            "logits, or lower the stage's learning rates and delete the stopped run's folder."
        )

    def _tensors(self, file: str) -> dict[str, Stored]:
        try:
            return file_tensors(self._folder / file)
        except (UserError, FileNotFoundError) as error:
            raise UserError(
                f"The saved state is damaged ({error}). Delete {self.journal.folder} to start afresh."
            ) from None


def save_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> str:
    path = folder / f"{secrets.token_hex(8)}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    named = {name + _SCALAR * (not each.ndim): torch.atleast_1d(each.detach()) for name, each in tensors.items()}
    try:
        save_file({name: each.contiguous() for name, each in named.items()}, path)
    except SafetensorError as error:
        raise UserError(f"Could not save to {folder} ({error}). The run will resume from its last save.") from None
    sync(path)
    return path.name
