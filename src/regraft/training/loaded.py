"""The same stages on models that are already in memory, for searches that train many students briefly."""

import copy
from collections.abc import Iterable

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.sources import DataSource
from regraft.errors import UserError
from regraft.model import RegraftForCausalLM
from regraft.terminal import hushed
from regraft.training.checks import check_stages
from regraft.training.config import Generated, HeldOut, Stage, TrainingConfig
from regraft.training.pair import Pair
from regraft.training.parts import assign_roles, match_parts
from regraft.training.ranks import Ranks
from regraft.training.streams import Streams
from regraft.training.summary import Position, Summary
from regraft.training.trainer import Trainer


def train_loaded(
    student: RegraftForCausalLM,
    teacher: RegraftForCausalLM | None,
    tokenizer: PreTrainedTokenizerBase,
    config: TrainingConfig,
) -> Summary:
    """Train `student` in place, in this process alone and in its own dtype. Reads the config's data; writes no file.

    The student may hold the teacher's own tensors: those that are trained are copied first. Both models are left
    frozen, in evaluation mode, and the student with no placement set.
    """
    check_stages(config, student.architecture, teacher is not None)
    if not all(stage.data or config.data for stage in config.stages):
        raise UserError("Training in memory needs data: the teacher's generations are not made for it.")
    same = {}
    if teacher is not None:
        same = match_parts(
            student.architecture,
            teacher.architecture,
            lambda ours, theirs: _equal(student.get_parameter(ours), teacher.get_parameter(theirs)),
        )
    roles = assign_roles(config.stages, student.architecture, teacher.architecture if teacher else None, same)

    dtype, dtypes = student.lm_head.weight.dtype, {name: each.dtype for name, each in student.named_parameters()}
    for part in roles.trained:
        student.set_submodule(part.name, copy.deepcopy(student.get_submodule(part.name)).float())
        if part.group == "embeddings" and student.architecture.tie_word_embeddings:
            student.lm_head = copy.deepcopy(student.lm_head)
            student.lm_head.weight = student.model.embed_tokens.weight
    pair = Pair(student, teacher, roles, dtype, Ranks(student.device))
    summary = Trainer(pair, config, Streams(config, tokenizer, generations=None), Position()).run()
    for weight in pair.weights:
        weight.parameter.requires_grad_(False).data = weight.parameter.data.to(dtypes[weight.name])
    student.set_placement(None)
    return summary


def train_quietly(
    student: RegraftForCausalLM,
    teacher: RegraftForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    stages: Iterable[Stage],
    data: Iterable[DataSource],
    seed: int,
) -> int:
    """`train_loaded` as a step of another job: on `data` alone, unmeasured and unshown. Returns the tokens read."""
    config = TrainingConfig(
        data=tuple(data), stages=tuple(stages), generated=Generated(share=0), held_out=HeldOut(tokens=0), seed=seed
    )
    with hushed():
        return train_loaded(student, teacher, tokenizer, config).trained_tokens


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.data_ptr() == theirs.data_ptr() or torch.equal(ours, theirs)
