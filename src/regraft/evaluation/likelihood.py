"""KL, agreement and perplexity: on data or the teacher's own text, and on long texts by position."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.data.corpus import Split
from regraft.data.generation import generate_rows
from regraft.data.generation_files import write_rows
from regraft.data.long_texts import long_texts, running_text
from regraft.data.sources import DataSource, as_sources
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.evaluation.divergence import compare
from regraft.evaluation.scoring import NO_MEMO, Memo
from regraft.evaluation.sizes import ROW, Sizes
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.model.decoder import Decoder
from regraft.terminal import progress

_OWN_TEXT_SEED = 1 << 30  # apart from the seeds with which training data is generated


def measure_likelihood(
    loader: Loader,
    model: Decoder,
    teacher: Decoder | None,
    tokenizer: PreTrainedTokenizerBase,
    sources: Sequence[DataSource],
    split: Split,
    sizes: Sizes,
    seed: int,
    replies_only: bool = False,
    memo: Memo = NO_MEMO,
) -> dict[str, Any]:
    """Measure `likelihood` on the sources together, and `long_context`. Either is absent if it has no text.

    Only the text that the teacher writes goes into `memo`. Its predictions cost one pass, and would take memory in
    proportion to the tokens.
    """
    longest = max(sizes.lengths)
    length = min(longest, ROW)

    def measured(label: str, rows: Iterator[Batch], total: int, size: Callable[[Batch], int]) -> dict[str, Any]:
        with progress(label, total, "tokens") as shown:

            def counted() -> Iterator[Batch]:
                for row in rows:
                    yield row
                    shown.advance(size(row))

            return compare(model, teacher, counted()).to_json()

    def on(texts: Sequence[DataSource], split: Split) -> dict[str, Any]:
        if replies_only:
            rows = _until_scored(_chats(texts, tokenizer, longest, split, seed), sizes.tokens)
            return {"replies_only": True, **measured("Likelihood", rows, sizes.tokens, _scored)}
        stream = TokenStream(texts, tokenizer, length=length, split=split, seed=seed, repeat=False)
        rows = (stream.take(1) for _ in range(math.ceil(sizes.tokens / length)))
        return measured("Likelihood", takewhile(len, rows), sizes.tokens, _real)

    results = {}
    if sizes.tokens and sources:
        scored = _with_replies(sources) if replies_only else sources
        results["likelihood"] = {"text": _describe(scored, split), **on(scored, split)}
    elif sizes.tokens and teacher is not None:
        with tempfile.TemporaryDirectory() as folder:
            path, tokens = Path(folder, "teacher.jsonl"), math.ceil((1 if replies_only else 0.6) * sizes.tokens)
            arguments = loader, tokenizer, Journal(path.parent), tokens, _OWN_TEXT_SEED + seed
            write_rows(path, memo.once("own text", generate_rows, *arguments))
            text = "the teacher's own chats" if replies_only else "the teacher's own chats and prose"
            results["likelihood"] = {"text": text, **on(as_sources(path), "all")}

    if sizes.long_texts:
        prose = running_text(sources, split, longest)
        texts = islice(long_texts(tokenizer, longest, prose, split, "test", seed), sizes.long_texts)
        rows = Batch.from_rows([[Piece.scoring_last(tokens, longest)] for tokens in texts])
        text = _describe(prose, split) if prose else "novels and essays"
        figures = measured("Long texts", iter(rows.split(1)), rows.real.numel(), _real)
        results["long_context"] = {"text": text, **figures}
    return results


def check_replies(
    sources: Sequence[DataSource], has_teacher: bool, tokenizer: PreTrainedTokenizerBase, sizes: Sizes
) -> None:
    """Refuse to count replies only where there would be none."""
    if chats := _with_replies(sources):
        _chats(chats, tokenizer, max(sizes.lengths), "all", 0)
    elif sources:
        raise UserError(f"--replies-only finds no replies in {', '.join(source.path for source in sources)}.")
    elif not has_teacher:
        raise UserError("--replies-only needs chats. Add --data, or --teacher to have it write some.")


def _describe(sources: Sequence[DataSource], split: Split) -> str:
    """Name the texts. The held-out part of training data is measured for reports, which may be published."""
    return "held-out training data" if split == "held_out" else ", ".join(source.path for source in sources)


def _with_replies(sources: Sequence[DataSource]) -> list[DataSource]:
    return [source for source in sources if source.open().has_replies]


def _chats(
    sources: Sequence[DataSource], tokenizer: PreTrainedTokenizerBase, length: int, split: Split, seed: int
) -> TokenStream:
    """Stream whole chats, since a reply that is cut off from its prompt says nothing of how the model would answer."""
    try:
        return TokenStream(
            sources, tokenizer, length=length, split=split, loss_on="replies", seed=seed, repeat=False, whole_chats=True
        )
    except UserError as error:
        raise UserError(
            f"--replies-only needs chats of up to {length:,} tokens, or a longer --context. {error}"
        ) from error


def _until_scored(stream: TokenStream, tokens: int) -> Iterator[Batch]:
    while tokens > 0 and (row := stream.take(1)):
        tokens -= _scored(row)
        yield row


def _scored(row: Batch) -> int:
    return int((row.targets != IGNORED).sum())


def _real(row: Batch) -> int:
    return int(row.real.sum())
