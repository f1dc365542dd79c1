"""How far a student's next-token distributions are from its teacher's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch
from regraft.errors import UserError
from regraft.evaluation.estimates import Estimate, mean_per_token
from regraft.evaluation.scoring import scored_logits
from regraft.execution.head import Logits, compare_logits
from regraft.execution.ranks import share
from regraft.model.decoder import Decoder

_FIRST_BAND = 128  # positions are reported in bands, the first of which ends here; each later one doubles


@dataclass(frozen=True)
class Divergence:
    """Figures per scored token at positions `start` to `end` of their documents. Three of them need a teacher."""

    start: int
    end: int
    tokens: int
    perplexity: Estimate
    teacher_perplexity: Estimate | None = None
    kl: Estimate | None = None  # KL(teacher ‖ student), in nats
    agreement: Estimate | None = None  # how often both rank the same token first
    by_position: tuple["Divergence", ...] = ()

    def to_json(self) -> dict[str, Any]:
        figures = {name: value.to_json() for name, value in vars(self).items() if isinstance(value, Estimate)}
        bands = {"by_position": [band.to_json() for band in self.by_position]} if self.by_position else {}
        return {"start": self.start, "end": self.end, "tokens": self.tokens, **figures, **bands}


def compare(student: Decoder, teacher: Decoder | None, batches: Iterable[Batch]) -> Divergence:
    """Measure at the positions that have a target. Heads padded to different sizes are compared on what they share."""
    whole: list[Tensor] = []
    bands: defaultdict[int, list[Tensor]] = defaultdict(list)
    end = 0
    useful = (batch for batch in batches if (batch.targets != IGNORED).any())
    for batch, figures in share(useful, lambda batch: (batch, _per_token(student, teacher, batch))):
        scored = batch.targets != IGNORED
        documents = (batch.position_ids == 0).flatten().cumsum(0)[scored.flatten()].cpu()
        positions = batch.position_ids[scored].cpu()
        end = max(end, int(positions.max()) + 1)
        whole.append(_per_document(figures, documents))
        band_of = torch.frexp((positions // _FIRST_BAND).double()).exponent
        for band in band_of.unique().tolist():
            bands[band].append(_per_document(figures[band_of == band], documents[band_of == band]))
    if not whole:
        raise UserError("There is nothing to measure: no token of the data counts towards the loss.")
    by_position = tuple(
        _summary(bands[band], _FIRST_BAND * 2 ** (band - 1) if band else 0, min(_FIRST_BAND * 2**band, end))
        for band in sorted(bands)
    )
    return _summary(whole, by_position[0].start, end, by_position)


def token_figures(logits: Sequence[Logits], targets: Tensor) -> Tensor:
    """Compare the student's `logits` with the teacher's, which come second if there are any.

    The result is [tokens, figures], with the columns 1, loss and, given a teacher, teacher's loss, KL and agreement.
    A sum over rows therefore starts with its count of tokens.
    """
    figures = compare_logits(logits[0], logits[1] if len(logits) > 1 else None, targets)
    columns = [figures[name] for name in ("loss", "teacher_loss", "kl", "agreement") if name in figures]
    return torch.stack([torch.ones_like(columns[0]), *columns], dim=1).cpu().double()


def estimates(sums: Tensor) -> dict[str, Estimate]:
    """Return `Divergence`'s estimates by name, from each document's sum of `token_figures`."""
    tokens, loss, *against = sums.T.tolist()
    found = {"perplexity": mean_per_token(loss, tokens).exp()}
    if against:
        found["teacher_perplexity"] = mean_per_token(against[0], tokens).exp()
        found["kl"] = mean_per_token(against[1], tokens)
        found["agreement"] = mean_per_token(against[2], tokens, at_most=1.0)
    return found


def _per_token(student: Decoder, teacher: Decoder | None, batch: Batch) -> Tensor:
    models = [student] if teacher is None else [student, teacher]
    vocabulary = min(model.architecture.vocab_size for model in models)
    logits = [scored_logits(model, batch, vocabulary) for model in models]
    return token_figures(logits, batch.targets[batch.targets != IGNORED])


def _per_document(figures: Tensor, documents: Tensor) -> Tensor:
    distinct, index = documents.unique(return_inverse=True)
    return figures.new_zeros(len(distinct), figures.shape[1]).index_add_(0, index, figures)


def _summary(sums: list[Tensor], start: int, end: int, by_position: tuple[Divergence, ...] = ()) -> Divergence:
    documents = torch.cat(sums)
    return Divergence(start, end, round(float(documents[:, 0].sum())), **estimates(documents), by_position=by_position)
