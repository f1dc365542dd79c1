"""Finds a request's tokens and blocks in its pages, as `regraft.kernels.streams.page_tables` describes.

The kernels take these tuples:

    exact       keys, values and scores of the window, and then keys and values of the sinks
    tables      those of the window, the sinks and the three streams
    runs        for each run of a request's tokens: its first row of the inputs, its request, its first index, its size
    rule        the window, the scale and the soft cap, which is 0 if there is none
"""

from typing import Any

from regraft.kernels.cpu.integers import address_of
from regraft.kernels.cpu.simd import Array, inlined


@inlined
def place_of(table: Array, r: int, number: int, per_page: int) -> tuple[int, int]:
    """Return the page of a token or block of request `r`, and its place in that page."""
    column, place = (0, number) if number < per_page else divmod(number, per_page)  # a division is slow
    return table[r, column if column < table.shape[1] else column % table.shape[1]], place


@inlined
def block_address(pool: Array, table: Array, r: int, number: int) -> int:
    page, part = place_of(table, r, number, pool.shape[1])
    return address_of(pool) + page * pool.strides[0] + part * pool.strides[1]


@inlined
def exact_run(exact: Any, tables: Any, r: int, g: int, start: int, oldest: int, stop: int) -> tuple[int, Array, Array]:
    """Find the next tokens from `start` that lie together, of the sinks and those from `oldest` up to `stop`.

    Returns the index of the first, and their keys and values [n, d].
    """
    keys, values, _, sink_keys, sink_values = exact
    if start < sink_keys.shape[2]:
        return start, sink_keys[tables[1][r, 0], g, start:stop], sink_values[tables[1][r, 0], g, start:stop]
    start = max(start, oldest)
    page, slot = place_of(tables[0], r, start, keys.shape[2])
    return start, keys[page, g, slot : slot + stop - start], values[page, g, slot : slot + stop - start]
