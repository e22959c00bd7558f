"""The innermost loops, written as LLVM instructions so that a whole tile of sums stays in registers.

Each adds a number times a vector to each of several vectors of sums. No sum crosses lanes, and each runs over its
inputs in order, so a row's result is the same to the bit whatever rows share its tile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kapitsad.kernels.cpu.jit import NUM_REGISTERS, intrinsic
from kapitsad.kernels.cpu.panels import BFLOAT16, BLOCK_INPUTS, FLOAT32, PANEL_OUTPUTS, Format
from kapitsad.kernels.cpu.vectors import FLOAT, INT, LONG, emit_fma, emit_load, emit_prefetch, emit_splat, emit_store

STRIDED_ROWS = NUM_REGISTERS // 4
LINE_BYTES = 64
_WORDS, _FLOATS = ir.VectorType(INT, PANEL_OUTPUTS), ir.VectorType(FLOAT, PANEL_OUTPUTS)


def max_tile_rows(bits: int) -> int:
    """A row's sums take two registers. The others hold weights, and any scales and biases."""
    return (10 if bits else 12) if NUM_REGISTERS == 32 else (4 if bits else 5)


@intrinsic
def panel_tile(typing: Any, float_type: Any, bits: Any, num_rows: Any, places: Any, sums: Any) -> Any:
    """Write [rows, PANEL_OUTPUTS] sums. `float_type` and `bits` are a Format's, and must be constants.

    `places` is the panel's address, that of the rows' inputs as [blocks, rows, BLOCK_INPUTS], the number of groups, the
    blocks in each, an address to prefetch from, and how many bytes that moves on for each cache line of weights.
    """
    own = Format(float_type.literal_value, bits.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        end = builder.append_basic_block()
        switch = builder.switch(values[2], end)
        for height in range(1, max_tile_rows(own.bits) + 1):
            switch.add_case(LONG(height), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_panel_tile(builder, own, height, cgutils.unpack_tuple(builder, values[3]), values[4])
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(float_type, bits, types.int64, types.UniTuple(types.int64, 6), sums), emit


def _emit_panel_tile(builder: Any, own: Format, num_rows: int, places: Any, output: Any) -> None:
    panel, inputs, num_groups, num_blocks, ahead, ahead_bytes = places
    panel, inputs, ahead = (cgutils.alloca_once_value(builder, start) for start in (panel, inputs, ahead))
    sums = [cgutils.alloca_once_value(builder, _FLOATS(0.0)) for _ in range(num_rows)]

    def advance(cursor: Any, num_bytes: Any) -> Any:
        builder.store(builder.add(at := builder.load(cursor), num_bytes), cursor)
        return at

    def next_words() -> Any:
        num_bytes = 4 * PANEL_OUTPUTS
        for done in range(0, num_bytes, LINE_BYTES):
            share = ahead_bytes if num_bytes - done >= LINE_BYTES else builder.lshr(ahead_bytes, LONG(1))
            emit_prefetch(builder, advance(ahead, share))
        return builder.load(builder.inttoptr(advance(panel, LONG(num_bytes)), _WORDS.as_pointer()), align=4)

    def next_floats() -> list[Any]:
        return _floats_in(builder, next_words(), own.float_type)

    with cgutils.for_range(builder, num_groups):
        if own.bits:
            scale, bias = next_floats() + (next_floats() if own.float_type == FLOAT32 else [])
            bias = emit_fma(builder, scale, _FLOATS(-float(1 << own.bits)), bias)  # codes come out too large by that
        with cgutils.for_range(builder, num_blocks):
            x = builder.inttoptr(advance(inputs, LONG(4 * num_rows * BLOCK_INPUTS)), FLOAT.as_pointer())
            unused: list[Any] = []
            for column in range(BLOCK_INPUTS):
                unused = unused or (_codes_in(builder, next_words(), own.bits) if own.bits else next_floats())
                weights = emit_fma(builder, unused.pop(0), scale, bias) if own.bits else unused.pop(0)
                for row, own_sums in enumerate(sums):
                    _emit_add(builder, own_sums, builder.gep(x, [LONG(row * BLOCK_INPUTS + column)]), weights)
    for row, own_sums in enumerate(sums):
        emit_store(builder, output, LONG(row * PANEL_OUTPUTS), builder.load(own_sums))


def _floats_in(builder: Any, words: Any, float_type: int) -> list[Any]:
    if float_type == FLOAT32:
        return [builder.bitcast(words, _FLOATS)]
    if float_type == BFLOAT16:
        halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-1 << 16))
        return [builder.bitcast(half, _FLOATS) for half in halves]
    shorts, narrow = ir.VectorType(ir.IntType(16), PANEL_OUTPUTS), ir.VectorType(ir.HalfType(), PANEL_OUTPUTS)
    halves = builder.trunc(words, shorts), builder.trunc(builder.lshr(words, _WORDS(16)), shorts)
    return [builder.fpext(builder.bitcast(half, narrow), _FLOATS) for half in halves]


def _codes_in(builder: Any, words: Any, bits: int) -> list[Any]:
    """Each code becomes the top of the fraction of the float 2^bits. That gives 2^bits + code with no conversion."""
    codes, place = [], 23 - bits
    for start in range(0, 32, bits):
        moved = (builder.shl if start < place else builder.lshr)(words, _WORDS(abs(place - start)))
        fraction = builder.and_(moved, _WORDS((1 << bits) - 1 << place))
        codes.append(builder.bitcast(builder.or_(fraction, _WORDS(127 + bits << 23)), _FLOATS))
    return codes


def _emit_add(builder: Any, sums: Any, number_at: Any, vector: Any) -> None:
    number = emit_splat(builder, builder.load(number_at), vector.type.count)
    builder.store(emit_fma(builder, number, vector, builder.load(sums)), sums)


@intrinsic
def strided_tile(typing: Any, sums: Any, kept: Any, numbers: Any, vectors: Any, sizes: Any, ahead: Any) -> Any:
    """For STRIDED_ROWS rows r: sums[r] = kept sums[r] + Σ numbers[r row_step + k step] vectors[k], over k < count.

    `sizes` is row_step, step and count. `sums` and `vectors` point to vectors as wide as `kept`. Where `kept` is just a
    width, the sums start from zero. Meanwhile it prefetches, from `ahead`, as many numbers as it reads.
    """
    is_fresh = isinstance(kept, types.IntegerLiteral)
    kind = ir.VectorType(FLOAT, kept.literal_value if is_fresh else kept.width)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        output, factor, first, source, steps, later = values
        row_step, step, count = cgutils.unpack_tuple(builder, steps)
        places, totals = [LONG(row * kind.count) for row in range(STRIDED_ROWS)], []
        for place in places:
            start = kind(0.0) if is_fresh else builder.fmul(emit_load(builder, output, place, kind), factor)
            totals.append(cgutils.alloca_once_value(builder, start))
        with cgutils.for_range(builder, count) as loop:
            wanted = builder.gep(later, [builder.mul(loop.index, LONG(STRIDED_ROWS))])
            emit_prefetch(builder, builder.ptrtoint(wanted, LONG))
            vector = emit_load(builder, source, builder.mul(loop.index, LONG(kind.count)), kind)
            column = builder.gep(first, [builder.mul(loop.index, step)])
            for row, own in enumerate(totals):
                _emit_add(builder, own, builder.gep(column, [builder.mul(LONG(row), row_step)]), vector)
        for place, own in zip(places, totals, strict=True):
            emit_store(builder, output, place, builder.load(own))

    return types.void(sums, kept, numbers, vectors, types.UniTuple(types.int64, 3), ahead), emit
