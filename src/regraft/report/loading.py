"""How to load the hybrid in a folder: in our class or in its stock one, and as an overlay on the user's own copy."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from regraft.errors import UserError
from regraft.report.teacher import TEACHER
from regraft.surgery.architecture import Architecture
from regraft.surgery.overlay import Overlay

_PROMPT, _OVERLAY = "Why is the sky blue?", "../hybrid-overlay"  # no export may go inside the model
_WHOLE = """{registration}from transformers import {auto}, AutoTokenizer

source = "."
tokenizer = AutoTokenizer.from_pretrained(source)
model = {auto}.from_pretrained(source{option})

inputs = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"""
_ATTACHED = """import regraft
from transformers import {auto}

model = {auto}.from_pretrained({teacher})
regraft.attach(model, "{overlay}")"""


class Usage(NamedTuple):
    """The code that runs the model in one runtime."""

    runtime: str
    code: str
    language: str
    note: str = ""


def loading(folder: Path, architecture: Architecture) -> Iterator[Usage]:
    yield Usage("regraft", shlex.join(["regraft", "generate", ".", _PROMPT]), "sh")
    reads_images = architecture.stock_class and architecture.has_vision
    auto = "AutoModelForImageTextToText" if reads_images else "AutoModelForCausalLM"
    if architecture.stock_class:
        code = _WHOLE.format(registration="", auto=auto, option=", trust_remote_code=True")
        note = "Without trust_remote_code=True, the same files load as the plain teacher, with its whole KV cache."
    else:
        code = _WHOLE.format(registration="import regraft.model  # registers the architecture\n", auto=auto, option="")
        note = "Where a tool does the loading, pass trust_remote_code=True in place of the import."
    yield Usage("transformers, with regraft installed", code, "python", note)

    try:
        teacher = Overlay.read(folder).teacher.name or TEACHER
    except UserError:  # the hybrid differs from its teacher by more than its cache
        return
    export = shlex.join(["regraft", "export", ".", _OVERLAY, "--format", "overlay"])
    yield Usage("As an overlay", export, "sh", "This writes the few megabytes that differ from the teacher.")
    code = _ATTACHED.format(auto=auto, teacher=json.dumps(teacher), overlay=_OVERLAY)
    yield Usage("On your own copy of the teacher", code, "python", "It may be quantised or fine-tuned.")
