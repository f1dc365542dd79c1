"""A stock model as an `Architecture`, so that the search, the cost model and the reports can read it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from transformers import PreTrainedConfig

from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.cache_flags import CacheFlag
from regraft.plan.weight import Shape
from regraft.stock.loading import quantisation, quantisation_config
from regraft.stock.survey import Layer, Survey
from regraft.surgery.architecture import Architecture, Embeddings
from regraft.surgery.blocks import Block, BlockSequence, Mlp
from regraft.surgery.parts import mixer_name

_UNSTATED_LIMIT = 8192  # for a model whose config names no longest context
# The bits of formats whose config need not state them, and the weights that share a scale where it does not say.
_FORMAT_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4.25}
_USUAL_GROUP, _SCALE_BITS = 128, 16


class UnchangedLayer(MixerSpec):
    """A layer that stays as its own class runs it: a window, a recurrence, or a reader of another layer's cache."""

    type: Literal["unchanged"] = "unchanged"
    surveyed: Layer

    @property
    def label(self) -> str:
        layer = self.surveyed
        return {
            "window": f"window {layer.window}",
            "chunked": f"chunks of {layer.window}",
            "reader": f"shares layer {layer.donor}'s cache",
            "none": "no attention",
        }.get(layer.kind, layer.kind)

    @property
    def reach(self) -> float:
        return self.surveyed.window or 0

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return {}

    def cache_bytes(self, context: int, itemsize: int) -> int:
        return self.surveyed.cache_bytes(context, itemsize)

    def flag_cache_bytes(self, flag: CacheFlag, context: int, itemsize: int) -> int:
        layer = self.surveyed
        token_bytes = layer.kv_heads * flag.head_bytes(layer.head_size) if layer.token_bytes(itemsize) else 0
        return layer.state_bytes(itemsize) + min(context, layer.window or context) * token_bytes


class StockArchitecture(Architecture):
    """Of `decoder`, only the mixers mean anything, and of those only their heads and caches. `survey` has the rest."""

    survey: Survey
    quantisation: str | None = None
    """The format of the weights, such as "awq"."""
    quantised_bits: float | None = None

    @classmethod
    def of(cls, survey: Survey, config: PreTrainedConfig) -> Self:
        text = config.get_text_config(decoder=True)
        stated = quantisation_config(config)
        limit = _extended(survey.context_limit or _UNSTATED_LIMIT, getattr(text, "rope_parameters", None) or {})
        # Windows stay as they are, unless the model has nothing else to compress.
        has_full = any(layer.kind == "full" for layer in survey.layers)
        mixers = [
            attention_of(layer)
            if layer.kind == "full" or (layer.kind == "window" and not has_full)
            else UnchangedLayer(surveyed=layer)
            for layer in survey.layers
        ]
        return cls(
            hidden_size=survey.hidden_size,
            vocab_size=survey.vocab_size,
            tie_word_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (config, text)),
            embeddings=Embeddings(max_position_embeddings=limit),
            decoder=BlockSequence.of([Block(mixer=mixer, mlp=Mlp(intermediate_size=1)) for mixer in mixers]),
            survey=survey,
            quantisation=quantisation(config),
            quantised_bits=_bits(stated) if stated else None,
        )

    @property
    def stock_class(self) -> str:
        return self.survey.model_class

    @property
    def has_vision(self) -> bool:
        return self.survey.auto_class == "AutoModelForImageTextToText"

    @property
    def context_limit(self) -> int:
        return self.embeddings.max_position_embeddings

    @property
    def parameters(self) -> int:
        return self.survey.parameters

    @property
    def weight_bits(self) -> float | None:
        return self.quantised_bits

    def shapes(self) -> dict[str, Shape]:
        """Return the shapes of the caches' tensors. The model's own are its class's concern."""
        return {
            f"{mixer_name(layer)}.{name}": shape
            for layer, mixer in enumerate(self.mixers)
            for name, shape in mixer.shapes(self.hidden_size).items()
            if name in CACHE_TENSORS
        }

    def weights_beside_mixers(self, batch: int) -> float:
        survey, hidden = self.survey, self.hidden_size
        idle_share = (1 - survey.experts_per_token / survey.experts) ** batch if survey.experts else 0
        attentions = (spec for spec in self.mixers if isinstance(spec, AttentionSpec))
        projections = sum(2 * (spec.heads + spec.head_groups) * spec.head_size * hidden for spec in attentions)
        embeddings = 0 if self.tie_word_embeddings else self.vocab_size * hidden  # a step reads only a row of them
        return survey.text_parameters - embeddings - idle_share * survey.expert_parameters - projections

    def cache_bytes(self, context: int, itemsize: int) -> int:
        layers = zip(self.mixers, self.survey.layers, strict=True)
        beside_attention = (layer.state_bytes(itemsize) for spec, layer in layers if isinstance(spec, AttentionSpec))
        return super().cache_bytes(context, itemsize) + sum(beside_attention)


def attention_of(layer: Layer) -> AttentionSpec:
    return AttentionSpec(
        heads=layer.heads, head_groups=layer.kv_heads, head_size=layer.head_size, window_size=layer.window
    )


def _extended(stated: int, rope: Mapping[str, Any]) -> int:
    """Return the longest context, by the rule of `Architecture.context_limit`."""
    if by_layer_type := [each for each in rope.values() if isinstance(each, Mapping)]:
        return max(_extended(stated, each) if each.get("rope_type") != "linear" else stated for each in by_layer_type)
    original, kind = rope.get("original_max_position_embeddings") or stated, rope.get("rope_type")
    if kind in ("yarn", "linear") or (kind == "llama3" and stated <= original):
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def _bits(stated: Mapping[str, Any]) -> float:
    """Estimate the bits of a weight, with its share of a scale, from a `quantization_config`."""
    if (method := str(stated.get("quant_method")).lower()) in _FORMAT_BITS:
        return _FORMAT_BITS[method]
    groups = (group.get("weights") for group in (stated.get("config_groups") or {}).values())
    weights = next(filter(None, groups), stated)
    bits = weights.get("num_bits") or weights.get("bits") or (4 if weights.get("load_in_4bit") else 8)
    group = weights.get("group_size", _USUAL_GROUP) or 0
    return bits + (_SCALE_BITS / group if group > 0 else 0)
