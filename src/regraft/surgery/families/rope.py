"""transformers' RoPE settings, in their older and newer spellings."""

import math
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from regraft.mixers.attention.rotary import yarn_amplitude
from regraft.schema import Positive, Size
from regraft.surgery.families.family import unrepresented


class RopeParameters(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None

    def rotary(self, theta: float, original_length: int, length: int) -> dict[str, Any]:
        """Return our `rotary` config. The arguments are the model's own settings, used where these give none."""
        # `finetuned` is a note that some YaRN checkpoints carry, and `type` may repeat `rope_type`.
        for key in sorted((self.model_extra or {}).keys() - {"type", "finetuned"}):
            raise unrepresented("this RoPE setting", key)
        if self.partial_rotary_factor not in (None, 1):
            raise unrepresented("a rotation of only part of a head in this family", "partial_rotary_factor")
        original_length = self.original_max_position_embeddings or original_length
        factor = self.factor or length / original_length
        plain = {"theta": self.rope_theta or theta}
        scaled = plain | {"type": self.rope_type, "scale_factor": factor, "original_context_length": original_length}
        match self.rope_type:
            case "default":
                return plain
            case "linear":
                return plain | {"type": "linear", "scale_factor": factor}
            case "longrope":
                usual = math.sqrt(1 + math.log(max(factor, 1), max(original_length, 2)))
                return plain | {
                    "type": "longrope",
                    **self.model_dump(include={"short_factor", "long_factor"}, exclude_none=True),
                    "attention_factor": self.attention_factor or usual,
                    "original_context_length": original_length,
                }
            case "llama3":
                return scaled | {
                    "low_frequency_factor": self.low_freq_factor,
                    "high_frequency_factor": self.high_freq_factor,
                }
            case "yarn":
                amplitude = self.attention_factor
                if amplitude is None and self.mscale and self.mscale_all_dim:
                    amplitude = yarn_amplitude(factor, self.mscale) / yarn_amplitude(factor, self.mscale_all_dim)
                return scaled | {
                    "attention_factor": amplitude,
                    "beta_fast": self.beta_fast or 32,
                    "beta_slow": self.beta_slow or 1,
                    "truncate": self.truncate,
                }
        raise unrepresented(f"'{self.rope_type}' RoPE scaling, only linear, llama3, longrope and yarn")
