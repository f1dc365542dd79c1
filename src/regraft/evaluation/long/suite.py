"""The plan of the suite and its run. A job is one context, which each model reads once.

Every question goes on from that one prefill, so it sees only what the cache has kept.
"""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, shared_start
from regraft.data.long_texts import KINDS
from regraft.evaluation.long.contexts import Context, ContextWriter, Prompt
from regraft.evaluation.long.haystacks import HAYSTACKS, questions_a_round
from regraft.evaluation.long.key_tokens import ScoredTail
from regraft.evaluation.long.questions import NeedleMaker
from regraft.evaluation.long.results import Item, Job, JobResult, summary
from regraft.evaluation.scoring import NO_MEMO, Memo, finite
from regraft.evaluation.sizes import LongSuite
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.model.cache import HybridCache
from regraft.model.decoding import stop_tokens
from regraft.model.rollback import fork
from regraft.terminal import progress, say

# More needles would crowd out the text, and compete for a cache that keeps only some tokens.
_TOKENS_A_DENSITY, _MOST_DENSITY = 2000, 8
_SHORTEST_CONTEXT = 128  # tokens beside the question and the chat template


def measure_long_suite(
    model: RegraftForCausalLM,
    teacher: RegraftForCausalLM | None,
    tokenizer: PreTrainedTokenizerBase,
    sizes: LongSuite,
    seed: int,
    memo: Memo = NO_MEMO,
) -> dict[str, Any]:
    """Measure `long_suite`. The result is empty if no question fits."""
    models = [model] if teacher is None else [model, teacher]
    jobs = [job for job in plan(sizes) if ContextWriter(tokenizer, job.length).room >= _SHORTEST_CONTEXT]
    results = run_jobs(jobs, models, tokenizer, seed, memo)
    if not any(result.items for result in results):
        say(f"Leaving out the long-context suite: no question fits in {max(sizes.lengths):,} tokens.")
        return {}
    return {"long_suite": summary(results)}


def run_jobs(
    jobs: list[Job], models: list[RegraftForCausalLM], tokenizer: PreTrainedTokenizerBase, seed: int, memo: Memo
) -> list[JobResult]:
    """Run each job on `models`: the model, and then its teacher if it has one."""
    results = []
    with progress("Long-context suite", sum(job.length for job in jobs), "tokens") as shown:
        for result in share(jobs, lambda job: _run(job, models, tokenizer, seed, memo.within(job))):
            results.append(result)
            shown.advance(result.job.length)
    return results


def highest_density(length: int) -> int:
    return min(max(length // _TOKENS_A_DENSITY, 1), _MOST_DENSITY)


def plan(sizes: LongSuite) -> list[Job]:
    """The jobs that ask enough questions at each length, in the fewest rounds and then at the lowest density.

    A round has one context of every kind. A suite that is smaller than any round takes only the first kinds.
    """
    jobs = []
    for length in sizes.lengths:
        densities = range(1, highest_density(length) + 1)
        rounds = math.ceil(sizes.questions / questions_a_round(densities[-1]))
        density = next(each for each in densities if rounds * questions_a_round(each) >= sizes.questions)
        haystacks = list(HAYSTACKS)[: math.ceil(len(HAYSTACKS) * sizes.questions / questions_a_round(1))]
        synthetic = min(length, sizes.synthetic_length or length)
        jobs += [
            Job(haystack, length if haystack in KINDS else synthetic, density, number)
            for haystack in haystacks
            for number in range(rounds)
        ]
    return list({(job.haystack, job.length, job.round): job for job in jobs}.values())


def _run(
    job: Job, models: list[RegraftForCausalLM], tokenizer: PreTrainedTokenizerBase, seed: int, memo: Memo
) -> JobResult:
    writer = ContextWriter(tokenizer, job.length)
    maker = NeedleMaker(random.Random(f"long suite {seed} {job.haystack} {job.length} {job.round}"))
    context = HAYSTACKS[job.haystack](writer, maker, job.density)
    if not context.prompts:
        return JobResult(job, [], None)
    tail = ScoredTail(context, job.density) if job.haystack in KINDS else None

    def read(model: RegraftForCausalLM) -> tuple[list[str], Tensor]:
        """The replies, and the head's input for the tail, off the device. One long KV cache is alive at a time."""
        (cache, hidden), stop = prefill(model, context), stop_tokens(model, tokenizer)
        hidden = tail.predicting(hidden).cpu() if tail else Tensor()
        return [ask(model, cache, prompt, writer.chat, stop) for prompt in context.prompts], hidden

    readings = [read(models[0]), *(memo.once("reading", read, teacher) for teacher in models[1:])]
    replies, predicting = zip(*readings, strict=True)
    items = [Item(job, prompt.question, *both) for prompt, *both in zip(context.prompts, *replies, strict=True)]
    longest = len(context.tokens) + max(len(prompt.tokens) + prompt.max_new_tokens for prompt in context.prompts)
    return JobResult(job, items, tail.figures(models, predicting, writer.opening, memo) if tail else None, longest)


def prefill(model: RegraftForCausalLM, context: Context) -> tuple[HybridCache, Tensor]:
    """Read a context. Return the cache, with room for any one question and its reply, and the head's input [T, D]."""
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
