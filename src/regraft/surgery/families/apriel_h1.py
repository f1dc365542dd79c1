"""Apriel-H1: Mistral with Mamba in some layers."""

from typing import Any, Self

from pydantic import model_validator

from regraft.mixers.mamba.spec import MambaSpec
from regraft.schema import Invalid, under, validated
from regraft.surgery.families.family import NameMap
from regraft.surgery.families.stock import MistralConfig, decoder_names

_BLOCK, _LAYER = "model.decoder.blocks.{}.", "model.layers.{}."
APRIEL_H1_NAMES = NameMap(
    {f"{_BLOCK}mixer.{name}_proj.": f"{_LAYER}self_attn.{name}_proj." for name in "qkvo"}
    | {ours: theirs for ours, theirs in decoder_names().rules.items() if "self_attn" not in theirs}
)

_SSM_DEFAULTS = {"d_state": 64, "d_inner": 4096, "expand": 1}
_IGNORED_BY_M2 = ("n_v_heads", "n_qk_heads", "chunk_size", "activation")


class AprielH1Config(MistralConfig):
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
