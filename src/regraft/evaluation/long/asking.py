"""Greedy replies to many questions after one prefill. A question sees only what the cache has kept."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from regraft.data.chat import ChatFormat, shared_start
from regraft.evaluation.long.contexts import Context, Prompt
from regraft.evaluation.scoring import finite
from regraft.model import RegraftForCausalLM
from regraft.model.cache import HybridCache
from regraft.model.rollback import fork


def prefill(model: RegraftForCausalLM, context: Context) -> tuple[HybridCache, Tensor]:
    """The cache, with room for any one question and its reply, and the head's input [T, D]."""
    cache = HybridCache()
    hidden = model.model(_ids(model, context.tokens), cache=cache).last_hidden_state[0]
    cache.reserve(cache.longest + max((len(each.tokens) + each.max_new_tokens for each in context.prompts), default=0))
    return cache, finite(hidden)


def ask(model: RegraftForCausalLM, cache: HybridCache, prompt: Prompt, chat: ChatFormat, stop: Collection[int]) -> str:
    """The greedy reply, as far as it takes to settle its marks."""
    written: list[int] = []
    for token in greedy(model, cache, prompt.tokens, prompt.draft):
        written.append(token)
        reply, ended = chat.reply_text(prompt.tokens, written, stop)
        if ended or prompt.question.is_settled(reply) or len(written) == prompt.max_new_tokens:
            break
    return reply


def greedy(model: RegraftForCausalLM, cache: HybridCache, prompt: list[int], draft: list[int]) -> Iterator[int]:
    """The likeliest tokens after `cache` and `prompt`, without end. `cache` can be asked again afterwards.

    As in speculative decoding, `draft` changes only the cost: one pass gives every token up to the first that differs
    from it. That settles most exact questions, right or wrong.
    """

    def likeliest(tokens: list[int], branch: HybridCache, count: int = 1) -> list[int]:
        return model(_ids(model, tokens), cache=branch, logits_to_keep=count).logits[0].argmax(-1).tolist()

    if draft:
        predicted = likeliest(prompt + draft[:-1], fork(cache), len(draft))
        verified = predicted[: shared_start(draft, predicted) + 1]
        yield from verified
        prompt = prompt + verified
    branch = fork(cache)
    while True:
        prompt = likeliest(prompt, branch)
        yield from prompt


def _ids(model: RegraftForCausalLM, tokens: Sequence[int]) -> Tensor:
    return torch.tensor([tokens], device=model.device)
