"""What a run did, and where it stands. Imports no torch."""

from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from regraft.schema import Record


class Quality(BaseModel):
    """On held-out rows, in nats a token. A supernet's figures are means over its placements other than the teacher."""

    kl: float | None = None
    """KL(teacher ‖ student), if there is a teacher."""
    cross_entropy: float
    placements: dict[str, "Quality"] = {}
    """For a supernet: each mixer in every layer that has it, and each named placement."""

    @property
    def loss(self) -> float:
        return self.cross_entropy if self.kl is None else self.kl

    def __str__(self) -> str:
        figure = f"cross-entropy {self.cross_entropy:.4f}" if self.kl is None else f"KL {self.kl:z.4f}"
        each = ", ".join(f"{name}: {quality}" for name, quality in self.placements.items())
        return f"{figure} ({each})" if each else figure


class StageSummary(BaseModel):
    type: str
    trains: str
    tokens: int = 0
    """The tokens that were read, without pads."""
    steps: int = 0
    skipped_steps: int = 0
    """Steps that changed nothing, since their loss or gradient was not finite."""
    seconds: float = 0
    curve: list[tuple[int, float]] = []
    """(tokens so far, loss), at a few hundred steps at most."""
    held_out: Quality | None = None


class Summary(Record):
    format_version: Literal[1] = 1
    generated_tokens: int = 0
    generation_seconds: float = 0
    scorer_tokens: int = 0
    """The tokens that token scorers and sink logits were fitted on."""
    before: Quality | None = None
    stages: list[StageSummary] = Field(default_factory=list)
    kept: Quality | None = None
    """The quality of the weights that were written, if the best are kept rather than the last."""
    kept_after: int | None = None
    """The tokens of the stages that those weights had read."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trained_tokens(self) -> int:
        return self.scorer_tokens + sum(stage.tokens for stage in self.stages)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds(self) -> float:
        return self.generation_seconds + sum(stage.seconds for stage in self.stages)


class Position(BaseModel):
    """Everything that a stopped training needs to go on."""

    stage: int = 0
    step: int = 0
    rates: dict[str, float] = {}
    """Alignment's learning rates, which depend on the weights at the start of the stage."""
    files: dict[str, str] = {}
    """By part: the file that has its trained weights and, within a stage, its optimiser's state."""
    best_files: dict[str, str] | None = None
    """The same, for the summary's `kept`."""
    streams: dict[int, Any] = {}
    metrics_bytes: int = 0
    summary: Summary = Summary()

    @property
    def begun(self) -> bool:
        return bool(self.stage or self.step)
