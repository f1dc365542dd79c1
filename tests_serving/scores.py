"""Log-probabilities of a server's own greedy tokens, beside ours for the same tokens."""

from typing import NamedTuple

import numpy as np
import torch

from tests_serving.servers import MODEL

# The smallest model that vLLM's CPU kernels take, and the mean and largest error that it may show. In bfloat16,
# our own model has a mean error of 0.043 on the plugin's ten-layer supernet.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
LIMITS = {"float32": (1e-4, 1e-3), "cancelled norms": (1e-3, 1e-2), "bfloat16": (0.05, 0.25)}


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    scores: np.ndarray
    cached: int = 0


def random_prompt(length, seed):
    return np.random.default_rng(seed).integers(3, 259, length).tolist()


def vllm_reply(client, prompt, length=24, **options):
    request = {"model": MODEL, "prompt": prompt, "max_tokens": length, "temperature": 0, "logprobs": 0}
    request |= {"ignore_eos": True, "return_token_ids": True, **options}
    answer = client.post("/completions", body=request, cast_to=object)
    choice, details = answer["choices"][0], answer["usage"]["prompt_tokens_details"] or {}
    scores = np.array(choice["logprobs"]["token_logprobs"])
    return Reply(prompt, choice["token_ids"], scores, details.get("cached_tokens", 0))


def llama_replies(client, prompt):
    """The likeliest next tokens, each as a reply. The one generated is forced: llama.cpp rejects broken UTF-8."""
    request = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 10, "logit_bias": [["a", 100]]}
    step = client.post("/completions", body=request, cast_to=object)["choices"][0]["logprobs"]["content"][0]
    return [Reply(prompt, [token["id"]], np.array([token["logprob"]])) for token in step["top_logprobs"]]


@torch.no_grad()
def errors(model, replies):
    """For each token of the replies, how far its log-probability is from the one that `model` gives it."""
    found = []
    for prompt, tokens, scores, _ in replies:
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        found.append(abs(logits.log_softmax(-1)[range(len(tokens)), tokens].numpy() - scores))
    return np.concatenate(found)


def assert_ours(model, replies, dtype, limits=LIMITS):
    found = errors(model, replies)
    print(f"log-probability error over {len(found)} tokens: mean {found.mean():.2g}, largest {found.max():.2g}")
    assert found.mean() < limits[dtype][0]
    assert found.max() < limits[dtype][1]
