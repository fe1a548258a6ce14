// The best blocks of one index head of one query, then its local ones. A threadgroup owns that scorer: each SIMD
// group finds the best of its share of the blocks, and each finalist's rank is the number that beat it.
#include "common.h"
#include "ranking.h"

constexpr int PICKS = TOP_K - LOCAL;
threadgroup uint2 finalists[SIMDS * TOP_K];

const uint lane = thread_index_in_simdgroup;
const uint n = thread_position_in_threadgroup.x;
const size_t scorer = threadgroup_position_in_grid.x;
const uint own_block = (start + threadgroup_position_in_grid.x / HEADS) / BLOCK;

const Pick pick =
    best_in_simdgroup(scores + scorer * scores_shape[1], n, SIMDS * 32, own_block + 1 - LOCAL, PICKS, lane);
if (lane < PICKS) {
  finalists[simdgroup_index_in_threadgroup * PICKS + lane] = uint2(pick.key, pick.index);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (pick.index != NO_INDEX) {
  uint place = 0;
  for (int i = 0; i < SIMDS * PICKS; i++) {
    const uint2 other = finalists[i];
    place += uint(beats(Pick{other.x, other.y}, pick));
  }
  if (place < PICKS) {
    blocks[scorer * TOP_K + place] = pick.index;
  }
}
if (n < LOCAL) {
  blocks[scorer * TOP_K + PICKS + n] = own_block - n;
}
