"""Models with compressed caches, in every layer or among other mixers, beside one pass of our own model."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from regraft.execution.weights import load_model
from tests.exporters.hybrids import GDN, save_hybrid
from tests_serving import servers
from tests_serving.scores import COMPRESSED_LIMITS, SIZES, assert_ours, random_prompt, vllm_reply


def cache_mixer(*heads):
    """A cache whose blocks complete and expire within a short prompt. A head is its counts and its bits."""
    heads = [dict(zip(("kept", "key_bits", "value_bits"), head, strict=True)) for head in heads]
    return {"type": "attention", "cache": {"block": 16, "sinks": 2, "lifetimes": [16, 96, None], "heads": heads}}


LAYERS = [
    cache_mixer(((14, 6, 2), 6, 3), ((9, 9, 0), 4, 8)) | {"softmax_scale": 0.2},
    cache_mixer(((3, 3, 3), 8, 5), ((0, 0, 0), 2, 2)),
    cache_mixer(((16, 8, 0), 5, 4), ((5, 0, 0), 7, 6)),
]
# Shorter than the sinks and than a block; one past a block; and past every lifetime.
PROMPTS = [random_prompt(length, seed=length) for length in (1, 3, 17, 65, 130, 400)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("cache") / "hybrid", LAYERS, **SIZES)


@pytest.fixture(scope="module")
def ours(hybrid):
    return load_model(hybrid, dtype=torch.float32)


def at_once(client, prompts, length=24):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: vllm_reply(client, prompt, length), prompts))


def assert_near(model, replies, dtype="float32"):
    assert_ours(model, replies, dtype, COMPRESSED_LIMITS)


def tokens_of(replies):
    return [reply.tokens for reply in replies]


class TestInLittleMemory:
    """Prompts are read in chunks that end within blocks, and vLLM caches a prefix at every one of its blocks."""

    @pytest.fixture(scope="class")
    @staticmethod
    def client(hybrid):
        flags = "--max-num-batched-tokens", 250, "--block-size", 32, "--prefix-cache-retention-interval", 32
        with servers.vllm(hybrid, "--dtype", "float32", *flags, "--num-gpu-blocks-override", 120) as client:
            yield client

    def test_lone_and_concurrent_requests(self, client, ours):
        lone, together = [vllm_reply(client, prompt, cache_salt="lone") for prompt in PROMPTS], at_once(client, PROMPTS)
        assert_near(ours, lone + together)
        assert tokens_of(together) == tokens_of(lone)

    def test_a_prefix_is_shared_from_within_an_earlier_chunk(self, client, ours):
        """By the end of the first prompt's chunk, the short-lived pages that the others need had expired."""
        first = random_prompt(240, seed=0)
        prompts = [first, *(first[:100] + random_prompt(9, seed) for seed in (1, 2)), first + PROMPTS[2]]
        replies = [vllm_reply(client, prompt) for prompt in prompts]
        assert_near(ours, replies)
        assert [reply.cached for reply in replies[2:]] == [96, 224]
        cold = [vllm_reply(client, prompt, cache_salt=str(salt)) for salt, prompt in enumerate(prompts)]
        assert tokens_of(replies) == tokens_of(cold)

    def test_requests_that_bring_one_new_prefix_together(self, client, ours):
        assert_near(ours, at_once(client, [random_prompt(129, seed=3)] * 4))

    def test_preempted_requests_go_on(self, client, ours):
        replies = at_once(client, [random_prompt(20, seed) for seed in range(14)], 160)
        metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
        assert float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", metrics, re.MULTILINE)[1]) > 0
        assert_near(ours, replies)


def test_two_ranks_with_vllms_own_blocks_and_chunks(hybrid, ours):
    with servers.vllm(hybrid, "--dtype", "float32", "--tensor-parallel-size", 2) as client:
        replies = [*at_once(client, PROMPTS), vllm_reply(client, PROMPTS[-1] + PROMPTS[2])]
    assert_near(ours, replies)
    assert replies[-1].cached == 256


def test_a_supernet_may_have_caches_beside_states_and_groups_of_heads(tmp_path):
    heads = {"type": "per_head", "kv_heads": {"1": {"window_size": 40, "sink_tokens": 4}}}
    layer = {"type": "stochastic", "mixers": {"full": {}, "cache": LAYERS[0], "heads": heads, "gdn": GDN}}
    placement = ["cache", "heads", "gdn", "cache"]
    supernet = save_hybrid(tmp_path / "net", [layer] * 4, surgery={"placements": {"mixed": placement}}, **SIZES)
    flags = "--hf-overrides", '{"placement": "mixed"}', "--max-num-batched-tokens", 50, "--block-size", 32
    with servers.vllm(supernet, "--dtype", "float32", *flags) as client:
        replies = [*at_once(client, PROMPTS), *(vllm_reply(client, PROMPTS[-1] + PROMPTS[2]) for _ in range(2))]
    assert_near(load_model(supernet, dtype=torch.float32, placement=placement), replies)
    assert replies[-1].cached > 200


def test_real_blocks_beside_vllms_own_attention_compile_in_bfloat16(tmp_path):
    cache = {"cache": {"heads": [{"kept": [96, 40, 16], "key_bits": 6, "value_bits": 3}]}}
    hybrid = save_hybrid(tmp_path / "hybrid", [cache, None, {"window_size": 40}, cache], **SIZES)
    with servers.vllm(hybrid, "--dtype", "bfloat16", compiled=True) as client:
        replies = at_once(client, [*PROMPTS, random_prompt(890, seed=0)])
    assert_near(load_model(hybrid, dtype=torch.float32), replies, "bfloat16")
