"""Logits in float32, a chunk of tokens at a time, and the comparison of a model's predictions with its teacher's.

Rounded to bf16, logits would differ by as much KL as most windows add.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from regraft.execution.weights import resident
from regraft.kernels.cpu.linear import float32_linear
from regraft.model.decoder import Decoder

# Logits in a chunk: enough rows that reading the head does not dominate. A CPU's 32 MB are the most that glibc reuses.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}


@dataclass(frozen=True)
class Logits:
    """Logits that have not been multiplied out."""

    hidden: Tensor
    """[N, D]"""
    head: Tensor
    """[V, D]"""
    bias: Tensor | None = None
    cap: float | None = None

    @classmethod
    def of(cls, model: Decoder, hidden: Tensor, vocabulary: int) -> Self:
        """`hidden` is the head's input. Heads that are padded to different sizes are compared on what they share."""
        with resident(model.lm_head):
            head, bias = model.lm_head.weight, model.lm_head.bias
        shared = head if len(head) == vocabulary else head[:vocabulary]
        return cls(hidden, shared, None if bias is None else bias[:vocabulary], model.logit_cap)

    def chunks(self) -> list[slice]:
        rows = max(1, CHUNK_LOGITS.get(self.hidden.device.type, CHUNK_LOGITS["cpu"]) // len(self.head))
        return [slice(start, start + rows) for start in range(0, len(self.hidden), rows)]

    def __getitem__(self, chunk: slice) -> Tensor:
        logits = self._product(self.hidden[chunk])
        if self.bias is not None:
            logits += self.bias
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def _product(self, hidden: Tensor) -> Tensor:
        if self.head.dtype == torch.float32:
            return hidden.float() @ self.head.T
        if self.head.is_cuda:
            return torch.mm(hidden.to(self.head.dtype), self.head.T, out_dtype=torch.float32)
        return float32_linear(hidden, self.head)

    def log_probabilities(self) -> Iterator[Tensor]:
        return (self[chunk].log_softmax(-1) for chunk in self.chunks())


@torch.no_grad()
def compare_logits(student: Logits, teacher: Logits | None, targets: Tensor | None = None) -> dict[str, Tensor]:
    """Measure a model at each of N tokens. The search, the training and the evaluation all report these figures.

    Each is a tensor [N]. Given a teacher, "kl" is KL(teacher ‖ student). Given the next tokens as `targets`, "loss" is
    the cross-entropy. Given both, "teacher_loss" is the teacher's, and "agreement" is 1 where their top tokens match.
    """
    empty = torch.zeros(len(student.hidden), device=student.hidden.device)
    figures: dict[str, Tensor] = defaultdict(empty.clone)
    for chunk in student.chunks() or [slice(0)]:
        ours = student[chunk].log_softmax(-1)
        theirs = None if teacher is None else teacher[chunk].log_softmax(-1)
        if theirs is not None:
            figures["kl"][chunk] = kl_divergence(theirs, ours).clamp(min=0)
        if targets is None:
            continue
        wanted = targets[chunk, None].to(ours.device)
        figures["loss"][chunk] = -ours.gather(1, wanted)[:, 0]
        if theirs is not None:
            figures["teacher_loss"][chunk] = -theirs.gather(1, wanted)[:, 0]
            figures["agreement"][chunk] = ours.argmax(-1) == theirs.argmax(-1)
    return dict(figures)


def kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student) in nats for each token, from their log-probabilities [..., V]."""
    return torch.linalg.vecdot(teacher.exp(), teacher - student)
