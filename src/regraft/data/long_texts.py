"""Rows that are one document from end to end, however short the documents at hand, and even with none."""

import random
from collections.abc import Iterator
from itertools import chain, count, islice

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch, Piece
from regraft.data.chat import opening_tokens
from regraft.data.corpus import Split
from regraft.data.seeds.templates import fill, sections, words
from regraft.data.sources import Sources, as_sources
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
    """The endless supply behind `long_texts`.

    No document recurs within a text, which would reward copying. If the sources are too small, it is made up to length.
    """
    sources, generator = as_sources(sources), random.Random(f"{seed} {split}")
    for lap in count():
        tokens: list[int] = []
        filled = False
        for row in _one_pass(sources, tokenizer, length, split, hash((seed, lap))):
            tokens += row
            if len(tokens) >= length:
                yield tokens[:length]
                tokens, filled = [], True
        if not filled:
            paragraphs = (tokenizer(text, add_special_tokens=False).input_ids for text in _chronicle(generator))
            yield list(islice(chain(tokens or opening_tokens(tokenizer), chain.from_iterable(paragraphs)), length))


def _one_pass(
    sources: Sources, tokenizer: PreTrainedTokenizerBase, length: int, split: Split, seed: int
) -> Iterator[list[int]]:
    if sources:
        stream = TokenStream(sources, tokenizer, length=length, split=split, seed=seed, repeat=False)
        while row := stream.take(1):
            yield row.input_ids[row.real].tolist()


def _chronicle(generator: random.Random) -> Iterator[str]:
    """Endless paragraphs about a few people. Each keeps a surname, a trade and a town, so far context pays."""
    columns = (generator.sample(words()[trait], _CAST) for trait in _TRAITS)
    cast = [dict(zip(_TRAITS, person, strict=True)) for person in zip(*columns, strict=True)]
    scenes, sentences = sections("chronicle")["scenes"], sections("chronicle")["sentences"]
    while True:
        order = generator.sample(sentences, len(sentences))
        paragraphs = [*scenes, *(" ".join(order[at : at + 4]) for at in range(0, len(order), 4))]
        for paragraph in generator.sample(paragraphs, len(paragraphs)):
            first, second = generator.sample(cast, 2)
            people = first | {f"{trait}2": value for trait, value in second.items()}
            yield f"{fill(paragraph, generator, people)}\n\n"
