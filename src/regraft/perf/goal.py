"""What a hybrid is made for: how far to go, at which batch and context, and on which device. Imports no torch."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from regraft.schema import Invalid, Positive, Size, Strict, parse_config

AIMS = ("layers", "speedup", "cache", "max_kl", "keep")


class Goal(Strict):
    """For `batch` rows of `context` tokens: the layers to convert, the speed-up, the KV cache, or the quality."""

    layers: Size | None = None
    speedup: Annotated[float, Field(gt=1)] | None = None
    cache: float | None = None
    """A share of the teacher's."""
    max_kl: Positive | None = None
    keep: float | None = None
    """A share of the teacher's score on the user's own tasks."""
    recurrent: float | None = None
    """A share of the KV heads. The others take a compressed cache, and `cache` may give the size of the whole."""
    context: Annotated[int, Field(ge=128)] = 8000
    batch: Size = 8
    target: str | None = None
    """The runtime that must be able to serve the result."""
    device: str | None = None
    """Where it will be served. With no name and no `bandwidth`, that is the machine at hand."""
    memory: str | None = None
    bandwidth: str | None = None
    weight_cost: Positive | None = None
    """The device's, at this batch, once it is known: see `Device.weight_cost`."""

    @classmethod
    def of(cls, **flags: Any) -> Self:
        """From a command's flags, with None for one that was not given."""
        given = {name: value for name, value in flags.items() if value is not None and name in cls.model_fields}
        return parse_config(cls, given, "")

    @field_validator("target", "device")
    @classmethod
    def _in_lower_case(cls, name: str | None) -> str | None:
        return name and name.lower()

    @property
    def has_stock_target(self) -> bool:
        """Such a runtime holds only whole layers. vLLM has our plugin."""
        return self.target not in (None, "vllm")

    @property
    def aims(self) -> list[str]:
        """The flags that were given, of those that say how far to go."""
        return [f"--{name.replace('_', '-')}" for name in (*AIMS, "recurrent") if getattr(self, name) is not None]

    @property
    def is_open(self) -> bool:
        """Whether it states only a quality, or nothing. Trials then decide how much is converted."""
        return all(aim is None for aim in (self.layers, self.speedup, self.cache, self.recurrent))

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if len(self.aims) > 1 and self.aims != ["--cache", "--recurrent"]:
            raise Invalid(f"give either {' or '.join(self.aims[:2])}, since each decides the other.")
        if self.cache is not None and not 0 < self.cache < 1:
            raise Invalid(f"should be a share between 0 and 1, such as 0.25, not {self.cache:g}.", "cache")
        if self.keep is not None and not 0 < self.keep < 1:
            raise Invalid(f"should be a share between 0 and 1, such as 0.99, not {self.keep:g}.", "keep")
        if self.recurrent is not None and not 0 < self.recurrent < 1:
            raise Invalid(f"should be a share between 0 and 1, such as 0.25, not {self.recurrent:g}.", "recurrent")
        if self.recurrent is not None and self.has_stock_target:
            raise Invalid(
                f"is for single KV heads, and {self.target} holds only whole layers. Give --layers.", "recurrent"
            )
        return self
