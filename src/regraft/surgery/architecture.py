"""The whole config of a model: Apriel 2's schema, with named placements added."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from regraft.errors import UserError, suggest
from regraft.mixers.attention.rotary import LinearRotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.cache_flags import CacheFlag
from regraft.plan.weight import Shape
from regraft.schema import Count, Invalid, Positive, Size, Strict, parse_config, under
from regraft.surgery.blocks import Block, BlockSequence, Moe, Normalization, prefixed
from regraft.surgery.fields import VERSION_1, unknown_settings
from regraft.surgery.placement import layer_map
from regraft.surgery.vision import VisionEncoder

MODEL_TYPE = "regraft"
FORMAT_VERSIONS = (1, 2, 3)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Embeddings(Strict):
    max_position_embeddings: Size = 2048
    multiplier: Positive | None = None


class Head(Strict):
    normalization: Normalization = Normalization()
    logits_divisor: Positive | None = None

    @model_validator(mode="after")
    def _check_norm(self) -> Self:
        if self.normalization.type != "rms_norm":
            raise Invalid("the final norm is always rms_norm.", "normalization", "type")
        return self


class Architecture(Strict):
    hidden_size: Size
    vocab_size: Size
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    embeddings: Embeddings = Embeddings()
    decoder: BlockSequence
    head: Head = Head()
    vision_encoder: VisionEncoder | None = None
    image_token_index: Count | None = None
    placements: dict[str, list[str]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_parts_agree(self) -> Self:
        for spec in self.attentions:
            if not spec.causal or spec.rotary.type == "pixtral_2d":
                raise Invalid("a decoder's attention should be causal, and rotate by position in text.", "decoder")
        if self.vision_encoder and self.image_token_index is None:
            raise Invalid("this key is required with a vision_encoder.", "image_token_index")
        for name, choices in self.placements.items():
            with under("placements", name):
                self._check_placement(choices)
        return self

    @classmethod
    def from_config(cls, config: Mapping[str, Any], origin: str = "config.json") -> Self:
        """Read one of our configs. transformers adds keys of its own at the top level, which are passed over."""
        if config.get("format_version", 1) not in FORMAT_VERSIONS:
            raise UserError(
                f"{origin} has format_version {config['format_version']}, and this regraft reads "
                f"up to version {FORMAT_VERSIONS[-1]}. Upgrade regraft."
            )
        return parse_config(cls, {key: config[key] for key in cls.model_fields if config.get(key) is not None}, origin)

    def to_config(self) -> dict[str, Any]:
        return {
            "model_type": MODEL_TYPE,
            "format_version": self.format_version,
            "architectures": ["RegraftForCausalLM"],
            "auto_map": {
                "AutoConfig": "modeling_regraft.RegraftConfig",
                "AutoModelForCausalLM": "modeling_regraft.RegraftForCausalLM",
            },
            **self.model_dump(mode="json", exclude_none=True),
        }

    @property
    def format_version(self) -> int:
        """The oldest version that can describe this model, so that older releases read every model they can run."""
        if any(spec.cache for spec in self.attentions):
            return 3
        return 2 if any(unknown_settings(self, VERSION_1)) else 1

    @property
    def mixers(self) -> list[MixerSpec]:
        return [block.mixer for block in self.decoder.layers]

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Every attention in the decoder, including a supernet's choices and groups of KV heads."""
        choices = (choice for mixer in self.mixers for choice in mixer.choices.values())
        return [member for choice in choices for member in choice.members if isinstance(member, AttentionSpec)]

    @property
    def context_limit(self) -> int:
        """The most tokens in a sequence: `max_position_embeddings`, or more if RoPE is scaled beyond that.

        A model card that extends a model adds the scaling and leaves `max_position_embeddings` alone.
        """
        stated = self.embeddings.max_position_embeddings
        rotaries = {spec.rotary for spec in self.attentions if spec.rotated}
        if len(rotaries) > 1:
            # Gemma 3 scales only its global layers, linearly, and already states the scaled length.
            rotaries = {rotary for rotary in rotaries if not isinstance(rotary, LinearRotary)}
        return max([stated, *(rotary.extended_length(stated) for rotary in rotaries)])

    @property
    def is_supernet(self) -> bool:
        return any(len(mixer.choices) > 1 for mixer in self.mixers)

    @property
    def main_placement(self) -> list[str]:
        """The mixer that runs in each layer, unless another placement is chosen."""
        return [mixer.main_name for mixer in self.mixers]

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of every tensor in the checkpoint. A tied head is not stored."""
        hidden, table = self.hidden_size, (self.vocab_size, self.hidden_size)
        return {
            EMBEDDING: table,
            **prefixed("model.vision_encoder.", self.vision_encoder.shapes(hidden) if self.vision_encoder else {}),
            **prefixed("model.decoder.", self.decoder.shapes(hidden)),
            "model.norm.weight": (hidden,),
            **({} if self.tie_word_embeddings else {HEAD: table}),
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @property
    def stock_class(self) -> str | None:
        """The transformers class that runs this model, if ours does not."""
        return None

    @property
    def has_vision(self) -> bool:
        return self.vision_encoder is not None

    @property
    def weight_bits(self) -> float | None:
        """The bits of a quantised weight, with its share of the scales. None if the weights are not quantised."""
        return None

    @property
    def active_parameters(self) -> float:
        """The parameters that multiply each token."""
        return self.weights_read(1)

    def weights_read(self, batch: int) -> float:
        """Return the parameters that a decode step of `batch` rows reads."""
        own = (mixer.main.shapes(self.hidden_size).values() for mixer in self.mixers)
        return self.weights_beside_mixers(batch) + sum(math.prod(shape) for shapes in own for shape in shapes)

    def weights_beside_mixers(self, batch: int) -> float:
        """Return what a decode step reads of the MLPs, norms and head. It reads only the experts that are picked."""
        shapes = self.decoder.shapes(self.hidden_size)
        in_layers = sum(math.prod(shape) for name, shape in shapes.items() if ".mixer." not in name)
        routed = [block.mlp for block in self.decoder.layers if isinstance(block.mlp, Moe)]
        idle = sum(mlp.idle_parameters(self.hidden_size, batch) for mlp in routed)
        return in_layers - idle + self.vocab_size * self.hidden_size

    def only_caches_differ(self, source: "Architecture") -> bool:
        """Whether this is `source` with other compressed caches. A cache takes the place of a layer's window."""

        def comparable(block: Block, ours: Block) -> Block:
            if isinstance(block.mixer, AttentionSpec) and isinstance(ours.mixer, AttentionSpec) and ours.mixer.cache:
                plain = block.mixer.model_copy(update={"cache": None, "window_size": None})
                return block.model_copy(update={"mixer": plain})
            return block

        if dict(self) | {"decoder": None} != dict(source) | {"decoder": None} or len(self.mixers) != len(source.mixers):
            return False
        pairs = zip(self.decoder.layers, source.decoder.layers, strict=True)
        return all(comparable(ours, ours) == comparable(theirs, ours) for ours, theirs in pairs)

    def cache_bytes(self, context: int, itemsize: int) -> int:
        """Return the size of the cache for one sequence of `context` tokens."""
        return sum(mixer.cache_bytes(context, itemsize) for mixer in self.mixers)

    def flag_cache_bytes(self, flag: CacheFlag, context: int, itemsize: int) -> int:
        """Return `cache_bytes` for a server that quantises keys and values as `flag` says."""
        return sum(each.flag_cache_bytes(flag, context, itemsize) for mixer in self.mixers for each in mixer.members)

    def with_mixers(self, mixers: Sequence[MixerSpec]) -> Self:
        """Return this model with another mixer in each layer, and no named placements."""
        pairs = zip(self.decoder.layers, mixers, strict=True)
        decoder = BlockSequence.of([block.model_copy(update={"mixer": mixer}) for block, mixer in pairs])
        return self.model_copy(update={"decoder": decoder, "placements": {}}).with_limit_of(self)

    def with_limit_of(self, source: "Architecture") -> Self:
        """Return this model with the source's limit written out, if no RoPE is left to derive that limit from."""
        if self.embeddings != source.embeddings or any(spec.rotated for spec in self.attentions):
            return self
        embeddings = self.embeddings.model_copy(update={"max_position_embeddings": source.context_limit})
        return self.model_copy(update={"embeddings": embeddings})

    def placed(self, names: Sequence[str]) -> Self:
        """Return this model with only the named mixer in each layer."""
        return self.with_mixers([mixer.choices[name] for mixer, name in zip(self.mixers, names, strict=True)])

    def placement(self, wanted: str | Sequence[str]) -> list[str]:
        """Return the name of the mixer to run in each layer.

        `wanted` is such a list, or a named placement, or a mixer's name (which runs wherever a layer has it).
        A layer with one mixer knows it by its type.
        """
        if isinstance(wanted, str):
            known = [*self.placements, *dict.fromkeys(name for mixer in self.mixers for name in mixer.choices)]
            if wanted not in known:
                raise UserError(f"there is no placement or mixer '{wanted}'. {suggest(wanted, known)}")
            everywhere = [wanted if wanted in mixer.choices else mixer.main_name for mixer in self.mixers]
            return list(self.placements.get(wanted, everywhere))
        try:
            self._check_placement(wanted)
        except Invalid as fault:
            raise UserError(f"bad placement: {fault.problem}") from None
        return list(wanted)

    def layer_map(self) -> str:
        """Return, as text, which mixer each layer or each KV head has."""
        return layer_map(self.mixers)

    def _check_placement(self, names: Sequence[str]) -> None:
        if len(names) != self.decoder.num_blocks:
            raise Invalid(f"it names {len(names)} mixers for {self.decoder.num_blocks} layers. Give one a layer.")
        for index, (name, mixer) in enumerate(zip(names, self.mixers, strict=True)):
            if name not in mixer.choices:
                raise Invalid(f"layer {index} has no mixer '{name}'. {suggest(name, mixer.choices)}", index)
