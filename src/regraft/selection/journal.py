"""Scores that are already known, so that a stopped search goes on where it was."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regraft.checkpoint.output import write_whole
from regraft.selection.result import Effort


class Journal:
    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text()) if path.is_file() else {"entries": {}, "effort": {}}
        self._path, self._entries, self.effort = path, saved["entries"], Effort(**saved["effort"])
        self._started = time.monotonic() - self.effort.seconds

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """What `compute` returns, which must be JSON, unless an earlier run has it."""
        if key not in self._entries:
            self._entries[key] = compute()
            self.effort.seconds = time.monotonic() - self._started
            write_whole(self._path, json.dumps({"entries": self._entries, "effort": self.effort.model_dump()}))
        return self._entries[key]
