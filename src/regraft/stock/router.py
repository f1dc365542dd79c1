"""The one hook into a stock model: it sends chosen attention modules' calls to a handler.

The model's configs name an attention implementation of ours, such as "regraft|sdpa". Modules without a handler go on
to the implementation after the bar, with the mask that it would have had.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft.errors import UserError
from regraft.stock.mask import TILE, Mask

_PREFIX = "regraft|"


@dataclass
class Call:
    """One call of a layer's attention. Its handler returns the heads' outputs, [B, H, T, d]."""

    layer: int
    donor: int | None
    """The earlier layer whose keys and values these are, if the layer has none of its own."""
    module: nn.Module
    hidden: Tensor
    """[B, T, D], the module's input."""
    cache: Cache | None
    raw_q: Tensor
    k: Tensor
    """[B, G, S, d], rotated. After a stock cache, S includes the cached tokens."""
    v: Tensor
    mask: Any
    options: dict[str, Any]
    """The keywords that the module passes to its attention function."""
    implementation: str

    @property
    def scale(self) -> float:
        return self.options.get("scaling") or self.raw_q.shape[3] ** -0.5

    @cached_property
    def q(self) -> Tensor:
        """[B, H, T, d], multiplied so that its products with `k` are to be divided by √d."""
        gain = self.scale * math.sqrt(self.raw_q.shape[3])
        return self.raw_q if math.isclose(gain, 1) else self.raw_q * gain

    @property
    def softcap(self) -> float | None:
        return self.options.get("softcap")

    @property
    def sink_logits(self) -> Tensor | None:
        """[H]"""
        return self.options.get("s_aux")

    def stock(self, q: Tensor | None = None, k: Tensor | None = None, v: Tensor | None = None) -> Tensor:
        """Return the model's own attention [B, H, T, d], of these tensors in place of the call's. It has no effects."""
        options = self.options if q is None else self.options | {"scaling": q.shape[3] ** -0.5}
        q, k, v = (own if given is None else given for given, own in ((q, self.raw_q), (k, self.k), (v, self.v)))
        return _stock(self.implementation, self.module, q, k, v, self.mask, options)[0].transpose(1, 2)


Handler = Callable[[Call], Tensor]


class Route(NamedTuple):
    layer: int
    donor: int | None
    handler: Handler
    before: Callable[[Cache], None] | None = None
    """Gets the cache before the module writes to it."""


@dataclass
class _Entry:
    module: nn.Module
    route: Route
    hidden: Tensor
    cache: Cache | None
    handled: bool = False


class _Running(threading.local):
    entry: _Entry | None = None


_running = _Running()


class Router:
    """Hooks the attention `modules`, and the `models` around them that make their masks. `routes` may be replaced."""

    def __init__(self, models: Iterable[nn.Module], modules: Iterable[nn.Module]) -> None:
        self.routes: Mapping[nn.Module, Route] = {}
        models, modules = list(models), list(modules)
        self._configs: list[Any] = list({id(each.config): each.config for each in models + modules}.values())
        self._hooks = [model.register_forward_pre_hook(self._claim) for model in models]
        for module in modules:
            self._hooks.append(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._hooks.append(module.register_forward_hook(self._leave, always_call=True))
        self._claim()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for config in self._configs:
            config._attn_implementation_internal = stock_implementation(config)

    def _claim(self, *_: object) -> None:
        """This runs before every pass, since `set_attn_implementation` may have been called since the last."""
        for config in self._configs:
            config._attn_implementation_internal = _registered(stock_implementation(config))

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (route := self.routes.get(module)) is None:
            return
        given = (*args, *kwargs.values())
        hidden = kwargs["hidden_states"] if "hidden_states" in kwargs else given[0]
        cache = next((each for each in given if isinstance(each, Cache)), None)
        if route.before and cache is not None:
            route.before(cache)
        _running.entry = _Entry(module, route, hidden, cache)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        entry, _running.entry = _running.entry, None
        if entry and not entry.handled and output is not None:
            raise UserError(f"{type(module).__name__} did not call transformers' attention interface.")


def stock_implementation(config: Any) -> str:
    return (config._attn_implementation or "eager").removeprefix(_PREFIX)


def eager_attention(module: object) -> Callable[..., Any] | None:
    """Return the function that a module passes to the attention interface as its default, or None if it has none."""
    module_class: Any = type(module)
    return _eager_attention_of(module_class)


@cache
def _eager_attention_of(module_class: type) -> Callable[..., Any] | None:
    for forward in (inspect.unwrap(vars(each)["forward"]) for each in module_class.__mro__ if "forward" in vars(each)):
        for name in forward.__code__.co_names if inspect.isfunction(forward) else ():
            if name.endswith("eager_attention_forward"):
                return forward.__globals__[name]
    return None


@cache
def _registered(implementation: str) -> str:
    name = _PREFIX + implementation
    AttentionInterface.register(name, partial(_attend, implementation))
    AttentionMaskInterface.register(name, partial(_mask, implementation))
    return name


def _mask(implementation: str, **arguments: Any) -> Mask:
    given = arguments["attention_mask"]  # a vision-language model may hand its mask to its text model
    return given if isinstance(given, Mask) else Mask(implementation, arguments)


@torch.compiler.disable
def _attend(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    entry = _running.entry
    if entry is None or entry.module is not module:
        return _stock(implementation, module, query, key, value, attention_mask, options)
    entry.handled, route = True, entry.route
    inputs = entry.hidden, entry.cache, query, key, value, attention_mask
    mixed = route.handler(Call(route.layer, route.donor, module, *inputs, options, implementation))
    return mixed.transpose(1, 2).contiguous(), None


def _stock(
    implementation: str, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Run the model's own attention. Where it needs a dense mask, a long pass runs a tile of queries at a time."""
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention(module))
    if "flash" in implementation:  # which looks up its kernel by the name in the module's config
        module = _Except(module, config=_Except(module.config, _attn_implementation=implementation))
    if not isinstance(mask, Mask):
        return attend(module, q, k, v, mask, **options)
    if q.shape[2] <= TILE or options.get("output_attentions") or not _is_dense(mask):
        return attend(module, q, k, v, mask.built.to(q.device) if mask.built is not None else None, **options)
    outputs = []
    for queries, tile in mask.tiles():
        seen = tile.seen().any(dim=1).any(dim=0).nonzero()
        keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(1)
        built = tile[:, :, :, keys].built.to(q.device)
        outputs.append(attend(module, q[:, :, queries], k[:, :, keys], v[:, :, keys], built, **options)[0])
    return torch.cat(outputs, dim=1), None


def _is_dense(mask: Mask) -> bool:
    if mask.implementation == "sdpa":
        return not (mask.is_causal and mask.shape[2] == mask.shape[3] and bool(mask.real.all()))
    return mask.implementation == "eager"


class _Except:
    """Reads as `original`, but for some attributes."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
