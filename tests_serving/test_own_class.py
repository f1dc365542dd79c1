"""One small supernet holds every mixer, so a fault in any of them moves its log-probabilities."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from regraft.execution.weights import load_model
from tests.exporters.hybrids import GDN, MAMBA2, save_hybrid
from tests_serving import servers
from tests_serving.engines import engine, plain_replies, replies, tokens_of
from tests_serving.hybrids import LIMITS as CACHED_LIMITS
from tests_serving.scores import SIZES, assert_ours, random_prompt, vllm_reply

CACHE = {"block": 16, "lifetimes": [16, 96, None], "heads": [{"kept": [14, 6, 2], "key_bits": 6, "value_bits": 5}]}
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
OTHERS = {"mamba2": MAMBA2, "cache": {"type": "attention", "cache": CACHE}}
# Shorter than the sinks and than a window; and several pages long.
PROMPTS = [random_prompt(length, seed=length) for length in (1, 3, 20, 130, 400)]


@pytest.fixture(scope="module")
def supernet(tmp_path_factory):
    layer = {"type": "stochastic", "mixers": MIXERS | OTHERS}
    placements = {"placements": {"every": list(MIXERS)}}
    return save_hybrid(tmp_path_factory.mktemp("plugin") / "net", [layer] * len(MIXERS), surgery=placements, **SIZES)


def ours(supernet, placement):
    return load_model(supernet, dtype=torch.float32, placement=placement)


def test_chunks_batches_and_shared_prefixes_give_the_plain_tokens(supernet):
    with engine(supernet, dtype="float32", hf_overrides={"placement": "every"}, max_num_batched_tokens=448) as llm:
        plain, together = plain_replies(llm, PROMPTS), replies(llm, PROMPTS, salt="shared")
        warm = replies(llm, PROMPTS[-1:], salt="shared")
    assert_ours(ours(supernet, "every"), plain + together + warm, "float32")
    assert tokens_of(together + warm) == tokens_of(plain + plain[-1:])
    assert warm[0].cached == 384


def test_vllm_serve_compiles_on_two_ranks_in_bfloat16(supernet):
    """GDN then runs on vLLM's kernels."""
    flags = "--hf-overrides", '{"placement": "every"}', "--tensor-parallel-size", 2
    with servers.vllm(supernet, *flags, compiled=True) as client, ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert_ours(ours(supernet, "every"), list(pool.map(lambda each: vllm_reply(client, each), PROMPTS)), "bfloat16")


@pytest.mark.parametrize(
    "placement",
    [
        ["full", "window", "logits", "full", "logits"] * 2,
        ["mamba", "kda", "gdn", "mamba2", "gdn"] * 2,
        ["cache", "heads", "gdn", "full", "window"] * 2,
    ],
    ids=["keys", "states", "caches"],
)
def test_other_placements(supernet, placement):
    with engine(supernet, dtype="float32", hf_overrides={"placement": placement}) as llm:
        found = replies(llm, PROMPTS)
    assert_ours(ours(supernet, placement), found, "float32", *[CACHED_LIMITS] * ("cache" in placement))
