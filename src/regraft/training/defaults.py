"""Fills in what a training config leaves to its student, and refuses what cannot work. Imports no torch."""

from regraft.data.sources import Sources, as_sources, check_sources
from regraft.errors import UserError, check_seed
from regraft.schema import Settings, as_document
from regraft.surgery.architecture import Architecture
from regraft.terminal import say
from regraft.training.config import DistillStage, HeldOut, LogitStage, Losses, TrainingConfig
from regraft.training.placements import check_placements

_LONG_TEXTS = 0.7
_SHORTEST_ROW, _LONGEST_ROW = 1024, 4096
_MEASUREMENTS = 4


def given_config(
    config: TrainingConfig | Settings | None, data: Sources, tokens: int | None, seed: int | None
) -> TrainingConfig:
    """Parse and check the user's config, with `--data` and `--seed` in place of its own."""
    if not isinstance(config, TrainingConfig):
        config = as_document(config or {}, "config").parse(TrainingConfig)
    if tokens is not None and tokens < 1:
        raise UserError(f"The number of tokens must be at least 1, not {tokens}.")
    if seed is not None:
        check_seed(seed)
        config = config.model_copy(update={"seed": seed})
    if sources := as_sources(data):
        config = config.model_copy(update={"data": tuple(sources)})
    check_sources(config.sources)
    return config


def with_defaults(
    config: TrainingConfig,
    tokens: int | None,
    student: Architecture,
    teacher: Architecture | None,
    earlier_rounds: int,
) -> TrainingConfig:
    """Complete the config for a student that has had `earlier_rounds` of training, on a budget of `tokens`."""
    window = _widest_new_window(student, teacher)
    if earlier_rounds:
        defaults = _for_going_on(config, window, tokens, earlier_rounds)
    elif "stages" not in config.model_fields_set:
        defaults = _for_windows(config, window, student)
    else:
        defaults = {}
    stated = {key for key in config.model_fields_set if getattr(config, key) is not None}
    unstated = {key: value for key, value in defaults.items() if key not in stated}
    config = config.model_copy(update=unstated)
    if tokens is not None:
        config = config.with_tokens(tokens)

    limit = student.context_limit
    if any(stage.length > limit and "length" in stage.model_fields_set for stage in config.stages):
        say(f"Rows are cut to the model's limit of {limit:,} tokens.")
    return config.model_copy(update={"stages": tuple(stage.within(limit) for stage in config.stages)})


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


def _for_going_on(config: TrainingConfig, window: int, tokens: int | None, earlier_rounds: int) -> dict[str, object]:
    """A fit or an alignment would undo the student's training, so distil it gently, on rows that it has not read."""
    defaults: dict[str, object] = {"seed": earlier_rounds}
    if "stages" not in config.model_fields_set:
        length = max(min(2 * window, _LONGEST_ROW), _SHORTEST_ROW)
        stage = DistillStage(length=length, relative_rate=5e-4, mixer_rate=2e-5, losses=Losses(forward_kl=1))
        stage = stage.with_tokens(tokens or stage.tokens)
        held_out = HeldOut(tokens=3 * stage.length, every=max(stage.steps // _MEASUREMENTS, 1))
        defaults |= {"stages": (stage,), "held_out": held_out, "long_texts": _LONG_TEXTS if window else None}
    # Fine-tuning is meant to move away from the teacher, so its last weights are kept.
    fine_tunes = any(isinstance(stage, LogitStage) and stage.losses.cross_entropy for stage in config.stages)
    return defaults | {"keep_best": not fine_tunes and config.held_out.tokens > 0}


def _for_windows(config: TrainingConfig, window: int, student: Architecture) -> dict[str, object]:
    """A window learns only from rows that are longer than it. Calibration texts fill such rows whatever the data is."""
    defaults: dict[str, object] = {}
    if window:
        rows = dict.fromkeys(("length", "batch_tokens"), max(_SHORTEST_ROW, 2 * window))
        defaults["stages"] = tuple(stage.model_copy(update=rows) for stage in config.stages)
    if _is_for_long_contexts(student):
        defaults["long_texts"] = _LONG_TEXTS
    return defaults


def _widest_new_window(student: Architecture, teacher: Architecture | None) -> int:
    """Return the size of the student's widest window that its teacher lacks, or zero if there is none."""

    def windows(model: Architecture | None) -> set[int]:
        choices = (choice for mixer in (model.mixers if model else ()) for choice in mixer.choices.values())
        return {int(spec.reach) for choice in choices for spec in choice.members if not spec.has_full_attention}

    return max(windows(student) - windows(teacher), default=0)


def _is_for_long_contexts(student: Architecture) -> bool:
    """Whether older tokens are ranked, or a window stands beside other mixers. Such hybrids are for long contexts."""
    if any(spec.cache for spec in student.attentions):
        return True
    windows = [(mixer, each) for mixer in student.mixers for each in mixer.members if each.bounded and each.reach]
    return any(len(mixer.members) > 1 or getattr(each, "kept_tokens", None) for mixer, each in windows)
