"""The places where the plugin joins vLLM's start-up. For any other model, they do only what vLLM does.

vLLM's own hooks are registered for one architecture or one load format, and an overlay is tied to neither.
"""

import functools
from typing import Any

from torch import nn
from vllm import __version__
from vllm.config import VllmConfig

from regraft.surgery.architecture import MODEL_TYPE
from regraft.vllm.config import config_for_vllm
from regraft.vllm.sources import is_hybrid
from regraft.vllm.versions import is_known, require_known


@functools.cache
def install_hooks() -> None:
    _hook_settings()
    if is_known(__version__):
        _hook_config()
        _hook_models()
        _hook_scheduler()


def _hook_settings() -> None:
    """This one runs before any worker starts. In a release that we do not know, it only refuses our models."""
    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def verify_with_ours(config: VllmConfig) -> None:
        if config.model_config is not None and is_hybrid(config.model_config.hf_config):
            require_known(__version__)
            from regraft.vllm.settings import check_settings

            check_settings(config)
        verify(config)

    VllmConfig.try_verify_and_update_config = verify_with_ours


def _hook_config() -> None:
    """Only vLLM is shown a stock config. transformers, in the same program, would not find its weights by one."""
    from vllm.transformers_utils.config import HFConfigParser

    parse = HFConfigParser.parse

    @functools.wraps(parse)
    def parse_with_ours(*arguments: Any, **keywords: Any) -> tuple[dict[str, Any], Any]:
        keys, config = parse(*arguments, **keywords)
        return keys, config_for_vllm(keys, config.name_or_path) if keys.get("model_type") == MODEL_TYPE else config

    HFConfigParser.parse = parse_with_ours


def _hook_models() -> None:
    """This one runs in each worker, once vLLM has built the model and before it loads the weights."""
    from vllm.model_executor.model_loader import BaseModelLoader

    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_with_ours(loader: Any, vllm_config: VllmConfig, model_config: Any, prefix: str = "") -> nn.Module:
        model = create(loader, vllm_config, model_config, prefix)
        if is_hybrid(model_config.hf_config):
            # These import numba, and a CPU worker that starts with it loaded crashes while it searches its modules.
            from regraft.vllm.overlay import replace_attention
            from regraft.vllm.slabs import declare_slabs

            replace_attention(model, vllm_config)
            declare_slabs(vllm_config)
        return model

    BaseModelLoader.create_model = create_with_ours


def _hook_scheduler() -> None:
    """A recurrent state can be cached only if a chunk ends where its block does.

    vLLM ends chunks at multiples of the smallest block of any cache, which it takes for the state's. Ours are smaller.
    """
    from vllm.v1.core.sched.scheduler import Scheduler

    start = Scheduler.__init__

    @functools.wraps(start)
    def start_with_ours(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        start(scheduler, *arguments, **keywords)
        if scheduler.need_mamba_block_aligned_split and is_hybrid(scheduler.vllm_config.model_config.hf_config):
            scheduler.cache_config.block_size = scheduler.block_size  # which is a multiple of every cache's

    Scheduler.__init__ = start_with_ours
