"""The CPU's kernel that ranks, quantises and packs the blocks which a decode step completes, as `pages.encode` does."""

import math
from typing import Any

import numpy as np

from regraft.kernels.cpu.integers import address_of, keep_rolled, read_halves, write_half
from regraft.kernels.cpu.simd import LANES, Array, inlined, read, round_up, scratch, splat, store
from regraft.kernels.cpu.softmax import slot_of, weigh
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.streams.quantiser import LARGEST_HALF, SMALLEST_RMS
from regraft.kernels.streams.sections import (
    COUNT,
    END,
    FIRST_RANK,
    KEY_BITS,
    KEY_CODES,
    KEY_SCALES,
    MEAN,
    OFFSETS,
    STEPS,
    VALUE_BITS,
    VALUE_CODES,
    VALUE_SCALES,
)
from regraft.plan.cache_layout import DEAD_OFFSET, STREAMS


@Threaded
def encode_blocks(first: int, last: int, arguments: Any) -> None:
    """A job is one row's KV head. It does nothing unless the token after the row's `past` completes a block."""
    keys, values, scores, rows, past, key_encoder, value_encoder, value_mean, sections = arguments[0][:9]
    pools, tables = arguments[0][9:12], arguments[0][12:]
    (_, groups, slots, size), block = keys.shape, scores.shape[2]
    for job in range(first, last):
        b, g = job // groups, job % groups
        if past[b] < 0 or (past[b] + 1) % block:
            continue
        row, start, sinks = rows[b], past[b] + 1 - block, slots - block
        dead = min(max(sinks - start, 0), block)
        order = _best_first(scores[row, g], dead)
        centred, z = scratch(block, round_up(size, LANES)), scratch(block, size)
        mean = np.empty(2 * centred.shape[1], np.uint8)
        for j in range(0, size, LANES):
            sums = splat(0, LANES)
            for offset in range(dead, block):
                keep_rolled()
                sums += read(keys, (row, g, slot_of(start + offset, sinks, slots), j))
            store(centred, (0, j), sums / max(block - dead, 1))
        for j in range(centred.shape[1]):
            write_half(mean, 2 * j, centred[0, j])

        for stream in range(STREAMS):
            section, table = sections[g, stream], tables[stream]
            page, count = pools[stream][table[b, start // block % table.shape[1]]], section[COUNT]
            for at in range(section[KEY_CODES], section[END]):
                keep_rolled()
                page[at] = 0
            for i in range(2 * size if section[MEAN] >= 0 else 0):
                keep_rolled()
                page[section[MEAN] + i] = mean[i]
            for of_values in range(2):
                held, encoder = (values, value_encoder) if of_values else (keys, key_encoder)
                for n in range(count):
                    offset = order[section[FIRST_RANK] + n]
                    page[section[OFFSETS] + n] = DEAD_OFFSET if offset < dead else offset
                    for j in range(0, size, LANES):
                        centre = read(value_mean, (g, j)) if of_values else read_halves(address_of(mean) + 2 * j, LANES)
                        store(centred, (n, j), read(held, (row, g, slot_of(start + offset, sinks, slots), j)) - centre)
                weigh(centred, encoder[g], z[:count])
                columns = (VALUE_CODES, VALUE_SCALES, VALUE_BITS) if of_values else (KEY_CODES, KEY_SCALES, KEY_BITS)
                codes, scales, bits = section[columns[0]], section[columns[1]], section[columns[2]]
                for n in range(count):
                    scale = _quantise(z[n], bits, page, codes + n * round_up(size, 8) * bits // 8)
                    write_half(page, scales + 2 * n, scale)


@inlined
def _best_first(scores: Array, sinks: int) -> Array:
    """An insertion sort, in which a token passes its equals. The block's first `sinks` tokens stay last."""
    order = np.empty(len(scores), np.int64)
    for offset in range(len(scores)):
        rank = offset
        while rank and (order[rank - 1] < sinks or scores[offset] >= scores[order[rank - 1]]):
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = offset
    return order


@inlined
def _quantise(z: Array, bits: int, page: Array, at: int) -> float:
    """Put the codes of `z` in `page`, from byte `at`. Returns their scale."""
    energy = overlap = 0.0
    for j in range(len(z)):
        keep_rolled()
        z[j] = min(max(z[j], -LARGEST_HALF), LARGEST_HALF)
        energy += z[j] * z[j]
    step, half = STEPS[bits], 1 << (bits - 1)
    gain = 1 / (step * max(math.sqrt(energy / len(z)), SMALLEST_RMS))
    for start in range(0, len(z), 8):
        word = 0
        for j in range(start, min(start + 8, len(z))):
            keep_rolled()
            cell = min(max(math.floor(z[j] * gain), -half), half - 1)
            overlap += (cell + 0.5) * z[j]
            word |= (cell + half) << (j - start) * bits
        for i in range(bits):
            keep_rolled()
            page[at + start // 8 * bits + i] = (word >> 8 * i) & 0xFF
    return energy / max(step * overlap, SMALLEST_RMS)
