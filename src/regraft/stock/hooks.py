"""Changing a loaded stock model's attention for a while: to watch it, or to run it on compressed caches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from transformers import Cache, DynamicCache, PreTrainedModel

from regraft.errors import UserError
from regraft.mixers.attention.compressed import CompressedCache
from regraft.stock.attention import CompressedAttention
from regraft.stock.cache import compressed_layer
from regraft.stock.router import Handler, Route, Router
from regraft.stock.survey import Survey, survey

_ROUTER = "_regraft_router"


class Hooked:
    """A loaded model, perhaps inside a wrapper such as PEFT's, and the routes that its layers have now."""

    def __init__(self, model: nn.Module) -> None:
        root = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
        if root is None:
            raise UserError(f"A {type(model).__name__} is not a transformers model.")
        self.root: Any = root
        self.survey: Survey = survey(root.config, type(root))
        self._stack = root.get_submodule(self.survey.stack)
        if len(self._stack) != len(self.survey.layers):
            raise UserError(f"The model has {len(self._stack)} layers, but its config says {len(self.survey.layers)}.")

    def module(self, layer: int) -> nn.Module:
        if not 0 <= layer < len(self.survey.layers) or (path := self.survey.layers[layer].module) is None:
            raise UserError(f"Layer {layer} of this {self.survey.model_class} has no attention.")
        return self.root.get_submodule(path)

    @property
    def routes(self) -> dict[int, Route]:
        router = getattr(self._stack, _ROUTER, None)
        return {route.layer: route for route in router.routes.values()} if router else {}

    @routes.setter
    def routes(self, routes: Mapping[int, Route]) -> None:
        by_module = {self.module(layer): route for layer, route in routes.items()}
        if router := vars(self._stack).pop(_ROUTER, None):
            router.close()
        if routes:
            parts = self.survey.stack.split(".")
            around = (self.root.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
            models = [each for each in around if isinstance(each, PreTrainedModel)]
            router = vars(self._stack)[_ROUTER] = Router(models, by_module)
            router.routes = by_module

    @contextmanager
    def routed(self, routes: Mapping[int, Route]) -> Iterator[None]:
        before, self.routes = self.routes, routes
        try:
            yield
        finally:
            self.routes = before

    def compressing(self, caches: Mapping[int, CompressedCache]) -> dict[int, Route]:
        """Return the routes that run these layers, and those that read their keys and values, on `caches`."""
        routes = {}
        for index, compressor in caches.items():
            self.module(index)
            layer, readers = self.survey.layers[index], self.survey.readers(index)
            if layer.kind not in ("full", "window"):
                what = "chunked attention" if layer.kind == "chunked" else "no keys and values of its own"
                raise UserError(f"Layer {index} of this {self.survey.model_class} has {what}, so it takes no cache.")
            handler = CompressedAttention(index, compressor, layer.window, max([index, *readers]))
            routes[index] = Route(index, None, handler, handler.before)
            routes |= {reader: Route(reader, index, handler) for reader in readers}
        return routes

    def prepare(self, cache: Cache) -> None:
        """Give a cache its compressed layers now. They would otherwise come with its first pass."""
        if type(cache) is not DynamicCache and type(cache) is self.survey.cache_class:
            return  # a family's own class may count on its layers coming in order
        for route in self.routes.values():
            # A model that drafts for itself with its first layers makes a cache for those alone.
            is_cached = route.layer < len(cache.layers) or cache.layer_class_to_replicate
            if isinstance(route.handler, CompressedAttention) and route.donor is None and is_cached:
                compressed_layer(cache, route.layer, route.handler.compressor)


def intercept(model: nn.Module, layers: Iterable[int], handler: Handler) -> AbstractContextManager[None]:
    """Inside the block, these layers' attention is `handler(call)`. Other layers keep any overlay that they have."""
    hooked = Hooked(model)
    routes = {layer: Route(layer, hooked.survey.layers[layer].donor, handler) for layer in layers}
    return hooked.routed(hooked.routes | routes)


def compressed(model: nn.Module, caches: Mapping[int, CompressedCache]) -> AbstractContextManager[None]:
    """Inside the block, exactly these layers run on compressed caches. With none, the model is its teacher."""
    hooked = Hooked(model)
    return hooked.routed(hooked.compressing(caches))


def new_cache(model: nn.Module) -> DynamicCache:
    """Return an empty cache that already has its compressed layers, so that they hear `activate_past_recording`."""
    hooked = Hooked(model)
    cache_class = hooked.survey.cache_class
    cache = DynamicCache(config=hooked.root.config) if cache_class is DynamicCache else cache_class()
    hooked.prepare(cache)
    return cache


def output_projection(model: nn.Module, layer: int) -> nn.Module | None:
    hooked = Hooked(model)
    path = hooked.survey.layers[layer].output
    return None if path is None else hooked.root.get_submodule(path)
