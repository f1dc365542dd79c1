"""A layer whose KV heads, with their query heads, fall into groups. Each group is a mixer, and their outputs add up."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import BeforeValidator, SerializeAsAny, field_validator

from regraft.errors import UserError
from regraft.mixers.registry import parse_mixer
from regraft.mixers.spec import MixerSpec, Split
from regraft.plan.ranges import format_ranges, parse_disjoint_ranges, parse_ranges
from regraft.plan.weight import Shape
from regraft.schema import Invalid

Value = TypeVar("Value")

_MOST_KV_HEADS = 4096


class HeadGroup(NamedTuple):
    kv_heads: tuple[int, ...]
    """Their numbers in the undivided attention, in rising order."""
    mixer: MixerSpec


def require_plain(kind: object) -> None:
    """Refuse a group whose mixer would hold other mixers."""
    if kind == "per_head":
        raise Invalid("a group of KV heads cannot hold groups. List them all side by side.", "type")
    if kind == "stochastic":
        raise Invalid("a group of KV heads cannot be stochastic. Put per_head among a stochastic's mixers.", "type")


def _parse_member(fields: Any) -> MixerSpec:
    spec = parse_mixer(fields)
    require_plain(spec.type)
    return spec


class PerHeadSpec(MixerSpec):
    type: Literal["per_head"] = "per_head"
    kv_heads: dict[str, Annotated[SerializeAsAny[MixerSpec], BeforeValidator(_parse_member)]]
    """Each group's mixer, under its KV heads, such as "0, 2"."""

    layer = "regraft.mixers.per_head.layer:PerHead"
    examples: ClassVar = {
        "per_head": {"type": "per_head", "kv_heads": {"1": {"window_size": 4, "sink_tokens": 1}}},
        "per_head_bounded": {"type": "per_head", "kv_heads": {"0": {"type": "gdn"}, "1": {"window_size": 3}}},
    }

    @field_validator("kv_heads")
    @classmethod
    def _order_groups(cls, mixers: dict[str, MixerSpec]) -> dict[str, MixerSpec]:
        """Sort the groups by first head. A group's index names its tensors, and a JSON writer may reorder keys."""
        heads = parse_disjoint_ranges(mixers, _MOST_KV_HEADS, "KV head")
        if len(heads) < 2:
            raise Invalid("needs at least two groups. Write one group as a plain mixer.")
        named = set().union(*heads.values())
        if missing := set(range(max(named))) - named:
            raise Invalid(f"KV head {min(missing)} is in no group.")
        return {format_ranges(heads[key]): mixers[key] for key in sorted(heads, key=heads.__getitem__)}

    @property
    def groups(self) -> list[HeadGroup]:
        return [HeadGroup(tuple(parse_ranges(key, _MOST_KV_HEADS)), mixer) for key, mixer in self.kv_heads.items()]

    @property
    def members(self) -> tuple[MixerSpec, ...]:
        return tuple(self.kv_heads.values())

    @property
    def label(self) -> str:
        return " + ".join(f"{mixer.label} [{heads}]" for heads, mixer in self.kv_heads.items())

    @staticmethod
    def group_prefix(index: int) -> str:
        """Return the prefix of the tensor names of one of `groups`."""
        return f"groups.{index}."

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return self._prefixed([member.shapes(hidden) for member in self.members])

    @property
    def bounded(self) -> bool:
        return all(member.bounded for member in self.members)

    @property
    def reach(self) -> float:
        return max(member.reach for member in self.members)

    def cache_bytes(self, context: int, itemsize: int) -> int:
        return sum(member.cache_bytes(context, itemsize) for member in self.members)

    def split(self, ranks: int) -> Self:
        """Split each group. One that the ranks do not divide stays whole, and each rank adds 1/ranks of its output."""
        shares = dict(self.kv_heads)
        for heads, mixer in self.kv_heads.items():
            with suppress(UserError):
                shares[heads] = mixer.split(ranks)
        return self.model_copy(update={"kv_heads": shares})

    def partition(self, hidden: int) -> dict[str, Split]:
        return self._prefixed([member.partition(hidden) for member in self.members])

    def _prefixed(self, tables: list[Mapping[str, Value]]) -> dict[str, Value]:
        return {self.group_prefix(i) + name: value for i, table in enumerate(tables) for name, value in table.items()}
