"""The config half of a surgery: what each layer becomes, and how each of its parts starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Generic, Literal, TypeVar, get_args

from regraft.errors import suggest
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec, require_plain
from regraft.mixers.registry import mixer_class
from regraft.mixers.spec import Host, MixerSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.plan.ranges import format_ranges, parse_disjoint_ranges
from regraft.schema import Invalid, KeyPath, Strict, merged, under, validated
from regraft.surgery.blocks import Block, BlockSequence, Depth, Mlp, Moe, Normalization, check_pattern
from regraft.surgery.heads import regrouped
from regraft.terminal import say_once

Init = Literal["transfer", "apriel2", "random"]
Config = TypeVar("Config", bound=Strict)


class BlockSurgery(Strict):
    mixer: dict[str, Any] | None = None
    mlp: dict[str, Any] | None = None
    normalization: dict[str, Any] | None = None


class PerHeadSurgery(Strict):
    type: Literal["per_head"] | None = None
    kv_heads: dict[str, Any] | None = None


class DecoderSurgery(Strict):
    type: Literal["fixed", "pattern"] | None = None
    num_blocks: Depth | None = None
    block: BlockSurgery | None = None
    pattern: list[str] | None = None
    blocks: dict[str, BlockSurgery | None] | None = None
    layers: dict[str, BlockSurgery] | None = None


@dataclass(frozen=True)
class Change(Generic[Config]):
    """What a part of a block becomes, how it starts, and where in the surgery that was asked for."""

    config: Config
    init: Init
    path: KeyPath
    groups: tuple["Change[MixerSpec]", ...] = ()
    """The change to each group, if this is a per-head mixer."""


@dataclass(frozen=True)
class BlockChange:
    mixer: MixerSpec
    choices: Mapping[str, Change[MixerSpec]]
    mlp: Change[Mlp | Moe]
    normalization: Change[Normalization]
    source: Block

    @property
    def block(self) -> Block:
        parts = {"mixer": self.mixer, "mlp": self.mlp.config, "normalization": self.normalization.config}
        return validated(Block, dict(self.source) | parts)


def change_decoder(
    source: BlockSequence, surgery: DecoderSurgery, hidden: int
) -> tuple[BlockSequence, list[BlockChange]]:
    """Return the new decoder, and the change to each of its layers. Key paths start at the surgery's `decoder`."""
    depth = surgery.num_blocks or source.num_blocks
    named = surgery.pattern is not None or surgery.blocks is not None
    if surgery.type == "fixed" and named:
        raise Invalid("this key needs 'type: pattern'.", "blocks" if surgery.pattern is None else "pattern")
    if surgery.block and (named or surgery.type == "pattern"):
        raise Invalid("a pattern names its blocks under 'blocks'.", "block")

    default = source.layers[0]
    if (surgery.type or ("pattern" if named else source.type)) == "fixed":
        if any(block != default for block in source.layers):
            say_once("'type: fixed' gives every layer the config of layer 0. To keep each layer's own, leave it out.")
        change = change_block(default, surgery.block, hidden, ("block",))
        decoder, layers = BlockSequence(num_blocks=depth, block=change.block), [change] * depth
    else:
        known, given = source.blocks or {}, surgery.blocks or {}
        pattern = source.pattern if surgery.pattern is None else surgery.pattern
        if not pattern:
            raise Invalid("this key is required, and names at least one block.", "pattern")
        check_pattern(pattern, {**known, **given})
        for name in given:
            if name not in pattern and name not in known:
                raise Invalid(
                    f"the pattern does not use this block. {suggest(name, dict.fromkeys(pattern))}", "blocks", name
                )
        if (given.keys() - known.keys()) & set(pattern) and len(known) > 1:
            say_once(
                "A block with a new name starts from the config of layer 0, though the source's layers differ. "
                "To keep each layer's own, use 'layers'."
            )
        changes = {
            name: change_block(known.get(name, default), given.get(name), hidden, ("blocks", name))
            if surgery.block is None
            else change_block(known[name], surgery.block, hidden, ("block",))
            for name in {**known, **given}
        }
        blocks = {name: change.block for name, change in changes.items()}
        decoder = BlockSequence(type="pattern", num_blocks=depth, pattern=pattern, blocks=blocks)
        layers = [changes[pattern[index % len(pattern)]] for index in range(depth)]
    if not surgery.layers:
        return decoder, layers
    layers = _change_numbered_layers(source.layers, layers, surgery.layers, hidden)
    return BlockSequence.of([change.block for change in layers]), layers


