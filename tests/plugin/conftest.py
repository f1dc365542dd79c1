"""Imports the plugin without vLLM, whose names are empty classes here.

So these tests cover the plugin's own arithmetic and config, and say nothing of how it fits vLLM's interfaces.
`make test-serving` tests those, with the real thing.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
from torch import nn


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name


class EmptyModule(ModuleType):
    __path__ = ()
    __version__ = "0.32.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return WORKING.get(name, Anything(name, (), {}))


class EmptyVllm:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "vllm" else None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        pass


def one_rank_config():
    return SimpleNamespace(
        speculative_config=None,
        parallel_config=SimpleNamespace(pipeline_parallel_size=1),
        compilation_config=SimpleNamespace(static_forward_context={}, splitting_ops=[]),
    )


class CacheLayer:
    def bind_kv_cache(self, kv_cache):
        self.kv_cache = kv_cache


WORKING = {
    "get_current_vllm_config": one_rank_config,
    "get_tp_group": lambda: SimpleNamespace(world_size=1, rank_in_group=0),
    "MODELS_CONFIG_MAP": {},
    "set_weight_attrs": lambda *_: None,
    "MambaBase": CacheLayer,
    "AttentionLayerBase": CacheLayer,
    "FullAttentionSpec": SimpleNamespace,
    "SlidingWindowSpec": SimpleNamespace,
    "direct_register_custom_op": lambda *_, **__: None,
    "ReplicatedLinear": lambda inputs, outputs, bias, return_bias: nn.Linear(inputs, outputs, bias),
}


@pytest.fixture
def plugin(monkeypatch):
    """`plugin("pages")` is the module `regraft.vllm.pages`."""
    monkeypatch.setattr(sys, "meta_path", [EmptyVllm(), *sys.meta_path])
    before = set(sys.modules)
    yield lambda name: importlib.import_module(f"regraft.vllm.{name}")
    for name in set(sys.modules) - before:
        if name.startswith(("vllm", "regraft.vllm.")):
            del sys.modules[name]
