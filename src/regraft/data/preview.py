"""`regraft preview`: some of the data, from the same stream that training reads."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from pydantic import BaseModel
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED, Batch
from regraft.data.chat import ChatFormat
from regraft.data.corpus import moved_keys
from regraft.data.encoding import LossOn
from regraft.data.prompts import PromptPlan, plan_prompts
from regraft.data.sources import Sources, as_sources, check_sources
from regraft.data.stream import TokenStream
from regraft.data.tally import Tally
from regraft.errors import UserError, check_seed
from regraft.execution.opening import outline_any
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import load_tokenizer
from regraft.schema import Record

_TRIED_TOKENS = 1 << 18  # only rendering a chat tells whether it is skipped or shortened


class Stretch(BaseModel):
    text: str
    tokens: int
    scored: bool


class SourcePreview(BaseModel):
    tally: Tally
    rows: list[list[Stretch]]
    """Each is a document, or as much of one as fits in a training row."""
    prompts: PromptPlan | None = None

    def __str__(self) -> str:
        counts = str(self.tally) if self.prompts is None else f"{self.tally}\n{self.prompts}"
        return "\n\n".join([*map(_shown, self.rows), counts])


class Preview(Record):
    sources: list[SourcePreview]

    def __str__(self) -> str:
        return "\n\n".join(["Tokens between ⟦ and ⟧ are scored.", *map(str, self.sources)])


def preview(
    model: str | Path,
    data: Sources,
    *,
    rows: int = 3,
    length: int = 1024,
    replies_only: bool = False,
    template_options: TemplateOptions = (),
    seed: int = 0,
) -> Preview:
    """The arguments are the flags of `regraft preview`."""
    check_seed(seed)
    check_sources(sources := as_sources(data))
    if not sources:
        raise UserError("Give the data to show, with --data.")
    blueprint, previews = outline_any(model), []
    tokenizer = with_options(load_tokenizer(blueprint), template_options)
    limit = blueprint.architecture.context_limit
    length, moved = min(length, limit), moved_keys(source.open() for source in sources)
    loss_on: LossOn = "replies" if replies_only else "all"
    for source in sources:
        corpus = source.open()
        corpus.reset_tally()
        stream = TokenStream([source], tokenizer, length=length, split="all", loss_on=loss_on, seed=seed, repeat=False)
        shown = islice(_documents(stream.take(max(rows, _TRIED_TOKENS // length)), tokenizer), rows)
        # Training on replies alone has no teacher, and the tally counts its prompts as skipped.
        prompts = None if replies_only else plan_prompts(corpus, moved, ChatFormat(tokenizer), limit)
        previews.append(SourcePreview(rows=list(shown), tally=corpus.tally, prompts=prompts))
        corpus.reset_tally()
    return Preview(sources=previews)


def _documents(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> Iterator[list[Stretch]]:
    for ids, positions, targets, real in zip(*vars(batch).values(), strict=True):
        starts = (positions[real] == 0).nonzero()[1:, 0]
        for tokens, following in zip(ids[real].tensor_split(starts), targets[real].tensor_split(starts), strict=True):
            # A token is scored if it is the target of the one before it.
            marked = zip(tokens.tolist(), [False, *(following[:-1] != IGNORED).tolist()], strict=True)
            runs = [(scored, [token for token, _ in run]) for scored, run in groupby(marked, lambda pair: pair[1])]
            yield [Stretch(text=tokenizer.decode(run), tokens=len(run), scored=scored) for scored, run in runs]


def _shown(row: list[Stretch]) -> str:
    tokens, scored = sum(each.tokens for each in row), sum(each.tokens for each in row if each.scored)
    text = "".join(f"⟦{each.text}⟧" if each.scored else each.text for each in row)
    return f"── {tokens:,} tokens, {scored:,} scored\n{text.rstrip()}"
