"""The gated delta rule. With a head's state S [K, V], each token does

    P = diag(decay)·S        e = v − Pᵀk        S = P + k (βe)ᵀ        o = Sᵀq

That is four operations on each element of a state that stays in the first-level cache, which is no more than the
chunked form needs, and it never divides by a decay. The backward pass carries G = ∂loss/∂S from the last token:

    G += q doᵀ        dv = β·Gᵀk        dβ = e·Gᵀk        dq = S·do        dk = G·βe − P·dv
    G = diag(decay)·(G − k dvᵀ)

Sums are cheap across vectors and dear within one, so the sums over V use transposed copies of S and G.
The forward pass keeps e, and S before each chunk. No state is ever stored for each token.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Array,
    Vector,
    exp2,
    inlined,
    load,
    read,
    round_up,
    scratch,
    splat,
    store,
    total,
    write,
    zero_unless,
)
from regraft.kernels.cpu.tensors import dense, empty, needs_gradient, no_starts, readable, writable
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import L2_EPSILON

CHUNK = 64
# The columns of a state that are swept together: enough to keep the multipliers busy while each sum waits for its last.
TILE = 2 * LANES


class _KeySide(NamedTuple):
    """A chunk's normalised queries and keys and its decays, as [tokens, K]. Or their gradients."""

    q: Array
    k: Array
    decay: Array


