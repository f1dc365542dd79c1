import json
from pathlib import Path

import pytest

from regraft.surgery.outline import outline

LLAMA_8B = Path(__file__).parents[2] / "examples/llama-8b"
HEAD = {"kept": [128, 64, 32], "key_bits": 5, "value_bits": 3}


@pytest.fixture
def teacher(tmp_path):
    """Make a folder with only a config: that of Llama 3.1 8B, with these changes."""

    def make(name="teacher", **changes):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(json.loads((LLAMA_8B / "config.json").read_text()) | changes))
        return folder

    return make


@pytest.fixture
def hybrid(teacher):
    """Make such a folder for a finished hybrid. By default it keeps 9% of the KV cache at 8,000 tokens."""

    def make(name="hybrid", heads=(HEAD,), **changes):
        folder = teacher(name, **changes)
        model = outline(folder).apply({"decoder": {"block": {"mixer": {"cache": {"heads": list(heads)}}}}})
        (folder / "config.json").write_text(json.dumps(model.architecture.to_config() | {"dtype": "bfloat16"}))
        return folder

    return make
