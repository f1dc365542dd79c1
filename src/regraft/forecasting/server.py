"""One model in vLLM under a full load: the requests that it admits, and the tokens that it writes a second.

With n requests running, the time for a request of P prompt tokens and R reply tokens is

    prefill(P) + R × step(n) ÷ n,    step(n) = max(reading the weights, multiplying by them) + n × reading a cache.

Requests are at every stage of their replies, and each kind is present in proportion to its share × R.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from regraft.forecasting.deployment import Deployment, Lengths
from regraft.forecasting.host import Host
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.perf.cost import CPU_TOKEN_COST, cache_cost
from regraft.plan.block_pool import PoolPlan
from regraft.plan.cache_flags import CacheFlag
from regraft.surgery.architecture import Architecture
from regraft.vllm.pool_plan import kv_heads_of, pool_plan

_STAGES = 16  # of its reply, at which a request is sampled
_STEPS_IN_FLIGHT = 2  # under vLLM's asynchronous scheduling


class Load(BaseModel):
    """What a server does when more requests wait than it admits. Rates are 0 if it admits none."""

    request_bytes: int
    """The KV cache of the mean running request, over all GPUs, without the prefix that it shares."""
    requests_in_memory: int
    requests: int
    """The most that it admits at once. vLLM's default --max-num-seqs may allow fewer than the memory holds."""
    running: int
    """Fewer still, if replies end as fast as it can read new prompts."""
    tokens_per_second: float
    """Of replies, with the time for their prompts counted."""
    decode_tokens_per_second: float
    prefill_time_share: float
    cache_time_share: float
    """The part of all the time that goes on reading the KV cache."""


