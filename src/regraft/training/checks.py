"""Settles a run's config, and refuses what cannot work before any model is loaded. Imports no torch."""

from regraft.data.sources import Sources, as_sources, check_sources
from regraft.errors import UserError, check_seed
from regraft.schema import Settings, as_document
from regraft.surgery.architecture import Architecture
from regraft.terminal import say
from regraft.training.config import DistillStage, HeldOut, LogitStage, Losses, TrainingConfig
from regraft.training.placements import check_placements

_LONG_TEXTS = 0.7
_LONGEST_ROW = 4096
_MEASUREMENTS = 4


def parse_training_config(config: TrainingConfig | Settings | None) -> TrainingConfig:
    return config if isinstance(config, TrainingConfig) else as_document(config or {}, "config").parse(TrainingConfig)


def going_on(config: TrainingConfig, window: int, tokens: int | None, earlier_rounds: int) -> TrainingConfig:
    """For a student that is trained already. What the config states stays as it is.

    A fit or an alignment would undo that training, so the default is gentle distillation, on rows that it has not read.
    """
    defaults: dict[str, object] = {"seed": earlier_rounds}
    if "stages" not in config.model_fields_set:
        length = max(min(2 * window, _LONGEST_ROW), 1024)
        stage = DistillStage(length=length, relative_rate=5e-4, mixer_rate=2e-5, losses=Losses(forward_kl=1))
        stage = stage.with_tokens(max(tokens or stage.tokens, 1))
        held_out = HeldOut(tokens=3 * stage.length, every=max(stage.steps // _MEASUREMENTS, 1))
        defaults |= {"stages": (stage,), "held_out": held_out, "long_texts": _LONG_TEXTS if window else None}
    # Fine-tuning is meant to move away from the teacher.
    imitates = all(not (isinstance(stage, LogitStage) and stage.losses.cross_entropy) for stage in config.stages)
    defaults["keep_best"] = imitates and config.held_out.tokens > 0
    return config.model_copy(
        update={key: value for key, value in defaults.items() if key not in config.model_fields_set}
    )


def resolve_config(
    config: TrainingConfig | Settings | None,
    data: Sources = (),
    tokens: int | None = None,
    seed: int | None = None,
    window: int = 0,
    long_texts: bool = False,
) -> TrainingConfig:
    """A `window` learns only from rows that are longer than it, so the default stages get those.

    With `long_texts`, most of their rows are calibration texts, which fill a row whatever the data is.
    """
    config = parse_training_config(config)
    if tokens is not None and tokens < 1:
        raise UserError(f"The number of tokens must be at least 1, not {tokens}.")
    check_seed(seed or 0)
    changes = {"data": tuple(as_sources(data)) or config.data, "seed": config.seed if seed is None else seed}
    config = config.model_copy(update=changes)
    check_sources(config.sources)
    if long_texts and config.long_texts is None and "stages" not in config.model_fields_set:
        config = config.model_copy(update={"long_texts": _LONG_TEXTS})
    if window and "stages" not in config.model_fields_set:
        rows = dict.fromkeys(("length", "batch_tokens"), max(1024, 2 * window))
        config = config.model_copy(update={"stages": tuple(stage.model_copy(update=rows) for stage in config.stages)})
    return config if tokens is None else config.with_tokens(tokens)


def widest_new_window(student: Architecture, teacher: Architecture | None) -> int:
    """Zero if the student has none but its teacher's."""

    def windows(model: Architecture | None) -> set[int]:
        choices = (choice for mixer in (model.mixers if model else ()) for choice in mixer.choices.values())
        return {int(spec.reach) for choice in choices for spec in choice.members if spec.bounded}

    return max(windows(student) - windows(teacher), default=0)


def windows_by_head(student: Architecture) -> bool:
    """Whether it has windows that keep tokens or that stand beside other mixers, which are made for long contexts."""
    windows = [(mixer, each) for mixer in student.mixers for each in mixer.members if each.bounded and each.reach]
    return any(len(mixer.members) > 1 or getattr(each, "kept_tokens", None) for mixer, each in windows)


def within_limit(config: TrainingConfig, student: Architecture) -> TrainingConfig:
    limit = student.context_limit
    if any(stage.length > limit and "length" in stage.model_fields_set for stage in config.stages):
        say(f"Rows are cut to the model's limit of {limit:,} tokens.")
    stages = (stage.within(limit) for stage in config.stages)
    return config.model_copy(update={"stages": tuple(stages)})


def check_stages(config: TrainingConfig, student: Architecture, has_teacher: bool) -> None:
    for stage in config.stages:
        if stage.needs_teacher and not has_teacher:
            raise UserError(
                f"The {stage.type} stage needs a teacher. Pass --teacher, or a config with only sft stages."
            )
        if not (stage.needs_teacher or stage.data or config.data):
            raise UserError(f"The {stage.type} stage needs data. Pass --data.")
        if isinstance(stage, LogitStage):
            check_placements(stage.placements, student)
