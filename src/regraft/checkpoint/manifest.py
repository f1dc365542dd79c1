"""Which files of a folder regraft wrote, and nobody has changed since.

Each output folder holds a manifest: the relative name of every file, with a digest of its content. The manifest is only
ever compared with what is on disk, so one that came with a download cannot point at anything to delete.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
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
    return {_name(path, folder): [digest(path)] for path in _leaves([folder]) if path != folder}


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
    """Whatever regraft did not write, or someone has changed, among or under `entries` of `folder`.

    A folder with nothing of regraft's in it is named once, as `name/`.
    """
    manifest = read_manifest(folder)
    our_folders = {parent for name in manifest for parent in (folder / name).parents}
    foreign = set()
    for path in _leaves(entries):
        name = _name(path, folder)
        if name == MANIFEST or path.name == ".DS_Store":  # macOS leaves one in any folder that it shows
            continue
        if path.is_symlink():
            foreign.add(name)
        elif name in manifest:
            if digest(path) not in manifest[name]:
                foreign.add(f"{name} (edited)")
        elif not (path in our_folders and path.is_dir()):
            outermost = next(step for step in (path, *path.parents) if step.parent in our_folders | {folder})
            foreign.add(f"{_name(outermost, folder)}/" if outermost.is_dir() else name)
    return sorted(foreign)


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


def _leaves(paths: Iterable[Path]) -> Iterator[Path]:
    """The files, links and empty folders among or under `paths`. Links are not followed."""
    for path in paths:
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _leaves(path.iterdir())
        else:
            yield path


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()
