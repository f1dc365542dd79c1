"""A LoRA adapter's tensors, merged into a plan so that it computes what peft does with the adapter attached."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from regraft.checkpoint.adapter import LoraConfig, ambiguous_adapter, named_base
from regraft.checkpoint.location import Location
from regraft.checkpoint.reader import Stored, stored_tensors
from regraft.errors import UserError
from regraft.plan.lora import Merged
from regraft.plan.ranges import format_ranges
from regraft.plan.weight import RAW_DTYPES, Shape, Weight, cast, concat, decode, encode, take
from regraft.surgery.architecture import EMBEDDING, HEAD
from regraft.surgery.families.family import Family, listed, name_map, our_name, unwrapped
from regraft.terminal import say_once

# How a tensor's name ends, and its role in the module that the rest names. The first that fits counts.
_ROLES = {
    r"lora_A\.weight|lora_embedding_A": "A",
    r"lora_B\.weight|lora_embedding_B": "B",
    r"lora_B\.bias": "B's bias",
    r"lora_magnitude_vector(\.weight)?": "magnitude",
    r"token_adapter\.trainable_tokens_delta": "tokens",
    r"(modules_to_save|original_module)\.(weight|bias)": "spare",  # peft does not load these
    r"(token_adapter\.)?(base_layer\.)?weight": "weight",
    r"(base_layer\.)?bias": "bias",
}
_NO_TEXT_LOGITS = re.compile(r"\b(v_head|value_head|score|vision_tower|multi_modal_projector)\b")
# How many adapted weights are compared with the base's, to tell whether they include the adapter.
_COMPARED = 4


def merge_adapter(
    base: Mapping[str, Weight], tied: bool, config: LoraConfig, stored: Mapping[str, Stored], family: Family
) -> dict[str, Weight]:
    """Return the plan with the adapter merged in. It has a head, even if that is still tied.

    `base` has our tensor names, but the family has not yet rearranged it.
    """
    names, plan, left_out = name_map(family, stored), dict(base), []
    if tied:
        plan[HEAD] = plan[EMBEDDING]
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        theirs, role = _module_and_role(name)
        ours = our_name(names, f"{theirs}.weight")
        if role and ours in plan and tensor.dtype in RAW_DTYPES:
            modules[ours][role] = tensor
        elif _NO_TEXT_LOGITS.search(name) and ours not in plan:
            left_out.append(name)
        else:
            raise _refusal(tensor, "is not a floating-point LoRA tensor for any module of its base")
    if not modules:
        raise UserError("the adapter has no tensors for its base. Save it again, or move it out of the folder.")
    if left_out:
        say_once(f"Left out the adapter's {listed(left_out)}, which the language model does not use.")

    tables = [name for name in (EMBEDDING, HEAD) if tied and name in modules]
    for name in tables:
        # Under modules_to_save a table is a copy. Any other is loaded into the tensor that both modules share.
        table = modules[name].get("weight")
        if table and not _is_copy(table, config):
            plan[EMBEDDING] = plan[HEAD] = cast(modules[name].pop("weight"), base[EMBEDDING].dtype)
    if EMBEDDING in tables and (tokens := modules[EMBEDDING].get("tokens")):
        given = config.trainable_token_indices
        if not (isinstance(given, dict) and "lm_head" in given):  # a tied head follows, unless it has its own
            modules[HEAD]["tokens"] = tokens
    for name, parts in modules.items():
        _merge_module(plan, name, parts, config)
    if HEAD in plan and (rows := plan[HEAD].shape[0]) != plan[EMBEDDING].shape[0]:
        raise UserError(
            f"the adapter leaves {plan[EMBEDDING].shape[0]:,} rows in the embedding and {rows:,} in the head. "
            "After resizing the vocabulary, both tables must be saved with it."
        )
    return plan


def includes_adapter(location: Location, config: LoraConfig, merged: Mapping[str, Weight]) -> bool:
    """Whether the weights that lie beside an adapter already include it. `merged` is what `merge_adapter` made of them.

    A few of their rows are compared with the base that the adapter names. The difference should be either nothing or
    the adapter's update. If it is neither, or that base is not at hand, the user is asked.
    """
    try:
        original = stored_tensors(named_base(location, config))
    except UserError:
        raise ambiguous_adapter(location) from None
    adapted = [each for each in merged.values() if isinstance(each, Merged)]
    differences, updates = [], []
    for weight in adapted[:: max(len(adapted) // _COMPARED, 1)]:
        own = weight.whole
        theirs = original.get(own.name) if isinstance(own, Stored) else None
        if theirs and theirs.shape == own.shape and theirs.dtype in RAW_DTYPES:
            before = theirs.first_rows()
            # The base may have been cast before the merge, so it is rounded to the dtype of these weights.
            rounded = decode(encode(before, own.dtype), own.dtype).astype(np.float64)
            stored = own.rows(0, len(before)).astype(np.float64)
            differences.append((stored - rounded).ravel())
            updates.append((weight.applied_to(before) - before).ravel())
    if differences:
        difference, update = np.concatenate(differences), np.concatenate(updates)
        if not difference.any():
            return False
        if np.linalg.norm(difference - update) < 0.5 * np.linalg.norm(update):
            return True
    raise ambiguous_adapter(location)


def _merge_module(plan: dict[str, Weight], name: str, parts: Mapping[str, Stored], config: LoraConfig) -> None:
    bias = f"{name.removesuffix('weight')}bias"
    offset = parts.get("bias") or parts.get("B's bias")
    if offset and bias not in plan:
        raise _refusal(offset, "is a bias for a layer that has none")
    for role, target in (("weight", name), ("bias", bias)):
        if role in parts:
            plan[target] = cast(parts[role], plan[target].dtype)
    whole = plan[name]
    if "tokens" in parts:
        plan[name] = _with_tokens(whole, parts["tokens"], config)
    if lora := [parts[role] for role in ("A", "B", "B's bias", "magnitude") if role in parts]:
        if not {"A", "B"} <= parts.keys() or len(whole.shape) != 2:
            raise _refusal(lora[0], "is not one of a pair of LoRA factors for a matrix")
        module, transposed = _module_and_role(lora[0].name)[0], name == EMBEDDING
        outputs, inputs = whole.shape[::-1] if transposed else whole.shape
        rank, scale = config.rank(module), config.scale(module)
        shapes = {"A": (rank, inputs), "B": (outputs, rank), "B's bias": (outputs,), "magnitude": (outputs,)}
        for role in filter(parts.__contains__, shapes):
            _check_shape(parts[role], shapes[role])
        factors = parts["B"], parts["A"], parts.get("magnitude")
        plan[name] = Merged(whole.shape, whole.dtype, whole, scale, *factors, transposed)
        if "B's bias" in parts:
            plan[bias] = Merged(plan[bias].shape, plan[bias].dtype, plan[bias], scale, parts["B's bias"])


def _with_tokens(table: Weight, rows: Stored, config: LoraConfig) -> Weight:
    """Replace the table's rows for the trainable tokens. Despite its name, peft's delta is the whole row."""
    tokens, length = config.trainable_token_indices or [], table.shape[0]
    if isinstance(tokens, dict):
        module = _module_and_role(rows.name)[0]
        tokens = next((indices for key, indices in tokens.items() if module.endswith(key)), [])
    _check_shape(rows, (len(tokens), *table.shape[1:]))
    if not (tokens and min(tokens) >= 0 and max(tokens) < length):
        raise _refusal(rows, f"trains tokens outside the {length:,} rows of its base, and the grown table is not saved")
    order = np.arange(length)
    order[tokens] = length + np.arange(len(tokens))
    return replace(take(concat(table, rows), order, 1), note=f"[tokens {format_ranges(tokens)}]")  # type: ignore[call-arg]


def _module_and_role(name: str) -> tuple[str, str | None]:
    for ending, role in _ROLES.items():
        if match := re.fullmatch(rf"(.*?)\.({ending})", unwrapped(name)):
            return match[1], role
    return name, None


def _is_copy(table: Stored, config: LoraConfig) -> bool:
    return _module_and_role(table.name)[0].endswith(tuple(config.modules_to_save or ()))


def _check_shape(tensor: Stored, shape: Shape) -> None:
    if tensor.shape != shape:
        raise _refusal(tensor, f"has shape {list(tensor.shape)}, but its config and its base call for {list(shape)}")


def _refusal(tensor: Stored, problem: str) -> UserError:
    return UserError(f"cannot merge the adapter {tensor.shard.location}: {tensor.name} {problem}.")
