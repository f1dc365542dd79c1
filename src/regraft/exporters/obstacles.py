"""What each target cannot hold. A rule yields one sentence for each obstacle, naming the layers that have it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from regraft.exporters.folding import FOLDED
from regraft.exporters.teacher_config import teacher_config
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.mamba2.spec import Mamba2Spec
from regraft.mixers.registry import BUILT_IN
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Block, Mlp
from regraft.surgery.fields import VERSION_1, Known, extended, unknown_settings

Spec = TypeVar("Spec", bound=MixerSpec)

GGUF_EXPANSION = 2  # Mamba-2's width ÷ the hidden size, which llama.cpp fixes

_SERVED = extended(
    FOLDED,
    LinearRotary="theta scale_factor",
    NoRotary="theta",
    AttentionSpec="sink_logit",
    Mamba2Spec="heads head_dim groups state_size convolution_layer norm_eps",
)


def running(architecture: Architecture, kind: type[Spec]) -> dict[int, Spec]:
    """The mixers of this kind that run, by layer. In a supernet those are the main ones."""
    return {index: mixer.main for index, mixer in enumerate(architecture.mixers) if isinstance(mixer.main, kind)}


def vllm(architecture: Architecture) -> Iterator[str]:
    if teacher_config(architecture):  # vLLM's own class serves it
        return
    carried = extended(
        _SERVED,
        AttentionSpec="cache kept_tokens half_life",
        CacheSpec="block sinks lifetimes heads",
        CacheHead="kept key_bits value_bits",
        PerHeadSpec="kv_heads",
    )
    yield from _unknown(architecture.placed(architecture.main_placement), carried, "the plugin")
    members = [
        (index, spec)
        for index, mixer in enumerate(architecture.mixers)
        for spec in mixer.main.members
        if isinstance(spec, AttentionSpec)
    ]
    yield from _at(
        sorted({index for index, spec in members if spec.kept_tokens}),
        "'kept_tokens' is no longer served (`regraft retrofit SOURCE OUT` makes the hybrid again, with a 'cache')",
    )
    yield from _llama_skeleton(architecture)
    yield from _foreign([mixer.main.members for mixer in architecture.mixers], "the plugin")
    attention = running(architecture, AttentionSpec)
    yield from _at(
        (index for index, spec in attention.items() if len({spec.bias(name) for name in "qkv"}) > 1),
        "only some of q, k and v have a bias",
    )


def vllm_in_stock_class(architecture: Architecture) -> Iterator[str]:
    """Only a layer that a stock class runs unchanged has been surveyed, and may read another's cache."""
    cached = {index for index, spec in running(architecture, AttentionSpec).items() if spec.cache}
    donors = {mixer.surveyed.donor for mixer in architecture.mixers if hasattr(mixer, "surveyed")}
    yield from _at(sorted(cached & donors), "the plugin cannot share a compressed cache with later layers")


def transformers(architecture: Architecture) -> Iterator[str]:
    yield from _stock_class(architecture)
    attention = running(architecture, AttentionSpec)
    windows = {index: spec for index, spec in attention.items() if spec.window_size}
    yield from _at((index for index, spec in windows.items() if spec.sink_tokens), "no stock class has sink tokens")
    if running(architecture, GdnSpec) or any(spec.qk_norm for spec in attention.values()):
        unrotated = (index for index, spec in attention.items() if not spec.rotated)
        yield from _at(unrotated, "no stock class has attention without RoPE beside GDN or q/k norms")
    logits = (index for index, spec in windows.items() if spec.sink_logit and spec.qk_norm)
    yield from _at(logits, "no stock class has sink logits beside q/k norms")
    if running(architecture, Mamba2Spec):
        yield from _granite_hybrid(architecture)
    elif running(architecture, GdnSpec):
        yield from _at(windows, "no stock class has both windows and GDN")
    else:
        yield from _unlike({index: spec.window_size for index, spec in windows.items()}, "window size")


