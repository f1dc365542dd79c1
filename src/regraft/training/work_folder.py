"""The folder beside OUT where a long job keeps its work until it is done, so that it can be stopped and resumed."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.checkpoint.output import DRAFT, write_whole
from regraft.errors import UserError
from regraft.training.ranks import on_first_rank

_SETTINGS, _LOCK = "settings.json", "lock"
_SHOWN_CHANGES = 5


class WorkFolder:
    """OUT.suffix. Anything in it counts as work worth keeping, except for the names in `disposable`."""

    def __init__(self, out: Path, suffix: str, disposable: Collection[str] = ()) -> None:
        self.folder = out.parent / f"{out.name}.{suffix}"
        self._disposable = {_SETTINGS, _LOCK, DRAFT, *disposable}

    @contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out, and refuse work that was done with other `settings`. Every rank must enter it.

        The settings are JSON; under "contents" they may map the names of inputs to their digests. The folder is
        removed when the block succeeds, or fails with nothing worth keeping.
        """
        lock = FileLock(self.folder / _LOCK)
        finished = False
        try:
            on_first_rank(lambda: self._claim(lock, json.loads(json.dumps(settings))))
            yield
            finished = True
        finally:
            if lock.is_locked:
                if finished or not self._holds_work():
                    self.remove(self.folder)
                lock.release()

    def saved_settings(self) -> dict[str, Any]:
        """Those of the stopped run, if there is one."""
        try:
            return json.loads((self.folder / _SETTINGS).read_text())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError:
            raise self._in_the_way() from None

    def remove(self, folder: Path) -> None:
        """Renames it first, so that a kill cannot leave half of it under its name."""
        doomed = folder.with_name(f".{folder.name}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        # On a network file system the open lock file lingers, and with it its folder.
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)

    def _claim(self, lock: FileLock, settings: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self.folder.iterdir()}
        if _SETTINGS not in names and names - {_LOCK, DRAFT}:
            raise self._in_the_way()
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.folder}. Wait for it, or choose another OUT.") from None
        changes = list(_changes(self.saved_settings(), settings))
        if changes and self._holds_work():
            more = f"; and {len(changes) - _SHOWN_CHANGES} more" if len(changes) > _SHOWN_CHANGES else ""
            raise UserError(
                f"{self.folder} holds a stopped run with other settings: {'; '.join(changes[:_SHOWN_CHANGES])}{more}. "
                "Put them back to resume it, or delete that folder to start afresh."
            )
        for leftover in self.folder.glob(".*.removed"):
            shutil.rmtree(leftover)
        write_whole(self.folder / _SETTINGS, json.dumps(settings, indent=2))

    def _holds_work(self) -> bool:
        return any(path.name not in self._disposable for path in self.folder.iterdir())

    def _in_the_way(self) -> UserError:
        return UserError(f"{self.folder} is in the way: a run keeps its work there. Move it, or choose another OUT.")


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
