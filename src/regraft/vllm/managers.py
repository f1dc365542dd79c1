"""vLLM's cache managers, as our windows and our sinks need them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock, resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager, SlidingWindowManager


class WindowManager(SlidingWindowManager):
    """Caches a window at every step of a prefix, so that the second request with that prefix already shares it.

    By default vLLM caches one only at a prompt's end, and where two prompts have parted. The spare ones are as large as
    the teacher's cache, so they are evicted before any other cached block, and take only memory that is idle.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._spare: dict[str, deque[int]] = defaultdict(deque)  # the numbers of each request's spare blocks, in order

    def cache_blocks(
        self, request: Any, num_tokens: int, retention_interval: int | None = None, *, replay_boundaries: Sequence[int]
    ) -> None:
        name = request.request_id
        start = self.num_cached_block.get(name, 0)
        super().cache_blocks(request, num_tokens, retention_interval or None, replay_boundaries=replay_boundaries)
        if retention_interval == 0 and (stop := self.num_cached_block.get(name, 0)) > start:
            sizes = self.cache_hit_alignment_tokens, self.block_size, self.manager_config
            usual = self.reachable_block_mask(
                start, stop, *sizes, 0, [*replay_boundaries, request.shared_prefix_boundary]
            )
            self._spare[name].extend(number for number, is_usual in enumerate(usual, start) if not is_usual)

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, *others: Any, **named: Any
    ) -> None:
        expired = self._take_spare(
            request_id, self.get_num_skipped_tokens(processed_computed_tokens) // self.block_size
        )
        super().remove_skipped_blocks(request_id, processed_computed_tokens, *others, **named)
        if expired:
            self.block_pool.deprioritize_blocks(expired)

    def free(self, request_id: str) -> None:
        spare = self._take_spare(request_id, len(self.req_to_blocks.get(request_id, ())))
        super().free(request_id)
        self.block_pool.deprioritize_blocks(spare)

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        self._spare.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)

    def _take_spare(self, request_id: str, stop: int) -> list[KVCacheBlock]:
        """The request's spare blocks before block number `stop`, which are about to be freed."""
        numbers, blocks = self._spare.get(request_id), []
        while numbers and numbers[0] < stop:
            blocks.append(self.req_to_blocks[request_id][numbers.popleft()])
        return [block for block in blocks if block.block_hash is not None]


class SinkManager(SingleTypeKVCacheManager):
    """Gives a request only its first block. Requests with the same first block share it, however long they grow."""

    @classmethod
    def max_admission_blocks(cls, *arguments: Any, **keywords: Any) -> int:
        return 1

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *arguments: Any, **keywords: Any) -> int:
        return super().get_num_blocks_to_allocate(request_id, min(num_tokens, self.block_size), *arguments, **keywords)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[KVCacheBlock]:
        return super().allocate_new_blocks(request_id, min(num_tokens, self.block_size), num_tokens_main_model)

    def cache_blocks(self, request: Any, num_tokens: int, *arguments: Any, **keywords: Any) -> None:
        super().cache_blocks(request, min(num_tokens, self.block_size), *arguments, **keywords)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        block_size: int,
        manager_config: Any,
        alignment_tokens: int,
        **keywords: Any,
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        """With the first block cached, a hit is as long as the other caches allow."""
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)
        length = max_length // alignment_tokens * alignment_tokens
        if length and len(hashes) and (first := block_pool.get_cached_block(hashes[0], kv_cache_group_ids)):
            return tuple([block] for block in first), length
        return tuple([] for _ in kv_cache_group_ids), 0
