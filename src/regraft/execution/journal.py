"""The folder beside OUT where a long job keeps what it has finished, so that it can be stopped and resumed."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from regraft.checkpoint.output import DRAFT, finish_output, is_half_moved, staged, work_folder, write_whole
from regraft.checkpoint.written import WRITTEN, folder_digest, is_written_by
from regraft.errors import UserError
from regraft.execution.ranks import Job, on_first_rank, share

METRICS, TENSORS = "metrics.jsonl", "tensors"
_SETTINGS, _LOCK = "settings", "lock"
# These mean nothing without an entry that refers to them.
_DISPOSABLE = {f"{_SETTINGS}.json", _LOCK, DRAFT, METRICS, TENSORS}
_SHOWN_CHANGES = 5


class Journal:
    """JSON values by key, a file for each. Every rank makes the same calls, and the first reads and writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def beside(cls, out: Path, suffix: str) -> Self:
        return cls(work_folder(out, suffix))

    def within(self, name: str) -> Self:
        """For one of the job's steps."""
        return type(self)(self.folder / name)

    def read(self, key: str) -> Any:
        """None if there is no such entry."""

        def parse(path: Path) -> Any:
            try:
                return json.loads(path.read_bytes()) if path.is_file() else None
            except ValueError:
                raise UserError(f"{path} is damaged. Delete {self.folder} to start afresh.") from None

        return on_first_rank(lambda: parse(self._path(key)))

    def write(self, key: str, value: Any) -> Any:
        on_first_rank(lambda: write_whole(self._path(key), json.dumps(value, indent=1)))
        return value

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """What the ranks `compute` together, unless an earlier run has it."""
        return self.write(key, compute()) if (known := self.read(key)) is None else known

    def each(self, jobs: Mapping[str, Job], work: Callable[[Job], Any]) -> Iterator[tuple[Any, bool]]:
        """`once` for many jobs, which the ranks share. Gives each result, and whether it is new."""
        known = on_first_rank(lambda: {key: self.read(key) for key in jobs})
        results = share((job for key, job in jobs.items() if known[key] is None), work)
        for key, value in known.items():
            yield self.write(key, next(results)) if value is None else value, value is None

    @contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Keep other runs out, and refuse work that was done with other `settings`.

        The settings are JSON; under "contents" they may map the names of inputs to their `Fingerprint`. The
        folder is removed when the block succeeds, or fails with nothing worth keeping.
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
                    remove_folder(self.folder)
                lock.release()

    def write_output(self, out: Path, overwrite: bool, inputs: Iterable[Path], fill: Callable[[Path], None]) -> None:
        """`fill` a folder that becomes OUT, unless this run has done so and was then stopped."""

        def write() -> None:
            if not (is_ours := is_written_by(self.folder, out)) or is_half_moved(out):
                with staged(out, overwrite or is_ours, inputs) as folder:
                    fill(folder)
                    self.write(WRITTEN, folder_digest(folder))
            finish_output(out)

        on_first_rank(write)

    def saved_settings(self) -> dict[str, Any]:
        """Those of the stopped run, if there is one."""
        return self.read(_SETTINGS) or {}

    def _path(self, key: str) -> Path:
        name = key if re.fullmatch(r"[\w-]{1,64}", key) else hashlib.sha256(key.encode()).hexdigest()[:32]
        return self.folder / f"{name}.json"

    def _claim(self, lock: FileLock, settings: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._path(_SETTINGS).exists() and {path.name for path in self.folder.iterdir()} - {_LOCK, DRAFT}:
            raise UserError(f"{self.folder} is in the way: a run keeps its work there. Move it, or choose another OUT.")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.folder}. Wait for it, or choose another OUT.") from None
        changed = list(changes(_relocated(self.saved_settings(), settings), settings))
        if changed and self._holds_work():
            more = f"; and {len(changed) - _SHOWN_CHANGES} more" if len(changed) > _SHOWN_CHANGES else ""
            raise UserError(
                f"{self.folder} holds a stopped run with other settings: {'; '.join(changed[:_SHOWN_CHANGES])}{more}. "
                "Put them back to resume it, or delete that folder to start afresh."
            )
        self.write(_SETTINGS, settings)

    def _holds_work(self) -> bool:
        return any(path.name not in _DISPOSABLE for path in self.folder.iterdir())


def remove_folder(folder: Path) -> None:
    """Renames it first, so that a kill cannot leave half of it under its name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    # On a network file system the open lock file lingers, and with it its folder.
    shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def _is_same(stored: Any, fingerprint: Any) -> bool:
    if not (stored and fingerprint):
        return stored == fingerprint
    return stored == fingerprint[1] if isinstance(stored, str) else stored[0] == fingerprint[0]


def _relocated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`old`, with today's path for each input that has only been moved or copied."""
    before, now, text = old.get("contents", {}), new.get("contents", {}), json.dumps(old)
    arrived = [name for name in now if name not in before]
    for gone in (name for name in before if name not in now):
        if found := next((name for name in arrived if _is_same(before[gone], now[name])), None):
            arrived.remove(found)
            for start in '"=':  # a path stands alone, or ends a task's NAME=PATH
                text = text.replace(start + json.dumps(gone)[1:], start + json.dumps(found)[1:])
    return json.loads(text)


def changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """How two runs' settings differ, in words."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if key == "contents" and isinstance(old, dict):
        yield from (f"{name} has changed" for name in new if name in old and not _is_same(old[name], new[name]))
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}[{name}]" if isinstance(name, int) else f"{key}.{name}".lstrip(".")
            yield from changes(old.get(name), new.get(name), inner)
    elif isinstance(old, dict) or isinstance(new, dict):
        yield f"{key} was {'added' if old is None else 'removed'}"
    elif old != new:
        yield f"{key} was {json.dumps(old)} and is {json.dumps(new)}"
