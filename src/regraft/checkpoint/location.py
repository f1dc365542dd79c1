"""Where a checkpoint's files are: a folder here, or a repository on the Hub."""

import json
from pathlib import Path
from typing import Any, Protocol

from regraft.checkpoint.header import Entry, read_header
from regraft.errors import UserError


class Unreachable(UserError):
    """The Hub cannot be reached, and the cache lacks what was asked for."""


class Location(Protocol):
    """A checkpoint's files. It prints as the name that the user gave."""

    @property
    def folder(self) -> Path:
        """A local folder with the config and the side files."""

    def file(self, name: str) -> Path | None:
        """Return the file's local path, downloading it if need be, or None if there is no such file."""

    def entries(self, name: str) -> dict[str, Entry] | None:
        """Return the tensors in a safetensors file's header, or None if there is no such file."""

    def span(self, name: str, start: int, size: int) -> bytes:
        """Return a few bytes of a file, without downloading the rest."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._given, self.folder = path, path.absolute()

    def __str__(self) -> str:
        return str(self._given)

    def file(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def entries(self, name: str) -> dict[str, Entry] | None:
        path = self.file(name)
        return read_header(path)[0] if path else None

    def span(self, name: str, start: int, size: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            return file.read(size)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content
