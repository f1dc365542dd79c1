"""Which files a path stands for, and which reader each takes."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from regraft.data.readers.archives import unpacked
from regraft.data.readers.arrow_rows import ArrowFile, ParquetFile
from regraft.data.readers.csv_rows import open_csv
from regraft.data.readers.json_rows import open_json
from regraft.data.readers.rows import Reader
from regraft.errors import UserError

TEXT_SUFFIXES = (".txt", ".md", ".text", ".raw")
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
_SUFFIXES = (*TEXT_SUFFIXES, *_JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
_KINDS = "text (.txt, .md), JSON, JSONL, CSV, TSV, Parquet or Arrow"
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+|(dataset_infos?|dataset_dict|state)\.json")
_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])([^/.]*)")
_SHARD = re.compile(r"[-_]?\d+(-of-\d+)?(-[0-9a-f]{8,})?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def is_dataset(name: str) -> bool:
    """Whether `name` is for the `datasets` library: on the Hub, or a folder whose card declares its `configs`."""
    if Path(name).expanduser().is_file():
        return False
    path = Path(name.split(":")[0]).expanduser()
    if path.is_dir():
        card = path / "README.md"
        return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None
    is_path = path.parent.exists() or any(suffix in _SUFFIXES for suffix in path.suffixes)
    return bool(_HUB_NAME.fullmatch(name.split(":")[0])) and not is_path


def all_files(name: str) -> dict[str, Path]:
    """The file `name`, or those anywhere in the folder `name` that are not hidden, by their names within it."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"The data file {name} does not exist.")
    if not path.is_dir():
        return {path.name: path}
    files = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if file.is_file()}
    return {inside: file for inside, file in files.items() if not _HIDDEN.search(inside)}


def data_files(name: str) -> dict[str, Path]:
    """The files of `all_files` that hold data. Compressed files and archives stand for what they hold."""
    return _sorted_out(name)[0]


def training_files(name: str) -> tuple[dict[str, Path], list[str]]:
    """`data_files` without the test and validation splits, and the names of all that is left out."""
    files, others = _sorted_out(name)
    tests = held_out_files(files)
    return {inside: path for inside, path in files.items() if inside not in tests}, sorted([*others, *tests])


def held_out_files(names: Collection[str]) -> set[str]:
    """The names of test and validation files. Each needs a training twin, as test_sft.jsonl has in train_sft.jsonl.

    So `the_night_train.txt` and `test_pilot.txt` are stories. A bare `train` or `test` is the twin of any ending.
    """

    def readings(name: str, training: bool) -> Iterator[tuple[str, str]]:
        """What stands before a split's word, and after it."""
        matches = (match for match in _SPLIT.finditer(name.lower()) if bool(match[1]) == training)
        return ((name.lower()[: match.start()], _SHARD.sub("", match[2])) for match in matches)

    twins = {reading for name in names for reading in readings(name, training=True)}
    starts = {start for start, _ in twins}

    def has_twin(start: str, end: str) -> bool:
        is_whole_name = not start or start.endswith("/")
        return (start, end) in twins or (is_whole_name and ((start, "") in twins or (not end and start in starts)))

    return {name for name in names if any(has_twin(*reading) for reading in readings(name, training=False))}


def files_of_split(files: dict[str, Path], split: str) -> list[Path]:
    """The files of one split, named as in test.jsonl, test-00001.parquet, test/a.csv or logic_test.csv."""
    named = re.compile(rf"(^|/){split}(/|\.|[-_]?\d)|[-_.]{split}\.")
    return [path for inside, path in files.items() if named.search(inside.lower())]


def open_rows(path: Path, wanted: Collection[str]) -> Reader:
    """A reader for a file of rows. `wanted` are column names by which a table's header is known."""
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES:
        return open_json(path)
    if suffix in TABLE_SUFFIXES:
        return open_csv(path, wanted)
    if suffix == ".parquet":
        return ParquetFile(path)
    if suffix == ".arrow":
        return ArrowFile(path)
    raise UserError(f"{path} has no rows. Give a file of JSON, JSONL, CSV, TSV, Parquet or Arrow.")


def _sorted_out(name: str) -> tuple[dict[str, Path], list[str]]:
    """The files that hold data, and the names of the others."""
    given, files, others = all_files(name), {}, []
    for outer, file in given.items():
        for inside, path in unpacked(outer, file).items():
            is_named = path == Path(name).expanduser()
            is_clutter = _HIDDEN.search(inside) or _NOT_DATA.fullmatch(PurePosixPath(inside).name.lower())
            is_copy = path != file and inside in given  # it has been unpacked by hand too
            if path.suffix.lower() in _SUFFIXES and path.is_file() and (is_named or not (is_clutter or is_copy)):
                files[inside] = path
            else:
                others.append(outer if is_copy else inside)
    if not files:
        raise UserError(f"{name} holds no data of a kind that regraft reads: {_KINDS}, compressed or not.")
    return files, others
