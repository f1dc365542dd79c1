"""Long texts: the user's own documents, and built-in ones that need no download.

The built-in kinds are books, the code of Python's standard library and Python's reference manual.
"""

import ast
import functools
import json
import lzma
import random
import re
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal, get_args

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import encode, opening_tokens
from regraft.data.corpus import Split
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.errors import UserError

Kind = Literal["prose", "code", "manual"]
TextSplit = Literal["train", "held_out", "test"]
KINDS: tuple[Kind, ...] = get_args(Kind)
SPLITS: tuple[TextSplit, ...] = get_args(TextSplit)

# The reference manual alone is too short for three splits. These modules lend it their docstrings, and are not code.
_DOCUMENTED = {
    "train": ("turtle", "doctest"),
    "held_out": ("_pydecimal", "statistics", "mailbox"),
    "test": ("difflib", "_pyio", "ipaddress", "threading"),
}
_SMALLEST_MODULE = 12_000  # bytes; smaller ones are mostly tables and re-exports
_SHORTEST_REPEAT = 80  # characters; shorter paragraphs, such as headings, recur in any manual
_SAMPLE = 1000  # characters that are tokenised to estimate a document's tokens
_MARGIN = 1.15  # on that estimate
_PARAGRAPH = re.compile(r"\A|(?<=\n\n)(?=\S)")  # in code, a statement at the top level


def long_texts(
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    sources: Sequence[DataSource],
    split: Split,
    built_in: TextSplit,
    seed: int,
) -> Iterator[list[int]]:
    """An endless supply of `length` tokens each, from `split` of the sources. Short documents are joined.

    No document recurs within a text, which would reward copying. If there are no sources, or too little in them,
    prose from the split `built_in` fills the rest.
    """
    for lap in count():
        tokens, filled, lap_seed = list[int](), False, hash((seed, lap))
        for row in _one_pass(tokenizer, length, sources, split, lap_seed):
            tokens += row
            if len(tokens) >= length:
                yield tokens[:length]
                tokens, filled = [], True
        if not filled:
            yield (tokens + built_in_text(tokenizer, "prose", length, built_in, lap_seed))[:length]


def running_text(sources: Sequence[DataSource], split: Split, length: int) -> list[DataSource]:
    """Those of `sources` that have `length` tokens of unbroken text in `split`, at four bytes a token."""

    def longest(source: DataSource) -> int:
        texts = source.open().texts
        if split == "all":
            return max((text.size for text in texts), default=0)
        return max((len(stretch) for text in texts for stretch in text.stretches(split == "held_out")), default=0)

    return [source for source in sources if longest(source) >= 4 * length]


def built_in_text(
    tokenizer: PreTrainedTokenizerBase, kind: Kind, length: int, split: TextSplit, seed: int
) -> list[int]:
    """Exactly `length` tokens, the tokenizer's opening ones first. No two splits share any text.

    They come from one document if one is long enough. Otherwise documents are joined, none of them twice, and other
    kinds follow when `kind` runs out. Code and the manual are those of the Python that is running.
    """
    generator, tokens = random.Random(f"{kind} {split} {seed}"), opening_tokens(tokenizer)
    for each in dict.fromkeys((kind, *KINDS)):
        documents = built_in_documents(each, split)
        for text, characters_a_token in _arranged(tokenizer, documents, length - len(tokens), generator):
            while text and len(tokens) < length:
                end = text.find("\n\n", round((length - len(tokens)) * characters_a_token))
                paragraphs, text = (f"{text}\n\n", "") if end < 0 else (text[: end + 2], text[end + 2 :])
                tokens += encode(tokenizer, paragraphs)
            if len(tokens) >= length:
                return tokens[:length]
    raise UserError(f"The built-in texts have {len(tokens):,} tokens, and {length:,} are needed. Lower the context.")


