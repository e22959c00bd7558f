"""Tree attention in three launches, with a word of ancestors for each row in place of a mask.

A pass does not touch the KV buffer. Its rows join the cache's recent ones, which go to the buffer when they are many.
"""

import functools

import mlx.core as mx

from kapitsad.kernels.fused.kernel import Kernel, Output, ceil_div
from kapitsad.kernels.fused.mixer import FusedMixer, Group, plan_array
from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.kv import MAX_RECENT_ROWS, KvCache, Recent, kept_rows
from kapitsad.kernels.layers.rope import is_interleaved, rotate, turned_size
from kapitsad.kernels.layers.tree import Span
from kapitsad.kernels.plan import MAX_TREE_ROWS

_KEYS_PER_ROUND = 64
_WANTED_BLOCKS = 640
"""The history is split until there are about this many blocks, which fills the largest GPU."""
_MAX_SPLITS = 64

_LAYOUT = """
constexpr int GROUP = HEADS / KV_HEADS, QUERY_PARTS = HEADS * (1 + IS_GATED), WIDTH = (QUERY_PARTS + 2 * KV_HEADS) * D;
constexpr int ANCESTORS = 8, KEPT = ANCESTORS + ROWS, PLAN = KEPT + RECENT_ROWS, PARTIAL = D + 4;
const DEVICE uint* own_plan = plan + block_z * PLAN;
const int first_row = own_plan[0], num_rows = own_plan[1], position = own_plan[2], capacity = own_plan[3];
const int num_kept = own_plan[4], num_old = own_plan[5], num_splits = own_plan[6], num_group_rows = own_plan[7];
const int num_recent = num_kept + num_rows, first_local = first_row - int(plan[0]);
"""

# A warp normalises and rotates one head of a new row, or carries one head of a kept row over.
_PREPARE = """
const int head = block_x * 4 + warp - HEADS, row = block_y - num_kept;  // queries are negative, then keys, then values
if (head >= 2 * KV_HEADS || row >= num_rows || (row < 0 && head < 0)) return;
DEVICE T* to = head < 0 ? queries + ((first_local + row) * HEADS + head + HEADS) * D
                        : OWN(new_recent) + (head * num_recent + block_y) * D;
const DEVICE T* from = row < 0 ? OWN(recent) + (head * num_old + own_plan[KEPT + block_y]) * D
    : projected + (first_row + row) * WIDTH + (head < 0 ? (head + HEADS) * (1 + IS_GATED) : QUERY_PARTS + head) * D;
if (row < 0 || head >= KV_HEADS) {
  UNROLL for (int i = 0; i < D; i += 32) to[i + lane] = from[i + lane];
  return;
}
float squares = 0;
UNROLL for (int i = 0; i < D; i += 32) squares += float(from[i + lane]) * float(from[i + lane]);
const float scale = HAS_NORM ? inverse_root(warp_total(squares) / D + NORM_EPSILON) : 1.0f;
const DEVICE float* weight = norms + (head < 0 ? 0 : D);
UNROLL for (int start = 0; start < D; start += 32) {
  const int i = start + lane;
  float x = float(from[i]) * scale * weight[i];
  if (i < 2 * HALF) {
    const int first = i < HALF ? i : i - HALF, other = i < HALF ? i + HALF : first;
    const DEVICE float* angle = angles + (first_row + row) * D + first;
    x = x * angle[0] + float(from[other]) * scale * weight[other] * (i < HALF ? -angle[HALF] : angle[HALF]);
  }
  to[i] = T(x);
}
"""

