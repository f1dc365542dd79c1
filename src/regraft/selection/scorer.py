"""How far a model falls from its teacher on a fixed sample, as a whole or with some of its layers swapped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.data import traces
from regraft.data.batches import IGNORED, Batch
from regraft.data.calibration import CalibrationText
from regraft.execution.activations import Activations
from regraft.execution.head import Logits, compare_logits
from regraft.mixers.span import Span
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.model.decoder import Decoder
from regraft.selection.result import Effort, Score
from regraft.terminal import noting

# The tokens of text that are scored in a row. More would make the head, or a backward pass, cost as much as the layers.
_SCORED_A_ROW = 512


@dataclass(frozen=True)
class ScoredRow:
    input_ids: Tensor  # [1, T]
    position_ids: Tensor
    text: Tensor  # the columns at which text is scored
    answers: Tensor  # the columns that predict an answer
    is_trace: bool = False

    @property
    def text_tokens(self) -> int:
        """The tokens from the first scored one of the text to its last."""
        return int(self.text[-1] - self.text[0]) + 1

    def span(self) -> Span:
        return Span.packed(self.position_ids)

    def to(self, device: torch.device) -> "ScoredRow":
        tensors = self.input_ids, self.position_ids, self.text, self.answers
        ids, positions, text, answers = (each.to(device) for each in tensors)
        return ScoredRow(ids, positions, text, answers, self.is_trace)


def calibration_row(text: CalibrationText) -> ScoredRow:
    """Score the last tokens before the questions, and the answers."""
    ids, end = torch.tensor([text.tokens]), text.questions_start - 1
    scored = torch.arange(max(end - _SCORED_A_ROW, end // 2), end)
    answers = torch.tensor(text.answers, dtype=torch.long)
    return ScoredRow(ids, torch.arange(ids.shape[1])[None], scored, answers, text.kind == traces.KIND)


def packed_row(batch: Batch) -> ScoredRow:
    """Score evenly spaced targets of a batch of one row."""
    columns = (batch.targets != IGNORED)[batch.real].nonzero()[:, 0]
    step = max(math.ceil(len(columns) / _SCORED_A_ROW), 1)
    return ScoredRow(
        batch.input_ids[batch.real][None], batch.position_ids[batch.real][None], columns[::step], columns[:0]
    )


def document_rows(batch: Batch) -> list[ScoredRow]:
    """Return a row for each document in the batch, scored at its end."""
    starts = (batch.position_ids[batch.real] == 0).nonzero()[1:, 0]
    documents = (tokens.tolist() for tokens in batch.input_ids[batch.real].tensor_split(starts))
    return [calibration_row(CalibrationText(tokens, len(tokens), [])) for tokens in documents if len(tokens) > 1]


class Scorer:
    """Compares models with the teacher on `rows`. `effort` counts the tokens."""

    def __init__(
        self, teacher: Decoder, rows: Sequence[ScoredRow], effort: Effort, reference: Tensor | None = None
    ) -> None:
        self.reference = reference
        """The teacher's head inputs on the rows, once they are known."""
        self.teacher, self.effort = teacher, effort
        self.rows = [row.to(teacher.device) for row in rows]
        self._unchanged: Activations | None = None

    @torch.no_grad()
    def score(self, model: Decoder) -> Score:
        return self._compare(model, self._head_inputs(model))

    @torch.no_grad()
    def score_swapped(self, model: RegraftForCausalLM, swapped: Mapping[int, Block]) -> Score:
        """Score `model`, with the blocks in `swapped` standing in for its own at those layers.

        The layers before the first swap are run once for a whole sweep, so every call must pass the same model.
        """
        blocks = [swapped.get(layer, block) for layer, block in enumerate(model.blocks)]
        first = min(swapped, default=len(blocks))
        if self._unchanged is None or self._unchanged.depth > first:
            ids, spans = [row.input_ids for row in self.rows], [row.span() for row in self.rows]
            self._unchanged = Activations.embedded(model, ids, spans)
        last = self._unchanged.through(blocks[:first]).fork().through(blocks)
        return self._compare(model, model.model.head_input(self._scored(last.hidden)))

    def _compare(self, model: Decoder, hidden: Tensor) -> Score:
        if self.reference is None:
            self.reference = self._head_inputs(self.teacher)
        vocabulary = min(each.architecture.vocab_size for each in (model, self.teacher))
        theirs, ours = Logits.of(self.teacher, self.reference, vocabulary), Logits.of(model, hidden, vocabulary)
        kl = compare_logits(ours, theirs)["kl"]
        kl = kl.nan_to_num(nan=100.0).clamp(0, 100)  # a swap that overflows ranks last
        parts = kl.split([len(columns) for row in self.rows for columns in (row.text, row.answers)])
        self.effort.scored_tokens += sum(row.input_ids.numel() for row in self.rows)
        return Score(kl=self._worse_mean(parts[::2]), recall_kl=self._worse_mean(parts[1::2]))

    def _worse_mean(self, by_row: Sequence[Tensor]) -> float:
        """Traces and other texts are averaged apart, so that neither hides the other's damage."""
        pairs = list(zip(self.rows, by_row, strict=True))
        kinds = {row.is_trace for row in self.rows}
        return max(_mean([kl for row, kl in pairs if row.is_trace == kind]) for kind in kinds)

    def _head_inputs(self, model: Decoder) -> Tensor:
        rows = noting(self.rows, "the teacher's text" if model is self.teacher else "text")
        return self._scored(model.head_inputs(row.input_ids, position_ids=row.position_ids) for row in rows)

    def _scored(self, hidden: Iterable[Tensor]) -> Tensor:
        """Take each row's hidden states [1, T, D] at its text and then at its answers."""
        rows = zip(hidden, self.rows, strict=True)
        return torch.cat([each[0, torch.cat([row.text, row.answers])] for each, row in rows])


def _mean(parts: Sequence[Tensor]) -> float:
    return float(torch.cat(list(parts)).sum()) / max(sum(map(len, parts)), 1)