def gguf(architecture: Architecture) -> Iterator[str]:
    yield from transformers(architecture)
    attention, gdn = running(architecture, AttentionSpec), running(architecture, GdnSpec)
    refused: dict[str, Callable[[AttentionSpec], object]] = {
        "attention without RoPE is not written to GGUF": lambda spec: not spec.rotated,
        "YaRN is not written to GGUF": lambda spec: spec.rotary.type == "yarn",
    }
    if gdn or any(spec.qk_norm for spec in attention.values()):  # which only the Qwen classes have
        refused |= {
            "llama.cpp has no windows beside q/k norms": lambda spec: spec.window_size and spec.qk_norm,
            "llama.cpp has no RoPE scaling beside GDN or q/k norms": lambda spec: (
                spec.rotary.type in ("llama3", "linear")
            ),
            "llama.cpp has no output bias beside GDN or q/k norms": lambda spec: spec.bias("o"),
        }
    for problem, has_it in refused.items():
        yield from _at((index for index, spec in attention.items() if has_it(spec)), problem)
    yield from _at(
        (index for index, spec in gdn.items() if spec.key_head_dim != spec.value_head_dim),
        "llama.cpp needs GDN's key and value heads to be of one size",
    )
    width = GGUF_EXPANSION * architecture.hidden_size
    yield from _at(
        (index for index, spec in running(architecture, Mamba2Spec).items() if not _fills(spec, width)),
        f"llama.cpp needs Mamba-2 to be {width:,} channels wide, and more groups like these cannot make that up",
    )
    if not attention:
        yield "llama.cpp needs attention in at least one layer"


def apriel2(architecture: Architecture) -> Iterator[str]:
    yield from _unknown(architecture, VERSION_1, "Apriel 2")
    yield from _foreign([mixer.choices.values() for mixer in architecture.mixers], "Apriel 2")
    epsilon = architecture.head.normalization.epsilon

    def attention(has_it: Callable[[AttentionSpec], object]) -> Callable[[Block], object]:
        return lambda block: any(isinstance(s, AttentionSpec) and has_it(s) for s in block.mixer.choices.values())

    lacking: dict[str, Callable[[Block], object]] = {
        "sink tokens": attention(lambda spec: spec.sink_tokens),
        "q/k norms": attention(lambda spec: spec.qk_norm),
        "RoPE scaling": attention(lambda spec: spec.rotary.type in ("llama3", "yarn")),
        "biases in a gated MLP": lambda block: isinstance(block.mlp, Mlp) and block.mlp.gated and _has_bias(block.mlp),
        "epsilon but the final norm's": lambda block: block.normalization.epsilon != epsilon,
    }
    stacks = {"": architecture.decoder}
    if vision := architecture.vision_encoder:
        stacks["vision "] = vision.encoder
        if not vision.adapter.add_linear_biases:
            yield "Apriel 2's vision adapter always has biases"
    for prefix, stack in stacks.items():
        for feature, has_it in lacking.items():
            found = (index for index, block in enumerate(stack.layers) if has_it(block))
            yield from (prefix + sentence for sentence in _at(found, f"Apriel 2 has no {feature}"))


def _unknown(architecture: Architecture, carried: Known, target: str) -> Iterator[str]:
    """Refuse every setting that the target does not list, so that a new one cannot be dropped in silence."""
    layers = defaultdict(list)
    for index, block in enumerate(architecture.decoder.layers):
        for setting in unknown_settings(block, carried):
            layers[setting].append(index)
    for setting in unknown_settings(architecture.model_copy(update={"decoder": None}), carried):
        yield f"{target} cannot carry '{setting}'"
    for setting, found in layers.items():
        yield from _at(found, f"{target} cannot carry '{setting}'")


def _foreign(layers: Sequence[Iterable[MixerSpec]], target: str) -> Iterator[str]:
    """Refuse mixers from other packages, which run only in our own model."""
    types = [{spec.type for spec in specs} for specs in layers]
    for name in sorted(set().union(*types) - BUILT_IN.keys()):
        yield from _at((index for index, here in enumerate(types) if name in here), f"{target} has no {name} layers")


