"""The folder beside OUT where a run keeps its work until it is done."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.errors import UserError
from regraft.training.ranks import on_first_rank, world_size
from regraft.training.snapshots import Entry, load_snapshot, save_snapshot
from regraft.training.summary import Position

_SHOWN_CHANGES = 5


class Workspace:
    """A checkpoint is written under another name and renamed when whole. Only then is the one before it removed."""

    def __init__(self, out: Path) -> None:
        self.folder = out.parent / f"{out.name}.training"
        self.generations = self.folder / "generations.jsonl"
        self.metrics = self.folder / "metrics.jsonl"
        self._settings = self.folder / "settings.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. The folder is removed when the run succeeds, or fails with nothing worth keeping."""
        lock = FileLock(self.folder / "lock")
        on_first_rank(lambda: self._claim(lock))
        finished = False
        try:
            yield
            finished = True
        finally:
            if lock.is_locked:
                if finished or not (self._checkpoints() or any(self.folder.glob(f"*{self.generations.stem}*"))):
                    self._remove(self.folder)
                lock.release()

    def saved_settings(self) -> dict[str, Any]:
        return json.loads(self._settings.read_text()) if self._settings.is_file() else {}

    def begin(self, settings: Mapping[str, Any]) -> Position:
        """Where the run stands. Refuses to go on from a checkpoint that was made with other settings."""
        checkpoints = self._checkpoints()
        changes = list(_changes(self.saved_settings(), json.loads(json.dumps(settings))))
        if checkpoints and changes:
            more = f"; and {len(changes) - _SHOWN_CHANGES} more" if len(changes) > _SHOWN_CHANGES else ""
            raise UserError(
                f"{self.folder} holds a stopped run with other settings: {'; '.join(changes[:_SHOWN_CHANGES])}{more}. "
                "Put them back to resume it, or delete that folder to start afresh."
            )
        if checkpoints:
            return Position.model_validate_json((checkpoints[-1] / "position.json").read_text())
        if changes:
            for stale in self.folder.glob(f"*{self.generations.stem}*"):
                self._remove(stale)
            _write(self._settings, json.dumps(settings, indent=2))
        return Position()

    def save(self, position: Position, tensors: dict[str, Entry]) -> None:
        partial = self.folder / "saving"
        on_first_rank(lambda: shutil.rmtree(partial, ignore_errors=True))
        save_snapshot(partial, tensors, alone=world_size() == 1)

        def publish() -> None:
            _write(partial / "position.json", position.model_dump_json())
            older = self._checkpoints()
            if self._path(position) not in older:  # a resumed run comes to the same step again
                partial.rename(self._path(position))
            for checkpoint in older:
                if checkpoint != self._path(position):
                    self._remove(checkpoint)

        on_first_rank(publish)

    def load(self, position: Position, tensors: dict[str, Entry]) -> None:
        load_snapshot(self._path(position), tensors, alone=world_size() == 1)

    def _claim(self, lock: FileLock) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._settings.exists() and {path.name for path in self.folder.iterdir()} - {"lock", "writing"}:
            raise UserError(f"{self.folder} is in the way: a run keeps its work there. Move it, or choose another OUT.")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.folder}. Wait for it, or choose another OUT.") from None

    def _path(self, position: Position) -> Path:
        return self.folder / f"checkpoint-{position.stage:03}-{position.step:09}"

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoint-*"))

    def _remove(self, path: Path) -> None:
        """Renames first, so that a kill cannot leave half of it under its name."""
        if path.is_dir():
            doomed = path.with_name(f".{path.name}.removed")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(path.rename(doomed))
        else:
            path.unlink()


def _write(path: Path, text: str) -> None:
    draft = path.with_name("writing")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if key == "contents" and isinstance(old, dict):
        yield from (f"{name} has changed" for name in new if name in old and old[name] != new[name])
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}[{name}]" if isinstance(name, int) else f"{key}.{name}".lstrip(".")
            yield from _changes(old.get(name), new.get(name), inner)
    elif isinstance(old, dict) or isinstance(new, dict):
        yield f"{key} was {'added' if old is None else 'removed'}"
    elif old != new:
        yield f"{key} was {json.dumps(old)} and is {json.dumps(new)}"
