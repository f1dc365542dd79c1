"""Constant factors that move from one tensor to another and leave the logits as they were."""

import math
from dataclasses import dataclass

import numpy as np

from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.initialiser import filled
from regraft.plan.weight import Weight, encode, scaled
from regraft.surgery.architecture import EMBEDDING, Architecture
from regraft.surgery.fields import VERSION_1, extended

Weights = dict[str, Weight]

FOLDED = extended(
    VERSION_1,
    Embeddings="multiplier",
    Head="logits_divisor",
    Block="residual_multiplier",
    AttentionSpec="softmax_scale",
)
"""The settings that a target carries if it applies `folded_factors`."""

INPUT_NORM = "input_layernorm.weight"
_QKV = tuple(f"self_attn.{name}_proj.weight" for name in "qkv")

# The sizes that `cancel_qk_norms` aims for.
_QK_OVER_ROOT_EPSILON = 2.0**-7  # of a query or key channel; its norm then varies by about 3e-5
_BIAS_HEADROOM = 16  # Qwen2 has a few huge biases, whose rows of weights would otherwise be shrunk to nothing
_LARGEST_MULTIPLIER = 2.0**15  # of a q/k norm, which float16 must hold
_CENTRED_INPUT = 2.0**-8  # the least 1 + w for which bfloat16 holds w
_GGUF_INPUT = 2.0**-12  # leaves the float16 scales of quantised activations about as much room as those of weights


def folded_factors(architecture: Architecture) -> dict[str, float]:
    """The factor for each tensor, by name, that lets a runtime leave out the model's constant multipliers."""
    embedding = architecture.embeddings.multiplier or 1.0
    # A tied head grows with the embedding, and the final norm takes that back.
    head = (architecture.head.logits_divisor or 1.0) * (embedding if architecture.tie_word_embeddings else 1.0)
    modules = {EMBEDDING.removesuffix(".weight"): embedding, "model.norm": 1 / head}
    for layer, block in enumerate(architecture.decoder.layers):
        home, residual = f"model.decoder.blocks.{layer}.", block.residual_multiplier or 1.0
        modules[f"{home}mlp.down_proj"] = residual
        for name, spec in block.mixer.choices.items():
            mixer = f"{home}mixer.{block.mixer.prefix(name)}"
            modules |= dict.fromkeys((f"{mixer}o_proj", f"{mixer}out_proj"), residual)
            if isinstance(spec, AttentionSpec):
                modules[mixer + ("q_norm" if spec.qk_norm else "q_proj")] = spec.query_gain
    factors = {name: modules.get(name.rpartition(".")[0], 1.0) for name in architecture.shapes()}
    return {name: factor for name, factor in factors.items() if factor != 1}


def scale(weights: Weights, prefixes: tuple[str, ...], factor: float) -> None:
    """Multiply the tensors whose names start with one of `prefixes`."""
    weights |= {name: scaled(weight, factor) for name, weight in weights.items() if name.startswith(prefixes)}


def resize_norm(weights: Weights, norm: str, readers: tuple[str, ...], size: float) -> None:
    """Bring the median of the norm's weight near `size`, by a power of two that the matrices `readers` take back."""
    if median := np.median(np.abs(_values(weights[norm]))):
        factor = 2.0 ** round(math.log2(size / median))
        scale(weights, (norm,), factor)
        scale(weights, readers, 1 / factor)


def cancel_qk_norms(layer: Weights, head_size: int, epsilon: float, for_gguf: bool) -> None:
    """Give an attention layer the q/k norms that Qwen3.5 insists on, in such a way that they change nothing.

    An RMS norm computes w·x / √(mean(x²) + ε), which is the fixed multiple w·x / √ε when x is far below √ε. So queries
    and keys are shrunk, and w restores them. They must still fit float16, as must the weights that make them and a
    quantiser's scales for those weights. So each channel is shrunk no further than it needs, and the layer's input
    norm takes as much of the shrinking off the projections as it can.
    """
    root_epsilon, input_weight = math.sqrt(epsilon), _values(layer[INPUT_NORM])
    for name in "qk":
        matrix, bias = f"self_attn.{name}_proj.weight", f"self_attn.{name}_proj.bias"
        # The RMS of each row's output, if the normalised input is isotropic.
        sizes = np.linalg.norm(_values(layer[matrix]) * input_weight, axis=1)
        if bias in layer:
            sizes = np.maximum(sizes, np.abs(_values(layer[bias])) / _BIAS_HEADROOM)
        # The heads share w, so a channel has one factor for all of them. Powers of two round nothing.
        multipliers = sizes.reshape(-1, head_size).max(axis=0) / _QK_OVER_ROOT_EPSILON
        factors = np.exp2(np.ceil(np.log2(root_epsilon / multipliers.clip(1, _LARGEST_MULTIPLIER))))
        rows = np.resize(factors, len(sizes))
        layer[matrix] = _times(layer[matrix], rows[:, None])
        if bias in layer:
            layer[bias] = _times(layer[bias], rows)
        layer[f"self_attn.{name}_norm.weight"] = _times(filled((head_size,), "float32", root_epsilon), 1 / factors)

    if for_gguf:  # which keeps a norm's weight in float32
        resize_norm(layer, INPUT_NORM, _QKV, _GGUF_INPUT)
    else:
        # transformers rounds the norm's weight less one, so it becomes a constant and the projections take its values.
        layer |= {name: _times(layer[name], input_weight / _CENTRED_INPUT) for name in _QKV}
        layer[INPUT_NORM] = filled(input_weight.shape, "float32", _CENTRED_INPUT)


@dataclass(frozen=True)
class _Product(Weight):
    """A weight times an array of the same shape, element by element."""

    whole: Weight
    factors: np.ndarray

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        return encode(self.whole.rows(start, stop).astype(np.float64) * self.factors[start:stop], self.dtype)

    def __str__(self) -> str:
        return f"{self.whole} ⊙ factors"


def _times(weight: Weight, factors: np.ndarray) -> Weight:
    """`scaled` for factors that broadcast to the weight: the result is float32 unless the product is exact."""
    is_exact = weight.dtype != "float16" and bool(np.all(np.frexp(factors)[0] == 0.5))
    dtype = weight.dtype if is_exact else "float32"
    return _Product(weight.shape, dtype, weight, np.broadcast_to(factors, weight.shape))


def _values(weight: Weight) -> np.ndarray:
    return weight.read().astype(np.float32)
