"""The config of a block, and of a stack of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from regraft.errors import UserError, suggest
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.registry import AnyMixer
from regraft.mixers.spec import MixerSpec, Projection, Split, has_bias, linear_shapes
from regraft.plan.weight import Shape
from regraft.schema import Invalid, Positive, Size, Strict

Depth = Annotated[Size, Field(le=4096)]

Activation = Literal[
    "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "mish", "tanh"
]
Value = TypeVar("Value")


def prefixed(prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {prefix + name: value for name, value in tensors.items()}


def within(prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


class Normalization(Strict):
    type: Literal["rms_norm", "layer_norm"] = "rms_norm"
    epsilon: Positive = 1e-5

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return dict.fromkeys(["weight", "bias"] if self.type == "layer_norm" else ["weight"], (hidden,))


class _FeedForward(Strict):
    type: str
    intermediate_size: Size
    activation: Activation = "silu"

    def split(self, ranks: int) -> Self:
        """Return one rank's share of the channels. The shares' outputs sum to the whole, if one adds the last bias."""
        if self.intermediate_size % ranks:
            raise UserError(f"an MLP of {self.intermediate_size} cannot be split among {ranks} ranks.")
        return self.model_copy(update={"intermediate_size": self.intermediate_size // ranks})


class Mlp(_FeedForward):
    type: Literal["mlp"] = "mlp"
    gated: bool = True
    add_linear_biases: bool = False
    layer_1: Projection | None = None
    layer_2: Projection | None = None

    def bias(self, layer: str) -> bool:
        """Whether "layer_1" (the gate and up projections) or "layer_2" (the down projection) has a bias."""
        return has_bias({"layer_1": self.layer_1, "layer_2": self.layer_2}[layer], self.add_linear_biases)

    def shapes(self, hidden: int) -> dict[str, Shape]:
        inner = self.intermediate_size
        return {
            **(linear_shapes("gate_proj", inner, hidden, self.bias("layer_1")) if self.gated else {}),
            **linear_shapes("up_proj", inner, hidden, self.bias("layer_1")),
            **linear_shapes("down_proj", hidden, inner, self.bias("layer_2")),
        }

    def partition(self, hidden: int) -> dict[str, Split]:
        """Return how each tensor is cut among ranks. Those not listed are replicated."""
        width = (self.intermediate_size,)
        rows = {f"{layer}_proj.{kind}": Split(0, width) for layer in ("gate", "up") for kind in ("weight", "bias")}
        return rows | {"down_proj.weight": Split(1, width)}


class Moe(_FeedForward):
    """A mixture of experts, each a gated MLP. A softmax router picks some for each token, and weighs their outputs."""

    type: Literal["moe"] = "moe"
    experts: Size
    experts_per_token: Size
    renormalize: bool = True
    """Whether the weights of a token's experts are scaled to sum to 1."""

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.experts_per_token > self.experts:
            raise Invalid(f"should be at most the number of experts ({self.experts}).", "experts_per_token")
        return self

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return {
            "gate.weight": (self.experts, hidden),
            "experts.gate_up_proj": (self.experts, 2 * self.intermediate_size, hidden),
            "experts.down_proj": (self.experts, hidden, self.intermediate_size),
        }

    def partition(self, hidden: int) -> dict[str, Split]:
        """Every rank has the router, and a share of each expert."""
        width = (self.intermediate_size,)
        return {"experts.gate_up_proj": Split(1, width * 2), "experts.down_proj": Split(2, width)}

    def idle_parameters(self, hidden: int, tokens: int) -> float:
        """Return the expected parameters of the experts that none of `tokens` tokens picks, under uniform routing."""
        idle = self.experts * (1 - self.experts_per_token / self.experts) ** tokens
        return idle * 3 * self.intermediate_size * hidden


def _dense_by_default(fields: Any) -> Any:
    return {"type": "mlp", **fields} if isinstance(fields, Mapping) else fields