@dataclass(frozen=True)
class Server:
    model: Architecture
    host: Host
    flag: CacheFlag | None = None

    @cached_property
    def kv_memory(self) -> float:
        return self.host.kv_memory(self.model)

    def load(self, deployment: Deployment) -> Load:
        limits, reply = self.host.limits, deployment.mean_reply
        shared = {kind: self._reused(deployment.prefix_of(kind)) for kind in deployment.lengths}
        own = _mean_running(deployment, lambda kind, tokens: self._pool.request_bytes(tokens - shared[kind]))
        fitting = self._fitting(shared, own)
        admitted = min(fitting, limits.requests)

        # A step has a token of each running request, and the rest of its tokens bring the next requests in.
        prompt = sum(kind.share * (kind.prompt - start) for kind, start in shared.items())
        running = min(admitted, math.ceil(limits.step_tokens * reply / (prompt + reply)))
        overall = decoding = cache = prefill = 0.0
        if running:
            cache = _mean_running(deployment, lambda _, tokens: self._cache_seconds(tokens))
            decoding = 1 / (self._weights_seconds(admitted) / admitted + cache)
            # A step that reads a prompt is bound by arithmetic, so its other requests get the weights' bytes free.
            with_prompt = min(running * prompt / reply / max(limits.step_tokens - running, 1), 1)
            weights = with_prompt * self._token_seconds + (1 - with_prompt) * self._weights_seconds(running) / running
            prefill = sum(kind.share * self._prefill_seconds(start, kind.prompt) for kind, start in shared.items())
            overall = 1 / (weights + cache + prefill / reply)
        return Load(
            request_bytes=round(own * self.host.gpus),
            requests_in_memory=fitting,
            requests=admitted,
            running=running,
            tokens_per_second=overall,
            decode_tokens_per_second=decoding,
            prefill_time_share=prefill / reply * overall,
            cache_time_share=cache * overall,
        )

    def step_seconds(self, batch: int, context: int) -> float:
        return self._weights_seconds(batch) + batch * self._cache_seconds(context)

    def holding(self, context: int) -> int:
        """Count the requests that fit if each has reached `context` tokens."""
        return self._fitting({Lengths(prompt=context, reply=0): 0}, self._pool.request_bytes(context))

    # Memory, on one GPU

    @cached_property
    def _pool(self) -> PoolPlan:
        return pool_plan(self.model.mixers, self.host.itemsize, self.host.gpus, self.flag)

    def _reused(self, prefix: int) -> int:
        """vLLM reuses a prefix up to where the blocks of every kind end together."""
        return prefix - prefix % math.lcm(*(shelf.tokens for shelf in self._pool.shelves))

    def _fitting(self, shared: dict[Lengths, int], own: float) -> int:
        """Count the requests of `own` bytes that fit. `shared` has the tokens of each kind that are held only once."""
        pool, in_flight = self._pool, _STEPS_IN_FLIGHT * self.host.limits.step_tokens
        free = (self.kv_memory // pool.block_bytes - 1) * pool.block_bytes
        if max(pool.admission_bytes(kind.tokens, in_flight) for kind in shared) > free:
            return 0  # vLLM does not start without room for its longest request
        if prefix := max(shared.values()):
            free -= pool.request_bytes(prefix)
        # A window holds all of a prompt's tokens while they are being read.
        unread = [kind.prompt - start for kind, start in shared.items()]
        extra = np.array([max(pool.admission_bytes(new, in_flight) - pool.request_bytes(new), 0) for new in unread])
        if extra.any():  # the queue waits for the first in line, and the longer the more room that one needs
            free -= round(np.average(extra, weights=extra * [kind.share for kind in shared]))
        return max(int(free / own), 1)

    # Time

    def _cache_seconds(self, tokens: int) -> float:
        return float(np.interp(tokens, *self._cache_costs)) / self.host.rates.bandwidth

    @cached_property
    def _cache_costs(self) -> tuple[list[int], list[float]]:
        """Lengths, and what a GPU reads of one request at each."""
        lengths, layers = _doublings(self.model.context_limit), self.model.mixers
        return lengths, [sum(self._layer_cost(spec, length) for spec in layers) for length in lengths]

    def _layer_cost(self, spec: MixerSpec, tokens: int) -> float:
        host = self.host
        if isinstance(spec, AttentionSpec) and spec.cache:
            # Its heads differ, and every layer waits for the GPU that has the largest.
            shares = {range(spec.head_groups)[kv_heads_of(spec, rank, host.gpus)] for rank in range(host.gpus)}
            return max(cache_cost(spec.of_heads(heads), tokens, host.itemsize, host.on_cpu) for heads in shares)
        cost = cache_cost(spec, tokens, host.itemsize, host.on_cpu)
        if not spec.reach:
            return cost / host.gpus
        if self.flag is not None:
            on_a_cpu = CPU_TOKEN_COST * spec.cache_bytes(tokens, 2)
            cost = on_a_cpu if host.on_cpu else spec.flag_cache_bytes(self.flag, tokens, host.itemsize)
        return cost / min(host.gpus, self._kv_heads)  # with fewer KV heads than GPUs, each GPU reads a copy of one

    @cached_property
    def _kv_heads(self) -> int:
        return max((spec.head_groups for spec in self.model.attentions), default=self.host.gpus)

    def _weights_seconds(self, batch: int) -> float:
        host, head = self.host, self.model.vocab_size * self.model.hidden_size
        read = float(np.interp(batch, *self._weights_read))
        nbytes = (read - head) * host.weight_bits / 8 + head * host.itemsize
        rows_a_weight = batch * self._active_parameters / read  # an expert multiplies only the rows that picked it
        reading = host.device.weight_cost(rows_a_weight) * nbytes / host.rates.bandwidth
        return max(reading / host.gpus + batch * self._exchange_seconds, batch * self._token_seconds)

    @cached_property
    def _token_seconds(self) -> float:
        """What a decoded token takes besides its KV cache, where arithmetic is the limit."""
        return self._token_flops(with_head=True) / self.host.rates.flops / self.host.gpus + self._exchange_seconds

    @cached_property
    def _weights_read(self) -> tuple[list[int], list[float]]:
        batches = _doublings(self.host.limits.requests)
        return batches, list(map(self.model.weights_read, batches))

    def _prefill_seconds(self, start: int, end: int) -> float:
        flops = (end - start) * self._token_flops(with_head=False)
        flops += sum(4 * width * (_pairs(end, seen) - _pairs(start, seen)) for seen, width in self._widths.items())
        return flops / self.host.rates.flops / self.host.gpus + (end - start) * self._exchange_seconds

    def _token_flops(self, with_head: bool) -> float:
        """In FLOPs of 16 bits. Those of 8 bits take half the time."""
        head = self.model.vocab_size * self.model.hidden_size
        in_layers = (self._active_parameters - head) * (1 if self.host.multiplies_in_8_bits else 2)
        return in_layers + (2 * head if with_head else 0)

    @cached_property
    def _exchange_seconds(self) -> float:
        """For one token: two all-reduces in each layer, in each of which a GPU sends 2 (N − 1) ÷ N of its vector."""
        gpus, vector = self.host.gpus, self.model.hidden_size * self.host.itemsize
        return 2 * len(self.model.mixers) * 2 * (gpus - 1) / gpus * vector / self.host.rates.link

    @cached_property
    def _active_parameters(self) -> float:
        return self.model.active_parameters

    @cached_property
    def _widths(self) -> Counter[float]:
        """The channels of all queries, by the keys that they see. Prefill takes a compressed cache for a whole one."""
        widths = Counter[float]()
        for spec in (member for mixer in self.model.mixers for member in mixer.main.members):
            if isinstance(spec, AttentionSpec):
                widths[math.inf if spec.cache else spec.slots] += spec.heads * spec.head_size
        return widths


def _mean_running(deployment: Deployment, figure: Callable[[Lengths, int], float]) -> float:
    """Average a figure over the running requests. It is given a request's kind, and the length that it has reached."""
    kinds, stages = deployment.lengths, [(stage + 0.5) / _STAGES for stage in range(_STAGES)]
    sums = [sum(figure(kind, kind.prompt + math.ceil(stage * kind.reply)) for stage in stages) for kind in kinds]
    return float(np.average(sums, weights=[kind.share * kind.reply for kind in kinds])) / _STAGES


def _doublings(most: int) -> list[int]:
    """Return the powers of two up to the first that reaches `most`. Costs are about linear between them."""
    return [1 << power for power in range((most - 1).bit_length() + 1)]


def _pairs(tokens: int, seen: float) -> float:
    """Count the pairs of a query and a key in a text, if each query sees at most `seen` keys."""
    growing = min(tokens, seen)
    return growing * (tokens - growing / 2)
