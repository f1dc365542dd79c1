"""The base classes of configs and results, and pydantic's errors put into plain words."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from regraft.errors import suggest

KeyPath = tuple[str | int, ...]
Config = TypeVar("Config", bound=BaseModel)


class Invalid(ValueError):
    """A fault at the key `path`. In a validator, the path starts at the config that is being validated."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, path


@contextmanager
def under(*path: str | int) -> Iterator[None]:
    """Prefix `path` to the key of any `Invalid` that is raised inside the block."""
    try:
        yield
    except Invalid as fault:
        raise Invalid(fault.problem, *path, *fault.path) from None


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise Invalid(f"should be a number, not {str(value).lower()}.")
    return value


Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]


class Strict(BaseModel):
    """A frozen config that refuses keys it does not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise Invalid(f"unknown key. {suggest(str(key), known)}", key)
        return data


class Record(BaseModel):
    """The base of what a command returns."""

    def to_json(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return self.model_dump(mode="json")


def validated(cls: type[Config], data: Any) -> Config:
    """Return `data` as a `cls`, or raise `Invalid` for its first fault."""
    try:
        return cls.model_validate(data)
    except ValidationError as error:
        # A union reports once for each member. The member that got furthest is the one that was meant.
        faults = [_explain(details, data) for details in error.errors()]
        first = faults[0].path
        raise max((f for f in faults if f.path[: len(first)] == first), key=lambda f: len(f.path)) from None


def _explain(details: ErrorDetails, data: Any) -> Invalid:
    path, context, value = _keys_of(details["loc"], data), details.get("ctx", {}), details["input"]
    match details["type"]:
        case "value_error" | "assertion_error":
            cause = context["error"]
            return Invalid(str(cause), *path, *getattr(cause, "path", ()))
        case "missing":
            return Invalid("this key is required.", *path, details["loc"][-1])
        case "literal_error" | "enum":
            return Invalid(_unknown_value(value, context["expected"]), *path)
        case "union_tag_invalid":
            key = context["discriminator"].strip("'")
            return Invalid(_unknown_value(context["tag"], context["expected_tags"]), *path, key)
        case "union_tag_not_found":
            return Invalid("this key is required.", *path, context["discriminator"].strip("'"))
        case "model_type" | "dict_type" | "model_attributes_type":
            return Invalid(f"should hold keys and values, not {reprlib.repr(value)}.", *path)
    return Invalid(f"{details['msg'].removeprefix('Input ')}, not {reprlib.repr(value)}.", *path)


def _unknown_value(value: Any, expected: str) -> str:
    choices = re.findall("'([^']*)'", expected)
    return f"unknown value {reprlib.repr(value)}. " + (suggest(str(value), choices) if choices else f"Use {expected}.")


def _keys_of(location: KeyPath, data: Any) -> KeyPath:
    """Return `location` without the names of union members, which pydantic lists among the keys."""
    keys = []
    for part in location:
        in_list = isinstance(data, list | tuple) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, Mapping) and part in data):
            keys.append(part)
            data = data[part]
    return tuple(keys)
