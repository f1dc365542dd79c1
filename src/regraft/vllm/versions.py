"""The releases of vLLM whose internal interfaces the plugin is written for."""

import os

from regraft.errors import UserError
from regraft.exporters.runtimes import VLLM_RELEASE

OVERRIDE = "REGRAFT_ANY_VLLM"


def is_known(version: str) -> bool:
    return version.split(".")[:2] == VLLM_RELEASE.split(".") or os.environ.get(OVERRIDE) == "1"


def require_known(version: str) -> None:
    if not is_known(version):
        raise UserError(
            f"regraft's plugin is for vLLM {VLLM_RELEASE}, and this is {version}. Install 'vllm=={VLLM_RELEASE}.*', or "
            f"set {OVERRIDE}=1 to try this one. An export of `regraft retrofit --target transformers` needs no plugin."
        )
