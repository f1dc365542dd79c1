"""A student and its teacher, which run side by side and do the work that they have in common once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from regraft.data.batches import Batch
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.mixers.spec import MixerSpec
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.training.parts import Part, Roles, parts_of
from regraft.training.ranks import Ranks
from regraft.training.sharding import Weight, partition, shard

Result = TypeVar("Result")


class Lesson(NamedTuple):
    """The input and output [B, T, D] of the teacher's mixer in the layer of one of the student's."""

    part: Part
    inputs: Tensor
    target: Tensor
    span: Span
    real: Tensor


class Pair(nn.Module):
    """The models are left frozen, but for the parts that some stage trains.

    Under FSDP2 this is the root. It holds the embeddings, norms and heads, so whatever runs the models does so through
    `pair(work)`, which gathers them. They stay gathered until `release`.
    """

    def __init__(
        self,
        student: RegraftForCausalLM,
        teacher: RegraftForCausalLM | None,
        roles: Roles,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.dtype, self.ranks = student, teacher, dtype, ranks
        self.roles, trained = roles, roles.trained
        self.vocabulary = min(model.architecture.vocab_size for model in (student, teacher or student))
        self._parts = list(parts_of(student.architecture))
        self.eval().requires_grad_(False)
        for part in trained:
            student.get_submodule(part.name).requires_grad_(True)
        if ranks.data is not None:
            shard(self, ranks.data, reshard=False)
            self._gather()  # FSDP2 notes the dtype of trained weights once, at the first call
            self.release()
        self.weights = [weight for part in self._parts if part in trained for weight in self._weights_of(part)]

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    def release(self) -> None:
        """Must come before the weights are read or changed."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.ranks.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def unfreeze(self, parts: Collection[Part]) -> list[Weight]:
        """Train these parts and no others."""
        for weight in self.weights:
            weight.parameter.requires_grad_(weight.part in parts)
        return [weight for weight in self.weights if weight.part in parts]

    def is_teacher_like(self, placement: str) -> bool:
        """Whether a placement has the teacher's kind of mixer in every layer."""
        architecture = self.student.architecture
        chosen = zip(architecture.mixers, architecture.placement(placement), strict=True)
        theirs = [] if self.teacher is None else self.teacher.architecture.mixers
        return [mixer.choices[name].model_dump() for mixer, name in chosen] == [m.main.model_dump() for m in theirs]

    def mixer(self, part: Part) -> Mixer:
        return cast(Mixer, self.student.get_submodule(part.name))

    @contextmanager
    def whole_mixer(self, part: Part) -> Iterator[Mixer]:
        """A trained mixer with all its weights on every rank. Changes to them are kept."""
        spec = cast(MixerSpec, part.spec)
        with torch.device("meta"):
            mixer = spec.build(self.student.architecture.hidden_size)
        weights = {weight.name.removeprefix(f"{part.name}."): weight for weight in self.weights if weight.part == part}
        mixer.load_state_dict({key: weight.whole(weight.parameter) for key, weight in weights.items()}, assign=True)
        with torch.no_grad():
            yield mixer
            for key, weight in weights.items():
                weight.parameter.copy_(weight.laid_out(mixer.get_parameter(key)))

    @contextmanager
    def generating(self, model: RegraftForCausalLM) -> Iterator[None]:
        """Undo FSDP2's sharding of one model for a while: to gather it for every token would be too slow."""
        units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._gather()
        for unit in units:
            unit.set_reshard_after_forward(False)
            unit.unshard()
        with self.autocast():
            yield
        for unit in units:
            unit.set_reshard_after_forward(True)
            unit.reshard()
        self.release()

    def lessons(self, batch: Batch, parts: Sequence[Part]) -> Iterator[Lesson]:
        """One for each of the mixers in `parts`, from a pass of the teacher that goes no deeper than they need."""
        assert self.teacher is not None
        self._gather()
        span, last = _span(batch), max(cast(int, part.layer) for part in parts)
        hidden = self.teacher.model.embed_tokens(batch.input_ids)
        for layer, block in enumerate(self.teacher.blocks[: last + 1]):
            with self.autocast():
                inputs = block.input_layernorm(hidden)
                output = block.mixer(inputs, span)
                if layer < last:
                    hidden = block.finish(hidden, output)
            yield from (Lesson(part, inputs, output, span, batch.real) for part in parts if part.layer == layer)

    def attempt(self, lesson: Lesson) -> Tensor:
        """[2]: the squared error of the student's mixer, and its target's energy, over the real tokens."""
        with self.autocast():
            output = self.mixer(lesson.part)(lesson.inputs, lesson.span)
        output, target = (each.float() * lesson.real[..., None] for each in (output, lesson.target))
        return torch.stack([(output - target).square().sum(), target.square().sum()])

    def hidden_states(
        self, batch: Batch, teach: bool, match_activations: bool = False, recompute: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The student's last hidden state, and the teacher's if `teach`, both [B, T, D] after the final norm.

        Third, if `match_activations`, the distance between their mixers' outputs [B, T], as a mean over the layers.
        """
        span, start, targets = _span(batch), 0, dict[int, Tensor]()
        hidden, taught = self.student.model.embed_tokens(batch.input_ids), None
        distance = hidden.new_zeros(batch.input_ids.shape, dtype=torch.float32)
        with self.autocast():
            if teach:
                assert self.teacher is not None
                start, taught = self._common_depth(), self.teacher.model.embed_tokens(batch.input_ids)
                for layer, block in enumerate(self.teacher.blocks):
                    taught, mixed = _run_block(block, taught, span)
                    if layer < start:
                        hidden = taught
                    elif match_activations:
                        targets[layer] = mixed
                taught = self.teacher.model.norm(taught)
            blocks = self.student.blocks
            for layer, block in enumerate(blocks[start:], start):
                if recompute:
                    hidden, mixed = checkpoint(_run_block, block, hidden, span, use_reentrant=False)
                else:
                    hidden, mixed = _run_block(block, hidden, span)
                if match_activations:
                    distance = distance + (mixed.float() - targets.pop(layer)).norm(dim=-1) / len(blocks)
            return self.student.model.norm(hidden), taught, distance

    def _gather(self) -> None:
        self(lambda: None)

    def _common_depth(self) -> int:
        """How many leading layers give the same output in both models, under the present placement."""
        if "model.embed_tokens" not in self.roles.shared:
            return 0
        placement = self.student.model.placement
        for part in self._parts:
            runs = part.layer is not None and part.choice in (None, placement[part.layer])
            if runs and part.name not in self.roles.shared:
                return cast(int, part.layer)
        return len(placement)

    def _weights_of(self, part: Part) -> list[Weight]:
        splits = partition(part, self.student.architecture.hidden_size)
        return [
            Weight(f"{part.name}.{key}", part, parameter, splits.get(key), self.ranks)
            for key, parameter in self.student.get_submodule(part.name).named_parameters()
        ]


def _span(batch: Batch) -> Span:
    # Trailing pads continue the last document. Nothing looks ahead, so they need no mask.
    columns = torch.arange(batch.real.shape[1], device=batch.real.device)
    return Span.packed(torch.where(batch.real, batch.position_ids, columns))


def _run_block(block: Block, hidden: Tensor, span: Span) -> tuple[Tensor, Tensor]:
    """The block's output, and its mixer's."""
    mixed = block.mixer(block.input_layernorm(hidden), span)
    return block.finish(hidden, mixed), mixed
