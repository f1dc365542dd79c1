"""The forecast's counts of requests, against vLLM's own scheduler and cache manager. `pytest -s` prints both."""

import itertools

import numpy as np
import pytest

import regraft
from tests_serving.engines import core_of
from tests_serving.scheduling import most_admitted, random_prompts, scheduled

KV_BYTES, LONGEST = 2**29, 8192
# What vLLM sets by itself on an L4, where the CPU's defaults differ.
ON_AN_L4 = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
# The CPU's attention takes no blocks of 16 tokens, which a GPU has.
OPTIONS = {"teacher": {"block_size": 32}, "kv8": {"block_size": 32, "kv_cache_dtype": "fp8"}, "hybrid": {}}


@pytest.fixture(scope="module", params=OPTIONS)
def served(request, teacher, default_hybrid):
    name = request.param
    folder = default_hybrid if name == "hybrid" else teacher
    with scheduled(folder, KV_BYTES, LONGEST, **ON_AN_L4, **OPTIONS[name]) as llm:
        yield name, llm


def forecast(hybrid, lengths, prefix=None):
    return regraft.forecast(hybrid, device="l4", kv_memory=KV_BYTES, lengths=lengths, shared_prefix=prefix)


@pytest.mark.parametrize("length", [1000, 7800])
def test_the_most_that_are_admitted(served, default_hybrid, length):
    name, llm = served
    expected = forecast(default_hybrid, f"{length}+1").loads[name].requests
    real = most_admitted(llm, random_prompts(itertools.repeat(length)))
    print(f"\n{name}, {length}: forecast {expected}, vLLM {real}")
    assert expected == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize(
    ("lengths", "prefix"),
    [("100+300", None), ("500+100:70%,4k+200:30%", None), ("4300+100", 4000), ("2000+20", None)],
)
def test_those_that_run_under_a_full_load(served, default_hybrid, lengths, prefix):
    name, llm = served
    found = forecast(default_hybrid, lengths, prefix)
    real = mean_running(llm, found.deployment)
    print(f"\n{name}, {lengths} after {prefix}: forecast {found.loads[name].running}, vLLM {real:.1f}")
    assert found.loads[name].running == pytest.approx(real, rel=0.15)


def mean_running(llm, deployment):
    """The mean number of requests in a step, while others always wait. The first replies' steps are left out."""
    from vllm import SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request, RequestStatus

    core, rng, counts = core_of(llm), np.random.default_rng(0), []
    scheduler, (prefix,) = core.scheduler, random_prompts([deployment.prefix_tokens], seed=1)
    kinds = [kind for kind in deployment.lengths for _ in range(round(10 * kind.share))]
    arriving = enumerate(itertools.cycle(kinds[index * 3 % len(kinds)] for index in range(len(kinds))))
    warm_up = max(kind.reply for kind in kinds) * 3 // 2
    for _ in range(2 * warm_up + 100):
        while len(scheduler.waiting) < 8:
            number, kind = next(arriving)
            prompt = prefix + rng.integers(3, 259, kind.prompt - len(prefix)).tolist()
            # Replies of one length would all end together.
            sampling = SamplingParams(max_tokens=round(kind.reply * rng.uniform(0.7, 1.3)), ignore_eos=True)
            scheduler.add_request(Request(f"{number}", prompt, sampling, None, block_hasher=core.request_block_hasher))
        step = scheduler.schedule()
        requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        sampled = [[7] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
        scheduler.update_from_output(step, ModelRunnerOutput(list(step.num_scheduled_tokens), sampled))
        counts.append(len(requests))
    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    scheduler.reset_prefix_cache()
    return np.mean(counts[warm_up:])
