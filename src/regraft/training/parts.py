"""A model as a list of parts, each of which is trained, frozen or shared with the teacher as a whole."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.schema import Strict
from regraft.surgery.architecture import Architecture
from regraft.training.config import AlignStage, FitStage, LogitStage, Stage


@dataclass(frozen=True)
class Part:
    name: str
    """Of its module."""
    group: str
    """As a stage's `train` calls it."""
    slot: str
    """Where it stands. The mixers of a supernet's layer share one."""
    layer: int | None = None
    spec: Strict | None = field(default=None, compare=False)
    choice: str | None = None
    """Its name among the mixers of a supernet's layer."""
    main: bool = True
    """Whether it runs when no placement is set."""


def parts_of(architecture: Architecture) -> Iterator[Part]:
    """The language model's parts, in the order that they run. A tied head is the embeddings' part."""
    yield Part("model.embed_tokens", "embeddings", "embeddings")
    for layer, block in enumerate(architecture.decoder.layers):
        path = f"model.decoder.blocks.{layer}"
        for name, group, spec in (
            (f"{path}.input_layernorm", "norms", block.normalization),
            (f"{path}.mixer", "mixers", block.mixer),
            (f"{path}.post_attention_layernorm", "norms", block.normalization),
            (f"{path}.mlp", "mlps", block.mlp),
        ):
            if isinstance(spec, StochasticSpec):
                for choice, mixer in spec.mixers.items():
                    main = choice == spec.main_mixer_name
                    yield Part(f"{name}.mixers.{choice}", group, name, layer, mixer, choice, main)
            else:
                yield Part(name, group, name, layer, spec)
    yield Part("model.norm", "norms", "norm", spec=architecture.head.normalization)
    if not architecture.tie_word_embeddings:
        yield Part("lm_head", "head", "head")


def match_parts(student: Architecture, teacher: Architecture, equal: Callable[[str, str], bool]) -> dict[str, str]:
    """Map each of the student's parts that is the same as the teacher's in its slot to that part's name.

    `equal` compares a tensor of the student with one of the teacher, of the same shape, by their names.
    """
    ours, theirs = student.shapes(), teacher.shapes()
    slots = {part.slot: part for part in parts_of(teacher) if part.main}
    same = {}
    for part in parts_of(student):
        other = slots.get(part.slot)
        if other is None or _settings(part) != _settings(other):
            continue
        tensors = tensors_under(part.name, ours)
        if tensors == tensors_under(other.name, theirs) and all(
            equal(f"{part.name}.{key}", f"{other.name}.{key}") for key in tensors
        ):
            same[part.name] = other.name
    return same


def tensors_under(module: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    prefix = f"{module}."
    return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Roles:
    """What becomes of each of the student's parts in a run."""

    stages: list[list[Part]]
    """What each stage trains."""
    shared: dict[str, str]
    """Those that no stage trains and that equal the teacher's, with the teacher's name for each."""

    @property
    def trained(self) -> set[Part]:
        return {part for parts in self.stages for part in parts}


def assign_roles(
    stages: Sequence[Stage], student: Architecture, teacher: Architecture | None, same: Mapping[str, str]
) -> Roles:
    """`same` comes from `match_parts`."""
    trained = [_trained_parts(stage, student, teacher, same) for stage in stages]
    names = {part.name for parts in trained for part in parts}
    if not names:
        raise UserError(
            "There is nothing to train: the student has no new mixers in the stages' layers. "
            "Convert some with `regraft convert`, or name other weights under a stage's `train`."
        )
    return Roles(trained, {ours: theirs for ours, theirs in same.items() if ours not in names})


def describe_parts(trained: Sequence[Part], architecture: Architecture) -> str:
    """Such as "trains 15 of 30 mixers; freezes embeddings, norms, the other mixers, mlps"."""
    everything = list(parts_of(architecture))
    trains, freezes = [], []
    for group in dict.fromkeys(part.group for part in everything):
        count, total = (sum(part.group == group for part in parts) for parts in (trained, everything))
        if count:
            trains.append(group if count == total else f"{count} of {total} {group}")
        if count < total:
            freezes.append(f"the other {group}" if count else group)
    return f"trains {', '.join(trains) or 'nothing'}; freezes {', '.join(freezes) or 'nothing'}"


def _trained_parts(
    stage: Stage, student: Architecture, teacher: Architecture | None, same: Collection[str]
) -> list[Part]:
    """What a stage trains. A mixer is new unless it is in `same`, or, with no teacher, unless it is full attention."""
    _check_stage(stage, student, teacher)
    groups = set(stage.train)
    if "head" in groups and student.tie_word_embeddings:
        groups.add("embeddings")

    def is_new(part: Part) -> bool:
        if teacher is None:
            return not isinstance(part.spec, AttentionSpec) or part.spec.bounded
        return part.name not in same

    return [
        part
        for part in parts_of(student)
        if (stage.layers is None or part.layer is None or part.layer in stage.layers)
        and (groups & {"all", part.group} or ("new_mixers" in groups and part.group == "mixers" and is_new(part)))
    ]


def _settings(part: Part) -> dict[str, object] | None:
    return None if part.spec is None else part.spec.model_dump()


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
