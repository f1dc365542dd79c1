"""vLLM's engine in this process, which is the Python that install.sh makes for it."""

import gc
import os
import uuid
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests_serving.scores import Reply
from tests_serving.servers import VLLM_SETTINGS

os.environ.update(VLLM_SETTINGS, VLLM_ENABLE_V1_MULTIPROCESSING="0")


@contextmanager
def without_subprocesses():
    """vLLM inspects a model's class in a new Python, only to keep CUDA out of this one. That takes ten seconds."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        yield


@contextmanager
def engine(folder, **options):
    """An `LLM` with vLLM's defaults, but for its memory, and for the compiler, which takes a minute on a CPU."""
    from vllm import LLM

    gc.collect()
    gc.freeze()  # vLLM collects garbage many times as it starts
    small = {"max_model_len": 2048, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.1}
    with without_subprocesses():
        llm = LLM(str(folder), **small | {"enforce_eager": True, "disable_log_stats": False} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def engine_config(folder, **options):
    """All that vLLM settles before it starts a worker."""
    from vllm import EngineArgs

    with without_subprocesses():
        return EngineArgs(str(folder), **options).create_engine_config()


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def replies(llm, prompts, length=24, salt=None, **options):
    """The greedy replies to prompts that arrive together. Only prompts with one `salt` share prefixes."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
    requests = [{"prompt_token_ids": prompt, "cache_salt": salt or uuid.uuid4().hex} for prompt in prompts]
    found = []
    for prompt, result in zip(prompts, llm.generate(requests, sampling, use_tqdm=False, **options), strict=True):
        tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        scores = np.array([step[token].logprob for step, token in zip(steps, tokens, strict=True)])
        found.append(Reply(prompt, tokens, scores, result.num_cached_tokens))
    return found


def plain_replies(llm, prompts, length=24, **options):
    """Each prompt alone, in one chunk, with nothing cached."""
    return [replies(llm, [prompt], length, **options)[0] for prompt in prompts]


def tokens_of(found):
    return [reply.tokens for reply in found]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
