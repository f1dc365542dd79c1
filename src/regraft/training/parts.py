"""Which of a student's parts each stage trains."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from regraft.errors import UserError
from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import Architecture
from regraft.surgery.heads import is_compressed
from regraft.surgery.parts import Part, member_names, parts_of
from regraft.training.config import AlignStage, FitStage, LogitStage, Stage


def trained_parts(
    stages: Sequence[Stage], student: Architecture, teacher: Architecture | None, same: Collection[str]
) -> list[list[Part]]:
    """The parts that each stage trains. `same` names the parts that equal the teacher's."""
    trained = [_trained_parts(stage, student, teacher, same) for stage in stages]
    if not any(trained):
        raise UserError(
            "There is nothing to train: the student has no new mixers in the stages' layers. "
            "Convert some with `regraft convert`, or name other weights under a stage's `train`."
        )
    return trained


def describe_parts(trained: Sequence[Part], architecture: Architecture) -> str:
    """Say what is trained, as in "trains 15 of 30 mixers; freezes embeddings, norms, the other mixers, mlps"."""
    everything = list(parts_of(architecture))
    trains, freezes = [], []
    for group in dict.fromkeys(part.group for part in everything):
        count, total = (sum(part.group == group for part in parts) for parts in (trained, everything))
        if count:
            trains.append(group if count == total else f"{count} of {total} {group}")
        if count < total:
            freezes.append(f"the other {group}" if count else group)
    if any(part.frozen for part in trained):
        freezes.append("the unchanged KV heads")
    return f"trains {', '.join(trains) or 'nothing'}; freezes {', '.join(freezes) or 'nothing'}"


def _trained_parts(
    stage: Stage, student: Architecture, teacher: Architecture | None, same: Collection[str]
) -> list[Part]:
    """What a stage trains. A mixer is new unless it is in `same`, or, with no teacher, unless it is full attention.

    The same goes for each group of KV heads, so the heads that keep the teacher's attention are not a new mixer.
    Nor is a compressed cache in a model with new recurrent mixers. It is far closer to the teacher than they get.
    """
    _check_stage(stage, student, teacher)
    groups = set(stage.train)
    if "head" in groups and student.tie_word_embeddings:
        groups.add("embeddings")

    def changed(part: Part) -> list[MixerSpec | None]:
        """Each of a mixer's members, or None for one that is still the teacher's."""
        named = zip(member_names(part), part.spec.members, strict=True)
        return [None if (name in same if teacher else spec.has_full_attention) else spec for name, spec in named]

    mixers = (part for part in parts_of(student) if part.group == "mixers" and part.main)
    has_recurrent = any(spec and not spec.reach for part in mixers for spec in changed(part))

    def are_new(part: Part) -> list[bool]:
        return [spec is not None and not (has_recurrent and is_compressed(spec)) for spec in changed(part)]

    trained = []
    for part in parts_of(student):
        if stage.layers is None or part.layer is None or part.layer in stage.layers:
            if groups & {"all", part.group}:
                trained.append(part)
            elif "new_mixers" in groups and part.group == "mixers" and any(are_new(part)):
                frozen = tuple(index for index, is_new in enumerate(are_new(part)) if not is_new)
                trained.append(replace(part, frozen=frozen))
    return trained


def _check_stage(stage: Stage, student: Architecture, teacher: Architecture | None) -> None:
    depth = len(student.decoder.layers)
    if beyond := [layer for layer in stage.layers or () if layer >= depth]:
        raise UserError(f"The {stage.type} stage names layer {beyond[0]}, but the student's are 0 to {depth - 1}.")
    by_layer = isinstance(stage, FitStage | AlignStage) or (isinstance(stage, LogitStage) and stage.losses.activations)
    if teacher and by_layer and (depth, student.hidden_size) != (len(teacher.decoder.layers), teacher.hidden_size):
        raise UserError(
            f"The {stage.type} stage compares the models layer by layer, but the student has {depth} layers of width "
            f"{student.hidden_size} and the teacher {len(teacher.decoder.layers)} of width {teacher.hidden_size}. "
            "Use a config whose stages compare logits only."
        )