def _change_numbered_layers(
    source: list[Block], layers: list[BlockChange], surgeries: Mapping[str, BlockSurgery], hidden: int
) -> list[BlockChange]:
    """Apply `layers`. A part that is named there inherits from that layer of the source, not from its block."""
    layers = list(layers)
    with under("layers"):
        numbers = parse_disjoint_ranges(surgeries, len(layers))
    for key, surgery in surgeries.items():
        for index in numbers[key]:
            change = change_block(source[index % len(source)], surgery, hidden, ("layers", key))
            parts = [part for part, fields in surgery if fields is not None]
            if "mixer" in parts:
                parts.append("choices")
            layers[index] = replace(layers[index], **{part: getattr(change, part) for part in parts})
    return layers


def change_block(source: Block, surgery: BlockSurgery | None, hidden: int, path: KeyPath) -> BlockChange:
    surgery = surgery or BlockSurgery()
    mlp = _change_part(source.mlp, surgery.mlp or {}, (*path, "mlp"))
    normalization = _change_part(source.normalization, surgery.normalization or {}, (*path, "normalization"))
    host = Host(hidden, normalization.config.epsilon)
    mixer, choices = _change_mixer(source.mixer, surgery.mixer or {}, host, (*path, "mixer"))
    return BlockChange(mixer, choices, mlp, normalization, source)


def _change_part(source: Config, surgery: Mapping[str, Any], path: KeyPath) -> Change[Config]:
    with under(*path):
        init, fields = _split_init(surgery, "transfer", type(source))
        return Change(validated(type(source), merged(source.model_dump(), fields)), init, path)


def _change_mixer(
    source: MixerSpec, surgery: Mapping[str, Any], host: Host, path: KeyPath
) -> tuple[MixerSpec, dict[str, Change[MixerSpec]]]:
    if (surgery.get("type") or source.type) != "stochastic":
        change = _change_choice(source.main, surgery, "transfer", host, path)
        if change.config.type in {each.type for each in source.choices.values()} - {source.main.type}:
            say_once(
                f"The new {change.config.type} starts from the supernet's main mixer. "
                "To keep the one that it has trained, use `extract` instead."
            )
        return change.config, {change.config.type: change}

    with under(*path):
        init, fields = _split_init(surgery, "transfer", StochasticSpec)
        listed = fields.pop("mixers", None) or {}
        if not isinstance(listed, Mapping):
            raise Invalid("should hold a mixer under each name.", "mixers")
    # With its type given, the mixers that are listed replace the source's. Without, they are added to them.
    kept = isinstance(source, StochasticSpec) and not (listed and "type" in surgery)
    choices = {}
    unchanged: dict[str, Any] = {name: {} for name in source.choices if kept}
    for name, choice in (unchanged | dict(listed)).items():
        here = (*path, "mixers", name)
        if choice is None and name not in source.choices:
            raise Invalid("there is no such mixer to remove. To add one, give its type or {}.", *here)
        if choice is not None:
            choices[name] = _change_choice(source.choices.get(name, source.main), choice, init, host, here)

    inherited = source.model_dump(exclude={"mixers"}) if isinstance(source, StochasticSpec) else {}
    if source.main_name not in choices and not kept:
        inherited.pop("main_mixer_name", None)
    if weights := inherited.get("sampling_weights"):
        inherited["sampling_weights"] = {name: weight for name, weight in weights.items() if name in choices}
    if fields.get("sampling_weights"):
        inherited["sampling_strategy"] = "weighted"
    with under(*path):
        mixers = {name: change.config for name, change in choices.items()}
        return validated(StochasticSpec, merged(inherited, fields) | {"mixers": mixers}), choices