def _one_pass(
    tokenizer: PreTrainedTokenizerBase, length: int, sources: Sequence[DataSource], split: Split, seed: int
) -> Iterator[list[int]]:
    if sources:
        stream = TokenStream(sources, tokenizer, length=length, split=split, seed=seed, repeat=False)
        while row := stream.take(1):
            yield row.input_ids[row.real].tolist()


def _arranged(
    tokenizer: PreTrainedTokenizerBase, documents: list[str], length: int, generator: random.Random
) -> Iterator[tuple[str, float]]:
    """The documents in a random order, each with its characters per token.

    If one holds `length` tokens, it comes first, from a random paragraph on, and its beginning comes last.
    """

    @functools.cache
    def rate(text: str) -> float:
        sample = text[len(text) // 2 :][:_SAMPLE]
        return len(sample) / len(encode(tokenizer, sample))

    def spare(text: str) -> int:
        return len(text) - round(length * rate(text) * _MARGIN)

    order = generator.sample(documents, len(documents))
    if long_enough := next((text for text in order if len(text) >= length and spare(text) >= 0), None):
        order.remove(long_enough)
        starts = [match.start() for match in _PARAGRAPH.finditer(long_enough, 0, spare(long_enough))]
        start = generator.choice(starts)
        yield long_enough[start:], rate(long_enough)
        if start:
            order.append(long_enough[:start])
    yield from ((text, rate(text)) for text in order)


@functools.cache
def built_in_documents(kind: Kind, split: TextSplit) -> list[str]:
    return {"prose": _books, "code": _modules, "manual": _manual}[kind](split)


def _books(split: TextSplit) -> list[str]:
    packed = files(__package__).joinpath("books", "excerpts.json.xz").read_bytes()
    return list(json.loads(lzma.decompress(packed))[split].values())


def _modules(split: TextSplit) -> list[str]:
    """A module's name decides its split, so that every version of Python agrees."""
    lent = {name for names in _DOCUMENTED.values() for name in names}
    return [
        path.read_text(encoding="utf-8")
        for path in sorted(_library().glob("*.py"))
        if SPLITS[zlib.crc32(path.name.encode()) % len(SPLITS)] == split
        and path.stem not in lent
        and not path.stem.startswith("_sysconfigdata")  # a table of build settings
        and path.stat().st_size >= _SMALLEST_MODULE
    ]


def _manual(split: TextSplit) -> list[str]:
    """Topics quote each other, so a paragraph stays only in the longest that has it. The splits get equal shares."""
    seen: set[str] = set()

    def unseen(text: str) -> str:
        kept = []
        for paragraph in text.strip().split("\n\n"):
            words = " ".join(paragraph.split())
            if len(words) < _SHORTEST_REPEAT or words not in seen:
                kept.append(paragraph)
            seen.add(words)
        return "\n\n".join(kept)

    shares: dict[TextSplit, list[str]] = {name: [] for name in SPLITS}
    for topic in sorted(topics.values(), key=len, reverse=True):
        rest = unseen(topic)
        if len(rest) > len(topic) / 2:
            min(shares.values(), key=lambda texts: sum(map(len, texts))).append(rest)
    paths = (_library() / f"{name}.py" for name in _DOCUMENTED[split])
    return shares[split] + [unseen(_docstrings(path)) for path in paths if path.is_file()]


def _docstrings(path: Path) -> str:
    """A module's documentation, each part under its name."""

    def sections(node: ast.Module | ast.ClassDef | ast.FunctionDef, name: str) -> Iterator[str]:
        if docstring := ast.get_docstring(node):
            yield f"{name}\n\n{docstring}"
        for child in node.body:
            if isinstance(child, ast.ClassDef | ast.FunctionDef):
                yield from sections(child, f"{name}.{child.name}")

    return "\n\n".join(sections(ast.parse(path.read_bytes()), path.stem))


def _library() -> Path:
    return Path(sysconfig.get_path("stdlib"))
