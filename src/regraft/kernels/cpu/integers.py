"""Instructions that unpack codes to 16-bit integers and multiply them, at twice the rate of float32.

Their core is x86's multiplication of pairs, which LLVM fuses with the addition on CPUs that have VNNI. Elsewhere it is
spelt out in portable vectors. Memory is named by its address, and nothing needs to be aligned.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from regraft.kernels.cpu.simd import LANES, Array, VectorType, call_llvm, inlined, instruction, repeat
from regraft.kernels.cpu.tiles import FEATURES, pick

_BYTE, _SHORT, _INT, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()

# The instruction that multiplies pairs, and its 32-bit lanes.
if "+avx512bw" in FEATURES:
    _PAIR_PRODUCTS, _REGISTER = "x86.avx512.pmaddw.d.512", 16
elif "+avx2" in FEATURES:
    _PAIR_PRODUCTS, _REGISTER = "x86.avx2.pmadd.wd", 8
else:
    _PAIR_PRODUCTS, _REGISTER = "x86.sse2.pmadd.wd" if "+sse2" in FEATURES else "", 4

# Both products keep eight registers of sums, which hides the instruction's latency.
HEADS_AT_ONCE = 4
KEYS_AT_ONCE = max(_REGISTER // 2, 4)
CHANNELS_AT_ONCE = 2 * _REGISTER
CODES_AT_ONCE = 32
LARGEST_SHORT = 2**15 - 1


@inlined
def address_of(array: Array) -> int:
    return np.int64(array.ctypes.data)


@instruction
def prefetch_line(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

    return types.void(types.int64), emit


@instruction
def byte_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _BYTE.as_pointer()))

    return types.uint8(types.int64), emit


@instruction
def load_halves(typing: Any, address: Any) -> Any:
    """`LANES` finite float16. Not every CPU converts them, and the result is finite whatever the bytes are."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ints, floats = ir.VectorType(_INT, LANES), ir.VectorType(_FLOAT, LANES)
        halves = builder.sext(_load(builder, arguments[0], _SHORT, LANES), ints)
        magnitude = builder.and_(halves, ints(0x7FFF))
        normal = builder.add(builder.shl(magnitude, ints(13)), ints((127 - 15) << 23))
        subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, floats), floats(2.0**-24)), ints)
        bits = builder.select(builder.icmp_signed("<", magnitude, ints(1 << 10)), subnormal, normal)
        return builder.bitcast(builder.or_(bits, builder.and_(halves, ints(-1 << 31))), floats)

    return VectorType(LANES)(types.int64), emit


@inlined
def write_half(page: Array, at: int, number: float) -> None:
    """Round to the nearest finite float16, and put its two bytes in `page`."""
    magnitude = min(abs(number), 65504.0)
    exponent = math.frexp(max(magnitude, 2.0**-14))[1] - 1
    bits = ((exponent + 14) << 10) + int(np.rint(math.ldexp(magnitude, 10 - exponent)))
    page[at], page[at + 1] = bits & 0xFF, (bits >> 8) + (0x80 if number < 0 else 0)


