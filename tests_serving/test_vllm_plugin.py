"""One small supernet holds every mixer but the cache, so a fault in any of them moves its log-probabilities."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from regraft.execution.weights import load_model
from tests.exporters.hybrids import GDN, MAMBA2, save_hybrid
from tests_serving import servers
from tests_serving.scores import LIMITS, SIZES, assert_ours, random_prompt, vllm_reply

MIXERS = {
    "full": {"type": "attention", "rotary": {"type": "yarn", "original_context_length": 64}},
    "window": {"type": "attention", "window_size": 40, "add_linear_biases": True},
    "sinks": {"type": "attention", "window_size": 24, "sink_tokens": 4, "qk_norm": {}},
    "logits": {"type": "attention", "window_size": 30, "sink_logit": True},
    "scaled": {"type": "attention", "window_size": 36, "sink_tokens": 2, "softmax_scale": 0.2},
    "heads": {"type": "per_head", "kv_heads": {"1": {"window_size": 296, "sink_tokens": 4}}},
    "mixed_heads": {"type": "per_head", "kv_heads": {"0": {"type": "gdn"}, "1": {"window_size": 9}}},
    "gdn": GDN | {"key_heads": 2},
    "kda": {"type": "kda"},
    "mamba": {"type": "mamba", "add_linear_biases": True},
}
# Shorter than the sinks, than a window and than a chunk; one past a chunk; and several pages long.
PROMPTS = [random_prompt(length, seed=length) for length in (1, 3, 20, 51, 130, 400)]
EVERY_MIXER = ("--hf-overrides", '{"placement": "every"}')
CHUNKED = ("--max-num-batched-tokens", 50, "--block-size", 32, "--enable-prefix-caching")
WHOLE = ("--no-enable-prefix-caching",)


@pytest.fixture(scope="module")
def supernet(tmp_path_factory):
    layer = {"type": "stochastic", "mixers": MIXERS | {"mamba2": MAMBA2}}
    placements = {"placements": {"every": list(MIXERS)}}
    return save_hybrid(tmp_path_factory.mktemp("plugin") / "net", [layer] * len(MIXERS), surgery=placements, **SIZES)


@pytest.fixture(scope="module")
def ours(supernet):
    return load_model(supernet, dtype=torch.float32, placement="every")


@pytest.fixture(scope="module", params=LIMITS)
def dtype(request):
    """GDN runs on vLLM's kernels in bfloat16, and on ours in float32."""
    return request.param


@pytest.fixture(scope="module")
def whole(supernet, dtype):
    """The replies to lone requests, each prompt read in one pass."""
    with servers.vllm(supernet, "--dtype", dtype, *EVERY_MIXER, *WHOLE) as client:
        return [vllm_reply(client, prompt, 48) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def client(supernet, dtype, whole):
    with servers.vllm(supernet, "--dtype", dtype, *EVERY_MIXER, *CHUNKED) as client:
        yield client


def cold(client, prompt):
    return vllm_reply(client, prompt, 48, cache_salt=uuid.uuid4().hex)


def at_once(client):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(lambda prompt: cold(client, prompt), PROMPTS))


def assert_match(model, replies, expected, dtype):
    """In bfloat16 a near tie may fall the other way, and from there only our own model can judge a reply."""
    assert_ours(model, replies, dtype)
    for reply, other in zip(replies, expected, strict=True):
        same = np.cumprod(np.equal(reply.tokens, other.tokens)).astype(bool)
        assert same.all() or dtype == "bfloat16"
        np.testing.assert_allclose(reply.scores[same], other.scores[same], atol=LIMITS[dtype][1])


def test_lone_requests_match_our_model(ours, whole, dtype):
    assert_ours(ours, whole, dtype)


def test_a_chunked_prompt_matches_a_whole_one(ours, client, whole, dtype):
    assert_match(ours, [cold(client, prompt) for prompt in PROMPTS], whole, dtype)


def test_concurrent_requests_match_lone_ones(ours, client, whole, dtype):
    assert_match(ours, at_once(client), whole, dtype)


def test_a_repeated_prefix_matches_a_cold_run(ours, client, dtype):
    prompts = [PROMPTS[-1], PROMPTS[-1] + PROMPTS[2]]
    assert vllm_reply(client, prompts[0]).cached == 0
    warm = [vllm_reply(client, prompt, 48) for prompt in prompts]
    assert all(reply.cached > 200 for reply in warm)
    assert_match(ours, warm, [cold(client, prompt) for prompt in prompts], dtype)


def test_two_ranks_share_the_heads(supernet, ours):
    with servers.vllm(supernet, *EVERY_MIXER, "--tensor-parallel-size", 2) as client:
        assert_ours(ours, at_once(client), "bfloat16")


def test_it_compiles_as_vllm_does_by_default(supernet, ours):
    with servers.vllm(supernet, *EVERY_MIXER, compiled=True) as client:
        assert_ours(ours, at_once(client), "bfloat16")


@pytest.mark.parametrize(
    "placement",
    [
        ["full", "window", "logits", "full", "logits"] * 2,
        ["mamba", "kda", "sinks", "scaled", "gdn", "mamba2", "sinks", "scaled", "gdn", "mamba2"],
    ],
    ids=["keys", "states"],
)
def test_a_model_may_keep_only_keys_or_only_states(supernet, placement):
    overrides = json.dumps({"placement": placement})
    with servers.vllm(supernet, "--dtype", "float32", "--hf-overrides", overrides) as client:
        assert_ours(load_model(supernet, dtype=torch.float32, placement=placement), at_once(client), "float32")
