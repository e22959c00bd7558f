"""A 4-bit product for a few rows: each weight is read once, and a residual or a SwiGLU comes in the same launch."""

import functools
from dataclasses import dataclass
from typing import TypeGuard

import mlx.core as mx

from kapitsad.kernels.fused.kernel import Kernel, ceil_div
from kapitsad.kernels.layers.linear import Projection, Quantized

_PLAIN, _ADD, _SWIGLU = range(3)
_MAX_ROW_TILES = 4

# A block makes TILES × 16 outputs for ROW_TILES × 8 rows, and its warps share out the inputs, 128 at a time. The order
# of a sum is free, so a lane takes 32 consecutive inputs, which are one load of weights and have one scale.
_BODY = """
const int num_rows = x_shape[0], size = x_shape[1], height = weight_shape[0], kind = ending[0];
const bool is_gated = kind == SWIGLU;
const int width = is_gated ? height / 2 : height;
const int row = tile_row(lane), quarter = tile_quarter(lane), first_row = block_x * ROW_TILES * 8;

// When gated, a tile's lower half holds the values whose gates are in its upper half.
size_t lines[TILES * 2];
UNROLL for (int i = 0; i < TILES * 2; i++) {
  int output = is_gated ? (block_y * TILES + i / 2) * 8 + row : (block_y * TILES * 2 + i) * 8 + row;
  lines[i] = size_t(least(output, width - 1) + (is_gated ? (i % 2) * width : 0)) * size;
}
float sums[ROW_TILES][TILES][4] = {};
Pack<uint, 4> next_words[TILES * 2];
T next_scale[TILES * 2], next_bias[TILES * 2];
#define FETCH(at) if ((at) < size) { UNROLL for (int i = 0; i < TILES * 2; i++) { \\
  next_words[i] = *(const DEVICE Pack<uint, 4>*)(weight + (lines[i] + (at)) / 8); \\
  next_scale[i] = scales[(lines[i] + (at)) / GROUP]; \\
  next_bias[i] = biases[(lines[i] + (at)) / GROUP]; } }
FETCH(warp * 128 + quarter * 32)
for (int at = warp * 128 + quarter * 32; at < size; at += WARPS * 128) {
  Pack<uint, 4> words[TILES * 2];
  T scale[TILES * 2], bias[TILES * 2];
  UNROLL for (int i = 0; i < TILES * 2; i++) {
    words[i] = next_words[i];
    scale[i] = next_scale[i];
    bias[i] = next_bias[i];
  }
  FETCH(at + WARPS * 128)
  UNROLL for (int word = 0; word < 4; word++) {
    Pack<Pair<T>, 4> inputs[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      int own_row = least(first_row + r * 8 + row, num_rows - 1);
      inputs[r] = *(const DEVICE Pack<Pair<T>, 4>*)(x + own_row * size + at + word * 8);
    }
    UNROLL for (int byte = 0; byte < 4; byte += 2) {
      UNROLL for (int i = 0; i < TILES * 2; i += 2) {
        auto a0 = dequantize(words[i].at[word], byte, scale[i], bias[i]);
        auto a1 = dequantize(words[i + 1].at[word], byte, scale[i + 1], bias[i + 1]);
        auto a2 = dequantize(words[i].at[word], byte + 1, scale[i], bias[i]);
        auto a3 = dequantize(words[i + 1].at[word], byte + 1, scale[i + 1], bias[i + 1]);
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
          auto b0 = right_transposed(inputs[r].at[byte], lane), b1 = right_transposed(inputs[r].at[byte + 1], lane);
          multiply(sums[r][i / 2], a0, a1, a2, a3, b0, b1);
        }
      }
    }
  }
}

SHARED float shares[WARPS][8][TILES * 16 + 4];
const int num_outputs = TILES * (is_gated ? 8 : 16);
UNROLL for (int r = 0; r < ROW_TILES; r++) {
  if (r > 0) BARRIER();
  UNROLL for (int i = 0; i < TILES * 4; i++) shares[warp][quarter * 2 + i % 2][i / 2 * 8 + row] = sums[r][i / 4][i % 4];
  BARRIER();
  for (int item = thread_id; item < 8 * num_outputs; item += WARPS * 32) {
    int line = item / num_outputs, local = item % num_outputs, column = is_gated ? local / 8 * 16 + local % 8 : local;
    int own_row = first_row + r * 8 + line, output = block_y * num_outputs + local;
    if (own_row >= num_rows || output >= width) continue;
    float total = 0, gated = 0;
    UNROLL for (int w = 0; w < WARPS; w++) {
      total += shares[w][line][column];
      if (is_gated) gated += shares[w][line][column + 8];
    }
    if (is_gated) total = total * logistic(total) * gated;
    if (kind == ADD) total += float(residual[own_row * width + output]);
    out[own_row * width + output] = T(total);
  }
}
"""


