"""Where a checkpoint's files are: a folder here, or a repository on the Hub."""

import json
from pathlib import Path
from typing import Any, Protocol

from regraft.checkpoint.header import Entry, read_header
from regraft.errors import UserError, check_name


class Unreachable(UserError):
    """The Hub cannot be reached, and the cache lacks what was asked for."""


class Location(Protocol):
    """Prints as the name that the user gave."""

    @property
    def folder(self) -> Path:
        """A local folder with the config and the side files."""

    def file(self, name: str) -> Path | None:
        """The file's local path, fetched if need be, or None if there is no such file."""

    def entries(self, name: str) -> dict[str, Entry] | None:
        """The tensors of a safetensors file, from its header alone, or None if there is no such file."""

    def span(self, name: str, start: int, size: int) -> bytes:
        """A few bytes of a file, without fetching the rest."""

    def version(self, name: str) -> str:
        """Text that changes when the file does."""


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

    def version(self, name: str) -> str:
        status = (self.folder / name).stat()
        return f"{status.st_size} {status.st_mtime_ns}"


def locate(source: str | Path) -> Location:
    """A folder if there is one of this name, and otherwise a Hub id, as `NAME` or `NAME@REVISION`."""
    check_name(path := Path(source).expanduser())
    if path.is_dir():
        check_name(path.resolve())
        return Folder(path)
    if path.exists():
        raise UserError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    if path.is_absolute() or str(source).startswith("."):
        raise UserError(f"there is no folder {source}.")
    from regraft.checkpoint.hub import HubModel  # slow to import

    return HubModel(str(source))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content
