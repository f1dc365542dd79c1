"""The user's own prompts, for the teacher to answer. Its reasoning teaches a hybrid far more than plain text does."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from regraft.data.corpus import Corpus, moved_keys
from regraft.data.documents import Document
from regraft.data.feed import spread_order
from regraft.data.sources import Sources, as_sources


def unanswered_prompts(sources: Sources, count: int, seed: int) -> list[Document]:
    """Up to `count`, from all over the training split of each source of prompts in turn. None comes twice."""
    corpora = [source.open() for source in as_sources(sources)]
    moved = moved_keys(corpora)

    def documents(corpus: Corpus) -> Iterator[Document]:
        blocks = corpus.blocks("train", moved, stride=1)
        first, stride = spread_order(blocks.size, f"prompts {seed}")
        return chain.from_iterable(blocks.read((first + step * stride) % blocks.size) for step in range(blocks.size))

    in_turn = chain.from_iterable(zip_longest(*(documents(each) for each in corpora if each.holds_prompts)))
    return list({each.key: each for each in islice(filter(None, in_turn), count) if each.is_prompt}.values())