# A block takes 16 of the queries that share a KV head, and one split of the keys. In each round its four warps score
# 16 keys each, and then weigh a quarter of every value each. A lane always loads 8 consecutive elements.
_ATTEND = """
constexpr int SLABS = (D / 32 + 3) / 4;
constexpr float NEVER = -1e30f;
if (block_x * 16 >= num_rows * GROUP) return;
SHARED float scores[16][64 + 8];
const int row = tile_row(lane), quarter = tile_quarter(lane), kv_head = block_y % KV_HEADS, split = block_y / KV_HEADS;
const int num_history = position + num_kept, total = num_history + num_rows;
const int split_size = ((total + num_splits - 1) / num_splits + 63) / 64 * 64;
const int end = least(total, (split + 1) * split_size);
#define LOAD(at) (*(const DEVICE Pack<Pair<T>, 4>*)((at) + quarter * 8))
#define KV(head, key) ((key) < position ? OWN(buffer) + (size_t(head) * capacity + (key)) * D \\
    : OWN(recent) + ((head) * num_recent + least((key), total - 1) - position) * D)

int slots[2];
uint ancestors[2];
UNROLL for (int h = 0; h < 2; h++) {
  const int query = least(block_x * 16 + h * 8 + row, num_rows * GROUP - 1);
  slots[h] = (first_local + query / GROUP) * HEADS + kv_head * GROUP + query % GROUP;
  ancestors[h] = own_plan[ANCESTORS + query / GROUP];
}
float sums[SLABS][4][4] = {}, peaks[2] = {NEVER, NEVER}, masses[2] = {};
for (int start = split * split_size; start < end; start += 64) {
  const int first_key = start + warp * 16;
  const DEVICE T* keys[2] = {KV(kv_head, first_key + row), KV(kv_head, first_key + 8 + row)};
  float dots[2][4] = {};
  UNROLL for (int i = 0; i < D; i += 32) {
    Pack<Pair<T>, 4> upper = LOAD(queries + slots[0] * D + i), lower = LOAD(queries + slots[1] * D + i);
    UNROLL for (int t = 0; t < 2; t++) {
      Pack<Pair<T>, 4> key = LOAD(keys[t] + i);
      UNROLL for (int p = 0; p < 4; p += 2)
        multiply(dots[t], upper.at[p], lower.at[p], upper.at[p + 1], lower.at[p + 1],
                 right_transposed(key.at[p], lane), right_transposed(key.at[p + 1], lane));
    }
  }
  Pack<Pair<T>, 4> values[SLABS][8];
  UNROLL for (int t = 0; t < 8; t++) {
    const DEVICE T* from = KV(KV_HEADS + kv_head, start + t * 8 + row);
    UNROLL for (int s = 0; s < SLABS; s++) values[s][t] = LOAD(from + least((s * 4 + warp) * 32, D - 32));
  }
  BARRIER();
  UNROLL for (int i = 0; i < 8; i++) {
    const int column = warp * 16 + i / 4 * 8 + quarter * 2 + i % 2, h = i / 2 % 2;
    const int own_row = start + column - num_history;
    const bool is_visible = own_row < 0 || (own_row < num_rows && ((ancestors[h] >> own_row) & 1));
    scores[h * 8 + row][column] = is_visible ? dots[i / 4][i % 4] * SCALE : NEVER;
  }
  BARRIER();

  Pair<T> shares[2][8];
  UNROLL for (int h = 0; h < 2; h++) {
    float own[16], peak = peaks[h];
    UNROLL for (int i = 0; i < 16; i++) {
      own[i] = scores[h * 8 + row][i / 2 * 8 + quarter * 2 + i % 2];
      peak = most(peak, own[i]);
    }
    peak = most(peak, exchange(peak, 1));
    peak = most(peak, exchange(peak, QUARTER_STEP));
    const float shrink = exponential(peaks[h] - peak);
    peaks[h] = peak;
    masses[h] *= shrink;
    UNROLL for (int i = 0; i < SLABS * 8; i++) sums[i / 8][i / 2 % 4][h * 2 + i % 2] *= shrink;
    UNROLL for (int i = 0; i < 16; i++) {
      own[i] = own[i] == NEVER ? 0.0f : exponential(own[i] - peak);
      masses[h] += own[i];
    }
    UNROLL for (int t = 0; t < 8; t++) shares[h][t] = Pair<T>{T(own[t * 2]), T(own[t * 2 + 1])};
  }
  UNROLL for (int s = 0; s < SLABS; s++)
    UNROLL for (int t = 0; t < 8; t += 2)
      UNROLL for (int p = 0; p < 4; p++)
        multiply(sums[s][p], shares[0][t], shares[1][t], shares[0][t + 1], shares[1][t + 1],
                 right(values[s][t].at[p], lane), right(values[s][t + 1].at[p], lane));
}

UNROLL for (int h = 0; h < 2; h++) {
  masses[h] += exchange(masses[h], 1);
  masses[h] += exchange(masses[h], QUARTER_STEP);
}
UNROLL for (int h = 0; h < 2; h++) {
  if (block_x * 16 + h * 8 + row >= num_rows * GROUP) continue;
  DEVICE float* to = partials + (slots[h] * num_splits + split) * PARTIAL;
  UNROLL for (int s = 0; s < SLABS; s++) {
    Pack<float, 8> own;
    UNROLL for (int i = 0; i < 8; i++) own.at[i] = sums[s][i / 2][h * 2 + i % 2];
    if ((s * 4 + warp) * 32 < D) *(DEVICE Pack<float, 8>*)(to + (s * 4 + warp) * 32 + quarter * 8) = own;
  }
  if (warp == 0 && quarter == 0) {
    to[D] = peaks[h];
    to[D + 1] = masses[h];
  }
}
"""

