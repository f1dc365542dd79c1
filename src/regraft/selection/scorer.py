"""How far a model falls from its teacher on a fixed sample, when some of its layers are swapped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED, Batch
from regraft.data.corpus import Split
from regraft.data.probes import long_probe
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.evaluation.scoring import through_head
from regraft.mixers.span import Span
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.selection.config import Sample
from regraft.selection.result import Effort, Score

_SCORED_A_ROW = 512  # more would make the head cost as much as the layers


@dataclass(frozen=True)
class Row:
    input_ids: Tensor  # [1, T]
    position_ids: Tensor
    text: Tensor  # the columns at which text is scored
    answers: Tensor  # the columns that predict a key

    def span(self) -> Span:
        return Span.packed(self.position_ids)


def draw_rows(
    tokenizer: PreTrainedTokenizerBase,
    sample: Sample,
    context: int,
    sources: Sequence[DataSource],
    split: Split,
    seed: int,
) -> list[Row]:
    """Probes are filled in turn by made-up prose, which leans hard on far context, and by the data."""
    length, rows = min(sample.length, context), []
    for text in TokenStream(sources, tokenizer, length=length, split=split, seed=seed).take(sample.texts).split(1):
        scored = (text.targets != IGNORED)[text.real]
        rows.append(_row(text.input_ids[text.real], text.position_ids[text.real], scored, torch.zeros_like(scored)))
    for size, count in ((length, sample.probes), (context, sample.long_probes)):
        for turn in range(count):
            probe = long_probe(tokenizer, size, sources if turn % 2 else (), split, hash((seed, turn)))
            rows.append(probe_row(probe))
    return rows


def probe_row(probe: Batch) -> Row:
    answers = probe.targets[0] != IGNORED
    return _row(probe.input_ids[0], probe.position_ids[0], ~answers, answers)


def _row(ids: Tensor, positions: Tensor, text: Tensor, answers: Tensor) -> Row:
    columns = text.nonzero()[:, 0]
    return Row(ids[None], positions[None], columns[:: -(-len(columns) // _SCORED_A_ROW)], answers.nonzero()[:, 0])


class Scorer:
    """Layers before the first swapped one are not run again, so a sweep from first to last costs half as much."""

    def __init__(
        self, model: RegraftForCausalLM, teacher: RegraftForCausalLM, rows: Sequence[Row], effort: Effort
    ) -> None:
        self.model, self.teacher, self.effort = model, teacher, effort
        self.rows = [Row(*(tensor.to(model.device) for tensor in vars(row).values())) for row in rows]
        self._wanted: list[Tensor] = []
        self._depth, self._hidden = 0, list[Tensor]()

    @torch.no_grad()
    def score(self, swapped: Mapping[int, nn.Module]) -> Score:
        """`swapped` has the blocks that stand in for the model's own, by layer."""
        blocks = [swapped.get(layer, block) for layer, block in enumerate(self.model.blocks)]
        first, text, answers = min(swapped, default=len(blocks)), [], []
        for row, hidden, wanted in zip(self.rows, self._inputs_of(first), self._teachers(), strict=True):
            kl = self._kl(_scored(self.model, _run(blocks[first:], hidden, row.span()), row), wanted)
            text.append(kl[: len(row.text)])
            answers.append(kl[len(row.text) :])
            self.effort.scored_tokens += row.input_ids.numel()
        return Score(kl=_mean(text), recall_kl=_mean(answers))

    @torch.no_grad()
    def mixer_inputs(self, row: Row) -> Iterator[tuple[int, Tensor, Span, Tensor]]:
        """Each layer of the model, with its mixer's input and output."""
        hidden, span = self.model.model.embed_tokens(row.input_ids), row.span()
        self.effort.scored_tokens += row.input_ids.numel()
        for layer, block in enumerate(self.model.blocks):
            inputs = block.input_layernorm(hidden)
            mixed = block.mixer(inputs, span)
            yield layer, inputs, span, mixed
            hidden = block.finish(hidden, mixed)

    def _inputs_of(self, layer: int) -> list[Tensor]:
        if not self._hidden or layer < self._depth:
            self._depth, self._hidden = 0, [self.model.model.embed_tokens(row.input_ids) for row in self.rows]
        between = self.model.blocks[self._depth : layer]
        self._hidden = [_run(between, hidden, row.span()) for hidden, row in zip(self._hidden, self.rows, strict=True)]
        self._depth = layer
        return self._hidden

    def _teachers(self) -> list[Tensor]:
        teacher = self.teacher
        for row in self.rows[len(self._wanted) :]:
            hidden = _run(teacher.blocks, teacher.model.embed_tokens(row.input_ids), row.span())
            self._wanted.append(_scored(teacher, hidden, row))
        return self._wanted

    def _kl(self, hidden: Tensor, wanted: Tensor) -> Tensor:
        words = min(self.model.architecture.vocab_size, self.teacher.architecture.vocab_size)
        pairs = zip(through_head(self.model, hidden, words), through_head(self.teacher, wanted, words), strict=True)
        chunks = [torch.linalg.vecdot(theirs.exp(), theirs - ours) for ours, theirs in pairs]
        return torch.cat(chunks).nan_to_num(nan=100.0).clamp(0, 100)  # a swap that overflows ranks last


def _mean(parts: list[Tensor]) -> float:
    return float(torch.cat(parts).sum()) / max(sum(map(len, parts)), 1)


def _run(blocks: Sequence[Block | nn.Module], hidden: Tensor, span: Span) -> Tensor:
    for block in blocks:
        hidden = block(hidden, span)
    return hidden


def _scored(model: RegraftForCausalLM, hidden: Tensor, row: Row) -> Tensor:
    return model.model.norm(hidden[0, torch.cat([row.text, row.answers])])
