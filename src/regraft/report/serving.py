"""Which runtimes can serve the checkpoint in a folder, and the commands to run inside that folder."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from regraft.checkpoint.header import OVERLAY_KEY
from regraft.checkpoint.location import read_json
from regraft.errors import UserError
from regraft.execution.opening import outline_any
from regraft.exporters.gguf_vocabulary import read_vocabulary
from regraft.exporters.runtimes import TARGETS, serve_with_overlay, survey
from regraft.report.loading import Usage, loading
from regraft.surgery.architecture import Architecture
from regraft.surgery.teacher import TEACHER_KEY


class Serving(NamedTuple):
    routes: list[Usage]
    refusals: dict[str, list[str]]
    """The obstacles of each runtime that cannot serve it."""
    needs_regraft: bool
    """Whether nothing but regraft's own model can run it."""


def serving(folder: Path) -> Serving:
    config = read_json(folder / "config.json")
    architecture = outline_any(folder).architecture if config.get(OVERLAY_KEY) else Architecture.from_config(config)
    obstacles = survey(architecture)
    obstacles["gguf"] = obstacles["gguf"] or _tokenizer_obstacles(folder, architecture)

    routes = list(loading(folder, architecture))
    for name, target in TARGETS.items():
        if not obstacles[name]:
            out = "../hybrid.gguf" if name == "gguf" else f"../hybrid-{name}"  # no export may go inside the model
            commands = "\n".join(filter(None, [shlex.join(target.route.install), *target.route.commands(".", out)]))
            flags = _vllm_flags(config) if name == "vllm" else ""
            routes.append(Usage(target.title, commands + flags, "sh", target.route.needs))
            if name == "vllm" and (config.get(OVERLAY_KEY) or config.get(TEACHER_KEY)):
                note = "TEACHER is the teacher, or a quantised or fine-tuned copy. It gets this model's cache."
                routes.append(
                    Usage("vLLM, on your own checkpoint", serve_with_overlay("TEACHER", ".") + flags, "sh", note)
                )
    refusals = {TARGETS[name].title: found for name, found in obstacles.items() if found}
    return Serving(routes, refusals, needs_regraft=len(refusals) == len(TARGETS))


def _vllm_flags(config: dict[str, Any]) -> str:
    """The plugin serves only the text of a model whose image tokens see each other."""
    both_ways = (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"
    return " --language-model-only" if both_ways or config["model_type"] in ("gemma3", "paligemma") else ""


def _tokenizer_obstacles(folder: Path, architecture: Architecture) -> list[str]:
    try:
        read_vocabulary(folder, architecture.vocab_size)
    except UserError:
        return ["its tokenizer cannot be written to GGUF"]
    return []
