"""Which files of a folder regraft wrote, and nobody has changed since.

Each output folder holds a manifest: the relative name of every file, with a digest of its content. The manifest is only
ever compared with what is on disk, so one that came with a download cannot point at anything to delete.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from regraft.checkpoint.unmarked import recognised_files
from regraft.errors import UserError

MANIFEST = ".regraft.json"

Manifest = dict[str, list[str]]
"""The digests that each file may have. It has two while it is being replaced."""

# Reading all the weights again would double the time of a conversion, so a large file is sampled.
_LARGEST_READ_WHOLE = 64 * 2**20
_SAMPLES, _SAMPLE_BYTES = 1024, 8 * 2**10


def describe(folder: Path) -> Manifest:
    """The manifest of a folder that regraft has just filled."""
    return {_name(path, folder): [digest(path)] for path in folder.rglob("*") if path.is_file() or _is_empty(path)}


def format_manifest(manifest: Manifest) -> str:
    return json.dumps({"format_version": 1, "files": manifest}, indent=1, sort_keys=True) + "\n"


def read_manifest(folder: Path) -> Manifest:
    """The manifest in `folder`. Early releases wrote none, so without one it lists the files that look like theirs."""
    path = folder / MANIFEST
    if not path.exists():
        return {_name(file, folder): [digest(file)] for file in recognised_files(folder)}
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes())["files"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, so regraft cannot tell its own files from yours. Choose another output."
        ) from None


def foreign_files(folder: Path, entries: Iterable[Path]) -> list[str]:
    """Name whatever regraft did not write, or someone has changed, among or under `entries` of `folder`."""
    manifest = read_manifest(folder)
    our_paths = {path for name in manifest for path in (folder / name, *(folder / name).parents)}

    def foreign(path: Path) -> list[str]:
        name = _name(path, folder)
        if name == MANIFEST or path.name == ".DS_Store":  # macOS leaves one in any folder that it shows
            return []
        if path.is_symlink():
            return [name]
        if path.is_dir():
            return [each for child in path.iterdir() for each in foreign(child)] if path in our_paths else [f"{name}/"]
        if name not in manifest:
            return [name]
        return [] if digest(path) in manifest[name] else [f"{name} (edited)"]

    return sorted(name for path in entries for name in foreign(path))


def digest(path: Path) -> str:
    """SHA-256 of a file or, if it is large, of its size and evenly spaced samples. An empty folder's is empty."""
    if not path.is_file():
        return ""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _LARGEST_READ_WHOLE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        sampled = hashlib.sha256(str(size).encode())
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            sampled.update(file.read(_SAMPLE_BYTES))
        return sampled.hexdigest()


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()
