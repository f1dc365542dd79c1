"""How Apriel 2 says whether a projection has a bias, and the tensors that follow from it."""

from regraft.plan.weight import Shape
from regraft.schema import Strict


class Bias(Strict):
    enabled: bool | None = None


class Projection(Strict):
    bias: Bias = Bias()


def has_bias(override: Projection | None, default: bool) -> bool:
    return default if override is None or override.bias.enabled is None else override.bias.enabled


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})
