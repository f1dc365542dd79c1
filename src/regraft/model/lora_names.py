"""Where each tensor of a teacher's LoRA adapter belongs in a hybrid.

LoRA adds B A to a weight, with B [out, rank] and A [rank, in]. A module that holds some of the weight's rows, as a
group of KV heads does of Q, K and V, takes those rows of B and all of A. One that holds some of its columns, as a group
does of O, takes those columns of A and all of B. The groups' outputs add up, so the sum is the teacher's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import HeadGroup, PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.plan.ranges import format_ranges
from regraft.surgery.families import FAMILIES
from regraft.surgery.families.family import our_name

_LAYOUTS = [layout for family in FAMILIES.values() for layout in family.layouts]
_PROJECTION = re.compile(r"(.*\.mixer)\.(q|k|v|o|qkv)_proj")


@dataclass(frozen=True)
class Home:
    """A module of ours that holds all or part of one of the teacher's."""

    module: str
    shape: tuple[int, int]
    """[out, in] of the teacher's module."""
    rows: Tensor | None = None
    columns: Tensor | None = None
    takes_bias: bool = True
    """Of the modules whose outputs add up, only one does."""

    def share(self, role: str, tensor: Tensor) -> Tensor:
        """Return this module's part of the teacher's tensor whose name ends in `role`, such as `lora_A.weight`."""
        is_a = role.startswith(("lora_A", "lora_embedding_A"))
        axis, size, kept = (-1, self.shape[1], self.columns) if is_a else (0, self.shape[0], self.rows)
        if tensor.shape[axis] != size:
            raise UserError(f"its {role} for {self.module} is {list(tensor.shape)}, so it is another model's adapter")
        if role.startswith("lora_magnitude") and self.columns is not None:
            raise UserError("DoRA takes its norms of o_proj across heads, which this hybrid has in separate groups")
        if role.endswith(".bias") and not self.takes_bias:
            return torch.zeros_like(tensor)
        return tensor if kept is None else tensor.index_select(axis, kept.to(tensor.device))


def homes_of(model: nn.Module, theirs: str) -> tuple[list[Home], list[str]]:
    """Return the homes of the teacher's module `theirs`, and a description of each place that no longer has it."""
    for ours in dict.fromkeys(our_name(layout, f"{theirs}.") for layout in _LAYOUTS):
        name = (ours or "").removesuffix(".")
        match = _PROJECTION.fullmatch(name)
        mixer = find(model, match[1]) if match else None
        if match and mixer is not None:
            return _in_mixer(match[1], mixer.spec, match[2], model.architecture.hidden_size)  # type: ignore[arg-type,union-attr]
        if homes := list(_outside_mixers(model, name)):
            return homes, []
    if re.search(r"\b(vision_tower|multi_modal_projector)\b", theirs):
        return [], ["the vision encoder"]
    raise UserError(f"it adapts {theirs}, and this hybrid has no such module")


def find(model: nn.Module, name: str) -> nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _outside_mixers(model: nn.Module, name: str) -> Iterator[Home]:
    if name.endswith(".gate_up_proj"):  # fused, as in Phi-3
        for half, part in enumerate(("gate_proj", "up_proj")):
            for home in _outside_mixers(model, name.replace("gate_up_proj", part)):
                rows, columns = home.shape
                yield Home(home.module, (2 * rows, columns), rows=half * rows + torch.arange(rows))
        return
    module = find(model, name)
    module = getattr(module, "base_layer", module)
    if isinstance(module, nn.Linear):
        yield Home(name, (module.out_features, module.in_features))
    elif isinstance(module, nn.Embedding):
        yield Home(name, (module.embedding_dim, module.num_embeddings))


def _in_mixer(name: str, spec: MixerSpec, projection: str, hidden: int) -> tuple[list[Home], list[str]]:
    homes, lost, layer = [], [], name.split(".")[-2]
    for choice, mixer in spec.choices.items():
        prefix = f"{name}.mixers.{choice}." if isinstance(spec, StochasticSpec) else f"{name}."
        if isinstance(mixer, PerHeadSpec):
            groups = {prefix + mixer.group_prefix(index): group for index, group in enumerate(mixer.groups)}
        else:
            groups = {prefix: HeadGroup(tuple(range(getattr(mixer, "head_groups", 0))), mixer)}
        kv_heads, first = sum(len(group.kv_heads) for group in groups.values()), True
        for path, group in groups.items():
            if isinstance(group.mixer, AttentionSpec):
                homes += _in_group(path, group, kv_heads, projection, hidden, first)
                first = False
            else:
                heads = f"KV heads [{format_ranges(group.kv_heads)}] of " if len(groups) > 1 else ""
                lost.append(f"{heads}layer {layer} ({group.mixer.type})")
    return homes, lost


def _in_group(path: str, group: HeadGroup, kv_heads: int, projection: str, hidden: int, first: bool) -> list[Home]:
    spec = group.mixer
    assert isinstance(spec, AttentionSpec)
    queries = spec.heads // spec.head_groups * spec.head_size
    widths = [kv_heads * (queries if part in "qo" else spec.head_size) for part in projection]
    homes = []
    for part, channels in zip(projection, torch.arange(sum(widths)).split(widths), strict=True):
        module, own = f"{path}{part}_proj", channels.view(kv_heads, -1)[list(group.kv_heads)].flatten()
        kept = None if len(own) == sum(widths) else own
        if part == "o":
            homes.append(Home(module, (hidden, sum(widths)), columns=kept, takes_bias=first))
        else:
            homes.append(Home(module, (sum(widths), hidden), rows=kept))
    return homes
