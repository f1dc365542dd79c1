"""The cost of long rows and of bad rows, at the usual size and at ten times that.

python benchmarks/data.py

Targets: the first rows within 10 s, and a bad row at most 10% slower than a good one. The exit status is 1 on a miss.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from regraft.data.long_texts import built_in_text
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.outline import outline

ROWS, LENGTH = 30, 1024


def write(path: Path, rows: Iterable[object]) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def long_rows(folder: Path, tokenizer: PreTrainedTokenizerBase, count: int, size: int) -> float:
    """Each paragraph names its book."""
    prose = tokenizer.decode(built_in_text(tokenizer, "prose", 4000, "train", 0))
    books = ((prose.replace("\n", f" book{book} ") * (size // len(prose) + 1))[:size] for book in range(count))
    path = write(folder / f"{count}-{size}.jsonl", ({"text": text} for text in books))
    started = time.monotonic()
    batch = TokenStream([path], tokenizer, length=LENGTH, split="all").take(ROWS)
    seconds, books_read = (
        time.monotonic() - started,
        set(re.findall(r"book\d+ ", "".join(tokenizer.decode(batch.input_ids)))),
    )
    print(f"{count} rows of {size / 1e6:g} MB: {ROWS} training rows in {seconds:.1f} s, from {len(books_read)} of them")
    return seconds


def bad_rows(folder: Path, count: int) -> float:
    """They follow enough good rows that the file is streamed. Returns a bad row's time over a good one's."""
    seconds, lead = {}, [{"text": f"{number} {'word ' * 20_000}"} for number in range(200)]
    for kind, role in (("good", "user"), ("bad", "nobody")):
        rows = ({"messages": [{"role": role, "content": f"Row {number}"}]} for number in range(count))
        blocks = DataSource(path=str(write(folder / f"{kind}.jsonl", [*lead, *rows]))).open().blocks("all", set(), 1)
        started = time.monotonic()
        sum(1 for block in range(blocks.size) for _ in blocks.read(block))
        seconds[kind] = time.monotonic() - started
    print(f"{count:,} rows: {seconds['good']:.1f} s if they are good, and {seconds['bad']:.1f} s if they are bad")
    return seconds["bad"] / seconds["good"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer is used")
    tokenizer = load_tokenizer(outline(parser.parse_args().model))
    with tempfile.TemporaryDirectory() as folder:
        sizes = (40, 500_000), (400, 500_000), (3, 10_000_000), (30, 10_000_000)
        slowest = max(long_rows(Path(folder), tokenizer, *size) for size in sizes)
        worst = max(bad_rows(Path(folder), count) for count in (60_000, 600_000))
    sys.exit(slowest > 10 or worst > 1.1)
