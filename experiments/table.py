"""A dense table inside long prose, where keeping the best of each block should do worst."""

import random
from itertools import islice

from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import CalibrationText
from regraft.data.long_texts import TextSplit
from regraft.data.task_entries import Entry, sentences, table_rows
from regraft.data.task_texts import TaskWriter


def table_text(
    tokenizer: PreTrainedTokenizerBase, length: int, split: TextSplit, seed: str, rows: int = 60, depth: float = 0.3
) -> CalibrationText:
    """Put the table after `depth` of the prose's sentences, and ask only about its rows."""
    generator = random.Random(f"table {seed} {split}")
    writer = TaskWriter(tokenizer, length, split, generator)
    prose = tokenizer.decode(writer.prose(length), skip_special_tokens=True)
    entries = [Entry(entry.text) for entry in sentences(prose, generator)]
    table, at = list(islice(table_rows(generator), rows)), round(depth * len(entries))
    entries[at:at] = [Entry("\n\nTable of values\n"), *table, Entry("\n")]
    text = writer.write("table", entries)
    if text is None or table[-1].text not in tokenizer.decode(text.tokens):
        raise ValueError(f"A table of {rows} rows at depth {depth} does not fit in {length} tokens.")
    return text