def _llama_skeleton(architecture: Architecture) -> Iterator[str]:
    """Refuse what a Llama lacks outside its mixers, since every runtime builds on one."""
    if architecture.vision_encoder:
        yield "the vision encoder is not served (the surgery 'vision_encoder: null' removes it)"
    blocks = list(enumerate(architecture.decoder.layers))
    yield from _at((i for i, block in blocks if block.normalization.type != "rms_norm"), "norms must be RMS norms")
    dense = [(index, block.mlp) for index, block in blocks if isinstance(block.mlp, Mlp)]
    yield from _at(
        (i for i, mlp in dense if not mlp.gated or mlp.activation not in ("silu", "swish") or _has_bias(mlp)),
        "the MLP must be gated by SiLU and have no biases",
    )


def _stock_class(architecture: Architecture) -> Iterator[str]:
    """Refuse what no stock class has. That includes layers of unlike sizes, as a config states each size once."""
    yield from _unknown(architecture.placed(architecture.main_placement), _SERVED, "this export")
    yield from _llama_skeleton(architecture)
    blocks = list(enumerate(architecture.decoder.layers))
    for name in sorted({block.mixer.main.type for _, block in blocks} - {"attention", "gdn", "mamba2", "per_head"}):
        yield from _at((i for i, block in blocks if block.mixer.main.type == name), f"no stock class has {name} layers")
    epsilon = architecture.head.normalization.epsilon
    yield from _at(
        (index for index, block in blocks if block.normalization.epsilon != epsilon),
        "the norms' epsilon differs from the final norm's",
    )
    yield from _unlike({index: block.mlp.intermediate_size for index, block in blocks}, "MLP size")
    yield from _unlike(running(architecture, GdnSpec), "shape of GDN")
    yield from _unlike(running(architecture, Mamba2Spec), "shape of Mamba-2")
    attention = running(architecture, AttentionSpec).items()
    shapes = {index: (s.heads, s.head_groups, s.head_size, s.qk_norm) for index, s in attention}
    yield from _unlike(shapes, "shape of attention")
    yield from _unlike({index: spec.rotary for index, spec in attention if spec.rotated}, "RoPE")


def _granite_hybrid(architecture: Architecture) -> Iterator[str]:
    attention = running(architecture, AttentionSpec)
    others = {
        "GDN": running(architecture, GdnSpec),
        "windows": [index for index, spec in attention.items() if spec.window_size],
        "q/k norms": [index for index, spec in attention.items() if spec.qk_norm],
    }
    for feature, layers in others.items():
        yield from _at(layers, f"no stock class has both {feature} and Mamba-2")
    yield from _unlike({index: bool(spec.rotated) for index, spec in attention.items()}, "use of RoPE")
    yield from _at(
        (index for index, spec in attention.items() if spec.heads * spec.head_size != architecture.hidden_size),
        "beside Mamba-2, vLLM would misread attention whose heads do not add up to the hidden size",
    )


def _fills(spec: Mamba2Spec, width: int) -> bool:
    """Whether adding groups can make the layer exactly `width` channels wide."""
    return spec.width <= width and not width % spec.group_width


def _has_bias(mlp: Mlp) -> bool:
    return mlp.bias("layer_1") or mlp.bias("layer_2")


def _unlike(values: Mapping[int, Hashable], what: str) -> Iterator[str]:
    """Refuse the layers whose value is not the commonest one."""
    for usual, _ in Counter(values.values()).most_common(1):
        odd = (index for index, value in values.items() if value != usual)
        yield from _at(odd, f"the {what} differs from the other layers', and the config has room for one")


def _at(layers: Iterable[int], problem: str) -> Iterator[str]:
    """Yield the sentence that these layers have the problem, unless there are none."""
    if found := list(layers):
        noun = "layers" if len(found) > 1 else "layer"
        yield f"{noun} [{format_ranges(found)}]: {problem}"
