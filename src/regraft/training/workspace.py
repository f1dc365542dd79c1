"""A training run's work folder: its checkpoint, its metrics and the teacher's generations."""

import shutil
from pathlib import Path

from regraft.checkpoint.output import write_whole
from regraft.training.ranks import on_first_rank, world_size
from regraft.training.snapshots import Entry, load_snapshot, save_snapshot
from regraft.training.summary import Position
from regraft.training.work_folder import WorkFolder

_SAVING, _METRICS, _POSITION = "saving", "metrics.jsonl", "position.json"


class Workspace(WorkFolder):
    """A checkpoint is written under another name and renamed when whole. Only then is the one before it removed."""

    def __init__(self, out: Path) -> None:
        super().__init__(out, "training", disposable=(_SAVING, _METRICS))
        self.generations = self.folder / "generations.jsonl"
        self.metrics = self.folder / _METRICS

    def position(self) -> Position:
        """Where the latest checkpoint stands, or the start."""
        if checkpoints := self._checkpoints():
            return Position.model_validate_json((checkpoints[-1] / _POSITION).read_bytes())
        return Position()

    def save(self, position: Position, tensors: dict[str, Entry]) -> None:
        saving = self.folder / _SAVING
        on_first_rank(lambda: shutil.rmtree(saving, ignore_errors=True))
        save_snapshot(saving, tensors, alone=world_size() == 1)

        def publish() -> None:
            write_whole(saving / _POSITION, position.model_dump_json())
            older = self._checkpoints()
            saving.rename(self._path(position))
            for checkpoint in older:
                self.remove(checkpoint)

        on_first_rank(publish)

    def load(self, position: Position, tensors: dict[str, Entry]) -> None:
        load_snapshot(self._path(position), tensors, alone=world_size() == 1)

    def _path(self, position: Position) -> Path:
        return self.folder / f"checkpoint-{position.stage:03}-{position.step:09}"

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoint-*"))
