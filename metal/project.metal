// Several matrices, each in its own format, times one row. A SIMD group owns four outputs of one matrix, counted
// through the matrices in turn. Rows vary fastest in the grid, so those of a batch find the weights in the cache.
#include "common.h"
#include "minifloats.h"
#include "weights.h"

const uint lane = thread_index_in_simdgroup;
const size_t row = threadgroup_position_in_grid.x;
uint first = (threadgroup_position_in_grid.y * SIMDS + simdgroup_index_in_threadgroup) * OUTPUTS;

#define PROJECT(name, ROWS) \
  if (first < ROWS) { \
    const float4 y = times_vector(MATRIX(name), 0u, first, x + row * HIDDEN, lane); \
    if (lane == 0) { \
      store4(name##_out + row * ROWS + first, y); \
    } \
    return; \
  } \
  first -= ROWS;

EACH_MATRIX(PROJECT)