class Block(Strict):
    mixer: AnyMixer
    mlp: Annotated[Mlp | Moe, Field(discriminator="type"), BeforeValidator(_dense_by_default)]
    normalization: Normalization = Normalization()
    norm_position: Literal["post", "sandwich"] | None = None
    """The norms are on the mixer's and the MLP's inputs, or else on their outputs ("post") or on both."""
    residual_multiplier: Positive | None = None
    """What the mixer's and the MLP's outputs are multiplied by, as they join the residual stream."""

    @model_validator(mode="after")
    def _check_norms(self) -> Self:
        if self.norm_position and self.normalization.type != "rms_norm":
            raise Invalid("a block that normalises its outputs needs rms_norm.", "normalization", "type")
        return self

    @property
    def modules(self) -> dict[str, tuple[str, Normalization | MixerSpec | Mlp | Moe]]:
        """Each module's training group and config, by name, in the order that they run."""
        norm = ("norms", self.normalization)
        before, after = self.norm_position != "post", self.norm_position is not None
        return {
            **({"input_layernorm": norm} if before else {}),
            "mixer": ("mixers", self.mixer),
            **({"mixer_output_layernorm": norm} if after else {}),
            **({"post_attention_layernorm": norm} if before else {}),
            "mlp": ("mlps", self.mlp),
            **({"mlp_output_layernorm": norm} if after else {}),
        }

    def shapes(self, hidden: int) -> dict[str, Shape]:
        modules = self.modules.items()
        return {f"{name}.{key}": shape for name, (_, spec) in modules for key, shape in spec.shapes(hidden).items()}


class BlockSequence(Strict):
    """One block for every layer, or named blocks in a pattern that repeats. Layers never share weights."""

    type: Literal["fixed", "pattern"] = "fixed"
    num_blocks: Depth
    block: Block | None = None
    pattern: list[str] | None = None
    blocks: dict[str, Block] | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key, kind in {"block": "fixed", "pattern": "pattern", "blocks": "pattern"}.items():
            if kind == self.type and not getattr(self, key):
                raise Invalid(f"this key is required with 'type: {kind}'.", key)
            if kind != self.type and getattr(self, key):
                raise Invalid(f"this key needs 'type: {kind}'.", key)
        check_pattern(self.pattern or [], self.blocks or {})
        return self

    @classmethod
    def of(cls, layers: Sequence[Block]) -> Self:
        """Return the sequence of these layers, with its blocks named after their mixers."""
        blocks: dict[str, Block] = {}
        pattern: list[str] = []
        for layer in layers:
            name = next((name for name, block in blocks.items() if block == layer), None)
            if name is None:
                is_window = isinstance(layer.mixer, AttentionSpec) and layer.mixer.window_size
                stem = "window" if is_window else layer.mixer.type
                name = stem if stem not in blocks else f"{stem}_{len(pattern)}"
                blocks[name] = layer
            pattern.append(name)
        if len(blocks) == 1:
            return cls(num_blocks=len(layers), block=layers[0])
        return cls(type="pattern", num_blocks=len(layers), pattern=pattern, blocks=blocks)

    @property
    def layers(self) -> list[Block]:
        if self.pattern and self.blocks:
            return [self.blocks[self.pattern[index % len(self.pattern)]] for index in range(self.num_blocks)]
        assert self.block is not None
        return [self.block] * self.num_blocks

    def shapes(self, hidden: int) -> dict[str, Shape]:
        layers = enumerate(self.layers)
        return {f"blocks.{i}.{name}": shape for i, block in layers for name, shape in block.shapes(hidden).items()}


def check_pattern(pattern: Sequence[str], names: Iterable[str]) -> None:
    known = list(names)
    for index, name in enumerate(pattern):
        if name not in known:
            raise Invalid(f"there is no block '{name}'. {suggest(name, known)}", "pattern", index)
