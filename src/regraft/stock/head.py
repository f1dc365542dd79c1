"""A stock model's head, as a matrix, a scale and a soft cap. They are found by running it, not from its config."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from regraft.errors import UserError
from regraft.stock.gradients import matrix_of

# Values that the head is made to give. No cap bends the first, and any cap flattens the last.
_PROBES = (1e-3, -20.0, 3.0, 40.0, 1e7)


@dataclass(frozen=True)
class Head:
    """The model's logits are `linear(scale · x)` for the input x of its output embeddings, under a `cap` if any."""

    linear: nn.Linear
    scale: float
    cap: float | None

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel) -> Self:
        module, probes = model.get_output_embeddings(), torch.tensor(_PROBES, device=model.device)
        refusal = UserError(f"{type(model).__name__} cannot be measured: its logits are not a plain or capped product.")
        if module is None:
            raise refusal
        ids = torch.zeros(1, len(probes), dtype=torch.long, device=model.device)
        with module.register_forward_hook(lambda _, args, output: probes[:, None].expand(output.shape).clone()):
            logits = model(input_ids=ids, use_cache=False).logits[0].float()
        scale = float(logits[0, 0] / probes[0])
        cap = float(logits[-1, 0]) if logits[-1, 0] < scale * probes[-1] / 2 else None
        expected = scale * probes if cap is None else cap * (scale * probes / cap).tanh()
        if not torch.allclose(logits, expected[:, None], rtol=1e-2):
            raise refusal
        return cls(_as_linear(module, scale, model), scale, cap)


@contextmanager
def head_inputs_of(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collect what each pass gives the head. The head itself gets one token, since all of them would cost more."""
    collected: list[Tensor] = []

    def keep(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        collected.append(args[0])
        return (args[0][:, -1:].contiguous(),)

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        yield collected


def _as_linear(module: Any, scale: float, model: PreTrainedModel) -> nn.Linear:
    linear = nn.Linear(1, 1, bias=False, device="meta")
    weight: Tensor
    bias: Tensor | None
    if type(module) is nn.Linear and set(module.state_dict()) <= {"weight", "bias"}:
        weight, bias = module.weight, module.bias
    else:
        matrix, bias = matrix_of(module, module.in_features, model.dtype, model.device)
        weight = matrix.T.contiguous()
    linear.weight = nn.Parameter(weight, False)
    if bias is not None:
        linear.bias = nn.Parameter(scale * bias, False)
    return linear