def supports(projection: object) -> TypeGuard[Quantized]:
    return (
        isinstance(projection, Quantized)
        and (projection.mode, projection.bits) == ("affine", 4)
        and projection.bias is None
        and projection.scales.dtype in (mx.bfloat16, mx.float16)
        and projection.weight.shape[1] % 16 == 0
        and projection.scales.size >= 8
    )


@dataclass(eq=False)
class FusedProduct(Projection):
    reference: Quantized
    chosen_rows: frozenset[int]
    """Other numbers of rows go to the reference."""

    def __call__(self, x: mx.array) -> mx.array:
        return self._launch(x, x, _PLAIN) if self._is_chosen(x) else self.reference(x)

    def add(self, x: mx.array, residual: mx.array) -> mx.array:
        return self._launch(x, residual, _ADD) if self._is_chosen(x) else self.reference.add(x, residual)

    def swiglu(self, x: mx.array) -> mx.array:
        return self._launch(x, x, _SWIGLU) if self._is_chosen(x) else self.reference.swiglu(x)

    def _is_chosen(self, x: mx.array) -> bool:
        return x.size // x.shape[-1] in self.chosen_rows and x.dtype == self.reference.scales.dtype

    def _launch(self, x: mx.array, residual: mx.array, ending: int) -> mx.array:
        own, num_rows = self.reference, x.size // x.shape[-1]
        assert own.biases is not None
        height = own.weight.shape[0]
        row_tiles = min(1 << (ceil_div(num_rows, 8) - 1).bit_length(), _MAX_ROW_TILES)
        tiles, warps = _layout(height, row_tiles)
        return _kernel(own.group_size, row_tiles, tiles, warps)(
            [x.reshape(num_rows, -1), own.weight, own.scales, own.biases, residual, _ending(ending)],
            [((*x.shape[:-1], height // 2 if ending == _SWIGLU else height), x.dtype)],
            (ceil_div(num_rows, 8 * row_tiles), ceil_div(height, 16 * tiles), 1),
        )[0]


def fused(projection: Projection, chosen_rows: frozenset[int]) -> Projection:
    return projection.map(lambda own: FusedProduct(own, chosen_rows) if supports(own) else own)


def _layout(height: int, row_tiles: int) -> tuple[int, int]:
    """Tiles and warps for a block. More tiles read the rows less often, but a short matrix then leaves cores idle.

    The warps depend on the matrix alone, so that a row's sum is the same at every width.
    """
    warps = 4 if height > 8192 else 8
    if row_tiles == _MAX_ROW_TILES and height > 4096:
        return 4, warps
    return (1 if row_tiles == 1 and height <= 8192 else 2), warps


@functools.cache
def _ending(kind: int) -> mx.array:
    return mx.array([kind] * 8)


@functools.cache
def _kernel(group_size: int, row_tiles: int, tiles: int, warps: int) -> Kernel:
    constants = {"GROUP": group_size, "ROW_TILES": row_tiles, "TILES": tiles, "WARPS": warps}
    inputs = "x weight scales biases residual ending"
    return Kernel("product", inputs, "out", _BODY, constants | {"ADD": _ADD, "SWIGLU": _SWIGLU}, 32 * warps)
