// The down projections of a row's experts, and their weighted sum. A threadgroup owns four outputs, with a SIMD
// group for each routed expert and one for the shared expert. They are added in a fixed order.
#include "common.h"
#include "minifloats.h"
#include "weights.h"

threadgroup float4 terms[SIMDS];

const uint lane = thread_index_in_simdgroup;
const uint slot = simdgroup_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.x;
const uint first = threadgroup_position_in_grid.y * OUTPUTS;
const device T* input = activations + row * ALL_WIDTHS + slot * WIDTH;

float4 y = float4(0.0f);
if (slot < TOP_K) {
  y = times_vector(MATRIX(down), experts[row * TOP_K + slot], first, input, lane) * weights[row * TOP_K + slot];
}
#ifdef SHARED
if (slot == TOP_K) {
  y = times_vector(MATRIX(shared_down), 0u, first, input, lane);
}
#endif

if (lane == 0) {
  terms[slot] = y;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (slot == 0 && lane == 0) {
  UNROLL for (int i = 1; i < SIMDS; i++) {
    y += terms[i];
  }
  store4(out + row * HIDDEN + first, y);
}
