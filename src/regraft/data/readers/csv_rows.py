"""Tables as spreadsheets save them: any common separator, empty rows, a title above the header."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from regraft.data.readers.rows import MAX_ROW_BYTES, NOT_UTF8, IndexedFile, Line
from regraft.errors import UserError

SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_COLUMNS_NAMED, _USUAL_COLUMNS = 12, {"messages", "prompt", "question", "text"}


def records(
    path: Path, separator: str, offset: int = 0, strict: bool = True, padded: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The first byte and the cells of each row that is not empty, from `offset` on.

    If the table is `padded`, spaces after a separator are not part of a cell.
    """
    csv.field_size_limit(MAX_ROW_BYTES)
    end = offset

    def lines() -> Iterator[str]:
        nonlocal end
        # Latin-1 splits lines at any line end and counts bytes; each line is then decoded as what it is.
        with path.open(encoding="latin-1", newline="") as file:
            file.seek(end)
            while line := file.readline(MAX_ROW_BYTES):
                end += len(line)
                yield line.encode("latin-1").decode("utf-8-sig")

    try:
        for cells in csv.reader(lines(), delimiter=separator, strict=strict, skipinitialspace=padded):
            if any(cell.strip() for cell in cells):
                yield offset, cells
            offset = end
    except UnicodeDecodeError as error:
        raise UserError(f"{Line(path, offset)}: {NOT_UTF8}.") from error
    except csv.Error as error:
        raise UserError(f"{Line(path, offset)}: this is not valid CSV ({error}). Check its quotation marks.") from error


def open_csv(path: Path, wanted: Collection[str]) -> IndexedFile:
    """Open a table. Its header is whichever of its first rows names most of the columns in `wanted`."""
    header, separator, names = _find_header(path, wanted)
    _, titles = next(records(path, separator, header, strict=False, padded=False))
    padded = any(title.startswith(" ") for title in titles[1:])

    def rows(start: int) -> Iterator[tuple[int, dict[str, str]]]:
        for offset, cells in records(path, separator, start, padded=padded):
            if separator == "\t" and _has_swallowed_rows(cells):
                raise UserError(
                    f"{Line(path, offset)}: a quotation mark opens a cell, and takes in lines that look like rows. "
                    "Put quotation marks around that cell and double those inside it, or save the table as CSV."
                )
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{Line(path, offset)}: it has {len(cells)} cells but the header has {len(names)}. "
                    f"Put quotation marks around text that contains {separator!r}."
                )
            if len(cells) == 1 and sum(map(bool, names)) > 1:
                raise UserError(f"{Line(path, offset)}: it has one cell but the header has {len(names)}.")
            if offset > header:
                yield offset, dict(zip(names, cells, strict=False))

    return IndexedFile(path, rows, header)


def _has_swallowed_rows(cells: list[str]) -> bool:
    """Whether a quoted cell holds lines that look like rows. Many programs write TSV with no quoting at all."""
    lines = [line.split("\t") for line in "\t".join(cells).splitlines()]
    return len(lines) > 1 and len(cells) > 1 and all(len(line) == len(cells) and all(line) for line in lines)


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's first byte, the separator, and the names of the columns."""
    early = [
        (offset, separator, [cell.strip().lower() for cell in cells])
        for separator in ("\t" + SEPARATORS if path.suffix.lower() == ".tsv" else SEPARATORS)
        for offset, cells in islice(records(path, separator, strict=False), _ROWS_ABOVE_HEADER)
    ]
    if not early:
        raise UserError(f"{path} is empty.")
    offset, separator, names = max(early, key=lambda row: (len(set(row[2]) & set(wanted)), -row[0]))
    if not set(names) & set(wanted):
        some = sorted(wanted) if len(wanted) <= _COLUMNS_NAMED else sorted(_USUAL_COLUMNS & set(wanted))
        raise UserError(
            f"{path} has no header row that names a column such as: {', '.join(some)}. It begins with "
            f"{separator.join(names)[:100]!r}. To map other names, write 'FILE#prompt=COLUMN,completion=COLUMN'."
        )
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{Line(path, offset)}: two columns are named '{repeated}'.")
    return offset, separator, names
