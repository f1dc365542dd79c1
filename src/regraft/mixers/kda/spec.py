"""Kimi Delta Attention: the delta rule with one decay a key channel."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from regraft.mixers.attention.donor import Donor
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import FAINT_TAP, STATE_ITEMSIZE, Convolution, Host, MixerSpec, Split
from regraft.plan.initialiser import Initialiser
from regraft.plan.weight import Shape, Weight
from regraft.schema import Positive, Size, Strict


class GatedNorm(Strict):
    epsilon: Positive = 1e-5
    activation: Literal["silu", "sigmoid"] = "silu"


class KdaSpec(MixerSpec):
    type: Literal["kda"] = "kda"
    heads: Size = 32
    head_dim: Size = 64
    convolution_layer: Convolution = Convolution()
    normalization: GatedNorm = GatedNorm()

    layer = "regraft.mixers.kda.layer:KimiDeltaAttention"
    spellings: ClassVar = {"conv_kernel_size": ("convolution_layer", "kernel_size")}
    examples: ClassVar = {
        "kda": {"type": "kda"},
        "kda_sigmoid": {"type": "kda", "normalization": {"activation": "sigmoid"}},
    }

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return {
            **{f"{name}_proj.weight": (self.width, hidden) for name in "qkv"},
            **{f"{name}_conv.weight": (self.width, 1, self.convolution_layer.kernel_size) for name in "qkv"},
            **{f"{name}_a_proj.weight": (self.head_dim, hidden) for name in "fg"},
            **{f"{name}_b_proj.weight": (self.width, self.head_dim) for name in "fg"},
            "beta_proj.weight": (self.heads, hidden),
            "A_log": (self.heads,),
            "dt_bias": (self.width,),
            "norm.weight": (self.head_dim,),
            "o_proj.weight": (hidden, self.width),
        }

    def cache_bytes(self, context: int, itemsize: int) -> int:
        history = (self.convolution_layer.kernel_size - 1) * 3 * self.width
        return self.head_dim * self.width * STATE_ITEMSIZE + history * itemsize

    def split(self, ranks: int) -> Self:
        return self.divided(ranks, "heads")

    def partition(self, hidden: int) -> dict[str, Split]:
        replicated = ("f_a_proj.weight", "g_a_proj.weight", "norm.weight")
        by_row = {name: Split(0, shape[:1]) for name, shape in self.shapes(hidden).items() if name not in replicated}
        return by_row | {"o_proj.weight": Split(1, (self.width,))}

    @classmethod
    def derived(cls, fields: Mapping[str, Any], attention: AttentionSpec, host: Host) -> dict[str, Any]:
        return {"heads": attention.heads, "head_dim": attention.head_size, **fields}

    def random_weights(self, new: Initialiser) -> dict[str, Weight]:
        return new.defaults() | {
            **{f"{name}_conv.weight": new.last_tap(f"{name}_conv.weight", 0.5) for name in "qkv"},
            "A_log": new.logarithms("A_log", (0.1,), "ln(0.1)·𝟏"),
            "dt_bias": new.zeros("dt_bias", dtype=new.exact_dtype),
        }

    def transferred_weights(self, donor: Donor, new: Initialiser) -> dict[str, Weight]:
        """Apriel 2's KIL: attention's Q, K, V and O become this mixer's."""
        donor.require_width(self.width, "heads × head_dim", "heads")

        def projection(name: str) -> Weight:
            if new.apriel2 and donor.weights[f"{name}_proj.weight"].shape[0] != self.width:
                return donor.tiled(name, self.heads, self.head_dim, "head_dim")
            return donor.rows(name)

        weights = {f"{name}_proj.weight": projection(name) for name in "qkv"} | {"o_proj.weight": donor.output()}
        taps = {f"{name}_conv.weight": new.last_tap(f"{name}_conv.weight", FAINT_TAP) for name in "qkv"}
        return weights if new.apriel2 else weights | taps
