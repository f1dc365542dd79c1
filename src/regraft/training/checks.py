"""Settles a run's config, and refuses what cannot work before any model is loaded. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from regraft.data.sources import DataSource, as_sources, check_sources
from regraft.errors import UserError
from regraft.schema import load_config
from regraft.surgery.architecture import Architecture
from regraft.training.config import LogitStage, TrainingConfig
from regraft.training.placements import check_placements


def resolve_config(
    config: TrainingConfig | str | Path | None,
    data: Sequence[DataSource | str | Path] = (),
    tokens: int | None = None,
    seed: int | None = None,
) -> TrainingConfig:
    if not isinstance(config, TrainingConfig):
        config = TrainingConfig() if config is None else load_config(TrainingConfig, config)
    if tokens is not None and tokens < 1:
        raise UserError(f"The number of tokens must be at least 1, not {tokens}.")
    if seed is not None and not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    changes = {"data": tuple(as_sources(data)) or config.data, "seed": config.seed if seed is None else seed}
    config = config.model_copy(update=changes)
    check_sources(config.sources)
    return config if tokens is None else config.with_tokens(tokens)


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
