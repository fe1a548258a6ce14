// Attention of one query's heads over a range of its selected keys, by one threadgroup.
//
// The heads that share a KV head are the rows of the matrices, so each key and value is loaded once, by one lane.
// SIMD groups take turns at 16 keys each, with a running softmax in base 2, and add up their results at the end.

#define HIDDEN_SCORE (-1e30f)

// `tile` is [8-head tiles][DIM / 16][32 lanes]. This is where it keeps four values of a head, from `column`.
template <int DIM>
METAL_FUNC uint tile_place(uint head, uint column) {
  const uint row = head % 8;
  const uint pair = column % 32 / 8;
  const uint lane = (row / 4) * 16 + (pair / 2) * 8 + (row % 4) * 2 + pair % 2;
  return (head / 8 * (DIM / 16) + column / 32 * 2 + column % 8 / 4) * 32 + lane;
}

// Keys `begin` to `end` are counted along `blocks`. Leaves the weighted sum of their values in `tile`, and in
// `softmax[head]` the largest score and the sum of the weights. After those, each SIMD group needs room for its own.
template <int HEADS, int DIM, int BLOCK, int BITS, int WIDTH, int SIMDS, typename T, typename C, typename Blocks>
METAL_FUNC void attend_range(
    const device T* queries,
    const device C* keys,
    const device C* values,
    Blocks blocks,
    uint begin,
    uint end,
    uint position,
    float scale,
    threadgroup float4* tile,
    threadgroup float2* softmax,
    uint simd,
    uint lane) {
  constexpr int TILES = (HEADS + 7) / 8;
  constexpr int QUADS = DIM / 16;
  const uint row = tile_row(lane);
  const uint pair = tile_pair(lane);

  // Queries wait in threadgroup memory, because the sums fill the registers. Spare rows repeat the last head.
  for (uint i = simd; i < TILES * QUADS; i += SIMDS) {
    const uint head = min(i / QUADS * 8 + row, uint(HEADS - 1));
    tile[i * 32 + lane] = load4(queries + head * DIM + i % QUADS / 2 * 32 + pair * 8 + i % 2 * 4) * scale;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float2 sums[TILES][QUADS][2];
  float largest[TILES];
  float total[TILES];
  UNROLL for (int h = 0; h < TILES; h++) {
    largest[h] = HIDDEN_SCORE;
    total[h] = 0.0f;
    UNROLL for (int q = 0; q < QUADS; q++) {
      sums[h][q][0] = float2(0.0f);
      sums[h][q][1] = float2(0.0f);
    }
  }

  for (uint next = begin + simd * 16; next < end; next += SIMDS * 16) {
    // The positions of two runs of eight keys.
    uint first[2];
    UNROLL for (int k = 0; k < 2; k++) {
      first[k] = blocks[(next + 8 * k) / BLOCK] * BLOCK + (next + 8 * k) % BLOCK;
    }
    if (min(first[0], first[1]) > position) {
      continue;
    }

    float2 scores[TILES][2];
    UNROLL for (int h = 0; h < TILES; h++) {
      scores[h][0] = float2(0.0f);
      scores[h][1] = float2(0.0f);
    }
    UNROLL for (int d = 0; d < DIM / 32; d++) {
      float4 even[2];
      float4 odd[2];
      UNROLL for (int k = 0; k < 2; k++) {
        const device C* key = keys + size_t(first[k] + 2 * pair) * WIDTH;
        even[k] = load_cached<BITS, DIM>(key, d * 32 + row * 4);
        odd[k] = load_cached<BITS, DIM>(key + WIDTH, d * 32 + row * 4);
      }
      // Keeps the compiler from hoisting every query into a register.
      simdgroup_barrier(mem_flags::mem_none);
      UNROLL for (int h = 0; h < TILES; h++) {
        const float4 low = tile[(h * QUADS + 2 * d) * 32 + lane];
        const float4 high = tile[(h * QUADS + 2 * d + 1) * 32 + lane];
        UNROLL for (int k = 0; k < 2; k++) {
          scores[h][k] = add_scores(scores[h][k], low, high, even[k], odd[k]);
        }
      }
    }

    UNROLL for (int h = 0; h < TILES; h++) {
      float4 s = float4(scores[h][0].x, scores[h][0].y, scores[h][1].x, scores[h][1].y);
      UNROLL for (int i = 0; i < 4; i++) {
        s[i] = first[i / 2] + 2 * pair + i % 2 > position ? HIDDEN_SCORE : s[i];
      }
      const float new_largest = max(largest[h], row_max(max4(s)));
      const float fade = metal::fast::exp2(largest[h] - new_largest);
      UNROLL for (int i = 0; i < 4; i++) {
        s[i] = metal::fast::exp2(s[i] - new_largest);
      }
      largest[h] = new_largest;
      total[h] = total[h] * fade + sum4(s);
      scores[h][0] = s.xy;
      scores[h][1] = s.zw;
      UNROLL for (int q = 0; q < QUADS; q++) {
        sums[h][q][0] *= fade;
        sums[h][q][1] *= fade;
      }
    }

    UNROLL for (int k = 0; k < 2; k++) {
      const device C* value = values + size_t(first[k] + row) * WIDTH;
      UNROLL for (int q = 0; q < QUADS; q++) {
        const float4 v = load_cached<BITS, DIM>(value, q / 2 * 32 + pair * 8 + q % 2 * 4);
        UNROLL for (int h = 0; h < TILES; h++) {
          sums[h][q][0] = tile_product(scores[h][k], v.xy, sums[h][q][0]);
          sums[h][q][1] = tile_product(scores[h][k], v.zw, sums[h][q][1]);
        }
      }
    }
  }

  UNROLL for (int h = 0; h < TILES; h++) {
    total[h] = row_sum(total[h]);
    if (pair == 0) {
      softmax[((1 + simd) * TILES + h) * 8 + row] = float2(largest[h], total[h]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float share[TILES];
  UNROLL for (int h = 0; h < TILES; h++) {
    const float own = largest[h];
    UNROLL for (int s = 0; s < SIMDS; s++) {
      const float2 other = softmax[((1 + s) * TILES + h) * 8 + row];
      largest[h] = max(largest[h], other.x);
    }
    total[h] = 0.0f;
    UNROLL for (int s = 0; s < SIMDS; s++) {
      const float2 other = softmax[((1 + s) * TILES + h) * 8 + row];
      total[h] += other.y * metal::fast::exp2(other.x - largest[h]);
    }
    share[h] = metal::fast::exp2(own - largest[h]);
  }

  for (uint turn = 0; turn < SIMDS; turn++) {
    if (simd == turn) {
      UNROLL for (int h = 0; h < TILES; h++) {
        UNROLL for (int q = 0; q < QUADS; q++) {
          const uint place = (h * QUADS + q) * 32 + lane;
          float4 sum = float4(sums[h][q][0].x, sums[h][q][0].y, sums[h][q][1].x, sums[h][q][1].y) * share[h];
          if (turn > 0) {
            sum += tile[place];
          }
          tile[place] = sum;
        }
        if (turn == 0 && pair == 0) {
          softmax[h * 8 + row] = float2(largest[h], total[h]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
