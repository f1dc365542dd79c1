"""What every mixer declares without torch: its fields, tensors, cost and starting weights."""

import math
import pkgutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from regraft.errors import UserError
from regraft.plan.cache_flags import CacheFlag
from regraft.plan.initialiser import Initialiser
from regraft.plan.weight import Shape, Weight, take
from regraft.schema import Invalid, Size, Strict, merged

if TYPE_CHECKING:
    from torch import Tensor

STATE_ITEMSIZE = 4  # recurrent state is float32 whatever the weights are

KernelSize = Annotated[Size, Field(le=256)]

# The starting gain of a convolution. SiLU is nearly linear near zero, so with a small gain the recurrence sees
# attention's own projections. A later norm, or the fit, undoes the scale.
FAINT_TAP = 0.125


class Split(NamedTuple):
    """How a tensor is cut among ranks: along `axis` it has `sections` of these sizes, and each is cut evenly."""

    axis: int
    sections: tuple[int, ...]

    def indices(self) -> list[np.ndarray]:
        """Return each section's indices along `axis`."""
        return np.split(np.arange(sum(self.sections)), np.cumsum(self.sections)[:-1])

    def shares(self, whole: "Tensor", rank: int, ranks: int) -> list["Tensor"]:
        """Return one rank's piece of each section."""
        return [section.chunk(ranks, self.axis)[rank] for section in whole.split(list(self.sections), self.axis)]


class Host(NamedTuple):
    """The block that a new mixer is put into."""

    hidden: int
    epsilon: float
    apriel2: bool = False
    """Whether the surgery says `init: apriel2`."""


class Convolution(Strict):
    kernel_size: KernelSize = 4
    activation: Literal["silu"] = "silu"


class Bias(Strict):
    enabled: bool | None = None


class Projection(Strict):
    """How Apriel 2 says whether a projection has a bias."""

    bias: Bias = Bias()