def _change_choice(source: MixerSpec, surgery: Any, init: Init, host: Host, path: KeyPath) -> Change[MixerSpec]:
    if not isinstance(surgery, Mapping):
        raise Invalid("should hold keys and values, such as 'type: gdn'.", *path)
    kind = surgery.get("type")
    if kind == "per_head" or (not kind and "kv_heads" in surgery and isinstance(source, AttentionSpec | PerHeadSpec)):
        return _change_heads(source, surgery, init, host, path)
    starts_anew = kind and (surgery.get("init") or init) == "random"
    if isinstance(source, PerHeadSpec) and not starts_anew:
        changes = {group.kv_heads: _change_plain(group.mixer, surgery, init, host, path) for group in source.groups}
        return _joined(changes, init, path)
    return _change_plain(source, surgery, init, host, path)


def _change_heads(
    source: MixerSpec, surgery: Mapping[str, Any], init: Init, host: Host, path: KeyPath
) -> Change[MixerSpec]:
    with under(*path):
        init, fields = _split_init(surgery, init, PerHeadSurgery)
        listed = validated(PerHeadSurgery, fields).kv_heads or {}
        for key, own in listed.items():
            with under("kv_heads", key):
                _check_group(own)
        groups = list(regrouped(source, listed))
    changes = {
        group.kv_heads: Change(group.mixer, init, path)
        if key is None
        else _change_plain(group.mixer, listed[key], init, host, (*path, "kv_heads", key))
        for key, group in groups
    }
    return _joined(changes, init, path)


def _check_group(surgery: Any) -> None:
    if not isinstance(surgery, Mapping):
        # YAML reads {0,2: {…}} as two keys, the first of them empty.
        hint = ' Within braces, quote a key that has a comma: "0, 2".' if surgery is None else ""
        raise Invalid(f"should hold keys and values, such as 'type: gdn', or {{}} for no change.{hint}")
    require_plain(surgery.get("type") or ("per_head" if "kv_heads" in surgery else None))


def _joined(changes: Mapping[tuple[int, ...], Change[MixerSpec]], init: Init, path: KeyPath) -> Change[MixerSpec]:
    """Join the changes to groups of KV heads into the change to their layer. A single group becomes a plain layer."""
    groups = tuple(changes[heads] for heads in sorted(changes))
    if len(groups) == 1:
        return groups[0]
    mixers = {format_ranges(heads): change.config for heads, change in changes.items()}
    return Change(PerHeadSpec(kv_heads=mixers), init, path, groups)


def _change_plain(
    source: MixerSpec, surgery: Mapping[str, Any], init: Init, host: Host, path: KeyPath
) -> Change[MixerSpec]:
    with under(*path):
        kind = surgery.get("type") or source.type
        cls = mixer_class(kind)
        init, given = _split_init(surgery, init, cls)
        given.pop("type", None)
        if cls is StochasticSpec:
            raise Invalid("a stochastic mixer cannot hold another. List all the mixers side by side.", "type")
        fields = cls.respelled(given)
        if type(source) is cls:
            fields = source.changed(fields)
        elif isinstance(source, AttentionSpec):
            fields = cls.derived(merged({}, fields), source, host._replace(apriel2=init == "apriel2"))
        elif init != "random":
            raise no_transfer(source.type, kind, "type")
        try:
            spec = validated(cls, cls.resolved(merged({}, fields), host.hidden))
        except Invalid as fault:
            spelled = [(old,) for old, new in cls.spellings.items() if old in given and new == fault.path]
            raise Invalid(fault.problem, *(spelled[0] if spelled else fault.path)) from None
        if kind == "sliding_window" and not getattr(spec, "window_size", None):
            raise Invalid("this key is required for a sliding window.", "window_size")
        return Change(spec, init, path)


def no_transfer(source: str, target: str, *path: str) -> Invalid:
    return Invalid(f"{target} cannot start from the weights of {source}. Add 'init: random'.", *path)


def _split_init(surgery: Mapping[str, Any], default: Init, cls: type[Strict]) -> tuple[Init, dict[str, Any]]:
    fields = dict(surgery)
    init = fields.pop("init", None) or default
    # The config that the other keys go to does not know `init`, and so could not suggest it.
    for key in get_close_matches("init", fields.keys() - cls.model_fields.keys(), n=1, cutoff=0.74):
        raise Invalid("unknown key. Did you mean 'init'?", key)
    if init not in get_args(Init):
        raise Invalid(f"unknown value '{init}'. {suggest(str(init), get_args(Init))}", "init")
    return init, fields
