"""How a model's caches share vLLM's pool of blocks, and so how many requests a KV budget admits.

vLLM gives every layer pages of one size in bytes, and one block table to each group of layers that keep their tokens
alike. Our pages are smaller, and differ from layer to layer. So pages with one retention lie side by side in a slab,
which is one layer to vLLM. `plan_pool` chooses the size of a slab, and the tokens that it covers, to waste least.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from regraft.plan.cache_layout import STREAMS, CacheLayout

PREFIX_STEP = 128  # prefixes are shared in steps of so many tokens, unless --block-size is given
NATIVE_TOKENS = 16  # in a block of vLLM's own attention, on a GPU
EXACT, SINKS = STREAMS, STREAMS + 1  # a layer's other parts, where a stream's number is expected

_ALIGNMENT = 16
_EXACT_PAGE_TOKENS = (8, 16, 32, 64, 128, 256)
_LENGTHS = (1024, 8192, 32768)  # of the requests whose memory a plan is judged by
_GROUP_COST = 0.01  # as a share of memory, since vLLM works on each group for each request on every step
_SIZES_IN_A_DOUBLING = 32


class Retention(NamedTuple):
    """Which of a request's blocks are held. Only layers that agree on it can share a block table."""

    kind: Literal["stream", "exact", "sinks", "attention", "state"]
    """The last two are vLLM's own layers."""
    reach: int | None = None
    """How many tokens before the next one are kept, if not all."""

    def blocks(self, length: int, tokens: int) -> int:
        """The blocks of `tokens` tokens that a request holds on the step which brings it to `length`."""
        if self.kind == "sinks":
            return 1
        if self.kind == "state":
            return 1 + (length % tokens == 1)  # it is copied to a new block, so that the old one can be shared
        expired = 0 if self.reach is None else max(length - 1 - self.reach, 0) // tokens
        return math.ceil(length / tokens) - expired


class NativeLayer(NamedTuple):
    """A layer that vLLM serves itself."""

    retention: Retention
    page_bytes: int
    tokens: int


@dataclass(frozen=True)
class LayerShare:
    """One rank's KV heads of a layer that our kernels serve."""

    kv_heads: int
    head_size: int
    element_bytes: int
    window: int | None
    """The latest tokens that are exact, the query's own among them. None is all."""
    sinks: int
    layout: CacheLayout | None = None

    @property
    def token_bytes(self) -> int:
        """Of one exact token's keys and values."""
        return 2 * self.kv_heads * self.head_size * self.element_bytes

    def retentions(self) -> dict[int, Retention]:
        """For each part that holds anything."""
        parts = {EXACT: Retention("exact", self.window - 1 if self.window else None)}
        if self.sinks:
            parts[SINKS] = Retention("sinks")
        if layout := self.layout:
            parts |= {s: Retention("stream", layout.lifetimes[s]) for s in range(STREAMS) if layout.page_bytes(s)}
        return parts

    def part_bytes(self, part: int, tokens: int) -> int:
        """What a part takes of a block of `tokens` tokens."""
        if part == SINKS:
            return _round_up(self.sinks * self.token_bytes, _ALIGNMENT)
        if part == EXACT:
            scores = 4 * self.kv_heads if self.layout else 0
            return _round_up(tokens * (self.token_bytes + scores), _ALIGNMENT)
        assert self.layout is not None
        return tokens // self.layout.block * self.layout.page_bytes(part)


class Piece(NamedTuple):
    rank: int
    layer: int
    part: int


@dataclass(frozen=True)
class Shelf:
    """The layers, as vLLM counts them, that have one retention and `tokens` tokens in a block."""

    retention: Retention
    tokens: int
    layers: int
    places: Mapping[Piece, tuple[int, int]]
    """Each of our pieces' slab, and its first byte there."""


