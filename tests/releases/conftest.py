"""What each earlier release stored. The release's own code, from git history, writes it.

That takes most of these tests' time. Set REGRAFT_RELEASE_CACHE to a folder to keep it between runs.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from tests.tiny import save_tiny_llama
from tests.training.cases import write_chats

HERE = Path(__file__).parent
FIRST, SECOND = "95da5e3", "9dcccf3"


def by_layer(*mixers):
    return {"decoder": {"layers": {str(layer): {"mixer": mixer} for layer, mixer in enumerate(mixers) if mixer}}}


def stage(kind, steps, rows, **settings):
    return {"type": kind, "tokens": steps * rows * 64, "length": 64, "batch_tokens": rows * 64, **settings}


def input_files(release):
    """The YAML files that a release is given, in words that it knew."""
    window = {"type": "attention", "window_size": 8}
    rows, every_step = {"length": 128, "texts": 1, "probes": 0}, {"save_minutes": 0}
    with_keys = {"length": 384, "texts": 1, "probes": 1}
    step = {
        "search": {"method": "window", "mixers": [window], "sample": rows, "check": rows},
        "train": [stage("distill", 4, rows=1, mixer_rate=1e-3)],
        "keep": True,
    }
    files = {
        "student": by_layer(None, None, {"type": "gdn"}),
        "training": {
            "data": ["chats.jsonl"],
            "stages": [stage("fit", 2, rows=3), stage("align", 4, rows=3), stage("distill", 4, rows=3)],
            "generated": {"share": 0},
            "held_out": {"tokens": 128},
            "dtype": "float32",
            "hardware": every_step,
        },
        "search": {"mixers": [window], "sample": with_keys, "check": with_keys},
        "recipe": {
            "steps": [step | {"up_to": 0.25}, step],
            "generated": {"tokens": 200},
            "held_out": {"tokens": 128},
            "report": {"lengths": [256], "tokens": 128, "long_texts": 0, "depths": 1, "key_rows": 0, "replies": 0},
            "hardware": every_step,
        },
        "surgeries/first-mixers": by_layer(
            window | {"sink_tokens": 1}, *({"type": t} for t in ("gdn", "kda", "mamba"))
        ),
    }
    if release == SECOND:
        kept = window | {"sink_tokens": 1, "kept_tokens": 8, "half_life": 16}
        files |= {
            "surgeries/kept-tokens": by_layer(None, kept, kept),
            "surgeries/sink-logits": by_layer(None, window | {"sink_logit": True}),
            "surgeries/mamba2": by_layer(None, {"type": "mamba2"}),
            "surgeries/head-groups": by_layer(
                {"type": "per_head", "kv_heads": {1: kept}},
                {"type": "per_head", "kv_heads": {0: {"type": "gdn"}, 1: window}},
            ),
        }
    return files


def write_with_release(release, folder):
    inputs = folder / "inputs"
    (inputs / "surgeries").mkdir(parents=True)
    source = subprocess.run(["git", "archive", release, "src"], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "x"], input=source.stdout, cwd=folder, check=True)
    shutil.copytree(folder / "src/regraft/recipes/library", inputs / "shipped")
    save_tiny_llama(inputs / "teacher")
    write_chats(inputs / "chats.jsonl")
    for name, content in input_files(release).items():
        (inputs / f"{name}.yaml").write_text(yaml.safe_dump(content))
    environment = os.environ | {"PYTHONPATH": str(folder / "src"), "REGRAFT_DTYPE": "float32"}
    subprocess.run([sys.executable, HERE / "write_with_release.py", release], cwd=inputs, env=environment, check=True)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One folder for all of pytest's processes."""
    if given := os.environ.get("REGRAFT_RELEASE_CACHE"):
        writers = Path(__file__).read_bytes() + (HERE / "write_with_release.py").read_bytes()
        return Path(given) / hashlib.sha256(writers).hexdigest()[:12]
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "releases"


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return request.param


@pytest.fixture
def cases(release, cache):
    """The folder of the release's cases. Tests read it and never write to it."""
    folder = cache / release
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{release}.lock"):
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            write_with_release(release, folder)
            (folder / "done").touch()
    return folder / "cases"


@pytest.fixture
def restore(cases, tmp_path, monkeypatch, quick_timing):
    """Work in a copy of the release's inputs. `restore(case)` adds that case's `out` and work folder to it.

    The copies keep their times, by which the first release knew its inputs.
    """
    shutil.copytree(cases.parent / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")
    return lambda case: shutil.copytree(cases / case, tmp_path, dirs_exist_ok=True)
