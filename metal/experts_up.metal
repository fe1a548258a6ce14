// Gate, up and the activation of a row's routed experts and the shared one. A threadgroup owns four activations:
// one SIMD group computes their gates and the other their ups.
// A row of `activations` is each routed expert's in turn, then the shared expert's.
#include "common.h"
#include "minifloats.h"
#include "weights.h"

threadgroup float4 gates;

const uint lane = thread_index_in_simdgroup;
const bool is_gate = simdgroup_index_in_threadgroup == 0;
const uint row = threadgroup_position_in_grid.x;
const uint column = threadgroup_position_in_grid.y * OUTPUTS;
const device T* input = x + row * HIDDEN;

float4 y = float4(0.0f);
if (column < TOP_K * WIDTH) {
  const uint expert = experts[row * TOP_K + column / WIDTH];
  if (is_gate) {
    y = times_vector(MATRIX(gate), expert, column % WIDTH, input, lane);
  } else {
    y = times_vector(MATRIX(up), expert, column % WIDTH, input, lane);
  }
}
#ifdef SHARED
if (column >= TOP_K * WIDTH) {
  if (is_gate) {
    y = times_vector(MATRIX(shared_gate), 0u, column - TOP_K * WIDTH, input, lane);
  } else {
    y = times_vector(MATRIX(shared_up), 0u, column - TOP_K * WIDTH, input, lane);
  }
}
#endif

if (is_gate && lane == 0) {
  gates = y;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (!is_gate && lane == 0) {
  const float4 unclamped = gates;
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    const float g = min(unclamped[i], LIMIT);
    y[i] = (metal::clamp(y[i], -LIMIT, LIMIT) + 1.0f) * g / (1.0f + metal::precise::exp(-ALPHA * g));
  }
  store4(activations + row * ALL_WIDTHS + column, y);
}
