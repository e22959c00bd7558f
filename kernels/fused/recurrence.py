"""A recurrent layer in one launch: the waiting commit, the convolution, the tree and the gate."""

import functools

import mlx.core as mx

from kapitsad.kernels.fused.kernel import Kernel, Output
from kapitsad.kernels.fused.mixer import FusedMixer, Group, plan_array
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.recurrence import QK_EPSILON, STEP_PADDING, Recurrence, RecurrentCache, past_rows, tap_rows
from kapitsad.kernels.plan import MAX_TREE_ROWS

_SHARED_BYTES = 30_000
"""Metal gives a block 32 KiB, and the plan takes some."""

# A block runs one value head of one segment. Four lanes hold each line of the state in registers, and walk the tree
# depth first. A new branch starts again from the committed state, and replays its ancestors' steps, whose Δ it knows.
_BODY = """
constexpr int PAST = TAPS - 1, THREADS = DV * 4, PACKS = DK / 32, STEP = DK + DV + STEP_PADDING;
constexpr int PATH = 8, ORDER = PATH + ROWS, ANCESTORS = ORDER + ROWS, TAPPED = ANCESTORS + ROWS;
constexpr int PAST_ROWS = TAPPED + ROWS * TAPS, PLAN = PAST_ROWS + TAPS;
SHARED uint own_plan[PLAN];
SHARED Pack<T, 8> packed_qk[ROWS * 2 * DK / 8];
SHARED T values[ROWS][DV];
SHARED float log_decays[ROWS], rates[ROWS];
IN_SHARED T* qk = (IN_SHARED T*)packed_qk;
for (int i = thread_id; i < PLAN; i += THREADS) own_plan[i] = plan[block_z * PLAN + i];

const int head = block_x, key_head = head / (VALUE_HEADS / KEY_HEADS), line = thread_id / 4, part = thread_id % 4;
const int state_at = (head * DV + line) * DK + part * 8;
Pack<float, 8> live[PACKS];
UNROLL for (int p = 0; p < PACKS; p++) live[p] = *(const DEVICE Pack<float, 8>*)(OWN(state) + state_at + p * 32);
BARRIER();
const int num_rows = own_plan[1], path_length = own_plan[2], first_output = own_plan[3], num_outputs = own_plan[4];
const DEVICE T* rows = projected + own_plan[0] * WIDTH;
const DEVICE float* head_weights = weights + (TAPS + 1) * CHANNELS;

// Convolve this head's q, k and v. The first PAST rounds only carry the window's past rows over.
for (int item = thread_id; item < (PAST + num_rows) * (2 * DK + DV); item += THREADS) {
  int row = item / (2 * DK + DV) - PAST, i = item % (2 * DK + DV);
  int channel = i < DK ? Q_AT + key_head * DK + i : i < 2 * DK ? K_AT + key_head * DK + i - DK
                                                               : V_AT + head * DV + i - 2 * DK;
  float total = weights[TAPS * CHANNELS + channel];
  T input;
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    int source = row < 0 ? row + PAST : int(own_plan[TAPPED + row * TAPS + tap]);
    const DEVICE T* from = source < PAST ? OWN(window) + own_plan[PAST_ROWS + source] * CHANNELS
                                         : rows + (source - PAST) * WIDTH + CHANNELS_AT;
    input = from[channel];
    total += float(input) * weights[tap * CHANNELS + channel];
  }
  if (i >= 2 * DK || head % (VALUE_HEADS / KEY_HEADS) == 0) OWN(new_window)[(row + PAST) * CHANNELS + channel] = input;
  if (row < 0) continue;
  if (i < 2 * DK) qk[row * 2 * DK + i] = T(total * logistic(total));
  else values[row][i - 2 * DK] = T(total * logistic(total));
}
if (thread_id < num_rows) {
  float raw = float(rows[thread_id * WIDTH + DT_AT + head]) + head_weights[VALUE_HEADS + head];
  float small = exponential(-most(raw, -raw));
  float log_1p = small < 1e-2f ? small * (1.0f - small * (0.5f - small / 3.0f)) : logarithm(1.0f + small);
  float dt = least(most(most(raw, 0.0f) + log_1p, DT_MIN), DT_MAX);
  log_decays[thread_id] = head_weights[head] * dt;
  rates[thread_id] = IS_DELTA ? logistic(float(rows[thread_id * WIDTH + BETA_AT + head])) : dt;
}

for (int i = 0; i < path_length; i++) {
  const DEVICE float* step = OWN(steps) + (own_plan[PATH + i] * VALUE_HEADS + head) * STEP;
  float delta = step[DK + line], decay = exponential(step[DK + DV]);
  UNROLL for (int p = 0; p < PACKS; p++) {
    Pack<float, 8> key = *(const DEVICE Pack<float, 8>*)(step + p * 32 + part * 8);
    UNROLL for (int e = 0; e < 8; e++) live[p].at[e] = live[p].at[e] * decay + delta * key.at[e];
  }
}
UNROLL for (int p = 0; p < PACKS; p++) *(DEVICE Pack<float, 8>*)(OWN(new_state) + state_at + p * 32) = live[p];
BARRIER();

for (int vector = warp; vector < num_rows * 2; vector += THREADS / 32) {
  float scale = 1.0f;
  if (IS_DELTA) {
    float squares = 0;
    for (int i = lane; i < DK; i += 32) squares += float(qk[vector * DK + i]) * float(qk[vector * DK + i]);
    scale = inverse_root((warp_total(squares) + QK_EPSILON) * (vector % 2 ? 1.0f : float(DK)));
  }
  DEVICE float* step = OWN(new_steps) + (vector / 2 * VALUE_HEADS + head) * STEP;
  UNROLL for (int i = 0; i < DK; i += 32) {
    T scaled = T(float(qk[vector * DK + i + lane]) * scale);
    qk[vector * DK + i + lane] = scaled;
    if (vector % 2) step[i + lane] = float(scaled);
  }
  if (vector % 2 && lane < STEP_PADDING) step[DK + DV + lane] = log_decays[vector / 2];
}
BARRIER();

float deltas[ROWS];
uint applied = 0;
for (int i = 0; i < num_rows; i++) {
  const int row = own_plan[ORDER + i];
  const uint ancestors = own_plan[ANCESTORS + row] ^ (1u << row);
  if (ancestors != applied) {
    UNROLL for (int p = 0; p < PACKS; p++) live[p] = *(DEVICE Pack<float, 8>*)(OWN(new_state) + state_at + p * 32);
    for (uint left = ancestors; left; left &= left - 1) {
      const int earlier = lowest_bit(left);
      const float decay = exponential(log_decays[earlier]), delta = deltas[earlier];
      UNROLL for (int p = 0; p < PACKS; p++) {
        Pack<T, 8> key = packed_qk[(earlier * 2 + 1) * DK / 8 + p * 4 + part];
        UNROLL for (int e = 0; e < 8; e++) live[p].at[e] = live[p].at[e] * decay + delta * float(key.at[e]);
      }
    }
  }
  applied = ancestors | (1u << row);
  const float decay = exponential(log_decays[row]), value = float(values[row][line]);
  float recalled = 0, y = 0;
  if (IS_DELTA) {
    UNROLL for (int p = 0; p < PACKS; p++) {
      Pack<T, 8> key = packed_qk[(row * 2 + 1) * DK / 8 + p * 4 + part];
      UNROLL for (int e = 0; e < 8; e++) recalled += live[p].at[e] * float(key.at[e]);
    }
    recalled += exchange(recalled, 1);
    recalled += exchange(recalled, 2);
  }
  const float delta = rates[row] * (value - decay * recalled);
  deltas[row] = delta;
  UNROLL for (int p = 0; p < PACKS; p++) {
    Pack<T, 8> query = packed_qk[row * 2 * DK / 8 + p * 4 + part];
    Pack<T, 8> key = packed_qk[(row * 2 + 1) * DK / 8 + p * 4 + part];
    UNROLL for (int e = 0; e < 8; e++) {
      live[p].at[e] = live[p].at[e] * decay + delta * float(key.at[e]);
      y += live[p].at[e] * float(query.at[e]);
    }
  }
  y += exchange(y, 1);
  y += exchange(y, 2);
  if (part == 0) {
    values[row][line] = T(IS_DELTA ? y : y + value * head_weights[2 * VALUE_HEADS + head]);
    OWN(new_steps)[(row * VALUE_HEADS + head) * STEP + DK + line] = delta;
  }
}
BARRIER();

for (int row = warp; row < num_outputs; row += THREADS / 32) {
  const int own_row = least(row, num_rows - 1);
  float squares = 0;
  for (int i = lane; i < DV; i += 32) squares += float(values[own_row][i]) * float(values[own_row][i]);
  const float scale = inverse_root(warp_total(squares) / DV + NORM_EPSILON);
  for (int i = lane; i < DV; i += 32) {
    float gate = float(rows[own_row * WIDTH + GATE_AT + head * DV + i]), y = float(values[own_row][i]);
    if (IS_DELTA) y *= scale * head_weights[2 * VALUE_HEADS + i];
    out[((first_output + row) * VALUE_HEADS + head) * DV + i] = T(row < num_rows ? y * gate * logistic(gate) : 0.0f);
  }
}
"""


