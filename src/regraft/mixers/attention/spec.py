"""Softmax attention with grouped heads, over everything, over a compressed cache, or over a window."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from regraft.errors import UserError
from regraft.mixers.attention.cache_spec import (
    CACHE_SCORER,
    CACHE_TENSORS,
    KEY_DECODER,
    VALUE_DECODER,
    VALUE_MEAN,
    CacheSpec,
    unfitted_weights,
)
from regraft.mixers.attention.rotary import LongRotary, PlainRotary, Rotary
from regraft.mixers.spec import STATE_ITEMSIZE, MixerSpec, Projection, Split, has_bias, linear_shapes, require_divisor
from regraft.plan.cache_flags import CacheFlag
from regraft.plan.cache_layout import CacheLayout
from regraft.plan.initialiser import Initialiser, filled
from regraft.plan.weight import Shape, Weight
from regraft.schema import Count, Invalid, Positive, Size, Strict

SCORER = "scorer.weight"
SINK_LOGITS = "sink_logits"
NO_SINK = -8192.0  # a sink logit that takes no weight, and that every dtype holds exactly


class HeadNorm(Strict):
    """An RMS norm over each query and key head, before the rotation."""

    epsilon: Positive = 1e-6
    across_heads: bool | None = None
    """One norm over all the queries' channels and one over the keys', as in OLMo 2."""


class QueryScaling(Strict):
    """Llama 4's attention temperature: the query at position p is multiplied by 1 + beta · ln(1 + ⌊p / interval⌋)."""

    beta: Positive
    interval: Size