@instruction
def store_shorts(typing: Any, address: Any, vector: Any) -> Any:
    """Round to the nearest int16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # The sum has no bits for a fraction, so its lowest hold the integer.
        shifted = builder.fadd(arguments[1], arguments[1].type(1.5 * 2**23), flags=["contract"])
        bits = builder.bitcast(shifted, ir.VectorType(_INT, vector.lanes))
        _store(builder, arguments[0], builder.trunc(bits, ir.VectorType(_SHORT, vector.lanes)))

    return types.void(types.int64, vector), emit


@instruction
def unpack_levels(typing: Any, source: Any, count: Any, bits: Any, target: Any) -> Any:
    """Turn `count` packed codes c into the odd int16 2c − (2^bits − 1). It goes on to a multiple of `CODES_AT_ONCE`.

    Each bit width has its own loop of a few instructions, since only constant shuffles are portable.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, count, bits, target = arguments
        shorts, done = ir.VectorType(_SHORT, CODES_AT_ONCE), builder.append_basic_block("unpacked")
        turns = builder.udiv(builder.add(count, count.type(CODES_AT_ONCE - 1)), count.type(CODES_AT_ONCE))
        switch = builder.switch(bits, done)
        for width in range(2, 9):
            case = builder.append_basic_block(f"bits{width}")
            switch.add_case(bits.type(width), case)
            builder.position_at_end(case)
            # A lane takes two bytes, from the one with the bit below its code, so that a right shift leaves 2c.
            below = [j * width - 1 for j in range(CODES_AT_ONCE)]
            order = [max(bit // 8 + second, 0) for bit in below for second in (0, 1)]
            with cgutils.for_range(builder, turns) as loop:
                packed = _load(builder, _at(builder, source, loop.index, CODES_AT_ONCE * width // 8), _BYTE, 32)
                lanes = builder.bitcast(pick(builder, packed, packed, order), shorts)
                doubled = builder.and_(
                    builder.lshr(lanes, shorts([bit % 8 for bit in below])), shorts((2 << width) - 2)
                )
                levels = builder.sub(doubled, shorts((1 << width) - 1))
                _store(builder, _at(builder, target, loop.index, 2 * CODES_AT_ONCE), levels)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.int64] * 4), emit


@instruction
def dot_keys(typing: Any, keys: Any, width: Any, queries: Any) -> Any:
    """For each of `HEADS_AT_ONCE` queries, its products with `KEYS_AT_ONCE` rows of int16 `keys` [:, width].

    `queries` are int16 [width / 8, HEADS_AT_ONCE, 8], so eight channels of a key meet all the heads in one product.
    """
    result = types.UniTuple(VectorType(KEYS_AT_ONCE), HEADS_AT_ONCE)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        keys, width, queries = arguments
        rows = [_at(builder, keys, width, 2 * key) for key in range(KEYS_AT_ONCE)]
        slots = [[_zeros(builder) for _ in rows] for _ in range(0, 4 * HEADS_AT_ONCE, _REGISTER)]
        with cgutils.for_range(builder, builder.udiv(width, width.type(8))) as loop:
            eights = [_load(builder, _at(builder, row, loop.index, 16), _SHORT, 8) for row in rows]
            repeated = [pick(builder, eight, eight, [*range(8)] * (_REGISTER // 4)) for eight in eights]
            start = _at(builder, queries, loop.index, 16 * HEADS_AT_ONCE)
            for part, own_slots in enumerate(slots):
                query = _load(builder, builder.add(start, start.type(4 * _REGISTER * part)), _SHORT, 2 * _REGISTER)
                for slot, key in zip(own_slots, repeated, strict=True):
                    _add_pair_products(builder, slot, key, query)
        heads = []
        for own_slots in slots:
            # A head has four lanes in each sum. Two folds leave it the totals of four keys there.
            sums = [builder.load(slot) for slot in own_slots]
            for run in 1, 2:
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [builder.add(*_interleaved(builder, *pair, run, 4)) for pair in pairs]
            floats = [builder.sitofp(each, ir.VectorType(_FLOAT, _REGISTER)) for each in sums]
            for first in range(0, _REGISTER, 4):
                lanes = [key // 4 * _REGISTER + first + key % 4 for key in range(KEYS_AT_ONCE)]
                heads.append(pick(builder, floats[0], floats[-1], lanes))
        return context.make_tuple(builder, result, heads)

    return result(*[types.int64] * 3), emit


@instruction
def weigh_values(typing: Any, values: Any, width: Any, count: Any, weights: Any, stride: Any) -> Any:
    """For each of `HEADS_AT_ONCE` rows of int16 `weights` [:, stride], its product with int16 `values` [count, width].

    It covers the first `CHANNELS_AT_ONCE` columns. An odd `count` is rounded up, so the next weight must be 0.
    """
    result = types.UniTuple(VectorType(CHANNELS_AT_ONCE), HEADS_AT_ONCE)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, width, count, weights, stride = arguments
        rows = [_at(builder, weights, stride, 2 * head) for head in range(HEADS_AT_ONCE)]
        slots = [(_zeros(builder), _zeros(builder)) for _ in rows]
        with cgutils.for_range(builder, builder.udiv(builder.add(count, count.type(1)), count.type(2))) as loop:
            first = _at(builder, values, builder.mul(loop.index, width), 4)
            both = (_load(builder, row, _SHORT, CHANNELS_AT_ONCE) for row in (first, _at(builder, first, width, 2)))
            halves = _interleaved(builder, next(both), next(both), 1, 8)
            for row, own_slots in zip(rows, slots, strict=True):
                pair = builder.load(builder.inttoptr(_at(builder, row, loop.index, 4), _INT.as_pointer()), align=2)
                pairs = builder.bitcast(repeat(builder, pair, _REGISTER), halves[0].type)
                for slot, half in zip(own_slots, halves, strict=True):
                    _add_pair_products(builder, slot, half, pairs)
        # Of every eight channels, the first sum has four and the second has the others.
        order = [j % 8 // 4 * _REGISTER + j // 8 * 4 + j % 4 for j in range(CHANNELS_AT_ONCE)]
        sums = [pick(builder, builder.load(low), builder.load(high), order) for low, high in slots]
        floats = ir.VectorType(_FLOAT, CHANNELS_AT_ONCE)
        return context.make_tuple(builder, result, [builder.sitofp(each, floats) for each in sums])

    return result(*[types.int64] * 5), emit


def _add_pair_products(builder: Any, slot: Any, left: Any, right: Any) -> None:
    """Add left[2i] · right[2i] + left[2i + 1] · right[2i + 1] to lane i of the sums in `slot`."""
    sums = builder.load(slot)
    if _PAIR_PRODUCTS:
        products = call_llvm(builder, _PAIR_PRODUCTS, sums.type, left, right)
    else:
        wide = builder.mul(*(builder.sext(each, ir.VectorType(_INT, 2 * _REGISTER)) for each in (left, right)))
        products = builder.add(*(pick(builder, wide, wide, range(first, 2 * _REGISTER, 2)) for first in (0, 1)))
    builder.store(builder.add(sums, products), slot)


def _interleaved(builder: Any, left: Any, right: Any, run: int, span: int) -> list[Any]:
    """Runs of lanes from each vector in turn: first from the low half of every `span` lanes, then from the high half.

    A span is 128 bits, within which x86 shuffles in one instruction.
    """
    lanes, halves = left.type.count, []
    for half in 0, span // 2:
        starts = [start + half + i for start in range(0, lanes, span) for i in range(0, span // 2, run)]
        order = [side + start + i for start in starts for side in (0, lanes) for i in range(run)]
        halves.append(pick(builder, left, right, order))
    return halves


def _zeros(builder: Any) -> Any:
    return cgutils.alloca_once_value(builder, ir.VectorType(_INT, _REGISTER)(None))


def _at(builder: Any, address: Any, index: Any, stride: int) -> Any:
    return builder.add(address, builder.mul(index, index.type(stride)))


def _load(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
