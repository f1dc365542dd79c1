"""The overlay as an export: a few megabytes, and a card that names the teacher to attach them to."""

import json
import shlex
import shutil
from pathlib import Path

from regraft.checkpoint.side_files import LICENCE_FILES
from regraft.exporters.runtimes import serve_with_overlay
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.overlay import Overlay

_CARD = """\
---
{metadata}tags: [regraft, overlay]
---

# A compressed KV cache for {title}

This is an overlay: the cache's layout, token scorers and quantisers for {layers} layers. It holds none of the model's
weights. It suits {title}, and quantised or fine-tuned copies of that model.

```python
import regraft
from transformers import AutoModelForCausalLM

model = regraft.attach(AutoModelForCausalLM.from_pretrained({name}), "OVERLAY")
```

In vLLM, with regraft installed beside it:

    {serve}

`OVERLAY` is this folder, or its id on the Hub. To see which answers it keeps on your own copy and task:

    regraft eval {argument} --overlay OVERLAY --task mine=FILE

regraft's plugin for vLLM has not been run on a GPU.
"""


def write_overlay(hybrid: Blueprint, overlay: Overlay, folder: Path) -> None:
    overlay.write(folder)
    for path in (path for pattern in LICENCE_FILES for path in hybrid.folder.glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)
    (folder / "README.md").write_text(_card(overlay), encoding="utf-8")


def _card(overlay: Overlay) -> str:
    teacher = overlay.teacher
    repository, _, revision = (teacher.name or "TEACHER").partition("@")
    title = repository if teacher.name else f"a {teacher.model_type} model of {teacher.layers} layers"
    return _CARD.format(
        metadata=f"base_model: {json.dumps(repository)}\nbase_model_relation: adapter\n" if teacher.name else "",
        title=title,
        layers=len(overlay.layers),
        name=json.dumps(repository) + (f", revision={json.dumps(revision)}" if revision else ""),
        serve=serve_with_overlay(teacher.name or "TEACHER", "OVERLAY"),
        argument=shlex.quote(teacher.name or "TEACHER"),
    )
