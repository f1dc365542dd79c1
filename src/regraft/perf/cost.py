"""What a layout costs to run. A decode step's cost is the time to read its weights and its KV cache."""

from dataclasses import dataclass

from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import Architecture


@dataclass(frozen=True)
class Cost:
    """The cost of a decode step, in bytes of KV cache. A byte of weights counts as `weight_cost` of those."""

    teacher: Architecture
    context: int
    batch: int
    itemsize: int
    weight_cost: float

    def of_mixer(self, spec: MixerSpec) -> int:
        weights = spec.decode_bytes(self.teacher.hidden_size, self.context, 0, self.itemsize)
        whole = spec.decode_bytes(self.teacher.hidden_size, self.context, self.batch, self.itemsize)
        return round(whole + (self.weight_cost - 1) * weights)

    def of_rest(self, architecture: Architecture) -> int:
        """Return the cost of the MLPs, the norms and the head. A step reads only the experts that are picked."""
        return round(self.weight_cost * self.itemsize * architecture.weights_beside_mixers(self.batch))

    def of_model(self, architecture: Architecture) -> int:
        return self.of_rest(architecture) + sum(map(self.of_mixer, architecture.mixers))

    def mixer_budget(self, architecture: Architecture, speedup: float) -> float:
        """Return what the mixers may cost together, if the model is to be this much faster than the teacher."""
        return self.of_model(self.teacher) / speedup - self.of_rest(architecture)

    def speedup(self, architecture: Architecture) -> float:
        return self.of_model(self.teacher) / self.of_model(architecture)

    def speedup_keeping(self, share: float) -> float:
        """Return the speed-up of a model with the teacher's weights and this share of its KV cache."""
        return 1 / (1 - (1 - share) * self.cache_part)

    def share_for(self, speedup: float) -> float:
        """Invert `speedup_keeping`."""
        return 1 - (1 - 1 / speedup) / self.cache_part

    @property
    def cache_part(self) -> float:
        """The part of the teacher's step that goes on its KV cache."""
        return self.batch * self.teacher.cache_bytes(self.context, self.itemsize) / self.of_model(self.teacher)

    def cache_ratio(self, architecture: Architecture) -> float:
        ours, theirs = (each.cache_bytes(self.context, self.itemsize) for each in (architecture, self.teacher))
        return ours / theirs
