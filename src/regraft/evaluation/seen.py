"""Which data a hybrid was made from, so that an evaluation does not take it for unseen.

A hybrid's folder may be published, so it holds only a digest of each file's content, which a copy or a move keeps.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from regraft.checkpoint.digest import spans
from regraft.checkpoint.location import Location
from regraft.data.readers.files import is_dataset, training_files

DATA_DIGESTS = "data_digests.txt"


def record_data(folder: Path, sources: Iterable[str], earlier: Iterable[Path]) -> None:
    """Note in `folder` the files of `sources`, and those that the models in the folders `earlier` were made from."""
    digests = {digest for source in sources for digest in _digests(source)}
    digests.update(*map(_recorded, earlier))
    if digests:
        (folder / DATA_DIGESTS).write_text("".join(f"{digest}\n" for digest in sorted(digests)), encoding="ascii")


def seen_sources(model: Location, sources: Iterable[str]) -> list[str]:
    """Return those of `sources` that hold a file which the model was made from."""
    path = model.file(DATA_DIGESTS)
    recorded = set() if path is None else _recorded(path.parent)
    return [source for source in sources if recorded and not recorded.isdisjoint(_digests(source))]


def _recorded(folder: Path) -> set[str]:
    path = folder / DATA_DIGESTS
    return set(path.read_text(encoding="ascii", errors="ignore").split()) if path.is_file() else set()


def _digests(source: str) -> Iterator[str]:
    if is_dataset(source):
        name, subset, split = [*source.split(":"), "", ""][:3]
        yield hashlib.sha256(f"{name}:{subset}:{split or 'train'}".encode()).hexdigest()
        return
    for path in training_files(source)[0].values():
        digest = hashlib.sha256()
        for _, data in spans(path):
            digest.update(data.replace(b"\r", b""))
        yield digest.hexdigest()
