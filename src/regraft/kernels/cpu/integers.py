"""Instructions that multiply packed codes by 16-bit integers, at twice the rate of float32 and with no copy in memory.

The core is x86's product of pairs of int16, which LLVM fuses with the addition on CPUs that have VNNI. Elsewhere it is
spelt out in portable vectors. Codes count from 0, so the caller subtracts what their middle contributes.

Four query heads go together. A vector of floats is *by head* if its lanes are [entry, head], for four entries.
Packed memory is named by its address. It need not be aligned, and up to 32 bytes after it must be readable.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from regraft.kernels.cpu.simd import LANES, Array, VectorType, call_llvm, inlined, instruction, repeat
from regraft.kernels.cpu.tiles import FEATURES, pick

_BYTE, _SHORT, _INT, _LONG, _FLOAT = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()

# A register's 32-bit lanes, and its instructions that shuffle bytes and that multiply pairs.
if "+avx512vbmi" in FEATURES.split(","):
    REGISTER, _SHUFFLE, _PAIR_PRODUCTS = 16, "x86.avx512.permvar.qi.512", "x86.avx512.pmaddw.d.512"
elif "+avx2" in FEATURES:
    REGISTER, _SHUFFLE, _PAIR_PRODUCTS = 8, "x86.avx2.pshuf.b", "x86.avx2.pmadd.wd"
else:
    REGISTER, _SHUFFLE, _PAIR_PRODUCTS = 4, "", ""

# Both products keep eight registers of sums, which hides the instruction's latency.
HEADS_AT_ONCE = 4
KEYS_AT_ONCE = REGISTER // 2
CHANNELS_AT_ONCE = 2 * REGISTER
LARGEST_SHORT = 2**15 - 1
LINE = 64  # bytes in a line of the CPU's cache


@inlined
def address_of(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@instruction
def keep_rolled(typing: Any) -> Any:
    """Stop LLVM from unrolling the loop that holds it, which makes a short loop slower to run and to compile."""
    return types.void(), lambda context, builder, *_: _keep_rolled(builder)


@instruction
def prefetch_line(typing: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, builder, signature, arguments: _prefetch(builder, *arguments)


@instruction
def byte_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _BYTE.as_pointer()))

    return types.uint8(types.int64), emit


@instruction
def read_halves(typing: Any, address: Any, count: Any) -> Any:
    """Up to `LANES` of `count` finite float16. Lanes past them are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ints, floats = ir.VectorType(_INT, LANES), ir.VectorType(_FLOAT, LANES)
        halves = load_at(builder, arguments[0], _SHORT, LANES)
        if "+f16c" in FEATURES:
            numbers = builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), floats)
        else:
            magnitude = builder.and_(builder.zext(halves, ints), ints(0x7FFF))
            normal = builder.bitcast(builder.add(builder.shl(magnitude, ints(13)), ints((127 - 15) << 23)), floats)
            subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats(2.0**-24))
            numbers = builder.select(builder.icmp_signed("<", magnitude, ints(1 << 10)), subnormal, normal)
            numbers = builder.select(builder.icmp_signed("<", halves, halves.type(0)), builder.fneg(numbers), numbers)
        counts = repeat(builder, builder.trunc(arguments[1], _INT), LANES)
        return builder.select(builder.icmp_signed("<", ints(list(range(LANES))), counts), numbers, floats(None))

    return VectorType(LANES)(types.int64, types.int64), emit


@inlined
def write_half(page: Array, at: int, number: float) -> None:
    """Round to the nearest finite float16, and put its two bytes in `page`."""
    magnitude = min(abs(number), 65504.0)
    exponent = math.frexp(max(magnitude, 2.0**-14))[1] - 1
    bits = ((exponent + 14) << 10) + int(np.rint(math.ldexp(magnitude, 10 - exponent)))
    page[at], page[at + 1] = bits & 0xFF, (bits >> 8) + (0x80 if number < 0 else 0)


