"""Where data comes from, as a config or a flag names it. Nothing here imports torch."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from regraft.checkpoint.digest import file_digest, spans
from regraft.data.corpus import Corpus, open_corpus
from regraft.data.readers.files import data_files, held_out_files, is_dataset
from regraft.data.tally import by_reason
from regraft.errors import UserError, check_name
from regraft.schema import Strict, parse_config
from regraft.terminal import say, say_once

Column = Literal[
    "text", "messages", "prompt", "completion", "context", "history", "reasoning", "system", "tools", "label"
]

_WITH_COLUMNS = re.compile(r"(.+)#(\w+=[^,]+(?:, *\w+=[^,]+)*)")
_HASHED_WHOLE = 4 << 30


class DataSource(Strict):
    """A file, a folder, or a Hub data set as `owner/name[:subset[:split]]`.

    A plain path stands for one, and may end in its columns, as in `tickets.csv#prompt=Subject,completion=Resolution`.
    """

    path: str = Field(min_length=1)
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)  # its share of tokens, relative to the others'
    columns: dict[Column, str] = Field(default_factory=dict)  # the source's own names, where they are not ours

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        if isinstance(given, str):
            path, columns = split_columns(given)
            given = {"path": path, "columns": columns} if columns else path
        if isinstance(given, str | Path):
            given = {"path": given}
        if isinstance(given, dict) and isinstance(given.get("path"), str | Path):
            check_name(given["path"])
            return given | {"path": os.fspath(given["path"])}
        return given

    def __str__(self) -> str:
        """As `--data` takes it."""
        return "#".join(filter(None, [self.path, ",".join(map("=".join, self.columns.items()))]))

    def open(self) -> Corpus:
        return open_corpus(self.path, tuple(self.columns.items()))


Sources = Iterable[DataSource | str | Path] | DataSource | Path


def split_columns(source: str) -> tuple[str, dict[str, str]]:
    """The path and the mapping in `FILE#ours=theirs,...`. A file that has such a name is only a path."""
    if not (match := _WITH_COLUMNS.fullmatch(source)) or Path(source).exists():
        return source, {}
    pairs = (pair.split("=", 1) for pair in match[2].split(","))
    return match[1], {ours.strip().lower(): theirs for ours, theirs in pairs}


def as_sources(sources: Sources) -> list[DataSource]:
    listed = [sources] if isinstance(sources, DataSource | str | Path) else sources
    return [parse_config(DataSource, source, "--data") for source in listed]


def mixed_in(data: Sequence[DataSource], path: Path, share: float) -> list[DataSource]:
    """`data` and the file at `path`, which takes `share` of the tokens, or all if there is no other data."""
    weight = sum(source.weight for source in data) * share / (1 - share) if data else 1.0
    return [*data, DataSource(path=str(path), weight=weight)]


def check_sources(sources: Sources) -> None:
    """Refuse a source that is missing or empty or has a bad row. Of a large one, only the start is checked."""
    for source in as_sources(sources):
        source.open()


@contextmanager
def accounting_for(sources: Sources) -> Iterator[None]:
    """Say what is read of each source, and after the block how many more rows were skipped or shortened."""
    corpora = {str(source): source.open() for source in as_sources(sources)}.values()
    skipped_before = [corpus.tally.skipped.total() for corpus in corpora]
    for corpus in corpora:
        say(str(corpus.tally))
    yield
    for corpus, skipped in zip(corpora, skipped_before, strict=True):
        if corpus.tally.skipped.total() > skipped:
            say(f"Rows skipped in {corpus.name}, in all: {by_reason(corpus.tally.skipped)}")
        if corpus.tally.shortened:
            say(f"Rows shortened in {corpus.name}, in all: {by_reason(corpus.tally.shortened)}")
        corpus.reset_tally()


def check_unseen(sources: Sources) -> None:
    """Check sources for an evaluation. One with several splits would give its training split."""
    for name in (source.path for source in as_sources(sources)):
        if is_dataset(name):
            if name.count(":") < 2:
                say_once(f"Reading the train split of {name}. To name another, write owner/name:subset:split.")
        elif tests := held_out_files(data_files(name)):
            example = Path(name, min(tests))
            raise UserError(f"{name} holds both training files and others. Name those to measure on, as in {example}.")


def fingerprint(sources: Sources, whole_bytes: int = _HASHED_WHOLE) -> dict[str, str]:
    """Return a digest of each source's content, by its path. A source of over `whole_bytes` is known by samples."""
    return {source.path: _fingerprint(source.path, whole_bytes) for source in as_sources(sources)}


def _fingerprint(name: str, whole_bytes: int) -> str:
    if is_dataset(name):
        name = name.split(":")[0]
        if not Path(name).expanduser().is_dir():
            from huggingface_hub import dataset_info

            repository, _, revision = name.partition("@")
            return str(dataset_info(repository, revision=revision or None).sha)
    files, digest = data_files(name).values(), hashlib.blake2b(digest_size=8)
    for path in files:
        digest.update(path.stat().st_size.to_bytes(8))
        for _, data in spans(path):
            digest.update(data)
    if sum(path.stat().st_size for path in files) <= whole_bytes:
        digest.update("".join(map(file_digest, files)).encode())
    return digest.hexdigest()
