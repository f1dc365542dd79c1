"""What each layer of a stock transformers model is, found from its config by tracing a few tokens."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    DynamicCache,
    PreTrainedConfig,
)
from transformers.models.auto.auto_factory import _get_model_class

from regraft.errors import UserError
from regraft.stock.trace import Trace, Traced, Unsupported, trace

AUTO_CLASSES = {
    "AutoModelForImageTextToText": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForCausalLM": MODEL_FOR_CAUSAL_LM_MAPPING,
}
"""In the order of preference, so that a vision-language model keeps its tower."""

Kind = Literal["full", "window", "chunked", "recurrent", "reader", "none"]


@dataclass(frozen=True)
class Layer:
    """One decoder layer. The fields from `heads` on describe its attention, if it has any."""

    kind: Kind
    state_numbers: int = 0
    """Of a recurrent state in the model's dtype, for one row. A layer may have a state beside its attention."""
    state_float32_numbers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    scale: float = 0.0
    softcap: float | None = None
    sinks: bool = False
    """Whether each head has a sink logit."""
    window: int | None = None
    """The size of a window or chunk. A reader has its donor's."""
    donor: int | None = None
    """For a reader, the layer whose keys and values it attends to."""
    module: str | None = None
    """The attention module's path in the model."""
    output: str | None = None
    """The path of the linear layer that takes the heads' outputs, perhaps after a gate or a norm."""

    def token_bytes(self, element_bytes: int) -> int:
        """What the stock cache takes for each token that it holds."""
        return 0 if self.kind == "reader" else 2 * self.kv_heads * self.head_size * element_bytes

    def state_bytes(self, element_bytes: int) -> int:
        return self.state_numbers * element_bytes + 4 * self.state_float32_numbers

    def cache_bytes(self, tokens: int, element_bytes: int) -> int:
        return self.state_bytes(element_bytes) + min(tokens, self.window or tokens) * self.token_bytes(element_bytes)


@dataclass(frozen=True)
class Survey:
    model_class: str
    auto_class: str | None
    """The one that loads the model whole; None for a part of a model, such as its decoder."""
    model_type: str
    """The text model's."""
    layers: tuple[Layer, ...]
    stack: str
    """The path of the list of decoder layers."""
    cache_class: type[DynamicCache]
    continues_in_chunks: bool
    """False if its recurrent layers forget their state unless they are given one token at a time."""
    hidden_size: int
    vocab_size: int
    context_limit: int | None
    parameters: int
    """All of them. Tied ones count once."""
    text_parameters: int
    """Those of the decoder and the head, without any towers."""
    expert_parameters: int
    """Those of routed experts, of which a token uses `experts_per_token` / `experts`."""
    experts: int
    experts_per_token: int

    def shortest_window(self, layers: Iterable[int]) -> int | None:
        """Return the shortest window of these layers. One that spans the model's whole context counts as none."""
        windows = (self.layers[index].window for index in layers if index < len(self.layers))
        return min((each for each in windows if each and each < (self.context_limit or math.inf)), default=None)

    def readers(self, donor: int) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.donor == donor]


_surveys: dict[tuple[type, str], Survey] = {}


def survey(config: PreTrainedConfig, model_class: type | None = None) -> Survey:
    """Describe the model, or refuse it by name. The class defaults to the one that loads the checkpoint whole."""
    with _refusing(config):
        if getattr(config, "is_encoder_decoder", False):
            raise Unsupported("it is an encoder-decoder")
        model_class = model_class or _whole_class(config)
        key = model_class, config.to_json_string(use_diff=False)
        if key not in _surveys:
            _surveys[key] = _describe(trace(model_class, copy.deepcopy(config)))
    return _surveys[key]


def auto_classes(config: PreTrainedConfig) -> dict[str, type]:
    """Return the class that each auto class would load."""
    mappings = {name: mapping for name, mapping in AUTO_CLASSES.items() if type(config) in mapping}
    return {name: _get_model_class(config, mapping) for name, mapping in mappings.items()}


@contextmanager
def _refusing(config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise UserError(f"A {config.model_type} model cannot take a compressed cache: {reason}.") from reason.__cause__


def _whole_class(config: PreTrainedConfig) -> type:
    classes = list(auto_classes(config).values())
    if not classes:
        raise Unsupported("transformers has no causal language model for it")
    return next((each for each in classes if each.__name__ in (config.architectures or ())), classes[0])


def _describe(run: Trace) -> Survey:
    model, text = run.model, run.model.config.get_text_config(decoder=True)
    stack = model.get_submodule(run.stack)
    layers = tuple(_layer(run, index) for index in range(len(stack)))
    experts, per_token = run.routing(text)
    decoder = [model.get_submodule(run.stack.rpartition(".")[0]), model.get_output_embeddings()]
    return Survey(
        model_class=type(model).__name__,
        auto_class=next((name for name, each in auto_classes(model.config).items() if each is type(model)), None),
        model_type=text.model_type,
        layers=layers,
        stack=run.stack,
        cache_class=type(run.cache),
        continues_in_chunks=run.continues_in_chunks,
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        context_limit=getattr(text, "max_position_embeddings", None),
        parameters=_parameters([model]),
        text_parameters=_parameters([each for each in decoder if each is not None]),
        expert_parameters=_parameters([each for each in stack.modules() if _holds_experts(each, experts)]),
        experts=experts,
        experts_per_token=per_token,
    )


def _layer(run: Trace, index: int) -> Layer:
    state = _numbers(run.states(index))
    if (traced := run.attention.get(index)) is None:
        return Layer("recurrent" if any(state) else "none", *state)
    call = traced.call
    return Layer(
        _kind(traced),
        *state,
        heads=call.q.shape[1],
        kv_heads=call.k.shape[1],
        head_size=call.q.shape[3],
        scale=float(call.scale),
        softcap=call.softcap,
        sinks=call.sink_logits is not None,
        window=traced.window,
        donor=traced.donor,
        module=traced.path,
        output=traced.output,
    )


def _kind(traced: Traced) -> Kind:
    if traced.donor is not None:
        return "reader"
    if traced.window is None:
        return "full"
    return "chunked" if traced.chunked else "window"


def _numbers(held: list[Tensor]) -> tuple[int, int]:
    in_float32 = sum(x.numel() for x in held if x.dtype == torch.float32)
    return sum(x.numel() for x in held) - in_float32, in_float32


def _holds_experts(module: nn.Module, experts: int) -> bool:
    """Most families have a class for a layer's experts. Others have a list of modules, or stacked matrices."""
    if experts < 2 or isinstance(module, nn.Conv1d):
        return False
    if type(module).__name__.endswith("Experts"):
        return True
    if isinstance(module, nn.ModuleList):
        return len(module) == experts and not any(hasattr(each, "layer_idx") for each in module.modules())
    return any(weight.ndim == 3 and len(weight) == experts for weight in module.parameters(recurse=False))


def _parameters(modules: list[nn.Module]) -> int:
    return sum({id(weight): weight.numel() for module in modules for weight in module.parameters()}.values())