def supports(mixer: object) -> bool:
    return (
        isinstance(mixer, Recurrence)
        and mixer.key_size % 32 == 0
        and mixer.value_size % 8 == 0
        and max(mixer.key_size, mixer.value_size) <= 128
        and MAX_TREE_ROWS * (2 * mixer.key_size + mixer.value_size) * mixer.conv_bias.itemsize <= _SHARED_BYTES
    )


class FusedRecurrence(FusedMixer[Recurrence]):
    def __init__(self, reference: Recurrence, chosen_rows: frozenset[int]) -> None:
        super().__init__(reference, chosen_rows)
        own, at = reference, reference.columns
        parts = own.conv_weight, own.conv_bias, -mx.exp(own.a_log.astype(mx.float32)), own.dt_bias, own.output_weight
        self._weights = mx.concatenate([part.astype(mx.float32).flatten() for part in parts])
        mx.eval(self._weights)
        self._constants = (
            ("KEY_HEADS", own.num_key_heads),
            ("VALUE_HEADS", own.num_value_heads),
            ("DK", own.key_size),
            ("DV", own.value_size),
            ("TAPS", own.conv_weight.shape[0]),
            ("CHANNELS", own.conv_bias.size),
            ("CHANNELS_AT", at.channels),
            ("Q_AT", at.q - at.channels),
            ("K_AT", at.k - at.channels),
            ("V_AT", at.v - at.channels),
            ("GATE_AT", at.gate),
            ("DT_AT", at.dt),
            ("BETA_AT", at.beta or 0),
            ("IS_DELTA", at.beta is not None),
            ("NORM_EPSILON", float(own.norm_epsilon)),
            ("DT_MIN", own.dt_limits[0]),
            ("DT_MAX", min(own.dt_limits[1], 1e30)),
        )

    def _launch(self, projected: mx.array, group: Group, batch: Batch, slot: int) -> mx.array:
        own, count = self.reference, len(group.spans)
        num_taps, num_channels = own.conv_weight.shape
        caches: list[RecurrentCache] = [batch.cache(span, slot) for span in group.spans]
        inputs = [projected, self._weights, batch.shared(_plan, group, num_taps)]
        inputs += [cache.state for cache in caches]
        inputs += [cache.window for cache in caches]
        inputs += [cache.state if cache.steps is None else cache.steps for cache in caches]  # unread without a path

        step_shape = own.num_value_heads, own.key_size + own.value_size + STEP_PADDING
        outputs: list[Output] = [((group.num_output_rows, own.num_value_heads * own.value_size), projected.dtype)]
        outputs += [(caches[0].state.shape, mx.float32)] * count
        outputs += [((num_taps - 1 + span.tree.num_rows, num_channels), projected.dtype) for span in group.spans]
        outputs += [((span.tree.num_rows, *step_shape), mx.float32) for span in group.spans]
        kernel = _kernel(self._constants, projected.shape[1], count)
        out, *kept = kernel(inputs, outputs, (own.num_value_heads, 1, count))
        for index, cache in enumerate(caches):
            cache.state, cache.window, cache.steps = kept[index::count]
        return out