class MixerSpec(Strict):
    type: str

    layer: ClassVar[str]
    """Its `Mixer`, as "module:Class". It is named rather than imported, since planning does without torch."""
    examples: ClassVar[dict[str, dict[str, Any]]] = {}
    """Surgeries for attention with 4 heads of 8 in 2 groups. The contract tests run on each."""
    spellings: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Keys that Apriel 2 has also used, and the field that each stands for."""
    optional_weights: ClassVar[tuple[str, ...]] = ()
    """Tensors that start as in `random_weights` when a surgery's source, a mixer of the same type, lacks them."""

    @property
    def label(self) -> str:
        return self.type

    @property
    def choices(self) -> Mapping[str, "MixerSpec"]:
        """The mixers that a placement may pick in this layer, by name."""
        return {self.type: self}

    @property
    def main_name(self) -> str:
        """The choice that runs unless another is picked."""
        return self.type

    @property
    def main(self) -> "MixerSpec":
        return self.choices[self.main_name]

    @property
    def members(self) -> tuple["MixerSpec", ...]:
        """The plain mixers whose outputs add up to this one's: itself, or those of its groups of KV heads."""
        return (self,)

    def prefix(self, choice: str) -> str:
        """Return the prefix of the tensor names of one of `choices`."""
        return ""

    def build(self, hidden: int) -> Any:
        """Return the `Mixer` that `layer` names, with its parameters not yet filled."""
        mixer = pkgutil.resolve_name(self.layer)(self, hidden)
        # Models are built without memory and then filled from `shapes`, so any other tensor would stay empty.
        held = {name: tuple(tensor.shape) for name, tensor in mixer.named_parameters()}
        if wrong := {name for name, _ in [*held.items() ^ self.shapes(hidden).items(), *mixer.named_buffers()]}:
            raise UserError(
                f"{self.layer} must hold the parameters that its spec's `shapes` lists, and no buffers. "
                f"They differ in: {', '.join(sorted(wrong))}."
            )
        return mixer

    @abstractmethod
    def shapes(self, hidden: int) -> dict[str, Shape]: ...

    # Cost

    @property
    def bounded(self) -> bool:
        """Whether the cache stops growing."""
        return True

    @property
    def reach(self) -> float:
        """How many tokens, besides sinks, it can attend to exactly. It is 0 for a recurrent mixer."""
        return 0 if self.bounded else math.inf

    @property
    def has_full_attention(self) -> bool:
        """Whether some head sees every token exactly. A compressed cache does not, though it may grow for ever."""
        return any(member.reach == math.inf for member in self.members)

    @abstractmethod
    def cache_bytes(self, context: int, itemsize: int) -> int:
        """Return the size of the cache for one sequence of `context` tokens."""

    def flag_cache_bytes(self, flag: CacheFlag, context: int, itemsize: int) -> int:
        """Return `cache_bytes` where keys and values are quantised as `flag` says. Other states stay as they are."""
        return self.cache_bytes(context, itemsize)

    def decode_bytes(self, hidden: int, context: int, batch: int, itemsize: int) -> int:
        """Return the bytes of weights and cache that one decode step reads."""
        parameters = sum(map(math.prod, self.main.shapes(hidden).values()))
        return parameters * itemsize + batch * self.cache_bytes(context, itemsize)

    # Tensor parallelism

    def split(self, ranks: int) -> Self:
        """Return one rank's share of the heads. The shares' outputs sum to the whole, if one adds the output bias."""
        if ranks > 1:
            raise UserError(f"{self.label} cannot be split among ranks.")
        return self

    def partition(self, hidden: int) -> dict[str, Split]:
        """Return how each tensor is cut among ranks. Those not listed are replicated."""
        return {}

    def shares(
        self, weights: Mapping[str, Weight], hidden: int, chosen: Sequence[int], ranks: int, head_size: int = 1
    ) -> dict[str, Weight]:
        """Return the tensors that the `chosen` ranks hold together. `head_size` only affects the plan's text."""
        result = dict(weights)
        for name, split in self.partition(hidden).items():
            indices = np.concatenate([run.reshape(ranks, -1)[list(chosen)].ravel() for run in split.indices()])
            result[name] = take(weights[name], indices, math.gcd(head_size, split.sections[0] // ranks), split.axis)
        return result

    def divided(self, ranks: int, *fields: str, unit: int = 1) -> Self:
        """Return this spec with each of `fields` divided among the ranks, in multiples of `unit`."""
        for name in fields:
            if getattr(self, name) % (ranks * unit):
                raise UserError(f"{self.label} with {name} {getattr(self, name)} cannot be split among {ranks} ranks.")
        return self.model_copy(update={name: getattr(self, name) // ranks for name in fields})

    # Surgery

    def changed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return this mixer's config with `fields` merged in."""
        return merged(self.model_dump(), fields)

    @classmethod
    def derived(cls, fields: Mapping[str, Any], attention: Any, host: Host) -> dict[str, Any]:
        """Return `fields`, with missing sizes taken from `attention`, the `AttentionSpec` that this mixer replaces."""
        return dict(fields)

    @classmethod
    def resolved(cls, fields: Mapping[str, Any], hidden: int) -> dict[str, Any]:
        """Return `fields`, with the defaults that depend on the hidden size filled in."""
        return dict(fields)

    def random_weights(self, new: Initialiser) -> dict[str, Weight]:
        return new.defaults()

    def transferred_weights(self, donor: Any, new: Initialiser) -> dict[str, Weight]:
        """Return the tensors that start from those of `donor`, a `Donor`. The others start as in `random_weights`."""
        raise Invalid(f"{self.type} cannot start from attention's weights. Add 'init: random'.")

    @classmethod
    def respelled(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return `fields`, with each of `spellings` moved to the field that it stands for."""
        result = {key: value for key, value in fields.items() if key not in cls.spellings}
        for old in cls.spellings.keys() & fields.keys():
            *parents, name = cls.spellings[old]
            holder = result
            for parent in parents:
                holder[parent] = dict(holder[parent]) if isinstance(holder.get(parent), Mapping) else {}
                holder = holder[parent]
            if holder.setdefault(name, fields[old]) != fields[old]:
                raise Invalid(f"disagrees with {name}, which means the same. Keep one of them.", old)
        return result

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        return cls.respelled(data) if isinstance(data, Mapping) else data


def has_bias(override: Projection | None, default: bool) -> bool:
    return default if override is None or override.bias.enabled is None else override.bias.enabled


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> dict[str, Shape]:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def require_divisor(spec: MixerSpec, part: str, whole: str) -> None:
    """Refuse a spec whose field `part` does not divide its field `whole`."""
    size, total = getattr(spec, part), getattr(spec, whole)
    if total % size:
        small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
        nearest = min([*small, *(total // n for n in small)], key=lambda n: abs(n - size))
        raise Invalid(f"{size} does not divide {whole} ({total}). The nearest that does is {nearest}.", part)