# A block joins the splits of one head of one row, and gates it.
_COMBINE = """
float y = 0;
if (block_y < num_group_rows) {
  const DEVICE float* from = partials + (block_y * HEADS + block_x) * num_splits * PARTIAL;
  float peak = -1e30f, mass = 0;
  for (int split = lane; split < num_splits; split += 32) peak = most(peak, from[split * PARTIAL + D]);
  UNROLL for (int step = 16; step > 0; step /= 2) peak = most(peak, exchange(peak, step));
  for (int first = 0; first < num_splits; first += 8) {
    UNROLL for (int i = 0; i < 8; i++) {
      const DEVICE float* own = from + least(first + i, num_splits - 1) * PARTIAL;
      const float share = exponential(own[D] - peak) * float(first + i < num_splits);
      mass += share * own[D + 1];
      y += share * own[thread_id];
    }
  }
  y /= mass;
  if (IS_GATED) y *= logistic(float(projected[(first_row + block_y) * WIDTH + (block_x * 2 + 1) * D + thread_id]));
}
out[(block_y * HEADS + block_x) * D + thread_id] = T(y);
"""


def supports(mixer: object) -> bool:
    return (
        isinstance(mixer, Attention)
        and mixer.head_size % 32 == 0
        and mixer.head_size <= 256
        and mixer.window_tokens is None
        and mixer.kv_bits is None
        and not is_interleaved(mixer.rope)
    )


class FusedAttention(FusedMixer[Attention]):
    def __init__(self, reference: Attention, chosen_rows: frozenset[int]) -> None:
        super().__init__(reference, chosen_rows)
        own, size = reference, reference.head_size
        norms = [mx.ones(size) if norm is None else norm.weight for norm in (own.q_norm, own.k_norm)]
        self._norms = mx.concatenate(norms).astype(mx.float32)
        self._half = 0 if own.rope is None else turned_size(own.rope) // 2
        self._unit = (mx.arange(size) < self._half).astype(mx.float32)
        mx.eval(self._norms, self._unit)
        self._constants = (
            ("HEADS", own.num_heads),
            ("KV_HEADS", own.num_kv_heads),
            ("D", size),
            ("HALF", self._half),
            ("IS_GATED", own.is_gated),
            ("HAS_NORM", own.q_norm is not None),
            ("NORM_EPSILON", 0.0 if own.q_norm is None else float(own.q_norm.eps)),
            ("SCALE", size**-0.5),
        )

    def _launch(self, projected: mx.array, group: Group, batch: Batch, slot: int) -> mx.array:
        own, dtype, count = self.reference, projected.dtype, len(group.spans)
        caches: list[KvCache] = [batch.cache(span, slot) for span in group.spans]
        layouts = tuple(_make_room(cache, span) for cache, span in zip(caches, group.spans, strict=True))
        plan, num_splits, num_tiles, num_kept = batch.shared(_plan, group, layouts, own.num_heads, own.num_kv_heads)
        prepare, attend, combine = _kernels(self._constants, count)
        num_rows = group.spans[-1].rows.stop - group.first_row
        lengths = [kept + span.tree.num_rows for kept, span in zip(num_kept, group.spans, strict=True)]

        # Where a cache has no array yet, the kernels read nothing of the one that stands in.
        inputs = [projected, plan, self._norms, self._angles(batch)]
        inputs += [cache.recent.rows if cache.recent else projected for cache in caches]
        outputs: list[Output] = [((num_rows, own.num_heads, own.head_size), dtype)]
        outputs += [((2, own.num_kv_heads, length, own.head_size), dtype) for length in lengths]
        blocks = ceil_div(own.num_heads + 2 * own.num_kv_heads, 4), max(lengths), count
        queries, *recents = prepare(inputs, outputs, blocks)
        for cache, span, rows, kept in zip(caches, group.spans, recents, num_kept, strict=True):
            cache.recent = Recent(rows, span.num_tokens - kept, kept)

        inputs = [queries, plan, *(cache.parts[0] if cache.parts else projected for cache in caches), *recents]
        outputs = [((num_rows, own.num_heads, num_splits, own.head_size + 4), mx.float32)]
        partials = attend(inputs, outputs, (num_tiles, num_splits * own.num_kv_heads, count))
        outputs = [((group.num_output_rows, own.num_heads * own.head_size), dtype)]
        return combine([projected, plan, *partials], outputs, (own.num_heads, group.num_output_rows, 1))[0]

    def _angles(self, batch: Batch) -> mx.array:
        """Each row's cosines and then sines, found by letting the model's own RoPE, of whatever kind, turn (1, 0)."""
        rope = self.reference.rope
        if rope is None:
            return self._norms
        known: dict[int, mx.array] = batch.shared(dict)
        if id(rope) not in known:
            units = mx.broadcast_to(self._unit, (batch.num_rows, 1, 1, self._unit.size))
            known[id(rope)] = rotate(rope, units, batch)
        return known[id(rope)]


