"""Gated DeltaNet: the delta rule with one decay a head."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from regraft.mixers.attention.donor import Donor
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import FAINT_TAP, STATE_ITEMSIZE, Convolution, Host, MixerSpec, Split, require_divisor
from regraft.plan.initialiser import Initialiser
from regraft.plan.weight import Shape, Weight, concat
from regraft.schema import Positive, Size


class GdnSpec(MixerSpec):
    type: Literal["gdn"] = "gdn"
    value_heads: Size = 32
    key_heads: Size = 8
    key_head_dim: Size = 64
    value_head_dim: Size = 64
    convolution_layer: Convolution = Convolution()
    norm_eps: Positive = 1e-5

    layer = "regraft.mixers.gdn.layer:GatedDeltaNet"
    spellings: ClassVar = {
        "num_value_heads": ("value_heads",),
        "num_key_heads": ("key_heads",),
        "conv_kernel_size": ("convolution_layer", "kernel_size"),
    }
    examples: ClassVar = {
        "gdn": {"type": "gdn"},
        "gdn_grouped": {"type": "gdn", "key_heads": 2, "key_head_dim": 6, "convolution_layer": {"kernel_size": 3}},
    }

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        require_divisor(self, "key_heads", "value_heads")
        return self

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_head_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_head_dim

    def shapes(self, hidden: int) -> dict[str, Shape]:
        convolved = 2 * self.key_width + self.value_width
        return {
            "in_proj_qkvz.weight": (convolved + self.value_width, hidden),
            "in_proj_ba.weight": (2 * self.value_heads, hidden),
            "convolution.weight": (convolved, 1, self.convolution_layer.kernel_size),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_head_dim,),
            "out_proj.weight": (hidden, self.value_width),
        }

    def cache_bytes(self, context: int, itemsize: int) -> int:
        history = (self.convolution_layer.kernel_size - 1) * (2 * self.key_width + self.value_width)
        return self.key_head_dim * self.value_width * STATE_ITEMSIZE + history * itemsize

    def split(self, ranks: int) -> Self:
        return self.divided(ranks, "value_heads", "key_heads")

    def partition(self, hidden: int) -> dict[str, Split]:
        keys, values, heads = self.key_width, self.value_width, self.value_heads
        return {
            "in_proj_qkvz.weight": Split(0, (keys, keys, values, values)),
            "in_proj_ba.weight": Split(0, (heads, heads)),
            "convolution.weight": Split(0, (keys, keys, values)),
            "A_log": Split(0, (heads,)),
            "dt_bias": Split(0, (heads,)),
            "out_proj.weight": Split(1, (values,)),
        }

    @classmethod
    def derived(cls, fields: Mapping[str, Any], attention: AttentionSpec, host: Host) -> dict[str, Any]:
        sizes = {
            "value_heads": attention.heads,
            "key_head_dim": attention.head_size,
            "value_head_dim": attention.head_size,
        }
        if host.apriel2:
            return {**sizes, "key_heads": attention.head_groups, **fields}
        # The heads of a group share their key but not their query, so each needs a key head to keep its query.
        # The epsilon is the block's because Qwen3.5, which we export to, has one for all its norms.
        return {**sizes, "key_heads": fields.get("value_heads", attention.heads), "norm_eps": host.epsilon, **fields}

    def random_weights(self, new: Initialiser) -> dict[str, Weight]:
        """Every head starts with β = 1/2 and a decay of 2^-0.1 a token."""
        return new.defaults() | {
            "in_proj_ba.weight": new.zeros("in_proj_ba.weight"),
            "convolution.weight": new.last_tap("convolution.weight", 0.5),
            "A_log": new.logarithms("A_log", (0.1,), "ln(0.1)·𝟏"),
            "dt_bias": new.zeros("dt_bias", dtype=new.exact_dtype),
        }

    def transferred_weights(self, donor: Donor, new: Initialiser) -> dict[str, Weight]:
        """Apriel 2's DIL: Q, K, V and O are reused. The gate is zero, so the layer adds nothing until it is fitted."""
        donor.require_width(self.value_width, "value_heads × value_head_dim", "value_heads")
        if new.apriel2:
            q, k = (donor.tiled(name, self.key_heads, self.key_head_dim, "key_head_dim") for name in "qk")
            v = donor.tiled("v", self.value_heads, self.value_head_dim, "value_head_dim")
        else:
            channels = donor.spread(self.key_heads, self.key_head_dim, "key_head_dim")
            q, k, v = donor.rows("q", channels), donor.rows("k", channels), donor.rows("v")
        gate = new.zeros("in_proj_qkvz.weight", rows=self.value_width)
        weights = {"in_proj_qkvz.weight": concat(q, k, v, gate), "out_proj.weight": donor.output()}
        taps = {"convolution.weight": new.last_tap("convolution.weight", FAINT_TAP)}
        return weights if new.apriel2 else weights | taps
