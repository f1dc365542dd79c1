"""`regraft distill`: from checkpoints on disk to a trained one, alone or under torchrun, resuming if it was stopped."""

import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.output import check_output, staged
from regraft.data.generation import generate_data
from regraft.data.sources import Sources, fingerprint
from regraft.data.vocabulary import common_tokenizer
from regraft.errors import UserError
from regraft.model.device import DTYPES, compute_dtype
from regraft.model.loading import read_tensor, write_model
from regraft.schema import Settings
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.terminal import is_first_rank
from regraft.training.assembly import check_split, hand_over, load_pair
from regraft.training.checks import check_stages, resolve_config, widest_new_window, within_limit
from regraft.training.config import TrainingConfig
from regraft.training.metrics import Metrics, tensorboard_writer
from regraft.training.pair import Pair
from regraft.training.parts import assign_roles, match_parts
from regraft.training.ranks import Ranks, from_first_rank, index, join_ranks, on_first_rank
from regraft.training.streams import Streams, reads_generations, tokens_to_generate
from regraft.training.summary import Position, Summary
from regraft.training.trainer import Trainer
from regraft.training.workspace import Workspace


def distill(
    student: ModelSource,
    out: str | Path,
    *,
    teacher: ModelSource | None = None,
    data: Sources = (),
    tokens: int | None = None,
    seed: int | None = None,
    config: TrainingConfig | Settings | None = None,
    overwrite: bool = False,
) -> Summary:
    """Train `student` by the config's stages and write it to `out`, with `training.json` and `metrics.jsonl`.

    `data` and `seed` replace the config's, and `tokens` is shared among its stages in their own proportions. Work in
    progress lives in OUT.training, and the same call resumes from it. Under torchrun every rank makes the same call.
    """
    inputs = [Path(config)] if isinstance(config, str | Path) else []
    student, teacher = as_blueprint(student), None if teacher is None else as_blueprint(teacher)
    window = widest_new_window(student.architecture, teacher.architecture if teacher else None)
    out, config = Path(out).expanduser().resolve(), resolve_config(config, data, tokens, seed, window)
    ranks = join_ranks(config.hardware.tensor_parallel)
    models = [model for model in (student, teacher) if model is not None]
    inputs += [*(model.folder for model in models), *(Path(source.path) for source in config.sources)]
    on_first_rank(lambda: check_output(out, overwrite, inputs))
    check_stages(config, student.architecture, teacher is not None)
    _check_side_outputs(config, out)
    config = within_limit(config, student.architecture)
    for model in models:
        check_split(model.architecture, config.hardware.tensor_parallel)
    tokenizer = common_tokenizer(student, teacher)
    on_given_data = [number for number, stage in enumerate(config.stages) if not reads_generations(config, stage)]
    Streams(config, tokenizer, generations=None).check(on_given_data)
    same = on_first_rank(lambda: same_parts(student, teacher))
    roles = assign_roles(config.stages, student.architecture, teacher.architecture if teacher else None, same)

    workspace = Workspace(out)
    settings = on_first_rank(lambda: _settings(config, student, teacher, workspace, ranks.device))
    with workspace.claimed(settings), ExitStack() as stack:
        position = on_first_rank(workspace.position)
        pair = load_pair(student, teacher, roles, DTYPES[settings["dtype"]], ranks)
        streams = Streams(config, tokenizer, _generations(pair, tokenizer, config, workspace, position))
        streams.check(range(len(config.stages)))
        metrics = None
        if is_first_rank():
            metrics = Metrics(
                workspace.metrics, position.metrics_bytes, config.tensorboard, position.summary.trained_tokens
            )
            stack.enter_context(closing(metrics))
        summary = from_first_rank(Trainer(pair, config, streams, position, workspace, metrics).run())

        def write(read: Callable[[str], Tensor]) -> None:
            with staged(out, overwrite, inputs) as folder:
                write_model(folder, student, read)
                shutil.copyfile(workspace.metrics, folder / "metrics.jsonl")
                (folder / "training.json").write_text(summary.model_dump_json(indent=2) + "\n")

        hand_over(pair, student, write)
    return summary


def _check_side_outputs(config: TrainingConfig, out: Path) -> None:
    for key, path in (("tensorboard", config.tensorboard), ("generated.path", config.generated.path)):
        if path is not None and path.resolve().is_relative_to(out.resolve()):
            raise UserError(f"`{key}` is inside {out}, which is written whole at the end. Put it elsewhere.")
    if config.tensorboard is not None:
        tensorboard_writer()


def same_parts(student: Blueprint, teacher: Blueprint | None) -> dict[str, str]:
    if teacher is None:
        return {}
    return match_parts(
        student.architecture,
        teacher.architecture,
        lambda ours, theirs: torch.equal(read_tensor(student, ours), read_tensor(teacher, theirs)),
    )


def _settings(
    config: TrainingConfig, student: Blueprint, teacher: Blueprint | None, workspace: Workspace, device: torch.device
) -> dict[str, Any]:
    """Everything that the result depends on."""
    settings = config.model_dump(mode="json", exclude={"hardware": True, "tensorboard": True, "held_out": {"every"}})
    # The faster dtype is measured, so a resumed run keeps the one that it began with.
    faster = str(compute_dtype(device)).removeprefix("torch.")
    settings["dtype"] = config.dtype or workspace.saved_settings().get("dtype", faster)
    models = {"the student": student.fingerprint(), "the teacher": teacher and teacher.fingerprint()}
    return settings | {"contents": models | fingerprint(config.sources)}


def _generations(
    pair: Pair, tokenizer: PreTrainedTokenizerBase, config: TrainingConfig, workspace: Workspace, position: Position
) -> Path | None:
    """The file of the teacher's generations, made if it is wanted and is not there."""
    tokens, path = tokens_to_generate(config), config.generated.path or workspace.generations
    if not tokens or pair.teacher is None:
        return None
    if not position.begun:
        started = time.monotonic()
        generate = partial(generate_data, pair.teacher, tokenizer, tokens=tokens, seed=config.seed)
        with pair.generating(pair.teacher):
            if pair.ranks.tensor is not None and not from_first_rank(path.exists()):
                _generate_together(generate, path, pair.ranks)
            made = on_first_rank(lambda: generate(path))
        position.summary.generated_tokens, position.summary.generation_seconds = made, time.monotonic() - started
    digest = on_first_rank(lambda: fingerprint([path]))[str(path)]
    if position.generations not in (None, digest):
        raise UserError(f"{path} has changed since this run began. Put it back, or delete {workspace.folder}.")
    position.generations = digest
    return path


def _generate_together(generate: Callable[[Path], int], path: Path, ranks: Ranks) -> None:
    """The ranks that share the first one's heads must run along with it, so each writes a file of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        own = Path(scratch) / path.name
        if index(ranks.data) == 0:
            generate(own)

        def keep() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(own, path.with_name(f"{path.name}.copying")).replace(path)

        on_first_rank(keep)
