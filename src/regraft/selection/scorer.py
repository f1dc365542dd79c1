"""How far a model falls from its teacher on a fixed sample, when some of its layers are swapped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch
from regraft.data.calibration import CalibrationText
from regraft.execution.activations import Activations
from regraft.execution.head import Logits, compare_logits
from regraft.mixers.span import Span
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.selection.result import Effort, Score

# The tokens of text that are scored in a row. More would make the head, or a backward pass, cost as much as the layers.
_SCORED_A_ROW = 512


@dataclass(frozen=True)
class ScoredRow:
    input_ids: Tensor  # [1, T]
    position_ids: Tensor
    text: Tensor  # the columns at which text is scored
    answers: Tensor  # the columns that predict an answer

    def span(self) -> Span:
        return Span.packed(self.position_ids)

    def to(self, device: torch.device) -> "ScoredRow":
        return ScoredRow(*(tensor.to(device) for tensor in vars(self).values()))


def calibration_row(text: CalibrationText) -> ScoredRow:
    """Score the last tokens before the questions, and the answers."""
    ids, end = torch.tensor([text.tokens]), text.questions_start - 1
    scored = torch.arange(max(end - _SCORED_A_ROW, end // 2), end)
    return ScoredRow(ids, torch.arange(ids.shape[1])[None], scored, torch.tensor(text.answers, dtype=torch.long))


def packed_row(batch: Batch) -> ScoredRow:
    """Score evenly spaced targets of a batch of one row."""
    columns = (batch.targets != IGNORED)[batch.real].nonzero()[:, 0]
    step = math.ceil(len(columns) / _SCORED_A_ROW)
    return ScoredRow(
        batch.input_ids[batch.real][None], batch.position_ids[batch.real][None], columns[::step], columns[:0]
    )


def document_rows(batch: Batch) -> list[ScoredRow]:
    """Return a row for each document in the batch, scored at its end."""
    starts = (batch.position_ids[batch.real] == 0).nonzero()[1:, 0]
    documents = (tokens.tolist() for tokens in batch.input_ids[batch.real].tensor_split(starts))
    return [calibration_row(CalibrationText(tokens, len(tokens), [])) for tokens in documents if len(tokens) > 1]


class Scorer:
    """Layers before the first swapped one are not run again, so a sweep from first to last costs half as much."""

    def __init__(
        self,
        model: RegraftForCausalLM,
        teacher: RegraftForCausalLM,
        rows: Sequence[ScoredRow],
        effort: Effort,
        reference: Tensor | None = None,
    ) -> None:
        self.reference = reference
        """The teacher's head inputs on the rows, once they are known."""
        self.model, self.teacher, self.effort = model, teacher, effort
        self.rows = [row.to(model.device) for row in rows]
        self._unchanged: Activations | None = None

    @torch.no_grad()
    def score(self, swapped: Mapping[int, Block]) -> Score:
        """Score the model, with the blocks in `swapped` standing in for its own at those layers."""
        blocks = [swapped.get(layer, block) for layer, block in enumerate(self.model.blocks)]
        first = min(swapped, default=len(blocks))
        if self.reference is None:
            self.reference = self._head_inputs(self.teacher, self._embedded(self.teacher).through(self.teacher.blocks))
        if self._unchanged is None or self._unchanged.depth > first:
            self._unchanged = self._embedded(self.model)
        hidden = self._head_inputs(self.model, self._unchanged.through(blocks[:first]).fork().through(blocks))
        vocabulary = min(model.architecture.vocab_size for model in (self.model, self.teacher))
        theirs, ours = Logits.of(self.teacher, self.reference, vocabulary), Logits.of(self.model, hidden, vocabulary)
        kl = compare_logits(ours, theirs)["kl"]
        kl = kl.nan_to_num(nan=100.0).clamp(0, 100)  # a swap that overflows ranks last
        parts = kl.split([len(columns) for row in self.rows for columns in (row.text, row.answers)])
        self.effort.scored_tokens += sum(row.input_ids.numel() for row in self.rows)
        return Score(kl=_mean(parts[::2]), recall_kl=_mean(parts[1::2]))

    def _embedded(self, model: RegraftForCausalLM) -> Activations:
        return Activations.embedded(model, [row.input_ids for row in self.rows], [row.span() for row in self.rows])

    def _head_inputs(self, model: RegraftForCausalLM, last: Activations) -> Tensor:
        """Return the head's inputs at each row's text and then at its answers."""
        rows = zip(last.hidden, self.rows, strict=True)
        return model.model.head_input(
            torch.cat([hidden[0, torch.cat([row.text, row.answers])] for hidden, row in rows])
        )


def _mean(parts: Sequence[Tensor]) -> float:
    return float(torch.cat(list(parts)).sum()) / max(sum(map(len, parts)), 1)
