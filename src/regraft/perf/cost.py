"""What a layout costs to run. A decode step's cost is the time to read its weights and its KV cache."""

from dataclasses import dataclass

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import Architecture

# Arithmetic limits the reading of a quantised token, so its bits matter little. It costs this share of a 16-bit one.
CPU_TOKEN_COST = 2 / 3
GPU_TOKEN_COST = 0.6  # timed on an H100


def cache_cost(spec: MixerSpec, context: int, itemsize: int, on_cpu: bool) -> float:
    """Return the time to read one sequence's cache, in bytes of an ordinary KV cache."""
    cost, token_cost = 0.0, CPU_TOKEN_COST if on_cpu else GPU_TOKEN_COST
    for member in spec.main.members:
        if isinstance(member, AttentionSpec) and (layout := member.cache_layout):
            cost += layout.exact_bytes(itemsize) + token_cost * 4 * member.head_size * layout.entries(context)
        else:
            cost += member.cache_bytes(context, itemsize)
    return cost


@dataclass(frozen=True)
class Cost:
    """The cost of a decode step, in bytes of KV cache. A byte of weights counts as `weight_cost` of those."""

    teacher: Architecture
    context: int
    batch: int
    itemsize: int
    weight_cost: float
    on_cpu: bool = False

    def of_mixer(self, spec: MixerSpec) -> int:
        weights = spec.decode_bytes(self.teacher.hidden_size, self.context, 0, self.itemsize)
        cache = cache_cost(spec, self.context, self.itemsize, self.on_cpu)
        return round(self.weight_cost * weights + self.batch * cache)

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

    def share_for(self, speedup: float) -> float:
        """Return the share of the teacher's KV cache that gives this speed-up, with the teacher's weights."""
        cache_part = self.batch * self.teacher.cache_bytes(self.context, self.itemsize) / self.of_model(self.teacher)
        return 1 - (1 - 1 / speedup) / cache_part

    def cache_ratio(self, architecture: Architecture) -> float:
        ours, theirs = (each.cache_bytes(self.context, self.itemsize) for each in (architecture, self.teacher))
        return ours / theirs
