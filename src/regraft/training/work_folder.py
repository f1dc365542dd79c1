"""The folder beside OUT where a long command keeps its work until it is done."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.errors import UserError
from regraft.training.ranks import on_first_rank

_SHOWN_CHANGES = 5
_BOOKKEEPING = {"lock", "settings.json", "writing"}


class WorkFolder:
    def __init__(self, out: Path, suffix: str) -> None:
        self.folder = out.parent / f"{out.name}.{suffix}"

    @contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out, and refuse to go on from work that was done with other `settings`.

        Every rank enters. The folder is removed when the run succeeds, or fails with nothing worth keeping.
        """
        lock, finished = FileLock(self.folder / "lock"), False
        try:
            on_first_rank(lambda: self._claim(lock, settings))
            yield
            finished = True
        finally:
            if lock.is_locked:
                if finished or not self.has_work():
                    remove(self.folder)
                lock.release()

    def has_work(self) -> bool:
        return any(path.name not in _BOOKKEEPING for path in self.folder.iterdir())

    def saved_settings(self) -> dict[str, Any]:
        path = self.folder / "settings.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}

    def write(self, name: str, text: str) -> None:
        """The file appears whole or not at all."""
        draft = self.folder / "writing"
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / name)

    def _claim(self, lock: FileLock, settings: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.saved_settings() and {path.name for path in self.folder.iterdir()} - _BOOKKEEPING:
            raise UserError(f"{self.folder} is in the way: a run keeps its work there. Move it, or choose another OUT.")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.folder}. Wait for it, or choose another OUT.") from None
        changes = list(_changes(self.saved_settings(), json.loads(json.dumps(settings))))
        if changes and self.has_work():
            more = f"; and {len(changes) - _SHOWN_CHANGES} more" if len(changes) > _SHOWN_CHANGES else ""
            raise UserError(
                f"{self.folder} holds a stopped run with other settings: {'; '.join(changes[:_SHOWN_CHANGES])}{more}. "
                "Put them back to resume it, or delete that folder to start afresh."
            )
        self.write("settings.json", json.dumps(settings, indent=2))


def remove(folder: Path) -> None:
    """Renames first, so that a kill cannot leave half of it under its name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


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
