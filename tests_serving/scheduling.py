"""vLLM's real config, scheduler and cache manager for a model, stepped with made-up tokens in place of the model."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests_serving.engines import core_of, engine


@contextmanager
def scheduled(folder, kv_bytes, max_model_len, **options):
    """An `LLM` whose weights are not read, and whose model never runs. It schedules asynchronously, as on a GPU."""
    from vllm.v1.executor.abstract import Executor

    options = {"max_num_seqs": 1024, "max_num_batched_tokens": 2048, "load_format": "dummy"} | options
    with (
        mock.patch.dict(os.environ, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1", WHEEL_ON_CPU_ASYNC="1"),
        mock.patch.object(Executor, "compile_or_warm_up_model", return_value=[]),
        engine(folder, kv_cache_memory_bytes=kv_bytes, max_model_len=max_model_len, **options) as llm,
    ):
        yield llm


def random_prompts(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.integers(3, 259, length).tolist() for length in lengths)


def most_admitted(llm, prompts):
    """How many of `prompts`, an endless iterator, are decoding at once when no more fit. None of them finishes."""
    from vllm import SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request, RequestStatus

    core, sampling, decoding = core_of(llm), SamplingParams(max_tokens=2**20, ignore_eos=True), 0
    scheduler, numbered = core.scheduler, enumerate(prompts)
    while True:
        while sum(each.num_tokens for each in scheduler.waiting) < scheduler.max_num_scheduled_tokens:
            number, prompt = next(numbered)
            scheduler.add_request(Request(str(number), prompt, sampling, None, block_hasher=core.request_block_hasher))
        step = scheduler.schedule()
        requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        if step.preempted_req_ids or all(each.num_output_tokens for each in requests):
            break
        sampled = [[7] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
        scheduler.update_from_output(step, ModelRunnerOutput(list(step.num_scheduled_tokens), sampled))
        decoding = sum(each.num_output_tokens > 0 for each in scheduler.running)
    scheduler.update_from_output(step, ModelRunnerOutput(list(step.num_scheduled_tokens), [[] for _ in requests]))
    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    scheduler.reset_prefix_cache()
    return decoding