class _ValueSide(NamedTuple):
    """What the backward pass needs of a chunk as [tokens, V]: βe, do and dv."""

    update: Array
    d_out: Array
    d_v: Array


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    if state is None:
        state = empty(len(v), v.shape[2], k.shape[3], v.shape[3]).zero_()
    inputs = q, k, v, log_decay if log_decay.ndim == 4 else log_decay[..., None], beta, state
    return _DeltaRule.apply(*inputs, no_starts(v) if starts is None else starts, needs_gradient(*inputs))


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, state, starts, training = arguments
        v = inputs[2]
        batch, length, heads, value_size = v.shape
        chunks, tiles = math.ceil(length / CHUNK) if training else 0, math.ceil(value_size / TILE)
        out, final = writable(v), empty(*state.shape)
        errors = empty(batch, heads, length if training else 0, tiles * TILE)
        checkpoints = empty(batch, heads, chunks, *state.shape[2:])
        read_inputs = *map(readable, inputs[:3]), *map(dense, inputs[3:])
        _forward(batch * heads * tiles, *read_inputs, starts, dense(state), out, final, errors, checkpoints)
        ctx.save_for_backward(*inputs, starts, errors, checkpoints)
        return out.to(v.dtype), final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, log_decay, beta, starts, errors, checkpoints = ctx.saved_tensors
        (batch, _, heads, _), key_heads = v.shape, k.shape[2]
        d_q, d_k = (writable(each[:, :, :1].expand(-1, -1, heads, -1)) for each in (q, k))
        gradients = writable(v), *(empty(*tensor.shape) for tensor in (log_decay, beta, d_final))
        inputs = readable(q), readable(k), dense(log_decay), dense(beta), readable(d_out), dense(d_final)
        _backward(batch * heads, *inputs, starts, errors, checkpoints, d_q, d_k, *gradients)
        if key_heads < heads:
            d_q, d_k = (each.unflatten(2, (key_heads, -1)).sum(3) for each in (d_q, d_k))
        return d_q, d_k, *gradients, None, None


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    """A job is one tile of one head, so that threads can share an odd number of heads."""
    q, k, v, log_decay, beta, starts, initial, out, final, errors, checkpoints = arguments[0]
    _, length, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    rows, tiles = min(CHUNK, length), round_up(value_size, TILE) // TILE
    keys, scales = _key_side(rows, key_size), scratch(2, rows)
    values, outputs = scratch(rows, tiles * TILE), scratch(rows, tiles * TILE)
    state = scratch(tiles * key_size, TILE)

    for head in range(first // tiles, (last - 1) // tiles + 1):
        b, h = head // heads, head % heads
        left, right = max(first - head * tiles, 0) * TILE, min(last - head * tiles, tiles) * TILE
        _load_tiles(initial[b, h], left, right, state)
        for start in range(0, length, CHUNK):
            count, g = min(CHUNK, length - start), h * key_heads // heads
            if checkpoints.size:
                _store_tiles(state, left, right, checkpoints[b, h, start // CHUNK])
            _load_unit(q[b, start:, g], count, key_size**-0.5, keys.q, scales[0])
            _load_unit(k[b, start:, g], count, 1.0, keys.k, scales[1])
            _load_decays(log_decay[b, start:, h], starts[b, start:], count, keys.decay)
            _copy(v[b, start:, h], count, left, right, values)
            for j in range(left, right, TILE):
                _advance(_tile(state, j, key_size), j, count, keys, beta[b, start:, h], values, outputs)
            _copy(outputs, count, left, right, out[b, start:, h])
            if checkpoints.size:
                _copy(values, count, left, right, errors[b, h, start:])
        _store_tiles(state, left, right, final[b, h])


@inlined
def _advance(state: Array, j: int, count: int, keys: _KeySide, beta: Array, values: Array, out: Array) -> None:
    """Take the tile of S at column `j` through a chunk. Each of `values` is replaced by its error e."""
    q, k, decay = keys
    guess = splat(0, TILE)
    for i in range(len(state)):
        decayed = decay[0, i] * load(state, (i, 0), TILE)
        guess += k[0, i] * decayed
        store(state, (i, 0), decayed)
    # One sweep finishes a token and begins the next. After the last comes a decay of 1.
    for t in range(count):
        error = load(values, (t, j), TILE) - guess
        store(values, (t, j), error)
        update, guess, output = beta[t] * error, splat(0, TILE), splat(0, TILE)
        for i in range(len(state)):
            row = load(state, (i, 0), TILE) + k[t, i] * update
            output += q[t, i] * row
            decayed = decay[t + 1, i] * row
            guess += k[t + 1, i] * decayed
            store(state, (i, 0), decayed)
        store(out, (t, j), output)


@Threaded
def _backward(first: int, last: int, arguments: Any) -> None:
    """A job is one head."""
    q, k, log_decay, beta, d_out, d_final, starts, errors, checkpoints = arguments[0][:9]
    d_q, d_k, d_v, d_log_decay, d_beta, d_initial = arguments[0][9:]
    _, length, heads, value_size = d_v.shape
    key_heads, key_size = k.shape[2:]
    rows, key_width, value_width = min(CHUNK, length), round_up(key_size, TILE), round_up(value_size, TILE)
    keys, d_keys, scales = _key_side(rows, key_size), _key_side(rows, key_size), scratch(2, rows)
    values = _ValueSide(scratch(rows, value_width), scratch(rows, value_width), scratch(rows, value_width))
    gradient = scratch(value_width // TILE * key_size, TILE)
    state_t, gradient_t = scratch(key_width // TILE * value_size, TILE), scratch(key_width // TILE * value_size, TILE)

    for head in range(first, last):
        b, h = head // heads, head % heads
        _load_tiles(d_final[b, h], 0, value_width, gradient)
        _load_transposed_tiles(d_final[b, h], gradient_t)
        for start in range(round_up(length, CHUNK) - CHUNK, -1, -CHUNK):
            count, g = min(CHUNK, length - start), h * key_heads // heads
            _load_unit(q[b, start:, g], count, key_size**-0.5, keys.q, scales[0])
            _load_unit(k[b, start:, g], count, 1.0, keys.k, scales[1])
            _load_decays(log_decay[b, start:, h], starts[b, start:], count, keys.decay)
            _copy(d_out[b, start:, h], count, 0, value_width, values.d_out)
            _load_transposed_tiles(checkpoints[b, h, start // CHUNK], state_t)

            for j in range(0, value_width, TILE):
                _retreat(_tile(gradient, j, key_size), j, count, keys, beta[b, start:, h], values)
            _apply_beta(beta[b, start:, h], errors[b, h, start:], count, values, d_beta[b, start:, h])
            for i in range(0, key_width, TILE):
                _replay(_tile(state_t, i, value_size), i, count, keys, values, d_keys)
                d_next = _overlap(_tile(state_t, i, value_size), _tile(gradient_t, i, value_size))
                _unwind(_tile(gradient_t, i, value_size), i, count, keys, values, d_keys, d_next)

            _store_d_unit(keys.q, d_keys.q, count, key_size**-0.5, scales[0], d_q[b, start:, h])
            _store_d_unit(keys.k, d_keys.k, count, 1.0, scales[1], d_k[b, start:, h])
            _store_d_decays(d_keys.decay, count, d_log_decay[b, start:, h])
            _copy(values.d_v, count, 0, value_width, d_v[b, start:, h])
        _store_tiles(gradient, 0, value_width, d_initial[b, h])


@inlined
def _retreat(gradient: Array, j: int, count: int, keys: _KeySide, beta: Array, values: _ValueSide) -> None:
    """Take the tile of G at column `j` back through a chunk, leaving Gᵀk in `values.d_v`."""
    q, k, decay = keys
    d_output, d_update = load(values.d_out, (count - 1, j), TILE), splat(0, TILE)
    for i in range(len(gradient)):
        row = load(gradient, (i, 0), TILE) + q[count - 1, i] * d_output
        d_update += k[count - 1, i] * row
        store(gradient, (i, 0), row)
    # One sweep finishes a token and begins the one before it, if the chunk has one.
    for t in range(count - 1, -1, -1):
        store(values.d_v, (t, j), d_update)
        before = max(t - 1, 0)
        d_output = load(values.d_out, (before, j), TILE) if t else splat(0, TILE)
        d_value, d_update = beta[t] * d_update, splat(0, TILE)
        for i in range(len(gradient)):
            row = decay[t, i] * (load(gradient, (i, 0), TILE) - k[t, i] * d_value) + q[before, i] * d_output
            d_update += k[before, i] * row
            store(gradient, (i, 0), row)


@inlined
def _apply_beta(beta: Array, errors: Array, count: int, values: _ValueSide, d_beta: Array) -> None:
    """Compute βe, dv and dβ from e and Gᵀk."""
    for t in range(count):
        products = splat(0, LANES)
        for j in range(0, errors.shape[1], LANES):
            error, d_update = load(errors, (t, j), LANES), load(values.d_v, (t, j), LANES)
            products += error * d_update
            store(values.update, (t, j), beta[t] * error)
            store(values.d_v, (t, j), beta[t] * d_update)
        d_beta[t] = total(products)


@inlined
def _replay(state_t: Array, i: int, count: int, keys: _KeySide, values: _ValueSide, d_keys: _KeySide) -> None:
    """Take the tile of Sᵀ at key channel `i` through a chunk, leaving dq, and P·dv in `d_keys.k`."""
    update, d_out, d_v = values
    for t in range(count):
        key, decay = load(keys.k, (t, i), TILE), load(keys.decay, (t, i), TILE)
        d_query, erased = splat(0, TILE), splat(0, TILE)
        for j in range(len(state_t)):
            decayed = decay * load(state_t, (j, 0), TILE)
            erased += decayed * d_v[t, j]
            row = key * update[t, j] + decayed
            d_query += row * d_out[t, j]
            store(state_t, (j, 0), row)
        store(d_keys.q, (t, i), d_query)
        store(d_keys.k, (t, i), erased)


@inlined
def _unwind(
    gradient_t: Array, i: int, count: int, keys: _KeySide, values: _ValueSide, d_keys: _KeySide, d_log_decay: Vector
) -> None:
    """Take the tile of Gᵀ at key channel `i` back through a chunk, finishing dk and the log decay's gradient.

    That gradient is the next token's plus q⊙dq − k⊙(G·βe + P·dv). It comes in as Σ_V S⊙G, its exact value after the
    chunk, so that rounding cannot pile up along the sequence.
    """
    update, d_out, d_v = values
    for t in range(count - 1, -1, -1):
        query, key, decay = load(keys.q, (t, i), TILE), load(keys.k, (t, i), TILE), load(keys.decay, (t, i), TILE)
        written, erased = splat(0, TILE), load(d_keys.k, (t, i), TILE)
        for j in range(len(gradient_t)):
            row = load(gradient_t, (j, 0), TILE) + query * d_out[t, j]
            written += row * update[t, j]
            store(gradient_t, (j, 0), decay * (row - key * d_v[t, j]))
        store(d_keys.k, (t, i), written - erased)
        d_log_decay += query * load(d_keys.q, (t, i), TILE) - key * (written + erased)
        # Where the state is forgotten the terms cancel, but for rounding that would reach the document before.
        d_log_decay = zero_unless(decay, d_log_decay)
        store(d_keys.decay, (t, i), d_log_decay)


@inlined
def _overlap(state_t: Array, gradient_t: Array) -> Vector:
    overlap = splat(0, TILE)
    for j in range(len(state_t)):
        overlap += load(state_t, (j, 0), TILE) * load(gradient_t, (j, 0), TILE)
    return overlap


@inlined
def _key_side(rows: int, size: int) -> _KeySide:
    width = round_up(size, TILE)
    return _KeySide(scratch(rows + 1, width), scratch(rows + 1, width), scratch(rows + 1, width))


@inlined
def _load_unit(raw: Array, count: int, norm: float, unit: Array, scales: Array) -> None:
    """Scale each row to the length `norm`, and note by how much."""
    for t in range(count):
        squares = splat(0, LANES)
        for i in range(0, raw.shape[1], LANES):
            part = read(raw, (t, i))
            squares += part * part
        scales[t] = norm / math.sqrt(total(squares) + L2_EPSILON)
    for t in range(count):
        for i in range(0, raw.shape[1], LANES):
            store(unit, (t, i), scales[t] * read(raw, (t, i)))


@inlined
def _store_d_unit(unit: Array, d_unit: Array, count: int, norm: float, scales: Array, d_raw: Array) -> None:
    for t in range(count):
        products = splat(0, LANES)
        for i in range(0, d_raw.shape[1], LANES):
            products += load(unit, (t, i), LANES) * load(d_unit, (t, i), LANES)
        along = total(products) * (1 / (norm * norm))
        for i in range(0, d_raw.shape[1], LANES):
            write(d_raw, (t, i), scales[t] * (load(d_unit, (t, i), LANES) - along * load(unit, (t, i), LANES)))


@inlined
def _load_decays(log_decay: Array, starts: Array, count: int, decays: Array) -> None:
    """One decay for each key channel, whether or not they share it. It is 0 where a document starts."""
    for t in range(count):
        for i in range(0, decays.shape[1], LANES):
            exponent = splat(log_decay[t, 0], LANES) if log_decay.shape[1] == 1 else read(log_decay, (t, i))
            store(decays, (t, i), splat(0, LANES) if starts[t] else exp2(exponent * LOG2_E))
    for i in range(0, decays.shape[1], LANES):
        store(decays, (count, i), splat(1, LANES))


@inlined
def _store_d_decays(gradients: Array, count: int, d_log_decay: Array) -> None:
    if d_log_decay.shape[1] > 1:
        _copy(gradients, count, 0, d_log_decay.shape[1], d_log_decay)
        return
    for t in range(count):
        shared = splat(0, TILE)
        for i in range(0, gradients.shape[1], TILE):
            shared += load(gradients, (t, i), TILE)
        d_log_decay[t, 0] = total(shared)


@inlined
def _copy(source: Array, count: int, left: int, right: int, target: Array) -> None:
    for t in range(count):
        for j in range(left, right, LANES):
            write(target, (t, j), read(source, (t, j)))


@inlined
def _tile(tiles: Array, column: int, rows: int) -> Array:
    """`tiles` holds all the rows of a matrix's first `TILE` columns, then those of the next."""
    return tiles[column // TILE * rows : (column // TILE + 1) * rows]


@inlined
def _load_tiles(matrix: Array, left: int, right: int, tiles: Array) -> None:
    for i in range(len(matrix)):
        for j in range(left, right, LANES):
            store(tiles, (j // TILE * len(matrix) + i, j % TILE), read(matrix, (i, j)))


@inlined
def _store_tiles(tiles: Array, left: int, right: int, matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(left, right, LANES):
            write(matrix, (i, j), load(tiles, (j // TILE * len(matrix) + i, j % TILE), LANES))


@inlined
def _load_transposed_tiles(matrix: Array, tiles: Array) -> None:
    rows, columns = matrix.shape
    for i in range(rows):
        for j in range(columns):
            tiles[i // TILE * columns + j, i % TILE] = matrix[i, j]
