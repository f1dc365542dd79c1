"""Instructions between packed codes, vectors of floats, and vectors whose lanes each hold two int16.

A tile of queries multiplies such pairs by a key's codes exactly, and at twice the rate of float32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from regraft.kernels.cpu.integers import REGISTER, joined, load_at, pair_products, store_at
from regraft.kernels.cpu.simd import LANES, Vector, VectorType, call_llvm, inlined, instruction, repeat, splat
from regraft.kernels.cpu.tiles import larger, pick

_SHORT, _INT, _LONG, _FLOAT = *map(ir.IntType, (16, 32, 64)), ir.FloatType()


@instruction
def read_levels(typing: Any, address: Any, bits: Any) -> Any:
    """`LANES` packed codes c, as the odd numbers 2c − (2^bits − 1). It reads `bits` + 8 bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (address, bits), ints = arguments, ir.VectorType(_INT, LANES)
        words = [load_at(builder, each, _LONG, 1) for each in (address, builder.add(address, bits))]
        shifted = [builder.lshr(pick(builder, word, word, [0] * 8), _places(builder, bits)) for word in words]
        largest = builder.sub(builder.shl(ints(1), repeat(builder, builder.trunc(bits, _INT), LANES)), ints(1))
        codes = builder.and_(builder.trunc(joined(builder, shifted), ints), largest)
        return builder.sitofp(builder.sub(builder.add(codes, codes), largest), ir.VectorType(_FLOAT, LANES))

    return VectorType(LANES)(types.int64, types.int64), emit


@instruction
def store_codes(typing: Any, address: Any, bits: Any, codes: Any) -> Any:
    """Pack `LANES` whole numbers below 2^bits. Up to 6 zeros follow their bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, bits, numbers = arguments
        numbers = builder.zext(builder.fptosi(numbers, ir.VectorType(_INT, LANES)), ir.VectorType(_LONG, LANES))
        for first, target in (0, address), (8, builder.add(address, bits)):
            shifted = builder.shl(pick(builder, numbers, numbers, range(first, first + 8)), _places(builder, bits))
            store_at(builder, target, call_llvm(builder, "vector.reduce.or.v8i64", _LONG, shifted))

    return types.void(types.int64, types.int64, codes), emit


def _places(builder: Any, bits: Any) -> Any:
    """The lowest bit of each of a word's eight codes."""
    return builder.mul(repeat(builder, bits, 8), ir.VectorType(_LONG, 8)(list(range(8))))


@instruction
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(*[types.int64] * 3), emit


@instruction
def floor(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, f"floor.v{vector.lanes}f32", arguments[0].type, arguments[0])

    return vector(vector), emit


@inlined
def clamp(x: Vector, least: float, most: float) -> Vector:
    """For `LANES` lanes. NaN becomes `least`."""
    return 0.0 - larger(0.0 - larger(x, splat(least, LANES)), splat(-most, LANES))


@instruction
def paired_shorts(typing: Any, first: Any, second: Any) -> Any:
    """Both vectors, rounded to int16 and packed into one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, ints = arguments[0].type, ir.VectorType(_INT, first.lanes)
        # The sum has no bits for a fraction, so its lowest hold the integer.
        sums = (builder.fadd(each, floats(1.5 * 2**23), flags=["contract"]) for each in arguments)
        low, high = (builder.bitcast(each, ints) for each in sums)
        return builder.bitcast(builder.or_(builder.and_(low, ints(0xFFFF)), builder.shl(high, ints(16))), floats)

    return first(first, second), emit


@instruction
def short_products(typing: Any, numbers: Any, row: Any, vectors: Any, depth: Any, lanes: Any) -> Any:
    """Four rows of `numbers`, from `row` on, times the first `depth` rows of `vectors`. Both hold `paired_shorts`.

    It gives four vectors of floats. The sums must fit in 32 bits.
    """
    result = types.UniTuple(VectorType(lanes.literal_value), 4)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2))
        ints, shorts = ir.VectorType(_INT, REGISTER), ir.VectorType(_SHORT, 2 * REGISTER)
        starts = range(0, lanes.literal_value, REGISTER)
        slots = [[cgutils.alloca_once_value(builder, ints(None)) for _ in starts] for _ in range(4)]

        def address(array: Any, row: Any, column: Any) -> Any:
            down, across = map(builder.mul, (row, column), cgutils.unpack_tuple(builder, array.strides))
            return builder.add(builder.ptrtoint(array.data, _LONG), builder.add(down, across))

        with cgutils.for_range(builder, arguments[3]) as loop:
            parts = [load_at(builder, address(right, loop.index, _LONG(j)), _SHORT, 2 * REGISTER) for j in starts]
            for each, own_slots in enumerate(slots):
                pair = load_at(builder, address(left, builder.add(arguments[1], _LONG(each)), loop.index), _INT, 1)
                pairs = builder.bitcast(pick(builder, pair, pair, [0] * REGISTER), shorts)
                for slot, part in zip(own_slots, parts, strict=True):
                    builder.store(builder.add(builder.load(slot), pair_products(builder, part, pairs)), slot)
        sums = [joined(builder, [builder.load(slot) for slot in own_slots]) for own_slots in slots]
        floats = ir.VectorType(_FLOAT, lanes.literal_value)
        return context.make_tuple(builder, result, [builder.sitofp(each, floats) for each in sums])

    return result(numbers, types.int64, vectors, types.int64, lanes), emit
