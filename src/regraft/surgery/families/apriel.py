"""Apriel 2 and Apriel-H1."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_validator

from regraft.mixers.mamba.spec import MambaSpec
from regraft.mixers.registry import mixer_class
from regraft.plan.weight import Shape
from regraft.schema import Invalid, under, validated
from regraft.surgery.architecture import Architecture, Head
from regraft.surgery.blocks import Mlp
from regraft.surgery.families.family import NameMap
from regraft.surgery.families.stock import MistralConfig, decoder_names

_DEFAULTS = {"hidden_size": 4096, "vocab_size": 32000, "bos_token_id": 1, "eos_token_id": 2}


def read_apriel2(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Architecture:
    """Its schema is ours. Its converter, model and trainer differ on defaults, so the stored tensors decide those."""
    if config.get("quantization_config"):
        raise Invalid("regraft cannot represent quantised weights.", "quantization_config")
    given = _DEFAULTS | {key: config[key] for key in Architecture.model_fields if key in config}
    fields: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if not isinstance(fields.get("hidden_size"), int):
        raise Invalid("should be a whole number.", "hidden_size")
    with under("head"):
        epsilon = validated(Head, fields.get("head", {})).normalization.epsilon
    reader = _Reader(shapes, fields["hidden_size"], epsilon)
    with under("decoder"):
        fields["decoder"] = reader.sequence(fields.get("decoder"), "model.decoder.blocks.")
    if "vision_encoder" in fields:
        with under("vision_encoder"):
            vision = fields["vision_encoder"] = _table(fields["vision_encoder"])
            with under("encoder"):
                vision["encoder"] = reader.sequence(vision.get("encoder"), "model.vision_encoder.encoder.blocks.")
            with under("adapter"):
                vision["adapter"] = _table(vision.get("adapter"))
            vision["adapter"]["add_linear_biases"] = "model.vision_encoder.adapter.linear_1.bias" in shapes
    return validated(Architecture, fields)


@dataclass(frozen=True)
class _Reader:
    shapes: Mapping[str, Shape]
    hidden: int
    epsilon: float

    def sequence(self, config: Any, prefix: str) -> dict[str, Any]:
        fields = _table(config)
        if fields.get("block") is not None:
            with under("block"):
                fields["block"] = self._block(fields["block"], f"{prefix}0.")
        if isinstance(pattern := fields.get("pattern"), list):
            with under("blocks"):
                blocks = fields["blocks"] = _table(fields.get("blocks"))
                for name in blocks:
                    with under(name):
                        first_layer = pattern.index(name) if name in pattern else None
                        blocks[name] = self._block(blocks[name], f"{prefix}{first_layer}.")
        return fields

    def _block(self, config: Any, prefix: str) -> dict[str, Any]:
        fields = _table(config)
        with under("mixer"):
            fields["mixer"] = self._mixer(fields.get("mixer"), f"{prefix}mixer.")
        with under("mlp"):
            mlp = {"gated": f"{prefix}mlp.gate_proj.weight" in self.shapes} | _table(fields.get("mlp"))
            fields["mlp"] = self._with_stored_biases(Mlp, mlp, f"{prefix}mlp.")
        with under("normalization"):
            fields["normalization"] = {"epsilon": self.epsilon} | _table(fields.get("normalization", {}))
        return fields

    def _mixer(self, config: Any, prefix: str) -> dict[str, Any]:
        fields = _table(config)
        cls = mixer_class(fields.pop("type", "attention"))
        if isinstance(choices := fields.get("mixers"), Mapping):
            fields["mixers"] = {}
            for name, choice in choices.items():
                with under("mixers", name):
                    fields["mixers"][name] = self._mixer(choice, f"{prefix}mixers.{name}.")
        if {"d_state", "state_size"} <= fields.keys() and (rates := self.shapes.get(f"{prefix}A_log")):
            fields["d_state"] = fields["state_size"] = rates[-1]
        fields = self._with_stored_biases(cls, cls.resolved(fields, self.hidden), prefix)
        return {"type": config.get("type", "attention"), **fields}

    def _with_stored_biases(self, cls: Any, fields: dict[str, Any], prefix: str) -> dict[str, Any]:
        if "add_linear_biases" not in cls.model_fields:
            return fields
        without, including = (
            validated(cls, fields | {"add_linear_biases": choice}).shapes(self.hidden) for choice in (False, True)
        )
        stored = any(prefix + name in self.shapes for name in including.keys() - without.keys())
        return fields | {"add_linear_biases": stored}


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise Invalid("this key is required." if value is None else "should hold keys and values.")
    return dict(value)


_BLOCK, _LAYER = "model.decoder.blocks.{}.", "model.layers.{}."
APRIEL_H1_NAMES = NameMap(
    {f"{_BLOCK}mixer.{name}_proj.": f"{_LAYER}self_attn.{name}_proj." for name in "qkvo"}
    | {ours: theirs for ours, theirs in decoder_names().rules.items() if "self_attn" not in theirs}
)

_SSM_DEFAULTS = {"d_state": 64, "d_inner": 4096, "expand": 1}
_IGNORED_BY_M2 = ("n_v_heads", "n_qk_heads", "chunk_size", "activation")


class AprielH1Config(MistralConfig):
    """Mistral with Mamba in some layers."""

    hybrid_block_layout: list[str]
    ssm_cfg: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_derived_for_vllm(cls, data: dict[str, Any]) -> Any:
        return {key: value for key, value in data.items() if key != "layer_types"}

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if len(self.hybrid_block_layout) != self.num_hidden_layers:
            raise Invalid(f"should have one code for each of {self.num_hidden_layers} layers.", "hybrid_block_layout")
        for layer, code in enumerate(self.hybrid_block_layout):
            if code not in ("t", "m2"):
                raise Invalid(f"regraft cannot represent '{code}' layers, only t and m2.", "hybrid_block_layout", layer)
        return self

    def mixer(self, layer: int) -> dict[str, Any]:
        if self.hybrid_block_layout[layer] == "t":
            return super().mixer(layer)
        fields = {key: value for key, value in (self.ssm_cfg or {}).items() if key not in _IGNORED_BY_M2}
        fields["add_linear_biases"] = fields.pop("bias", False)
        with under("ssm_cfg"):
            return validated(MambaSpec, MambaSpec.resolved(_SSM_DEFAULTS | fields, self.hidden_size)).model_dump()