@dataclass(frozen=True)
class PoolPlan:
    page_bytes: int
    shelves: tuple[Shelf, ...]

    @property
    def group_size(self) -> int:
        """The layers in each of vLLM's groups, by its rule."""
        counts = [shelf.layers for shelf in self.shelves]
        return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    @property
    def block_bytes(self) -> int:
        """What one block takes of a rank's KV budget."""
        return self.group_size * self.page_bytes

    @property
    def prefix_step(self) -> int:
        """Prefixes are shared in steps of so many tokens."""
        return math.lcm(*(shelf.tokens for shelf in self.shelves))

    def groups(self, shelf: Shelf) -> int:
        return math.ceil(shelf.layers / self.group_size)

    def request_bytes(self, length: int) -> int:
        """What a request of this length holds while it decodes."""
        blocks = (self.groups(shelf) * shelf.retention.blocks(length, shelf.tokens) for shelf in self.shelves)
        return sum(blocks) * self.block_bytes

    def admission_bytes(self, length: int, in_flight: int) -> int:
        """What must be free to admit a prompt, since a window holds all the tokens that are being read.

        `in_flight` is --max-num-batched-tokens, and twice that with asynchronous scheduling.
        """

        def blocks(shelf: Shelf) -> int:
            whole, reach = Retention(shelf.retention.kind).blocks(length, shelf.tokens), shelf.retention.reach
            return whole if reach is None else min(whole, math.ceil((reach + in_flight) / shelf.tokens) + 1)

        return sum(self.groups(shelf) * blocks(shelf) for shelf in self.shelves) * self.block_bytes

    def admitted(self, budget: int, length: int, in_flight: int) -> int:
        """How many requests of this length run at once in `budget` bytes a rank. vLLM keeps one block back."""
        free = budget // self.block_bytes * self.block_bytes - self.block_bytes
        return max((free - self.admission_bytes(length, in_flight)) // self.request_bytes(length) + 1, 0)


def plan_pool(
    layers: Sequence[Sequence[LayerShare]], natives: Sequence[NativeLayer] = (), step: int = PREFIX_STEP
) -> PoolPlan:
    """Plan one rank's pool. Each of `layers` has a share for every rank, since all must declare the same slabs.

    Every block of ours covers a divisor of `step` tokens, which must be a multiple of 8 and of each cache's block.
    """
    pieces: dict[Retention, dict[Piece, LayerShare]] = {}
    for layer, shares in enumerate(layers):
        for rank, share in enumerate(shares):
            for part, retention in share.retentions().items():
                pieces.setdefault(retention, {})[Piece(rank, layer, part)] = share
    if not pieces:
        page = max(native.page_bytes for native in natives)
        return PoolPlan(page, tuple(_native_shelves(natives, page)))

    options = [_Options(retention, shares, step) for retention, shares in pieces.items()]
    pages = _page_sizes(options, natives, step)
    # vLLM's groups are as deep as its smallest shelf, so empty slabs on ours can save it many groups of its own layers.
    depths = range(1, min(Counter(native.retention for native in natives).values(), default=1) + 1)
    least = [
        sum(each.bytes_held(length) for each in options)
        + sum(native.page_bytes * native.retention.blocks(length, native.tokens) for native in natives)
        for length in _LENGTHS
    ]

    def cost(shelf: Shelf, page: int, depth: int) -> float:
        held = [shelf.retention.blocks(length + shelf.tokens // 2, shelf.tokens) for length in _LENGTHS]
        memory = sum(blocks * depth * page / ideal for blocks, ideal in zip(held, least, strict=True)) / len(least)
        return math.ceil(shelf.layers / depth) * (memory + _GROUP_COST)

    def plan(page: int, depth: int) -> PoolPlan:
        ours = [min(each.shelves(page, depth), key=lambda shelf: cost(shelf, page, depth)) for each in options]
        return PoolPlan(page, (*ours, *_native_shelves(natives, page)))

    plans = (plan(page, depth) for page in pages for depth in depths)
    return min(plans, key=lambda each: sum(cost(shelf, each.page_bytes, each.group_size) for shelf in each.shelves))


class _Options:
    """The ways to shelve the pieces that have one retention."""

    def __init__(self, retention: Retention, shares: Mapping[Piece, LayerShare], step: int) -> None:
        lengths: Sequence[int] = [step]
        if retention.kind == "exact":
            lengths = _EXACT_PAGE_TOKENS
        elif retention.kind == "stream":
            block = math.lcm(*(share.layout.block for share in shares.values() if share.layout))
            lengths = range(block, step + 1, block)
        self.retention = retention
        self.sizes = {
            tokens: {piece: share.part_bytes(piece.part, tokens) for piece, share in shares.items()}
            for tokens in lengths
            if step % tokens == 0
        }

    @property
    def smallest_page(self) -> int:
        return max(self.sizes[min(self.sizes)].values())

    def total(self, tokens: int) -> int:
        """The first rank's bytes in one block."""
        return sum(size for piece, size in self.sizes[tokens].items() if piece.rank == 0)

    def bytes_held(self, length: int) -> int:
        return self.total(min(self.sizes)) * self.retention.blocks(length, min(self.sizes))

    def shelves(self, page: int, depth: int) -> Iterator[Shelf]:
        for tokens, sizes in self.sizes.items():
            if max(sizes.values()) <= page:
                places = _pack(sizes, page)
                slabs = 1 + max(slab for slab, _ in places.values())
                yield Shelf(self.retention, tokens, _round_up(slabs, depth), places)


def _page_sizes(options: Sequence[_Options], natives: Sequence[NativeLayer], step: int) -> list[int]:
    """vLLM pads a smaller state to our page, and lengthens the blocks of attention whose page divides it."""
    smallest = max(*(each.smallest_page for each in options), *(native.page_bytes for native in natives), 0)
    if attention := [native for native in natives if native.retention.kind == "attention"]:
        widest = max(attention, key=lambda native: native.page_bytes)
        first = math.ceil(math.log2(smallest / widest.page_bytes))
        last = max(first, int(math.log2(step / widest.tokens)))
        return [widest.page_bytes << doublings for doublings in range(first, last + 1)]
    largest = max(smallest, *(each.total(max(each.sizes)) for each in options if each.retention.kind != "exact"))
    count = _SIZES_IN_A_DOUBLING * (math.ceil(math.log2(largest / smallest)) + 1)
    return sorted({_round_up(smallest * 2 ** (n / _SIZES_IN_A_DOUBLING), _ALIGNMENT * step) for n in range(count)})


def _native_shelves(natives: Sequence[NativeLayer], page: int) -> Iterator[Shelf]:
    def tokens(native: NativeLayer) -> int:
        stretches = native.retention.kind == "attention" and page % native.page_bytes == 0
        return native.tokens * (page // native.page_bytes if stretches else 1)

    for (retention, length), count in Counter((native.retention, tokens(native)) for native in natives).items():
        yield Shelf(retention, length, count, {})


def _pack(sizes: Mapping[Piece, int], page: int) -> dict[Piece, tuple[int, int]]:
    """Put each piece, largest first, in the first of its rank's slabs that has room for it."""
    places, used = {}, dict[int, list[int]]()
    for piece in sorted(sizes, key=sizes.__getitem__, reverse=True):
        slabs = used.setdefault(piece.rank, [])
        slab = next((number for number, taken in enumerate(slabs) if taken + sizes[piece] <= page), len(slabs))
        if slab == len(slabs):
            slabs.append(0)
        places[piece] = slab, slabs[slab]
        slabs[slab] += sizes[piece]
    return places


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
