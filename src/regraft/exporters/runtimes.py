"""Where a model can run, and what a search may build for each runtime. Nothing here reads weights or needs torch."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoint.header import OVERLAY_KEY
from regraft.errors import UserError, suggest
from regraft.exporters import obstacles
from regraft.exporters.gguf_vocabulary import read_vocabulary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import Architecture
from regraft.terminal import format_table

VLLM_RELEASE = "0.36"  # whose internal interfaces the plugin uses


@dataclass(frozen=True)
class Route:
    """The way from a checkpoint to a runtime: an export, a server, or one and then the other."""

    format: str | None = None
    server: tuple[str, ...] = ()
    """The server's command, which the model's path completes."""
    needs: str = ""
    """What to know before running the commands."""
    install: tuple[str, ...] = ()
    """The command that comes first, where the server needs something of ours."""

    def __str__(self) -> str:
        return self.commands("MODEL", "OUT")[0]

    def commands(self, model: str, out: str) -> list[str]:
        """The shell commands. `out` names the export, if there is one."""
        commands = []
        if self.format:
            commands.append(["regraft", "export", model, out, "--format", self.format])
        if self.server:
            commands.append([*self.server, out if self.format else model])
        return [shlex.join(words) for words in commands]


@dataclass(frozen=True)
class Target:
    """A runtime or a format, with the models that it can hold."""

    title: str
    route: Route
    rule: Callable[[Architecture], Iterator[str]]
    """Yields a sentence for each thing in a model that the target cannot hold."""
    mixes: tuple[frozenset[str], ...]
    """The kinds of mixer that can share a model, as `--mixer` names them. Full attention joins any set."""
    sinks: bool = False
    """Whether a window may have sink tokens and still have a bounded cache."""
    one_window_size: bool = False

    def uses_sink_logits(self, architecture: Architecture) -> bool:
        """Whether windows get sink logits in place of sink tokens. No stock class has them beside q/k norms."""
        return not (self.sinks or any(spec.qk_norm for spec in obstacles.running(architecture, AttentionSpec).values()))

    def obstacles(self, architecture: Architecture) -> list[str]:
        return list(self._found(architecture))

    def holds(self, architecture: Architecture) -> bool:
        return next(self._found(architecture), None) is None

    def _found(self, architecture: Architecture) -> Iterator[str]:
        if not architecture.stock_class:
            yield from self.rule(architecture)
        elif self.route.format:
            yield f"an export needs a family's record, and this model runs as {architecture.stock_class}"
        else:
            yield from obstacles.vllm_in_stock_class(architecture)


_APRIEL_MIX = frozenset({"window", "gdn", "kda", "mamba"})
_STOCK_MIXES = frozenset({"window"}), frozenset({"gdn"}), frozenset({"mamba2"})

RUNTIMES = {
    "transformers": Target(
        "stock transformers",
        Route(
            "transformers",
            ("transformers", "serve"),
            "The server needs transformers[serving]. The export also prints a command for stock vLLM.",
        ),
        obstacles.transformers,
        _STOCK_MIXES,
        one_window_size=True,
    ),
    "vllm": Target(
        "vLLM with regraft's plugin",
        Route(
            server=("vllm", "serve"),
            needs="REGRAFT is the path of a clone of regraft. The plugin has run on a CPU, and never on a GPU.",
            install=("pip", "install", f"vllm=={VLLM_RELEASE}.*", "REGRAFT"),
        ),
        obstacles.vllm,
        (_APRIEL_MIX | {"mamba2", "cache"},),
        sinks=True,
    ),
    "gguf": Target(
        "llama.cpp",
        Route("gguf", ("llama-server", "--model"), "The export needs regraft's gguf extra."),
        obstacles.gguf,
        _STOCK_MIXES,
        one_window_size=True,
    ),
}
TARGETS = RUNTIMES | {
    "apriel2": Target(
        "Apriel 2",
        Route("apriel2", needs="This is the format that Fast-LLM trains."),
        obstacles.apriel2,
        (_APRIEL_MIX,),
    )
}


def runtime(name: str) -> Target:
    if name not in RUNTIMES:
        raise UserError(f"unknown target '{name}'. {suggest(name, RUNTIMES)}")
    return RUNTIMES[name]


def serve_with_overlay(teacher: str, overlay: str) -> str:
    """The shell command with which vLLM serves a checkpoint, or a Hub id with any @revision, under an overlay."""
    name, _, revision = teacher.partition("@")
    option = json.dumps({OVERLAY_KEY: overlay})
    return shlex.join(["vllm", "serve", name, *["--revision", revision] * bool(revision), "--hf-overrides", option])


def survey(architecture: Architecture) -> dict[str, list[str]]:
    """List each target's obstacles. A target with none can hold the model."""
    return {name: target.obstacles(architecture) for name, target in TARGETS.items()}


def format_survey(found: dict[str, list[str]]) -> str:
    rows = [
        (name, "no", "\n".join(problems)) if problems else (name, "yes", str(TARGETS[name].route))
        for name, problems in found.items()
    ]
    return format_table(rows) + "\nNone of these has been run on a GPU."


def require(architecture: Architecture, name: str) -> None:
    """Refuse a model that the target cannot hold, naming the layers and the routes that work."""
    if problems := TARGETS[name].obstacles(architecture):
        routes = [f"{t.title} can: {t.route}" for t in RUNTIMES.values() if t.holds(architecture)]
        routes = routes or ["It runs in transformers after `import regraft.model`."]
        if name in RUNTIMES:
            routes.append(f"To make a model that fits: regraft retrofit SOURCE OUT --target {name}")
        raise _refusal(f"{TARGETS[name].title} cannot hold this model", problems, routes)


def check_teacher(architecture: Architecture, folder: Path, name: str) -> None:
    """Refuse a teacher whose hybrids the runtime could not serve. `folder` holds its tokenizer."""
    target = runtime(name)
    if problems := target.obstacles(architecture):
        others = [other for other, candidate in RUNTIMES.items() if candidate.holds(architecture)]
        advice = [f"Try --target {' or '.join(others)}." if others else "Leave out --target."]
        raise _refusal(f"{target.title} cannot hold this teacher", problems, advice)
    if name == "gguf":
        read_vocabulary(folder, architecture.vocab_size)


def _refusal(headline: str, problems: list[str], advice: list[str]) -> UserError:
    return UserError("\n".join([f"{headline}:", *(f"  {problem}" for problem in problems), *advice]))
