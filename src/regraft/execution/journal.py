"""Where a long job keeps each result that it has finished, so that it can be stopped and resumed."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from regraft.checkpoint.output import write_whole
from regraft.errors import UserError
from regraft.execution.ranks import Job, on_first_rank, share

METRICS, TENSORS = "metrics.jsonl", "tensors"


class Journal:
    """JSON values by key, a file for each. Every rank makes the same calls, and the first reads and writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def within(self, name: str) -> Self:
        """Return the journal of one part of the job."""
        return type(self)(self.folder / name)

    def read(self, key: str) -> Any:
        """Return the entry, or None if there is none."""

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
        """Return the entry. If there is none yet, the ranks `compute` it together."""
        known = self.read(key)
        return self.write(key, compute()) if known is None else known

    def each(self, jobs: Mapping[str, Job], work: Callable[[Job], Any]) -> Iterator[tuple[Any, bool]]:
        """Do `once` for many jobs, which the ranks share. Yield each result, and whether it is new."""
        known = on_first_rank(lambda: {key: self.read(key) for key in jobs})
        results = share((job for key, job in jobs.items() if known[key] is None), work)
        for key, value in known.items():
            if value is None:
                yield self.write(key, next(results)), True
            else:
                yield value, False

    def clear(self) -> None:
        """Delete the journal. Its entries go first, so that a kill leaves none that names a deleted file."""
        for path in self.folder.rglob("*.json"):
            path.unlink()
        shutil.rmtree(self.folder)

    def _path(self, key: str) -> Path:
        name = key if re.fullmatch(r"[\w-]{1,64}", key) else hashlib.sha256(key.encode()).hexdigest()[:32]
        return self.folder / f"{name}.json"