def _make_room(cache: KvCache, span: Span) -> tuple[int, int | None, int]:
    """The buffer's capacity, how many recent rows are committed (None without any), and how many there are."""
    if cache.recent and cache.recent.num_committed + len(span.path) + span.tree.num_rows > MAX_RECENT_ROWS:
        cache.flush(span.path)
    capacity = cache.parts[0].shape[2] if cache.parts else 0
    return (capacity, cache.recent.num_committed, cache.recent.rows.shape[2]) if cache.recent else (capacity, None, 0)


def _plan(
    group: Group, layouts: tuple[tuple[int, int | None, int], ...], num_heads: int, num_kv_heads: int
) -> tuple[mx.array, int, int, list[int]]:
    """The kernels' plan, the number of splits and of query tiles, and how many recent rows each segment keeps."""
    tiles = [ceil_div(span.tree.num_rows * num_heads // num_kv_heads, 16) for span in group.spans]
    num_rounds = max(ceil_div(span.num_tokens + span.tree.num_rows, _KEYS_PER_ROUND) for span in group.spans)
    num_splits = min(num_rounds, ceil_div(_WANTED_BLOCKS, sum(tiles) * num_kv_heads), _MAX_SPLITS)
    num_rows = group.spans[-1].rows.stop - group.first_row
    plans, num_kept = [], []
    for span, (capacity, num_committed, num_old) in zip(group.spans, layouts, strict=True):
        kept = [] if num_committed is None else kept_rows(num_committed, span.path)
        position = span.num_tokens - len(kept)
        sizes = [span.first_row, span.tree.num_rows, position, capacity, len(kept), num_old, num_splits, num_rows]
        plans.append([(sizes, 8), (span.tree.ancestry_bits, MAX_TREE_ROWS), (kept, MAX_RECENT_ROWS)])
        num_kept.append(len(kept))
    return plan_array(plans), num_splits, max(tiles), num_kept


@functools.cache
def _kernels(constants: tuple[tuple[str, int | float], ...], num_segments: int) -> tuple[Kernel, Kernel, Kernel]:
    every = dict(constants) | {"ROWS": MAX_TREE_ROWS, "RECENT_ROWS": MAX_RECENT_ROWS}
    prepared = "projected plan norms angles recent*", "queries new_recent*"
    return (
        Kernel("prepare", *prepared, _LAYOUT + _PREPARE, every, 128, num_segments),
        Kernel("attend", "queries plan buffer* recent*", "partials", _LAYOUT + _ATTEND, every, 128, num_segments),
        Kernel("combine", "projected plan partials", "out", _LAYOUT + _COMBINE, every, int(every["D"])),
    )
