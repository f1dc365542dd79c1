"""One loaded model, and any number of hybrids that are grafted onto it in memory."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from regraft.model import RegraftForCausalLM
from regraft.model.loading import assemble_model, dtype_of, load_model, read_tensor
from regraft.surgery.blueprint import Blueprint


class Rootstock:
    """A hybrid holds the model's own tensors wherever its plan only copies them, so it costs only its new mixers."""

    def __init__(self, blueprint: Blueprint, dtype: torch.dtype | None = None) -> None:
        self.model = load_model(blueprint, dtype=dtype).requires_grad_(False)
        self._loaded = {weight: self.model.get_parameter(name) for name, weight in blueprint.plan.items()}

    def graft(self, blueprint: Blueprint, given: Mapping[str, Tensor] | None = None) -> RegraftForCausalLM:
        """The blueprint's model, frozen, with the tensors in `given` in place of those that it plans."""
        weights = {name: self._loaded[weight] for name, weight in blueprint.plan.items() if weight in self._loaded}
        weights |= given or {}
        for name in blueprint.plan.keys() - weights.keys():
            weights[name] = read_tensor(blueprint, name).to(self.model.device, dtype_of(name, self.model.dtype))
        return assemble_model(blueprint, weights).requires_grad_(False)


def mixer_weights(model: RegraftForCausalLM, layers: Iterable[int]) -> dict[str, Tensor]:
    """The tensors of these layers' mixers, by their full names."""
    named = (model.blocks[layer].mixer.named_parameters(f"model.decoder.blocks.{layer}.mixer") for layer in layers)
    return {name: weight for weights in named for name, weight in weights}
