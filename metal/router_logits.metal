// The router's FP32 logits for a few rows. There are few experts, so a whole threadgroup owns one logit.
#include "common.h"

threadgroup float partial[SIMDS];

const uint lane = thread_index_in_simdgroup;
const uint n = thread_position_in_threadgroup.x;
const uint row = threadgroup_position_in_grid.x;
const uint expert = threadgroup_position_in_grid.y;

float4 sums = float4(0.0f);
for (uint column = n * 4; column < HIDDEN; column += SIMDS * 32 * 4) {
  sums += load4(x + row * HIDDEN + column) * load4(gate + expert * HIDDEN + column);
}

float sum = simd_sum(sum4(sums));
if (lane == 0) {
  partial[simdgroup_index_in_threadgroup] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
sum = simd_sum(lane < SIMDS ? partial[lane] : 0.0f);
if (n == 0) {
  logits[row * EXPERTS + expert] = sum;
}