def _plan(group: Group, num_taps: int) -> mx.array:
    plans = []
    for span in group.spans:
        tree, first_output = span.tree, span.first_row - group.first_row
        num_outputs = group.num_output_rows - first_output if span is group.spans[-1] else tree.num_rows
        plans.append(
            [
                ([span.first_row, tree.num_rows, len(span.path), first_output, num_outputs], 8),
                (span.path, MAX_TREE_ROWS),
                (tree.depth_first(), MAX_TREE_ROWS),
                (tree.ancestry_bits, MAX_TREE_ROWS),
                ([row for taps in tap_rows(num_taps - 1, tree) for row in taps], MAX_TREE_ROWS * num_taps),
                (past_rows(num_taps - 1, span.path), num_taps),
            ]
        )
    return plan_array(plans)


@functools.cache
def _kernel(constants: tuple[tuple[str, int | float], ...], width: int, num_segments: int) -> Kernel:
    fixed = {"WIDTH": width, "ROWS": MAX_TREE_ROWS, "STEP_PADDING": STEP_PADDING, "QK_EPSILON": QK_EPSILON}
    inputs, outputs = "projected weights plan state* window* steps*", "out new_state* new_window* new_steps*"
    return Kernel(
        "recurrence", inputs, outputs, _BODY, dict(constants) | fixed, 4 * int(dict(constants)["DV"]), num_segments
    )
