"""Several mixers in one layer, of which one runs at a time: the layer of a supernet."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from regraft.errors import suggest
from regraft.mixers.registry import parse_mixer
from regraft.mixers.spec import MixerSpec, Split
from regraft.plan.weight import Shape
from regraft.schema import Invalid

Value = TypeVar("Value")

# A mixer's name becomes an attribute of a torch ModuleDict, which already has these.
_TAKEN_NAMES = {"type", "train", "training", "eval", "keys", "values", "items", "update", "clear", "pop", "forward"}
_TAKEN_NAMES |= {"half", "float", "double", "bfloat16", "cpu", "cuda", "to", "apply", "compile", "modules", "children"}


def _parse_choice(fields: Any) -> MixerSpec:
    spec = parse_mixer(fields)
    if isinstance(spec, StochasticSpec):
        raise Invalid("a stochastic mixer cannot hold another. List all the mixers side by side.", "type")
    return spec


class StochasticSpec(MixerSpec):
    type: Literal["stochastic"] = "stochastic"
    mixers: dict[str, Annotated[SerializeAsAny[MixerSpec], BeforeValidator(_parse_choice)]]
    main_mixer_name: str
    sampling_strategy: Literal["uniform", "weighted"] = "uniform"
    sampling_weights: dict[str, Annotated[float, Field(ge=0)]] | None = None

    layer = "regraft.mixers.stochastic.layer:Stochastic"
    examples: ClassVar = {
        "stochastic": {
            "type": "stochastic",
            "main_mixer_name": "gdn",
            "mixers": {"attention": {}, "window": {"window_size": 4}, "gdn": {"type": "gdn"}},
        },
    }

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_first_mixer(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and isinstance(data.get("mixers"), Mapping):
            if not data["mixers"]:
                raise Invalid("needs at least one mixer.", "mixers")
            if data.get("main_mixer_name") is None:
                return {**data, "main_mixer_name": next(iter(data["mixers"]))}
        return data

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.mixers:
            if not re.fullmatch(r"[^\W_][\w-]*", name) or name in _TAKEN_NAMES:
                raise Invalid("cannot name a mixer. Choose another name, of letters, digits, - and _.", "mixers", name)
        if self.main_mixer_name not in self.mixers:
            fix = suggest(self.main_mixer_name, self.mixers)
            raise Invalid(f"there is no mixer '{self.main_mixer_name}'. {fix}", "main_mixer_name")
        for name in self.sampling_weights or {}:
            if name not in self.mixers:
                raise Invalid(f"there is no such mixer. {suggest(name, self.mixers)}", "sampling_weights", name)
        if not any(self._weights().values()):
            raise Invalid("needs a weight above 0.", "sampling_weights")
        return self

    @property
    def label(self) -> str:
        others = [spec.label for name, spec in self.mixers.items() if name != self.main_mixer_name]
        return " | ".join([f"{self.main.label}*", *others])

    @property
    def choices(self) -> Mapping[str, MixerSpec]:
        return self.mixers

    @property
    def main_name(self) -> str:
        return self.main_mixer_name

    @property
    def members(self) -> tuple[MixerSpec, ...]:
        return self.main.members

    def prefix(self, choice: str) -> str:
        return f"mixers.{choice}."

    @property
    def probabilities(self) -> dict[str, float]:
        """How often training samples each mixer."""
        weights = self._weights()
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def shapes(self, hidden: int) -> dict[str, Shape]:
        return self._prefixed({name: spec.shapes(hidden) for name, spec in self.mixers.items()})

    @property
    def bounded(self) -> bool:
        return self.main.bounded

    def cache_bytes(self, context: int, itemsize: int) -> int:
        return self.main.cache_bytes(context, itemsize)

    def split(self, ranks: int) -> Self:
        return self.model_copy(update={"mixers": {name: spec.split(ranks) for name, spec in self.mixers.items()}})

    def partition(self, hidden: int) -> dict[str, Split]:
        return self._prefixed({name: spec.partition(hidden) for name, spec in self.mixers.items()})

    def _weights(self) -> dict[str, float]:
        given = self.sampling_weights if self.sampling_strategy == "weighted" else None
        return {name: (given or {}).get(name, 1.0) for name in self.mixers}

    def _prefixed(self, tables: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
        return {self.prefix(choice) + name: value for choice, table in tables.items() for name, value in table.items()}
