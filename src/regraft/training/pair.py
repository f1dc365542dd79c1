"""A student and its teacher, which run side by side and do the work that they have in common once."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from regraft.data.batches import Batch
from regraft.execution.activations import Activations
from regraft.execution.ranks import Ranks
from regraft.execution.weights import Loader, empty_model
from regraft.model import RegraftForCausalLM
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part, parts_of, same_parts
from regraft.training.sharding import fsdp, load_part, trained_parameters, unfreeze

Result = TypeVar("Result")


class Pair(nn.Module):
    """The parts that are `trained` are the student's own, in float32. The rest is frozen, and held once for both.

    Ranks that train together shard both models. This is then FSDP2's root, with the embeddings, norms and heads, so
    whatever runs the models does so through `pair(work)`, which gathers them. They stay gathered until `release`.
    """

    def __init__(
        self, loader: Loader, student: Blueprint, teacher: Blueprint | None, trained: Collection[Part] = ()
    ) -> None:
        super().__init__()
        ranks, self.loader, self._parts = loader.ranks, loader, list(parts_of(student.architecture))
        self._sharded = bool(trained) and ranks.everyone is not None
        self.ranks = ranks if self._sharded else Ranks(ranks.device, data=ranks.everyone, everyone=ranks.everyone)
        if self._sharded:
            loader.release()
        same = {} if teacher is None else same_parts(student, teacher)
        self._shared = {ours: theirs for ours, theirs in same.items() if ours not in {part.name for part in trained}}
        self.teacher, borrowed = None, {}
        if teacher is not None:
            self.teacher = self._load(teacher, (), {}, main_only=True)
            borrowed = {ours: self.teacher.get_submodule(theirs) for ours, theirs in self._shared.items()}
        self.student = self._load(student, trained, borrowed, main_only=False)
        self.vocabulary = min(model.architecture.vocab_size for model in (student, teacher or student))
        if self._sharded and ranks.data is not None:
            fsdp(self, ranks.data, reshard=False)
        hidden_size, module = student.architecture.hidden_size, self.student.get_submodule
        self.trained = {part: trained_parameters(module(part.name), part, hidden_size, ranks) for part in trained}

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    def release(self) -> None:
        """Shard the root's weights again. Call this before reading or changing any weight."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def is_teacher_like(self, placement: str) -> bool:
        """Whether a placement has the teacher's kind of mixer in every layer."""
        architecture = self.student.architecture
        chosen = zip(architecture.mixers, architecture.placement(placement), strict=True)
        theirs = [] if self.teacher is None else self.teacher.architecture.mixers
        return [mixer.choices[name].model_dump() for mixer, name in chosen] == [m.main.model_dump() for m in theirs]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Undo FSDP2's sharding of the student for a while: to gather it for every token would be too slow."""
        units = [module for module in self.student.modules() if isinstance(module, FSDPModule)]
        self(lambda: None)
        for unit in units:
            unit.set_reshard_after_forward(False)
            unit.unshard()
        with self.loader.autocast():
            yield
        for unit in units:
            unit.set_reshard_after_forward(True)
            unit.reshard()
        self.release()

    def head_inputs(
        self, batch: Batch, mesh: DeviceMesh | None, with_teacher: bool, match_activations: bool, recompute: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Run both models up to their heads, on this rank's columns if a `mesh` shares them.

        Return the student's hidden states [B, T, D], the teacher's, and the distance [B, T] between their mixers'
        outputs, as a mean over the layers. The distance is zero unless `match_activations` is set.
        """
        inputs, reference, targets = ([batch.input_ids], [batch.span()], mesh), None, dict[int, Tensor]()
        with self.loader.autocast():
            ours = None
            if with_teacher and self.teacher is not None:
                theirs = Activations.embedded(self.teacher, *inputs)
                if depth := self._common_depth():
                    ours = theirs.through(self.teacher.blocks[:depth]).fork()
                for layer, (call,) in theirs.walk(self.teacher.blocks):
                    if match_activations:
                        targets[layer] = call.output
                reference = self.teacher.model.head_input(theirs.hidden[0])
            ours, blocks = ours or Activations.embedded(self.student, *inputs), self.student.blocks
            distance = torch.zeros_like(ours.hidden[0][..., 0], dtype=torch.float32)
            for layer, (call,) in ours.walk(blocks, recompute):
                if match_activations:
                    distance = distance + (call.output.float() - targets.pop(layer)).norm(dim=-1) / len(blocks)
            return self.student.model.head_input(ours.hidden[0]), reference, distance

    def _common_depth(self) -> int:
        """How many leading layers give the same output in both models, under the present placement."""
        if "model.embed_tokens" not in self._shared:
            return 0
        placement = self.student.model.placement
        for part in self._parts:
            runs = part.layer is not None and part.choice in (None, placement[part.layer])
            if runs and part.name not in self._shared:
                return cast(int, part.layer)
        return len(placement)

    def _load(
        self, blueprint: Blueprint, trained: Collection[Part], borrowed: Mapping[str, nn.Module], main_only: bool
    ) -> RegraftForCausalLM:
        loader, model = self.loader, empty_model(blueprint)
        model.model.vision_encoder = None  # training reads text alone
        for part in parts_of(blueprint.architecture):
            module = model.get_submodule(part.name)
            if part.name in borrowed:
                module = borrowed[part.name]
            elif main_only and not part.main:
                module = nn.Identity()
            elif self._sharded or part in trained:
                dtype = torch.float32 if part in trained else loader.dtype
                module = load_part(module, blueprint, part, dtype, self.ranks)
                if part in trained:
                    unfreeze(module, next(each for each in trained if each == part))
                if self.ranks.data is not None and part.group in ("mixers", "mlps"):
                    # An MLP is all matrices, which autocast would round anyway. A mixer's decays must stay fp32.
                    fsdp(module, self.ranks.data, gather_as=loader.dtype if part.group == "mlps" else None)
            else:
                loader.fill(module, blueprint, part.name)
            model.set_submodule(part.name, module)
        if blueprint.architecture.tie_word_embeddings:
            if self._sharded or any(part.group == "embeddings" for part in trained):
                model.lm_head.weight = model.model.embed_tokens.weight
            else:
                loader.fill(model.lm_head, blueprint, "lm_head")
        return model