class AttentionSpec(MixerSpec):
    type: Literal["attention"] = "attention"
    heads: Size
    head_groups: Size
    head_size: Size
    cache: CacheSpec | None = None
    """A KV cache that keeps the best of the older tokens, in a few bits. Without it, every token is kept exactly."""
    window_size: Size | None = None
    sink_tokens: Count = 0
    sink_logit: bool | None = None
    """Whether each head's softmax has one more, learnt, logit. Its value is held in the biases, which it turns on."""
    kept_tokens: Count | None = None
    """How many of the tokens that have left the window each KV head keeps: those that its scorer rates highest."""
    half_life: Size | None = None
    """The tokens over which a kept token's estimated importance halves. By default four times the cache's slots."""
    rotary: Rotary = PlainRotary()
    rotary_size: Size | None = None
    """How many of each head's first channels are rotated, if not all."""
    qk_norm: HeadNorm | None = None
    query_scaling: QueryScaling | None = None
    softmax_scale: Positive | None = None
    """What the scores are multiplied by, if not 1/√head_size."""
    causal: bool = True
    cross_document_attention: bool = True
    add_linear_biases: bool = False
    query_layer: Projection | None = None
    key_layer: Projection | None = None
    value_layer: Projection | None = None
    dense_layer: Projection | None = None

    layer = "regraft.mixers.attention.layer:Attention"
    optional_weights: ClassVar = (SCORER, SINK_LOGITS, *CACHE_TENSORS)
    spellings: ClassVar = {"sliding_window": ("window_size",)}
    examples: ClassVar = {
        "attention": {"type": "attention"},
        "window": {"type": "attention", "window_size": 4},
        "window_with_sinks": {"type": "attention", "window_size": 5, "sink_tokens": 2},
        "window_with_kept_tokens": {"type": "attention", "window_size": 3, "sink_tokens": 1, "kept_tokens": 3},
        "window_with_sink_logits": {"type": "attention", "window_size": 4, "sink_logit": True},
        "attention_with_norms": {"type": "attention", "qk_norm": {}, "add_linear_biases": True},
        "compressed": {
            "type": "attention",
            "cache": {
                "block": 4,
                "sinks": 1,
                "lifetimes": [4, 12, None],
                "heads": [
                    {"kept": [4, 2, 1], "key_bits": 6, "value_bits": 3},
                    {"kept": [3, 1, 0], "key_bits": 4, "value_bits": 8},
                ],
            },
        },
    }

    @model_validator(mode="before")
    @classmethod
    def _default_to_a_group_for_each_head(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "heads" in data and data.get("head_groups") is None:
            return {**data, "head_groups": data["heads"]}
        return data

    @field_validator("kept_tokens", "sink_logit")
    @classmethod
    def _leave_out_zero(cls, value: int | None) -> int | None:
        """Store zero as None, so that a config which does not use these keeps format version 1."""
        return value or None

    @field_validator("cache")
    @classmethod
    def _describe_every_head(cls, cache: CacheSpec | None, others: ValidationInfo) -> CacheSpec | None:
        groups = others.data.get("head_groups")
        if cache is None or groups is None or len(cache.heads) == groups:
            return cache
        if len(cache.heads) > 1:
            raise Invalid(
                f"has {len(cache.heads)} items for {groups} KV heads. Give one each, or one for all.", "heads"
            )
        return cache.of_heads([0] * groups)

    @model_validator(mode="after")
    def _check_cache_stands_alone(self) -> Self:
        if self.cache is None:
            return self
        if not self.causal:
            raise Invalid("needs causal attention.", "cache")
        for key in ("window_size", "sink_tokens", "sink_logit", "kept_tokens"):
            if getattr(self, key):
                raise Invalid(
                    f"cannot be combined with {key}, since it has its own sinks and lifetimes. Set one to null.",
                    "cache",
                )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        require_divisor(self, "head_groups", "heads")
        if self.head_size % 2:
            raise Invalid("should be even, since the rotation turns pairs of channels.", "head_size")
        if self.rotary_size and (self.rotary_size % 2 or self.rotary_size > self.head_size):
            raise Invalid(f"should be even, and at most head_size ({self.head_size}).", "rotary_size")
        for key in ("short_factor", "long_factor"):
            if isinstance(self.rotary, LongRotary) and len(getattr(self.rotary, key)) != self.rotated // 2:
                raise Invalid(f"should have a number for each of {self.rotated // 2} rotated pairs.", "rotary", key)
        for key in ("sink_tokens", "kept_tokens"):
            if getattr(self, key) and self.window_size is None:
                raise Invalid("needs a window_size. Without a window, set it to 0.", key)
        if self.sink_logit and (self.window_size is None or self.sink_tokens or self.kept_tokens):
            raise Invalid("needs a window_size, and stands in for sink_tokens and kept_tokens.", "sink_logit")
        if self.half_life and not self.kept_tokens:
            raise Invalid("needs kept_tokens, since it applies to those.", "half_life")
        return self

    @property
    def label(self) -> str:
        if self.cache:
            return self.cache.label
        if self.window_size is None:
            return "attention"
        if self.sink_logit:
            return f"window {self.window_size}+logit"
        label = f"window {self.window_size}"
        if self.sink_tokens:
            label += f"+{self.sink_tokens}"
        if self.kept_tokens:
            label += f" keeping {self.kept_tokens}"
        return label

    @property
    def slots(self) -> float:
        """The most tokens that its cache holds exactly. Up to this length it is full attention."""
        if self.cache:
            return self.cache.sinks + self.cache.block
        return (self.window_size or math.inf) + self.sink_tokens + (self.kept_tokens or 0)

    @property
    def cache_layout(self) -> CacheLayout | None:
        return self.cache.layout(self.head_size) if self.cache else None

    @property
    def scorer_features(self) -> int:
        """The scorer's inputs: a KV head's queries, key and value, and the logs of the key's and value's norms."""
        return (self.heads // self.head_groups + 2) * self.head_size + 2

    @property
    def score_decay(self) -> float:
        """The rate at which scores decay: a token's score gains this times its index.

        That ranks tokens as decaying the older scores would, yet no stored score ever changes. It also breaks ties, and
        makes a scorer of zeros a plain window of all the slots.
        """
        return math.log(2) / (self.half_life or 4 * self.slots)

    @property
    def rotated(self) -> int:
        """The channels of each head that turn with the position."""
        return 0 if self.rotary.type == "none" else self.rotary_size or self.head_size

    @property
    def norms_across_heads(self) -> bool:
        return bool(self.qk_norm and self.qk_norm.across_heads)

    @property
    def query_gain(self) -> float:
        """What the queries are multiplied by, so that every kernel can scale its scores by 1/√head_size."""
        return self.softmax_scale * self.head_size**0.5 if self.softmax_scale else 1.0

    def bias(self, projection: str) -> bool:
        """Whether the projection "q", "k", "v" or "o" has a bias."""
        overrides = {"q": self.query_layer, "k": self.key_layer, "v": self.value_layer, "o": self.dense_layer}
        return bool(self.sink_logit) or has_bias(overrides[projection], self.add_linear_biases)

    def shapes(self, hidden: int) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_size, self.head_groups * self.head_size
        norms = {"q_norm.weight": queries, "k_norm.weight": keys} if self.qk_norm else {}
        return {
            **linear_shapes("q_proj", queries, hidden, self.bias("q")),
            **linear_shapes("k_proj", keys, hidden, self.bias("k")),
            **linear_shapes("v_proj", keys, hidden, self.bias("v")),
            **linear_shapes("o_proj", hidden, queries, self.bias("o")),
            **{name: (width if self.norms_across_heads else self.head_size,) for name, width in norms.items()},
            **({SCORER: (self.head_groups, self.scorer_features)} if self.kept_tokens else {}),
            **({SINK_LOGITS: (self.heads,)} if self.sink_logit else {}),
            **(self.cache.shapes(hidden, self.head_size) if self.cache else {}),
        }

    def random_weights(self, new: Initialiser) -> dict[str, Weight]:
        unfitted = {SCORER: 0, SINK_LOGITS: NO_SINK}
        constants = {
            name: filled(new.shapes[name], new.dtype, unfitted[name]) for name in unfitted if name in new.shapes
        }
        return new.defaults() | constants | unfitted_weights(new.shapes)

    @property
    def bounded(self) -> bool:
        return self.cache.bounded if self.cache else self.window_size is not None

    @property
    def reach(self) -> float:
        return self.cache.block if self.cache else self.slots - self.sink_tokens

    def cache_bytes(self, context: int, itemsize: int) -> int:
        if layout := self.cache_layout:
            return layout.row_bytes(context, itemsize)
        slot = 2 * self.head_size * itemsize + (STATE_ITEMSIZE if self.kept_tokens else 0)
        return int(min(context, self.slots)) * self.head_groups * slot

    def flag_cache_bytes(self, flag: CacheFlag, context: int, itemsize: int) -> int:
        if self.cache:
            return self.cache_bytes(context, itemsize)
        return int(min(context, self.slots)) * self.head_groups * flag.head_bytes(self.head_size)

    def cache_share(self, context: int, itemsize: int) -> float:
        """Return the size of the cache over that of full attention."""
        return self.cache_bytes(context, itemsize) / (context * self.head_groups * 2 * self.head_size * itemsize)

    def decode_bytes(self, hidden: int, context: int, batch: int, itemsize: int) -> int:
        """A compressed cache's tensors are float32. Its encoders are read once a block, which is left out."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes(hidden).items()}
        weights = sum(size for name, size in sizes.items() if name not in CACHE_TENSORS)
        fitted = sum(sizes.get(name, 0) for name in (CACHE_SCORER, KEY_DECODER, VALUE_DECODER, VALUE_MEAN))
        return weights * itemsize + fitted * STATE_ITEMSIZE + batch * self.cache_bytes(context, itemsize)

    def of_heads(self, kv_heads: Sequence[int]) -> Self:
        """Return the spec of only these KV heads, with their query heads."""
        heads = self.heads // self.head_groups * len(kv_heads)
        cache = self.cache and self.cache.of_heads(kv_heads)
        return self.model_copy(update={"heads": heads, "head_groups": len(kv_heads), "cache": cache})

    def split(self, ranks: int) -> Self:
        """One spec serves every rank, so a layer stays whole if its compressed cache would differ among them."""
        if ranks > 1 and self.norms_across_heads:
            raise UserError("attention whose q/k norms span all heads, as OLMo 2's do, cannot be split among ranks.")
        if self.cache is None:
            return self.divided(ranks, "heads", "head_groups")
        share = self.head_groups // ranks
        return self.of_heads(range(share)) if self.cache.heads[:share] * ranks == self.cache.heads else self

    def partition(self, hidden: int) -> dict[str, Split]:
        shapes = self.shapes(hidden)
        by_head = ("q_proj", "k_proj", "v_proj", SCORER, SINK_LOGITS, *CACHE_TENSORS)
        inputs = {name: Split(0, shapes[name][:1]) for name in shapes if name.startswith(by_head)}
        return inputs | {"o_proj.weight": Split(1, (self.heads * self.head_size,))}

    def changed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Also drop what depends on a replaced setting, such as a window's sinks or a rotary type's scaling."""
        kept: dict[str, Any] = {}
        if "window_size" in fields and fields["window_size"] is None:
            kept |= {"sink_tokens": 0, "sink_logit": None, "kept_tokens": None, "half_life": None}
        if not fields.get("kept_tokens", True):
            kept["half_life"] = None
        rotary = fields.get("rotary")
        if isinstance(rotary, Mapping) and rotary.get("type", self.rotary.type) != self.rotary.type:
            kept["rotary"] = PlainRotary(theta=self.rotary.theta)
        return MixerSpec.changed(self.model_copy(update=kept), fields)
