"""The training config: stages that run in turn, the data they read, and how the work is spread. Imports no torch."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from regraft.data.sources import DataSource
from regraft.schema import Positive, Strict

SHORTEST_ROW = 128
SCORER_TOKENS = 12_288

Group = Literal["new_mixers", "mixers", "mlps", "norms", "embeddings", "head", "all"]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
RowLength = Annotated[int, Field(ge=2, le=2**22)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Losses(Strict):
    """The weight of each loss. Those not named are zero."""

    reverse_kl: Amount = 0
    forward_kl: Amount = 0
    jensen_shannon: Amount = 0
    cross_entropy: Amount = 0
    activations: Amount = 0

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("give at least one loss a weight above zero, such as reverse_kl: 1")
        return self

    @property
    def compare_logits(self) -> bool:
        return bool(self.reverse_kl or self.forward_kl or self.jensen_shannon)


class Placements(Strict):
    """How a supernet's mixers are drawn at each step. What is left out comes from the supernet's own config."""

    strategy: Literal["uniform", "weighted", "full_layout"] | None = None
    weights: dict[str, Amount] | None = None
    named: dict[str, Share] | None = None
    """The probability of each named placement. The strategy gets what remains."""

    @model_validator(mode="after")
    def _is_a_distribution(self) -> Self:
        if sum((self.named or {}).values()) > 1 + 1e-9:
            raise ValueError("the probabilities under 'named' add up to more than 1")
        if self.weights is not None and self.strategy not in (None, "weighted"):
            raise ValueError(f"'weights' needs strategy: weighted, not {self.strategy}")
        return self


class _Stage(Strict):
    tokens: PositiveInt
    length: RowLength = 1024
    batch_tokens: PositiveInt = 1024
    """A step's tokens over all ranks, rounded down to whole rows, but at least one."""
    layers: tuple[NonNegativeInt, ...] | None = None
    """Train only these layers' weights."""
    data: tuple[DataSource, ...] = ()
    """Read instead of the run's data and the teacher's generations."""
    fewest_steps: ClassVar[int] = 1

    def with_tokens(self, tokens: int) -> Self:
        """Return the stage on another budget. A small budget gets smaller steps, so that no step overspends it."""
        steps = 1 if "length" in self.model_fields_set else self.fewest_steps
        step = max(tokens // steps, min(tokens, SHORTEST_ROW), 2)
        sizes = {"tokens": tokens, "length": min(self.length, step), "batch_tokens": min(self.batch_tokens, step)}
        return self.model_copy(update={key: size for key, size in sizes.items() if size != getattr(self, key)})

    def within(self, limit: int) -> Self:
        return self if self.length <= limit else self.model_copy(update={"length": limit})

    @property
    def rows(self) -> int:
        return max(1, self.batch_tokens // self.length)

    @property
    def step_tokens(self) -> int:
        return self.rows * self.length

    @property
    def steps(self) -> int:
        return max(1, self.tokens // self.step_tokens)

    @property
    def needs_teacher(self) -> bool:
        return True


class FitStage(_Stage):
    """Solve each new mixer's output gate and output projection in closed form."""

    type: Literal["fit"] = "fit"
    tokens: PositiveInt = 16_384
    train: ClassVar[tuple[Group, ...]] = ("new_mixers",)
    loss_on: ClassVar[Literal["all"]] = "all"


class GradientStage(_Stage):
    optimizer: Literal["adamw", "muon"] = "adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: Amount = 0
    warmup: Share = 0
    """The share of the steps over which the rates rise."""
    hold: Share = 0
    """The share of the steps after the warm-up for which the rates stay at their peak."""
    decay: Literal["linear", "cosine", "constant"] = "linear"
    decay_to: Share = 0
    """The share of the rates that the decay ends at."""
    clip: Positive | None = 1


class AlignStage(GradientStage):
    """Train each new mixer to give the output of the teacher's mixer, from the teacher's input at that layer."""

    type: Literal["align"] = "align"
    tokens: PositiveInt = 73_728
    length: RowLength = 512
    batch_tokens: PositiveInt = 512
    warmup: Share = 0.14
    hold: Share = 0.55
    rate_scale: Positive = 1
    """Multiplies the rates that each mixer gives for its own parameters."""
    epochs: PositiveInt | None = None
    """How often each mixer goes over the teacher's outputs, which are computed once. By default once."""
    first_tokens: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The share of each row that is lone tokens, which teach a mixer how a text begins. By default a 16th."""
    refit_tokens: NonNegativeInt = 16_384
    """The output projections are solved again from this many of the last tokens, and from at most half of them."""
    fewest_steps: ClassVar[int] = 64  # below that, it is steps that alignment lacks, not tokens
    train: ClassVar[tuple[Group, ...]] = ("new_mixers",)
    loss_on: ClassVar[Literal["all"]] = "all"

    @property
    def lone_tokens(self) -> int:
        """The number of lone tokens in each row."""
        return int(self.length * (1 / 16 if self.first_tokens is None else self.first_tokens))


class LogitStage(GradientStage):
    train: Annotated[tuple[Group, ...], Field(min_length=1)] = ("new_mixers",)
    """Everything else is frozen."""
    mixer_rate: Positive | None = None
    """Left out, it is `usual_mixer_rate`, and less for a matrix whose weights are small."""
    relative_rate: Positive | None = None
    """For the mixers' matrices instead: a share of each one's standard deviation, which suits any model."""
    rate: Positive = 1e-5
    """For every trained weight outside the mixers."""
    warmup: Share = 0.05
    losses: Losses = Losses(reverse_kl=1)
    temperature: Positive = 1
    placements: Placements = Placements()
    usual_mixer_rate: ClassVar[float] = 2.5e-4

    @property
    def needs_teacher(self) -> bool:
        return self.losses.compare_logits or bool(self.losses.activations)


class DistillStage(LogitStage):
    """Train the whole student's predictions towards the teacher's."""

    type: Literal["distill"] = "distill"
    tokens: PositiveInt = 73_728
    loss_on: Literal["all", "replies"] = "all"


class OnPolicyStage(LogitStage):
    """The student continues the data's prompts, and the teacher scores what it wrote."""

    type: Literal["on_policy"] = "on_policy"
    length: RowLength = 256
    """Of a prompt and its reply together."""
    sampling_temperature: Amount = 1
    usual_mixer_rate: ClassVar[float] = 1e-4
    loss_on: ClassVar[Literal["all"]] = "all"


class SftStage(LogitStage):
    """Supervised fine-tuning."""

    type: Literal["sft"] = "sft"
    train: Annotated[tuple[Group, ...], Field(min_length=1)] = ("all",)
    losses: Losses = Losses(cross_entropy=1)
    loss_on: Literal["all", "replies"] = "replies"
    usual_mixer_rate: ClassVar[float] = 1e-5


Stage = FitStage | AlignStage | DistillStage | OnPolicyStage | SftStage


def default_stages(tokens: int = 163_840) -> tuple[Stage, ...]:
    """Share a budget among fit, alignment and distillation. A small one skips the last, which gains least a token."""
    fit = min(tokens // 3, 8192)
    distill = (tokens - fit) // 2 if tokens >= 65_536 else 0
    logits = DistillStage(hold=0.3, losses=Losses(forward_kl=1))
    shares: dict[Stage, int] = {FitStage(): fit, AlignStage(): tokens - fit - distill, logits: distill}
    return tuple(stage.with_tokens(share) for stage, share in shares.items() if share)


class Generated(Strict):
    """The teacher's own chats and prose, which are all that is read when there is no data."""

    share: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """Their share of the rows when there is data too."""
    tokens: PositiveInt | None = None
    """How much to generate. By default half of what the stages will read of it."""
    path: Path | None = None
    """A JSONL file to keep them in. It is reused if it is there."""


class HeldOut(Strict):
    """Measured before the first stage, after each, and at intervals, on documents that are never trained on."""

    tokens: NonNegativeInt = 4096
    every: PositiveInt = 200
    """Steps between measurements."""
    data: tuple[DataSource, ...] = ()
    """Measure on the held-out part of these sources, rather than of all that the stages read."""


class Hardware(Strict):
    """How the work is done. None of it changes the result beyond rounding, so it may change when a run resumes."""

    tensor_parallel: PositiveInt = 1
    """Ranks that share each layer's heads. The rest of the ranks shard by FSDP2."""
    micro_batch_tokens: PositiveInt = 4096
    """What one rank takes at once. Gradients accumulate until the batch is done."""
    activation_checkpointing: bool = False
    save_minutes: Amount = 2

    def micro_batch_rows(self, length: int) -> int:
        return max(1, self.micro_batch_tokens // length)


class TrainingConfig(Strict):
    data: tuple[DataSource, ...] = ()
    stages: Annotated[tuple[Annotated[Stage, Field(discriminator="type")], ...], Field(min_length=1)] = default_stages()
    generated: Generated = Generated()
    long_texts: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the data that is calibration texts, each of which fills a row."""
    held_out: HeldOut = HeldOut()
    keep_best: bool | None = None
    """Write the weights that measured best on the held-out rows, be they the student's own, rather than the last."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of the computation and the frozen weights; by default the faster on the device. Trained weights are fp32."""
    hardware: Hardware = Hardware()
    tensorboard: Path | None = None

    @model_validator(mode="after")
    def _can_tell_the_best(self) -> Self:
        if self.keep_best and not self.held_out.tokens:
            raise ValueError("keep_best needs held-out rows, and held_out.tokens is 0")
        return self

    @property
    def tokens(self) -> int:
        return sum(stage.tokens for stage in self.stages)

    @property
    def sources(self) -> list[DataSource]:
        return [*self.data, *self.held_out.data, *(source for stage in self.stages for source in stage.data)]

    @property
    def generated_share(self) -> float:
        """The share of the rows that the teacher writes, in a stage that reads its generations."""
        return self.generated.share if self.data or self.long_texts else 1

    @property
    def tokens_to_generate(self) -> int:
        stages = [stage for stage in self.stages if self.reads_generations(stage)]
        if not stages:
            return 0
        read = sum(stage.tokens for stage in stages) * self.generated_share
        return self.generated.tokens or max(round(read / 2), 2 * max(stage.length for stage in stages))

    def reads_generations(self, stage: Stage) -> bool:
        return stage.needs_teacher and not stage.data and self.generated_share > 0

    def stored(self) -> dict[str, Any]:
        """Return the keys that the trained weights depend on. The others may change when a stopped run resumes."""
        free = {"hardware": True, "tensorboard": True, "held_out": {"every"}, "generated": {"path"}}
        return self.model_dump(mode="json", exclude=free)  # type: ignore[arg-type]

    def resumed(self, stored: Self) -> Self:
        """Return a stopped run's config, with this one's values for the keys that are not stored."""
        free = {
            "hardware": self.hardware,
            "tensorboard": self.tensorboard,
            "held_out": stored.held_out.model_copy(update={"every": self.held_out.every}),
            "generated": stored.generated.model_copy(update={"path": self.generated.path}),
        }
        return stored.model_copy(update=free)

    def with_tokens(self, tokens: int) -> Self:
        """Share `tokens` among the stages in their own proportions, or choose stages for it if none were given."""
        if "stages" not in self.model_fields_set:
            return self.model_copy(update={"stages": default_stages(tokens)})
        stages = (stage.with_tokens(max(1, stage.tokens * tokens // self.tokens)) for stage in self.stages)
        return self.model_copy(update={"stages": tuple(stages)})
