"""What the `datasets` extra reads: Parquet and Arrow files through pyarrow, and data sets through `datasets`.

Files do not go through `datasets`, which streams each from its start. A short run would see only the top of a file.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from regraft.data.readers.rows import Row, block_bytes
from regraft.errors import UserError, import_extra

# A slice of a row group is reached only by decoding what comes before it. Decoding is so much faster than
# tokenising that this many slices cost little, and a short run then sees more than the start of a group.
_SLICES_PER_GROUP = 32


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._parquet = import_extra("pyarrow.parquet", "datasets", "Reading Parquet")
        with _reading(path, "Parquet"):
            self._metadata = self._parquet.read_metadata(path)
        sizes = (self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups))
        self._first_rows = list(accumulate(sizes, initial=0))
        self.blocks = self._metadata.num_row_groups * _SLICES_PER_GROUP

    def rows(self, block: int) -> Iterator[Row]:
        group, part = divmod(block, _SLICES_PER_GROUP)
        at, group_end = self._first_rows[group : group + 2]
        step = math.ceil((group_end - at) / _SLICES_PER_GROUP)
        start, end = at + part * step, min(at + (part + 1) * step, group_end)
        if start >= end:
            return
        with (
            _reading(self._path, "Parquet"),
            self._parquet.ParquetFile(self._path, metadata=self._metadata, buffer_size=1 << 20) as file,
        ):
            for batch in file.iter_batches(batch_size=256, row_groups=[group], use_threads=False):
                first = max(start, at)
                for number, fields in enumerate(batch[first - at : end - at].to_pylist(), first + 1):
                    yield Row(f"{self._path}, row {number}", fields)
                at += len(batch)
                if at >= end:
                    return


class ArrowFile:
    """Arrow's stream format, which `save_to_disk` writes, or its file format. It is mapped, and read on demand."""

    def __init__(self, path: Path) -> None:
        self._path, arrow = path, import_extra("pyarrow", "datasets", "Reading Arrow")
        with _reading(path, "Arrow"):
            mapped = arrow.memory_map(str(path))
            is_file_format = mapped.read_at(6, 0) == b"ARROW1"
            self._table = (arrow.ipc.open_file if is_file_format else arrow.ipc.open_stream)(mapped).read_all()
        self._rows_a_block = max(len(self._table) * block_bytes(path) // path.stat().st_size, 1)
        self.blocks = math.ceil(len(self._table) / self._rows_a_block)

    def rows(self, block: int) -> Iterator[Row]:
        start = block * self._rows_a_block
        for number, fields in enumerate(self._table.slice(start, self._rows_a_block).to_pylist(), start + 1):
            yield Row(f"{self._path}, row {number}", fields)


class HubDataset:
    """`name` is `owner/name[@revision][:subset[:split]]`, or a folder in place of `owner/name`. A block is a shard.

    If it names no split, the first of `default_splits` that the data set has is read.
    """

    def __init__(self, name: str, *default_splits: str) -> None:
        datasets = import_extra("datasets", "datasets", f"Reading the data set {name}")
        self._name = name
        repository, subset, split = [*name.split(":"), "", ""][:3]
        if (folder := Path(repository).expanduser()).is_dir():
            # Given a bare name such as "json" or "pandas", the library would run that loader on the current folder.
            repository, revision = str(folder.resolve()), ""
        else:
            repository, _, revision = repository.partition("@")
        try:
            found = datasets.load_dataset(
                repository, subset or None, split=split or None, revision=revision or None, streaming=True
            )
        except Exception as error:  # the library passes on whatever its transports and parsers raise
            raise UserError(
                f"{name} is not a file or folder of data, and cannot be opened as a data set "
                f"(owner/name[:subset[:split]]): {error}"
            ) from error
        default = None if split else next((each for each in default_splits if each in found), None)
        if not split and default is None:
            splits = ", ".join(found)
            raise UserError(f"{name} has no split '{default_splits[0]}', only {splits}. Write owner/name:subset:split.")
        self._dataset = found if split else found[default]
        self.blocks = self._dataset.num_shards

    def rows(self, block: int) -> Iterator[Row]:
        number = 0
        try:
            for number, fields in enumerate(self._dataset.shard(self.blocks, block), 1):
                yield Row(f"{self._name}, shard {block + 1}, row {number}", fields)
        except Exception as error:
            raise UserError(f"{self._name}, shard {block + 1}, cannot be read after row {number}: {error}") from error


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is not a readable {kind} file: {error}") from error