@instruction
def store_addresses(typing: Any, target: Any, first: Any, stride: Any) -> Any:
    """Eight int64 that rise from `first`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first, stride = (repeat(builder, each, 8) for each in arguments[1:])
        store_at(builder, arguments[0], builder.add(first, builder.mul(stride, stride.type(list(range(8))))))

    return types.void(*[types.int64] * 3), emit


@instruction
def store_shorts(typing: Any, target: Any, vector: Any) -> Any:
    """Round to the nearest int16. Returns what it stored, as floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # The sum has no bits for a fraction, so its lowest hold the integer.
        shift = arguments[1].type(1.5 * 2**23)
        shifted = builder.fadd(arguments[1], shift)
        bits = builder.bitcast(shifted, ir.VectorType(_INT, vector.lanes))
        store_at(builder, arguments[0], builder.trunc(bits, ir.VectorType(_SHORT, vector.lanes)))
        return builder.fsub(shifted, shift)

    return vector(types.int64, vector), emit


def _shuffle(order: Sequence[int]) -> Any:
    """An instruction that takes these lanes of a vector."""

    def define(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return pick(builder, values[0], values[0], order)

        return VectorType(len(order))(vector), emit

    return instruction(define)


# From one number for each of four entries, or for each of four heads, to a vector by head.
for_each_head = _shuffle([lane // 4 for lane in range(LANES)])
for_each_entry = _shuffle([lane % 4 for lane in range(LANES)])
# Of a vector by head: its first entry, its entries rotated, and its lanes as [pair of entries, head, entry] and back.
first_entry = _shuffle(range(4))
rotated_by_one = _shuffle([(lane + 4) % LANES for lane in range(LANES)])
rotated_by_two = _shuffle([(lane + 8) % LANES for lane in range(LANES)])
in_pairs = _shuffle([lane // 8 * 8 + lane % 2 * 4 + lane % 8 // 2 for lane in range(LANES)])
from_pairs = _shuffle([lane // 8 * 8 + lane % 4 * 2 + lane % 8 // 4 for lane in range(LANES)])


@instruction
def fold_by_head(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add up each four lanes of four heads' vectors, which gives one vector by head."""
    return a(a, b, c, d), lambda context, builder, signature, sums: _fold(builder, sums, builder.fadd)


@instruction
def dot_keys(typing: Any, keys: Any, bits: Any, size: Any, queries: Any, later: Any) -> Any:
    """By head, the products of four int16 queries with `KEYS_AT_ONCE` packed keys, whose addresses are at `keys`.

    `queries` are [size / 8, head, 8], padded with zeros to a multiple of 16 channels.
    Each 128 bits of a register hold eight channels of another key, so few additions across lanes are left to do.
    It also prefetches as many keys from the list at `later`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        keys, bits, size, queries, later = arguments
        with cgutils.for_range_slice(builder, _LONG(0), builder.mul(size, bits), _LONG(8 * LINE)) as (bit, _):
            _keep_rolled(builder)
            for address in _addresses(builder, later, KEYS_AT_ONCE):
                _prefetch(builder, builder.add(address, builder.udiv(bit, _LONG(8))))
        together, addresses = REGISTER // 4, _addresses(builder, keys, KEYS_AT_ONCE)
        starts = [16 * (lane // 8) for lane in range(2 * REGISTER)]
        halves = [_Unpacker(builder, bits, [*range(first, first + 8)] * together, starts) for first in (0, 8)]
        slots = [[_zeros(builder) for _ in range(HEADS_AT_ONCE)] for _ in range(2)]
        with cgutils.for_range(builder, builder.udiv(builder.add(size, _LONG(15)), _LONG(16))) as loop:
            _keep_rolled(builder)
            column, start = builder.mul(loop.index, bits), _at(builder, queries, loop.index, 32 * HEADS_AT_ONCE)
            sixteens = [load_at(builder, _at(builder, address, column, 2), _BYTE, 16) for address in addresses]
            packed = joined(builder, sixteens[:together]), joined(builder, sixteens[together:])
            for half, unpack in enumerate(halves):
                codes = [unpack(each) for each in packed]
                for head in range(HEADS_AT_ONCE):
                    eight = load_at(builder, builder.add(start, _LONG(16 * (HEADS_AT_ONCE * half + head))), _SHORT, 8)
                    query = pick(builder, eight, eight, [*range(8)] * together)
                    for own_slots, own_codes in zip(slots, codes, strict=True):
                        _add_pair_products(builder, own_slots[head], own_codes, query)
        sums = joined(builder, [_fold(builder, list(map(builder.load, each)), builder.add) for each in slots])
        return builder.sitofp(sums, ir.VectorType(_FLOAT, sums.type.count))

    return VectorType(HEADS_AT_ONCE * KEYS_AT_ONCE)(*[types.int64] * 5), emit


@instruction
def weigh_values(typing: Any, values: Any, count: Any, bits: Any, channel: Any, weights: Any, later: Any) -> Any:
    """For each of four heads, `CHANNELS_AT_ONCE` from `channel` of its weighted sum of `count` packed values.

    Their addresses are at `values`. `count` is even, and the int16 `weights` are in the order of `in_pairs`.
    It also prefetches as many values from the list at `later`.
    """
    result = types.UniTuple(VectorType(CHANNELS_AT_ONCE), HEADS_AT_ONCE)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, count, bits, channel, weights, later = arguments
        column = builder.udiv(builder.mul(channel, bits), _LONG(8))
        slots = [(_zeros(builder), _zeros(builder)) for _ in range(HEADS_AT_ONCE)]
        with cgutils.for_range(builder, builder.udiv(count, _LONG(2))) as loop:
            _keep_rolled(builder)
            for address in _addresses(builder, _at(builder, later, loop.index, 16), 2):
                _prefetch(builder, builder.add(address, column))
            addresses = _addresses(builder, _at(builder, values, loop.index, 16), 2)
            halves = _side_by_side(builder, bits, [builder.add(address, column) for address in addresses])
            for head, own_slots in enumerate(slots):
                pair = load_at(builder, _at(builder, builder.add(weights, _LONG(4 * head)), loop.index, 16), _INT, 1)
                pairs = builder.bitcast(pick(builder, pair, pair, [0] * REGISTER), halves[0].type)
                for slot, half in zip(own_slots, halves, strict=True):
                    _add_pair_products(builder, slot, half, pairs)
        # Of every eight channels, the first sum has four and the second has the others.
        order = [j % 8 // 4 * REGISTER + j // 8 * 4 + j % 4 for j in range(CHANNELS_AT_ONCE)]
        sums = [pick(builder, builder.load(low), builder.load(high), order) for low, high in slots]
        floats = ir.VectorType(_FLOAT, CHANNELS_AT_ONCE)
        return context.make_tuple(builder, result, [builder.sitofp(each, floats) for each in sums])

    return result(*[types.int64] * 6), emit


def _side_by_side(builder: Any, bits: Any, addresses: Sequence[Any]) -> list[Any]:
    """The codes of two entries, channel by channel, in the two registers that `_interleaved` would make of them."""
    if REGISTER == 16:
        # Here a shuffle reaches across the register, so it can take from both entries at once.
        both = joined(builder, [load_at(builder, address, _BYTE, 32) for address in addresses])
        channels = [[lane // 8 * 8 + first + lane % 8 // 2 for lane in range(32)] for first in (0, 4)]
        return [_Unpacker(builder, bits, each, [0, 32] * 16)(both) for each in channels]
    unpack = _Unpacker(builder, bits, range(CHANNELS_AT_ONCE), [0] * CHANNELS_AT_ONCE)
    packed = [joined(builder, [load_at(builder, address, _BYTE, 16)] * (REGISTER // 4)) for address in addresses]
    return _interleaved(builder, unpack(packed[0]), unpack(packed[1]), run=1)


class _Unpacker:
    """Emits the unpacking of a register of bytes to one of int16. The bit width is a run-time value.

    Lane i takes code `codes[i]` of the entry that begins at byte `starts[i]`.
    """

    def __init__(self, builder: Any, bits: Any, codes: Sequence[int], starts: list[int]) -> None:
        self._builder, shorts = builder, ir.VectorType(_SHORT, len(codes))
        bits = repeat(builder, builder.trunc(bits, _SHORT), len(codes))
        # A lane takes the byte in which its code begins, and the next.
        lowest_bits = builder.mul(bits, shorts(list(codes)))
        first_bytes = builder.add(builder.lshr(lowest_bits, shorts(3)), shorts(starts))
        both_bytes = builder.add(builder.mul(first_bytes, shorts(0x101)), shorts(0x100))
        self._order = builder.bitcast(both_bytes, ir.VectorType(_BYTE, 2 * len(codes)))
        self._shifts = builder.and_(lowest_bits, shorts(7))
        self._mask = builder.sub(builder.shl(shorts(1), bits), shorts(1))

    def __call__(self, packed: Any) -> Any:
        builder, shorts = self._builder, self._mask.type
        lanes = builder.bitcast(self._shuffled(packed), shorts)
        if REGISTER == 16:
            lanes = builder.lshr(lanes, self._shifts)
        else:
            # Only AVX-512 shifts each 16-bit lane by its own count.
            lanes = builder.lshr(builder.mul(lanes, builder.lshr(shorts(1 << 7), self._shifts)), shorts(7))
        return builder.and_(lanes, self._mask)

    def _shuffled(self, packed: Any) -> Any:
        builder, result = self._builder, packed
        if _SHUFFLE:
            return call_llvm(builder, _SHUFFLE, packed.type, packed, self._order)
        order = builder.and_(self._order, packed.type(15))
        for lane in map(_INT, range(16)):
            byte = builder.extract_element(packed, builder.extract_element(order, lane))
            result = builder.insert_element(result, byte, lane)
        return result


def pair_products(builder: Any, left: Any, right: Any) -> Any:
    """left[2i] · right[2i] + left[2i + 1] · right[2i + 1] in lane i, for two registers of int16."""
    if _PAIR_PRODUCTS:
        return call_llvm(builder, _PAIR_PRODUCTS, ir.VectorType(_INT, REGISTER), left, right)
    wide = builder.mul(*(builder.sext(each, ir.VectorType(_INT, 2 * REGISTER)) for each in (left, right)))
    return builder.add(*(pick(builder, wide, wide, range(first, 2 * REGISTER, 2)) for first in (0, 1)))


def _add_pair_products(builder: Any, slot: Any, left: Any, right: Any) -> None:
    builder.store(builder.add(builder.load(slot), pair_products(builder, left, right)), slot)


def _fold(builder: Any, sums: Sequence[Any], add: Any) -> Any:
    for run in 1, 2:
        sums = [add(*_interleaved(builder, *pair, run=run)) for pair in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]


def _interleaved(builder: Any, left: Any, right: Any, run: int) -> list[Any]:
    """Runs of lanes from each vector in turn: from the low half of every 128 bits, and then from the high half."""
    lanes, span, halves = left.type.count, 8 if left.type.element == _SHORT else 4, []
    for half in 0, span // 2:
        starts = [start + half + i for start in range(0, lanes, span) for i in range(0, span // 2, run)]
        order = [side + start + i for start in starts for side in (0, lanes) for i in range(run)]
        halves.append(pick(builder, left, right, order))
    return halves


def joined(builder: Any, vectors: Sequence[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [pick(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
    return vectors[0]


def _keep_rolled(builder: Any) -> None:
    """LLVM does not unroll a loop with a call in it, even to assembly that does nothing."""
    nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=("readnone", "nounwind"))


def _prefetch(builder: Any, address: Any) -> None:
    to_read_into_the_first_level = map(_INT, (0, 3, 1))
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, *to_read_into_the_first_level)


def _zeros(builder: Any) -> Any:
    return cgutils.alloca_once_value(builder, ir.VectorType(_INT, REGISTER)(None))


def _addresses(builder: Any, start: Any, count: int) -> list[Any]:
    pointer = builder.inttoptr(start, _LONG.as_pointer())
    return [builder.load(builder.gep(pointer, [_INT(i)])) for i in range(count)]


def _at(builder: Any, address: Any, index: Any, stride: int) -> Any:
    return builder.add(address, builder.mul(index, _LONG(stride)))


def load_at(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def store_at(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
