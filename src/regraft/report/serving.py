"""Which runtimes can serve the checkpoint in a folder, and the commands to run inside that folder."""

import shlex
from pathlib import Path
from typing import NamedTuple

from regraft.checkpoint.location import read_json
from regraft.errors import UserError
from regraft.exporters.gguf_vocabulary import read_vocabulary
from regraft.exporters.runtimes import TARGETS, survey
from regraft.surgery.architecture import Architecture

_PROMPT = "Why is the sky blue?"
_PYTHON = """import regraft.model  # registers the architecture
from transformers import AutoModelForCausalLM, AutoTokenizer

source = "."
tokenizer = AutoTokenizer.from_pretrained(source)
model = AutoModelForCausalLM.from_pretrained(source)

inputs = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"""


class Usage(NamedTuple):
    """The code that runs the model in one runtime."""

    runtime: str
    code: str
    language: str
    note: str = ""


class Serving(NamedTuple):
    routes: list[Usage]
    refusals: dict[str, list[str]]
    """The obstacles of each runtime that cannot serve it."""
    needs_regraft: bool
    """Whether nothing but regraft's own model can run it."""


def serving(folder: Path) -> Serving:
    config = read_json(folder / "config.json")
    architecture = Architecture.from_config(config)
    obstacles = survey(architecture)
    obstacles["gguf"] = obstacles["gguf"] or _tokenizer_obstacles(folder, architecture)

    remote_code = "Where a tool does the loading, pass trust_remote_code=True in place of the import."
    routes = [
        Usage("regraft", shlex.join(["regraft", "generate", ".", _PROMPT]), "sh"),
        Usage("transformers, with regraft installed", _PYTHON, "python", remote_code),
    ]
    for name, target in TARGETS.items():
        if not obstacles[name]:
            out = "../hybrid.gguf" if name == "gguf" else f"../hybrid-{name}"  # no export may go inside the model
            commands = filter(None, [shlex.join(target.route.install), *target.route.commands(".", out)])
            routes.append(Usage(target.title, "\n".join(commands), "sh", target.route.needs))
    refusals = {TARGETS[name].title: found for name, found in obstacles.items() if found}
    return Serving(routes, refusals, needs_regraft=len(refusals) == len(TARGETS))


def _tokenizer_obstacles(folder: Path, architecture: Architecture) -> list[str]:
    try:
        read_vocabulary(folder, architecture.vocab_size)
    except UserError:
        return ["its tokenizer cannot be written to GGUF"]
    return []
