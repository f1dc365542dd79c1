"""Tiny teachers of any stock class, each with an overlay, and the same hybrid in each form that vLLM takes."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from regraft.mixers.attention.cache_spec import CacheHead
from regraft.stock.attach import attach
from regraft.surgery.blueprint import open_model
from regraft.surgery.overlay import Overlay
from regraft.surgery.placement import per_layer
from tests.tiny import tiny_tokenizer
from tests.tiny_stock import tiny_overlay
from tests_serving.scores import assert_ours

# vLLM's attention for CPUs takes no smaller heads.
SIZES = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 2048, "num_hidden_layers": 2}
# Blocks complete and expire within a short prompt. The heads differ, and so do the layers, whose streams may be empty.
_HEADS = [((14, 6, 2), 6, 3), ((9, 9, 0), 4, 8), ((3, 3, 3), 8, 5), ((0, 0, 0), 2, 2)]
# A compressed cache turns the least difference in a key into another code. In float32, our own model's decoding and its
# one pass differ by a mean of 0.0007 on these models, and a page that expires early makes that 0.05 or more.
LIMITS = {"float32": (3e-3, 0.05), "bfloat16": (0.15, 1.5)}


@dataclass(frozen=True)
class Hybrid:
    folder: Path
    model: torch.nn.Module
    """The teacher in transformers, with the overlay attached."""
    overlay: Overlay

    @classmethod
    def of(cls, folder, model, **options):
        overlay = tiny_overlay(model, **{"block": 16, "lifetimes": (16, 96, None)} | options)
        heads = [CacheHead(kept=kept, key_bits=keys, value_bits=values) for kept, keys, values in _HEADS]
        layers = {}
        for number, (index, layer) in enumerate(overlay.layers.items()):
            own = tuple(heads[(2 * number + head) % len(heads)] for head in range(len(layer.cache.heads)))
            layers[index] = layer.model_copy(update={"cache": layer.cache.model_copy(update={"heads": own})})
        overlay = replace(overlay, layers=layers)
        _save(model, folder / "teacher")
        overlay.write(folder / "overlay")
        return cls(folder, attach(model, overlay), overlay)

    @property
    def teacher(self):
        return self.folder / "teacher"

    @property
    def option(self):
        """What serves `teacher` with the overlay."""
        return {"hf_overrides": {"regraft_overlay": str(self.folder / "overlay")}}

    def in_stock_class(self):
        return _save(self.model, self.folder / "stock")

    def in_our_class(self):
        teacher, layers = open_model(self.teacher), self.overlay.layers
        caches = [
            {"cache": layers[index].cache.model_dump(mode="json")} if index in layers else None
            for index in range(self.overlay.teacher.layers)
        ]
        hybrid = teacher.apply(per_layer(caches))
        replace(hybrid, plan=dict(hybrid.plan) | self.overlay.plan).write(self.folder / "ours")
        return self.folder / "ours"

    def assert_gave(self, replies, dtype="float32"):
        assert_ours(self.model, replies, dtype, LIMITS)


def _save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
