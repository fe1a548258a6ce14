// A matrix in any format times one vector. The shape is that of MLX's qmv_fast: a SIMD group owns a few rows, and
// each lane takes 16 adjacent columns in every 512, so that the lanes' loads join into one run of each row.

#define OUTPUTS 4
#define RUN 16

#define MODE_PLAIN 0
#define MODE_AFFINE 1
#define MODE_MXFP4 2
#define MODE_MXFP8 3
#define MODE_NVFP4 4

// FACTORS is the number of output factors in one matrix: none, one, or one for each row.
template <int MODE, int BITS, int GROUP, int ROWS, int COLUMNS, int FACTORS>
struct Form {};

// The buffers of the matrix called `name`, after its form.
#define MATRIX(name) name##_form(), name##_weight, name##_scales, name##_biases, name##_factor

// Codes are masked where they lie, never shifted down: `x` was divided by each one's place value instead.
template <int BITS>
METAL_FUNC float affine_run(const device ushort* from, const thread float* x) {
  uint words[BITS + 1];
  UNROLL for (int i = 0; i < BITS; i++) {
    words[i] = from[i];
  }
  words[BITS] = 0;
  float sum = 0.0f;
  UNROLL for (int i = 0; i < RUN; i++) {
    const int word = i * BITS / 16;
    const int place = i * BITS % 16;
    const uint window = place + BITS > 16 ? words[word] | (words[word + 1] << 16) : words[word];
    sum += x[i] * float(window & (((1u << BITS) - 1u) << place));
  }
  return sum;
}

template <int BITS>
METAL_FUNC float minifloat_run(const device uint* from, const thread float* x) {
  constexpr int PAIRS = 16 / BITS;
  float2 sum = float2(0.0f);
  UNROLL for (int i = 0; i < BITS / 2; i++) {
    const uint word = from[i];
    UNROLL for (int j = 0; j < PAIRS; j++) {
      const uint top = word << (16 - BITS - j * BITS);
      const float2 codes = BITS == 4 ? e2m1_pair(top) : e4m3_pair(top);
      sum += codes * float2(x[2 * PAIRS * i + j], x[2 * PAIRS * i + PAIRS + j]);
    }
  }
  return (sum.x + sum.y) * (BITS == 4 ? E2M1_GAIN : E4M3_GAIN);
}

// Rows `first` to `first + OUTPUTS` of one matrix of a stack, times `input`. Every lane gets the result.
// Small buffers arrive in another address space, so those that may be small have whole pointer types as parameters.
template <
    int MODE, int BITS, int GROUP, int ROWS, int COLUMNS, int FACTORS,
    typename W, typename Scales, typename Biases, typename Factor, typename T>
METAL_FUNC float4 times_vector(
    Form<MODE, BITS, GROUP, ROWS, COLUMNS, FACTORS> form,
    const device W* weight,
    Scales scales,
    Biases biases,
    Factor factor,
    uint expert,
    uint first,
    const device T* input,
    uint lane) {
  constexpr int ROW_WORDS = MODE == MODE_PLAIN ? COLUMNS : COLUMNS / 32 * BITS;
  constexpr int ROW_GROUPS = COLUMNS / GROUP;
  // A stack of experts has more than 2^31 elements.
  const size_t row = size_t(expert) * ROWS + first;
  weight += row * ROW_WORDS;
  if constexpr (MODE != MODE_PLAIN) {
    scales += row * ROW_GROUPS;
  }
  if constexpr (MODE == MODE_AFFINE) {
    biases += row * ROW_GROUPS;
  }

  float sums[OUTPUTS] = {0.0f, 0.0f, 0.0f, 0.0f};
  for (uint run = lane; run < COLUMNS / RUN; run += 32) {
    float x[RUN];
    float total = 0.0f;
    UNROLL for (int i = 0; i < RUN; i++) {
      x[i] = static_cast<float>(input[run * RUN + i]);
      if constexpr (MODE == MODE_AFFINE) {
        total += x[i];
        x[i] *= 1.0f / float(1 << (i * BITS % 16));
      }
    }
    UNROLL for (int r = 0; r < OUTPUTS; r++) {
      const device W* words = weight + r * ROW_WORDS;
      if constexpr (MODE == MODE_PLAIN) {
        UNROLL for (int i = 0; i < RUN; i++) {
          sums[r] += x[i] * static_cast<float>(words[run * RUN + i]);
        }
      } else {
        const uint group = r * ROW_GROUPS + run / (GROUP / RUN);
        if constexpr (MODE == MODE_AFFINE) {
          const float codes = affine_run<BITS>((const device ushort*)words + run * BITS, x);
          sums[r] += static_cast<float>(scales[group]) * codes + static_cast<float>(biases[group]) * total;
        } else {
          const float scale = MODE == MODE_NVFP4 ? e4m3_value(scales[group]) : e8m0_value(scales[group]);
          sums[r] += scale * minifloat_run<BITS>(words + run * (BITS / 2), x);
        }
      }
    }
  }

  UNROLL for (int r = 0; r < OUTPUTS; r++) {
    sums[r] = simd_sum(sums[r]);
    if constexpr (FACTORS > 0) {
      sums[r] *= factor[FACTORS == 1 ? size_t(expert) : row + r];
    }
  }
  return float4(sums[0], sums[1], sums[2], sums[3]);
}
