"""A real teacher and its hybrids. A setting names each, and a hybrid that is not named is retrofitted briefly."""

import os
import subprocess
import sys
from pathlib import Path

from regraft.surgery.blueprint import open_model

TEACHER = os.environ.get("REGRAFT_TEACHER", "HuggingFaceTB/SmolLM2-135M-Instruct")


def teacher(name=TEACHER):
    """Its folder, since the servers run offline."""
    blueprint = open_model(name)
    for weight in blueprint.plan.values():
        weight.rows(0, 1)  # downloads the shard
    return blueprint.folder


def gdn_hybrid(scratch):
    return _hybrid("REGRAFT_GDN_HYBRID", scratch / "gdn", "--mixer", "gdn", "--layers", "15", "--target", "gguf")


def default_hybrid(scratch):
    return _hybrid("REGRAFT_DEFAULT_HYBRID", scratch / "default")


def stock_hybrid(scratch):
    return _hybrid("REGRAFT_STOCK_HYBRID", scratch / "stock", "--target", "gguf", "--cache", "0.3")


def _hybrid(setting, out, *flags):
    if given := os.environ.get(setting):
        return Path(given).absolute()
    command = [sys.executable, "-m", "regraft", "retrofit", TEACHER, out, "--tokens", "40000", *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return out
