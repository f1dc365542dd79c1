"""Small data files, and ways to see what a stream made of them."""

import json

from regraft.data.batches import IGNORED
from regraft.data.sources import DataSource


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def sums(count, start=0):
    return [{"question": f"What is {n} + 1?", "answer": f"It is {n + 1}."} for n in range(start, start + count)]


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def read_all(source):
    """A source's documents in the order of its files: texts as strings and chats as lists of messages."""
    blocks = DataSource.model_validate(source).open().blocks("all", set(), stride=1 << 20)
    return [document.text or document.messages for block in range(blocks.size) for document in blocks.read(block)]


def documents_in(batch, tokenizer):
    texts = []
    for ids, positions, real in zip(batch.input_ids, batch.position_ids, batch.real, strict=True):
        starts = (positions[real] == 0).nonzero()[1:, 0]
        texts += [tokenizer.decode(piece) for piece in ids[real].tensor_split(starts)]
    return texts


def supervised(batch, tokenizer):
    return tokenizer.decode(batch.targets[batch.targets != IGNORED])
