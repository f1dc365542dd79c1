"""vLLM's settings for a hybrid, and those that are refused."""

from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from regraft.errors import UserError
from regraft.exporters.runtimes import require
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import MODEL_TYPE
from regraft.vllm.pool_plan import paged_by_us
from regraft.vllm.sources import replaced_layers

# The others have a draft model, whose attention vLLM adds to the pool after it has been planned.
_SPECULATION = ("ngram", "ngram_gpu", "suffix")
# These build a model without `BaseModelLoader.create_model`, where the plugin joins.
_OWN_BUILDERS = ("tensorizer", "ipc_cache", "model_share", "modelexpress")


def check_settings(config: VllmConfig) -> None:
    model = config.model_config
    if model.hf_config.model_type == MODEL_TYPE:
        require(model.hf_config.served, "vllm")
        paged = paged_by_us(model.hf_config.served.mixers)
    else:
        layers = replaced_layers(model)
        paged = list(layers.values())
        model.hf_config.regraft_layers = list(layers)  # vLLM keys its cache of compiled graphs by the config
    if refused := list(_unsupported(config, paged)):
        raise UserError(f"regraft's plugin cannot serve {model.model} with {', or with '.join(refused)}.")


def _unsupported(config: VllmConfig, paged: list[AttentionSpec]) -> Iterator[str]:
    model, parallel, speculation = config.model_config, config.parallel_config, config.speculative_config
    if model.hf_config.model_type == MODEL_TYPE and config.lora_config:
        yield "--enable-lora, which needs a hybrid whose only change is the cache"
    if not paged:
        return
    if speculation and speculation.method not in _SPECULATION:
        yield f"speculative decoding by '{speculation.method}' (it takes {', '.join(_SPECULATION)})"
    if config.load_config.load_format in _OWN_BUILDERS:
        yield f"--load-format {config.load_config.load_format}"
    if model.is_mm_prefix_lm:
        yield "images whose tokens see each other (--language-model-only serves its text)"
    flags = {
        "--dtype float16 on a CPU": model.dtype == torch.float16 and current_platform.is_cpu(),
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--disable-hybrid-kv-cache-manager": config.scheduler_config.disable_hybrid_kv_cache_manager,
        # A store outside this engine could hand its pages to the teacher, or to another hybrid.
        "--kv-transfer-config": config.kv_transfer_config and config.kv_transfer_config.kv_connector,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
    }
    yield from (flag for flag, is_given in flags.items() if is_given)
