// Each row's experts, best first, and their weights. One SIMD group owns a row.
#include "common.h"
#include "ranking.h"

threadgroup float scores[EXPERTS];
threadgroup float biased[EXPERTS];

const uint lane = thread_index_in_simdgroup;
const size_t row = threadgroup_position_in_grid.x;

for (uint i = lane; i < EXPERTS; i += 32) {
  const float score = 1.0f / (1.0f + metal::precise::exp(-logits[row * EXPERTS + i]));
  scores[i] = score;
  biased[i] = score + bias[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const Pick pick = best_in_simdgroup(&biased[0], lane, 32, EXPERTS, TOP_K, lane);
const float score = lane < TOP_K ? scores[pick.index] : 0.0f;
const float total = simd_sum(score);
if (lane < TOP_K) {
  experts[row * TOP_K + lane] = pick.index;
  weights[row * TOP_K + lane] = score * (SCALE / (total + 1e-20f));
}
