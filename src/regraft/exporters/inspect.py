"""`regraft inspect`: what a model is made of, what it costs and where it can run, from its config and headers."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from regraft.checkpoint.sizes import format_size
from regraft.execution.opening import open_any
from regraft.exporters.runtimes import format_survey, survey
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.plan.weight import RAW_DTYPES
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import ModelSource, describe_unfitted
from regraft.surgery.heads import groups_of, is_compressed
from regraft.terminal import format_table

_CONTEXTS = (1024, 4096, 16384, 65536, 262144)
_PARTS = {"vision_encoder": "vision", "mixer": "mixers", "mlp": "mlps", "embed_tokens": "embeddings", "lm_head": "head"}


@dataclass(frozen=True)
class Inspection:
    """What `inspect` finds. It prints as a summary. Cache sizes are for one sequence in the checkpoint's dtype."""

    architecture: Architecture
    dtype: str
    weight_bytes: int
    effective: Architecture
    """What the labels describe. Here, kept tokens whose scorer is not fitted are part of a plain window."""
    unfitted_caches: list[int]
    """The layers whose compressed cache is still as surgery made it."""

    def to_json(self) -> dict[str, Any]:
        architecture = self.architecture
        return {
            "layers": [mixer.label for mixer in self.effective.mixers],
            "kv_head_groups": [
                {"layer": layer, "kv_heads": list(group.kv_heads), "mixer": group.mixer.label}
                for layer, mixer in enumerate(self.effective.mixers)
                if isinstance(mixer, PerHeadSpec)
                for group in mixer.groups
            ],
            "caches": self._caches(),
            "hidden_size": architecture.hidden_size,
            "vocab_size": architecture.vocab_size,
            "tie_word_embeddings": architecture.tie_word_embeddings,
            "max_position_embeddings": architecture.context_limit,
            "dtype": self.dtype,
            "parameters": architecture.parameters,
            "parameters_by_part": self._parameters_by_part(),
            "weight_bytes": self.weight_bytes,
            "cache_bytes": self._cache_bytes(architecture),
            "placements": {
                name: {"mixers": architecture.placements[name], "cache_bytes": self._cache_bytes(placed)}
                for name, placed in self._placed().items()
            },
            "obstacles": survey(architecture),
        }

    def __str__(self) -> str:
        architecture = self.architecture
        parts = ", ".join(f"{part} {_count(count)}" for part, count in self._parameters_by_part().items())
        tied = ", tied embeddings" if architecture.tie_word_embeddings else ""
        lines = [
            f"Depth {architecture.decoder.num_blocks}, width {architecture.hidden_size:,}, "
            f"vocabulary {architecture.vocab_size:,}{tied}",
            f"{architecture.parameters:,} parameters, {format_size(self.weight_bytes)} in {self.dtype}: {parts}",
            "",
            self.effective.layer_map(),
        ]
        if self.unfitted_caches:
            lines.append(describe_unfitted(self.unfitted_caches))
        for name, choices in architecture.placements.items():
            lines += ["", f"Placement '{name}'", self.effective.placed(choices).layer_map()]
        caches = {"cache": architecture} | {f"  '{name}'": placed for name, placed in self._placed().items()}
        rows = [["tokens", *(f"{context:,}" for context in self._cache_bytes(architecture))]]
        rows += [[name, *map(format_size, self._cache_bytes(placed).values())] for name, placed in caches.items()]
        table = format_table(rows, right=range(1, len(rows[0])))
        return "\n".join([*lines, "", table, "", format_survey(survey(architecture))])

    def _caches(self) -> list[dict[str, Any]]:
        """The config of each compressed cache that runs, with its layer and KV heads."""
        return [
            {"layer": layer, "kv_heads": list(kv_heads), "fitted": layer not in self.unfitted_caches}
            | member.model_dump(mode="json")["cache"]
            for layer, mixer in enumerate(self.architecture.mixers)
            if any(map(is_compressed, mixer.members))
            for kv_heads, member in groups_of(mixer.main)
            if is_compressed(member)
        ]

    def _placed(self) -> dict[str, Architecture]:
        return {name: self.architecture.placed(names) for name, names in self.architecture.placements.items()}

    def _cache_bytes(self, architecture: Architecture) -> dict[int, int]:
        longest = architecture.context_limit
        contexts = [*(context for context in _CONTEXTS if context < longest), longest]
        return {context: architecture.cache_bytes(context, RAW_DTYPES[self.dtype].itemsize) for context in contexts}

    def _parameters_by_part(self) -> dict[str, int]:
        if self.architecture.stock_class:
            return {self.architecture.stock_class: self.architecture.parameters}
        counts: Counter[str] = Counter()
        for name, shape in self.architecture.shapes().items():
            counts[next((_PARTS[word] for word in name.split(".") if word in _PARTS), "norms")] += math.prod(shape)
        return dict(counts.most_common())


def inspect(model: ModelSource) -> Inspection:
    """The layer map, parameters, cache sizes and runtimes of a folder or a Hub id. Only scorers are read."""
    blueprint = open_any(model)
    return Inspection(
        blueprint.architecture,
        blueprint.dtype,
        blueprint.nbytes,
        blueprint.effective_architecture,
        blueprint.unfitted_caches,
    )


def _count(number: int) -> str:
    for scale, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if number >= scale:
            return f"{number / scale:.1f}".removesuffix(".0") + suffix
    return str(number)
