"""Loads a student and a teacher onto the ranks, and writes the student back. No rank ever holds a whole model."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from regraft.errors import UserError
from regraft.mixers.spec import MixerSpec
from regraft.model import RegraftForCausalLM, blocks
from regraft.model.loading import dtype_of, empty_model, read_tensor
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Mlp
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import is_first_rank
from regraft.training.pair import Pair
from regraft.training.parts import Part, Roles, parts_of
from regraft.training.ranks import Ranks, from_first_rank, on_first_rank, size
from regraft.training.sharding import cut_share, partition, shard, sum_shares


def check_split(architecture: Architecture, ranks: int) -> None:
    """Refuse a number of tensor-parallel ranks that some layer cannot be divided among."""
    for layer, block in enumerate(architecture.decoder.layers):
        try:
            block.mixer.split(ranks)
            if block.mlp.intermediate_size % ranks:
                raise UserError(f"an MLP of {block.mlp.intermediate_size} cannot be split among {ranks} ranks.")
        except UserError as error:
            raise UserError(f"Layer {layer}: {error} Choose a tensor_parallel that divides it, such as 1.") from None


def load_pair(student: Blueprint, teacher: Blueprint | None, roles: Roles, dtype: torch.dtype, ranks: Ranks) -> Pair:
    """Trained weights are fp32 and frozen ones `dtype`. Those that the models share are held once."""
    teaching, borrowed = None, {}
    if teacher is not None:
        teaching = _load(teacher, (), {}, dtype, ranks, main_only=True)
        borrowed = {ours: teaching.get_submodule(theirs) for ours, theirs in roles.shared.items()}
    learning = _load(student, roles.trained, borrowed, dtype, ranks, main_only=False)
    return Pair(learning, teaching, roles, dtype, ranks)


def hand_over(pair: Pair, student: Blueprint, write: Callable[[Callable[[str], Tensor]], None]) -> None:
    """Run `write(read)` on the first rank. The others give their shares of each tensor as it is read.

    Frozen weights are read from the source, so they keep their exact bytes.
    """
    trained = {weight.name: weight for weight in pair.weights}

    def gather(name: str) -> Tensor:
        return trained[name].whole(trained[name].parameter)

    def lead() -> None:
        try:
            write(lambda name: gather(from_first_rank(name)) if name in trained else read_tensor(student, name))
        finally:
            from_first_rank("")

    while not is_first_rank() and (name := from_first_rank("")):
        gather(name)
    on_first_rank(lead)


def _load(
    blueprint: Blueprint,
    trained: Collection[Part],
    borrowed: Mapping[str, nn.Module],
    dtype: torch.dtype,
    ranks: Ranks,
    main_only: bool,
) -> RegraftForCausalLM:
    model = empty_model(blueprint)
    model.model.vision_encoder = None  # training reads text alone
    for part in parts_of(blueprint.architecture):
        if part.name in borrowed:
            module = borrowed[part.name]
        elif main_only and not part.main:
            module = nn.Identity()
        else:
            module = _load_part(blueprint, model, part, torch.float32 if part in trained else dtype, ranks)
            if ranks.data is not None and part.group in ("mixers", "mlps"):
                # An MLP is all matrices, which autocast would round anyway. A mixer's decays must stay fp32.
                shard(module, ranks.data, gather_as=dtype if part.group == "mlps" else None)
        model.set_submodule(part.name, module)
    if blueprint.architecture.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def _load_part(
    blueprint: Blueprint, model: RegraftForCausalLM, part: Part, dtype: torch.dtype, ranks: Ranks
) -> nn.Module:
    """This rank's share of a part under tensor parallelism."""
    module, hidden_size = model.get_submodule(part.name), blueprint.architecture.hidden_size
    if ranks.tensor is not None:
        with torch.device("meta"):
            if isinstance(part.spec, MixerSpec):
                module = part.spec.split(size(ranks.tensor)).build(hidden_size)
                sum_shares(module, module.output, ranks.tensor)
            elif isinstance(part.spec, Mlp):
                share = {"intermediate_size": part.spec.intermediate_size // size(ranks.tensor)}
                module = blocks.Mlp(part.spec.model_copy(update=share), hidden_size)
                sum_shares(module, module.down_proj, ranks.tensor)
    splits = partition(part, hidden_size)
    weights = {
        key: cut_share(read_tensor(blueprint, f"{part.name}.{key}"), splits.get(key), ranks.tensor)
        for key, _ in module.named_parameters()
    }
    module.load_state_dict(
        {key: weight.to(ranks.device, dtype_of(key, dtype)) for key, weight in weights.items()}, assign=True
    )
    return module
