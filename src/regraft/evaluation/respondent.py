"""A model as it is asked: under a name, perhaps with a flag's KV cache, and with a store of what it has answered."""

import hashlib
import json
import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import torch
import transformers

from regraft.evaluation.answering import Answering, request_tree
from regraft.evaluation.requests import Request, Response
from regraft.evaluation.rounding import rounding
from regraft.evaluation.store import ResponseStore
from regraft.execution.ranks import share, world_size
from regraft.model.decoder import Decoder
from regraft.plan.cache_flags import CacheFlag
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import progress, say

_COMPUTING_CODE = [f"{name}/**/*.py" for name in ("kernels", "mixers", "model", "stock")]
_COMPUTING_CODE += [f"evaluation/{name}.py" for name in ("answering", "rounding", "store")]


@dataclass(frozen=True)
class Respondent:
    model: Decoder
    name: str
    content: str | None = None
    """Tells the model's weights and mixers from any others. Without it, nothing is stored."""
    flag: CacheFlag | None = None

    @classmethod
    def of(cls, blueprint: Blueprint, model: Decoder, name: str, placement: str | None = None) -> Self:
        return cls(model, name, f"{blueprint.fingerprint()} {placement}")

    def with_flag(self, flag: CacheFlag) -> Self:
        return replace(self, name=flag.title, flag=flag)

    def running(self) -> AbstractContextManager[None]:
        """Return the context in which `model` computes as this respondent."""
        return nullcontext() if self.flag is None else self.model.rounding_cache(rounding(self.flag))

    def stored(self, requests: Sequence[Request], stop: Collection[int]) -> list[Response | None]:
        return [self._store.read(request, stop) if self._store else None for request in requests]

    def respond(self, requests: Sequence[Request], stop: Collection[int], label: str) -> list[Response]:
        """Return a response to each request. Replies end at a token of `stop`. Every rank makes the same call."""
        # In sorted order, the requests that share a prefix are neighbours, and mostly go to one rank.
        order = sorted(range(len(requests)), key=lambda index: requests[index].tokens)
        size = max(math.ceil(len(order) / world_size()), 1)
        parts = [[requests[index] for index in order[first : first + size]] for first in range(0, len(order), size)]
        found = [each for part in share(parts, lambda part: self._respond(part, stop, label)) for each in part]
        return [response for _, response in sorted(zip(order, found, strict=True), key=lambda pair: pair[0])]

    def _respond(self, requests: Sequence[Request], stop: Collection[int], label: str) -> list[Response]:
        found = {index: each for index, each in enumerate(self.stored(requests, stop)) if each is not None}
        if missing := [index for index in range(len(requests)) if index not in found]:
            asked = [requests[index] for index in missing]
            tree = request_tree(self.model, asked)
            tokens = sum(segment.length for segment in tree.walk())
            with progress(f"{label}, {self.name}", tokens, "tokens read") as shown, self.running():
                for at, response in Answering(self.model, asked, stop, shown).responses(tree):
                    found[missing[at]] = response
                    if self._store:
                        self._store.write(asked[at], response)
                    shown.advance(0, f"{len(found) / len(requests):.0%} answered")
        else:
            say(f"{label}, {self.name}: stored by an earlier run")
        return [found[index] for index in range(len(requests))]

    @cached_property
    def _store(self) -> ResponseStore | None:
        if self.content is None:
            return None
        model, versions = self.model, (_code_digest(), torch.__version__, transformers.__version__)
        settings = model.generation_config.to_diff_dict()
        identity = self.content, self.flag, model.dtype, model.device.type, settings, versions
        return ResponseStore(json.dumps(identity, default=str, sort_keys=True))


@cache
def _code_digest() -> str:
    """Digest our code that computes a response. A clone changes far more often than its version number."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for pattern in _COMPUTING_CODE:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
