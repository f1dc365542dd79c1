"""The folder beside OUT in which a run keeps what it has finished, so that it can be stopped and resumed.

    settings.json       what the run was asked, what it read, and the recipe that it resolved
    generations.*       the teacher's own writing, and round-N.json while that is being written
    step-N.searching/   the journal of a step's search, with its result in step-N-search.json
    step-N.training/    the journal of a step's training
    written.json        the digest of OUT, once that is written

Imports no torch.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from regraft.checkpoint.digest import spans
from regraft.checkpoint.output import DRAFT, is_half_moved, work_folder, write_whole
from regraft.errors import UserError

GENERATIONS = "generations.jsonl"
_SETTINGS, _LOCK, _WRITTEN = "settings.json", "lock", "written.json"
_SUFFIXES = {"retrofit": "retrofitting", "search": "searching", "distill": "training"}
_OURS = re.compile(
    r"settings\.json|lock|writing|written\.json|generations\.jsonl?(\.\w+)?|round-\d+\.json"
    r"|step-\d+(\.searching|\.training|-search\.json|-score\.json|-long\.jsonl)"
)


class WorkFolder:
    """Only the first rank calls the methods that write."""

    def __init__(self, out: Path, command: str) -> None:
        self._out, self.path = out, work_folder(out, _SUFFIXES[command])
        self._removed = self.path.with_name(f".{self.path.name}.removed")
        self._lock = FileLock(self.path / _LOCK)

    def stopped_settings(self) -> dict[str, Any]:
        """Return the settings of the stopped run whose work is here, or nothing if there is none.

        Refuses a folder that is not a run's, or that another process is working in.
        """
        if not self.path.exists():
            return {}
        if not self.path.is_dir():
            raise self._in_the_way()
        if not (self.path / _SETTINGS).exists():
            if {path.name for path in self.path.iterdir()} - {_LOCK, DRAFT}:
                raise self._in_the_way()
            return {}
        try:
            settings = json.loads((self.path / _SETTINGS).read_bytes())
        except ValueError:
            raise UserError(f"{self.path / _SETTINGS} is damaged. Delete {self.path} to start afresh.") from None
        if not (isinstance(settings, dict) and isinstance(settings.get("contents"), dict)):
            raise self._in_the_way()
        return settings if self._holds_work() else {}

    def record_output(self, folder: Path) -> None:
        """Note the digest of the folder that is about to become OUT."""
        write_whole(self.path / _WRITTEN, json.dumps(_output_digest(folder)))

    def has_written_output(self) -> bool:
        """Whether OUT is the work of the run that keeps this folder."""
        entry = self.path / _WRITTEN
        return entry.is_file() and (is_half_moved(self._out) or _output_digest(self._out) in entry.read_text())

    def check_unlocked(self) -> None:
        if (self.path / _LOCK).exists():
            self.lock()
            self._lock.release()

    def lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.path}. Wait for it, or choose another OUT.") from None

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        write_whole(self.path / _SETTINGS, json.dumps(settings, indent=1))

    @contextmanager
    def removed_when_done(self) -> Iterator[None]:
        """Remove the work when the block succeeds, or fails with nothing worth keeping. Then release the lock."""
        finished = False
        try:
            yield
            finished = True
        finally:
            if self._lock.is_locked:
                try:
                    if finished or not self._holds_work():
                        self._remove()
                finally:
                    self._lock.release()

    def _holds_work(self) -> bool:
        """Tensors and metrics mean nothing without a journal entry that refers to them, so they do not count."""
        entries = (path for path in self.path.rglob("*.json") if path != self.path / _SETTINGS)
        return any(entries) or any(self.path.glob(f"{GENERATIONS}*"))

    def _remove(self) -> None:
        """Remove what runs write here. A file that the user has put beside that stays, and so does the folder."""
        entries = sorted(self.path.iterdir(), key=lambda path: path.name == _SETTINGS)
        ours = [path for path in entries if _OURS.fullmatch(path.name) or path.name == DRAFT]
        # What is renamed first is never seen half deleted.
        shutil.rmtree(self._removed, ignore_errors=True)
        if ours == entries:
            self.path.rename(self._removed)
        else:
            self._removed.mkdir()
            for path in ours:
                path.rename(self._removed / path.name)
        # On a network file system the open lock file lingers, and with it its folder.
        shutil.rmtree(self._removed, ignore_errors=True)

    def _in_the_way(self) -> UserError:
        return UserError(f"{self.path} is in the way: a run keeps its work there. Move it, or choose another OUT.")


def _output_digest(folder: Path) -> str:
    """Digest samples of a model or a surgery. The report is left out, since it is added later."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("config.json"), *folder.glob("*.safetensors"), *folder.glob("surgery.yaml")]):
        for _, data in spans(path):
            digest.update(data)
    return digest.hexdigest()
