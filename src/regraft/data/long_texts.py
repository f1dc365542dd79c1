"""Rows that are one document from end to end, however short the documents at hand, and even with none."""

import random
from collections.abc import Iterator
from itertools import chain, islice

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch, Piece
from regraft.data.chat import opening_tokens
from regraft.data.corpus import Split
from regraft.data.seeds.templates import fill, sections, words
from regraft.data.sources import Sources
from regraft.data.stream import TokenStream

_CAST = 8
_TRAITS = ("name", "surname", "job", "town", "thing", "animal")


def long_texts(
    tokenizer: PreTrainedTokenizerBase,
    *,
    length: int,
    rows: int,
    sources: Sources = (),
    split: Split = "train",
    seed: int = 0,
) -> Batch:
    """`rows` documents of exactly `length` tokens: from `sources`, joined where they are shorter, or else made up."""
    texts = long_tokens(tokenizer, length, sources, split, seed)
    return Batch.from_rows([[Piece.scoring_last(tokens, length)] for tokens in islice(texts, rows)], length)


def long_tokens(
    tokenizer: PreTrainedTokenizerBase, length: int, sources: Sources, split: Split, seed: int
) -> Iterator[list[int]]:
    """The endless supply behind `long_texts`."""
    if sources := list(sources):
        stream = TokenStream(sources, tokenizer, length=length, split=split, seed=seed)
        while True:
            tokens: list[int] = []
            while len(tokens) < length:
                row = stream.take(1)
                tokens += row.input_ids[row.real].tolist()
            yield tokens[:length]
    generator = random.Random(f"{seed} {split}")
    while True:
        paragraphs = (tokenizer(text, add_special_tokens=False).input_ids for text in _chronicle(generator))
        yield list(islice(chain(opening_tokens(tokenizer), chain.from_iterable(paragraphs)), length))


def _chronicle(generator: random.Random) -> Iterator[str]:
    """Endless paragraphs about a few people. Each keeps a surname, a trade and a town, so far context pays."""
    columns = (generator.sample(words()[trait], _CAST) for trait in _TRAITS)
    cast = [dict(zip(_TRAITS, person, strict=True)) for person in zip(*columns, strict=True)]
    sentences = sections("chronicle")["sentences"]
    while True:
        order = iter(generator.sample(sentences, len(sentences)))
        while paragraph := list(islice(order, generator.randint(2, 6))):
            first, second = generator.sample(cast, 2)
            people = first | {f"{trait}2": value for trait, value in second.items()}
            yield " ".join(fill(sentence, generator, people) for sentence in paragraph) + "\n\n"
