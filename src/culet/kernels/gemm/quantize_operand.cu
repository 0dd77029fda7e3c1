// Rounds x to the MMA's type, in the layout that mma_types.cuh describes. The reference is `round_operand`.
// A block takes a token, and a thread makes the four registers that one lane of a quad reads of one stage.
#include <gemm/fp4.cuh>
#include <gemm/mma_types.cuh>

struct Args {
  const bf16* x;
  const int* rows;  // Of x, one for each block, where only some are in use.
  u8* out;
  float* token_scales;
};

constexpr int PAIRS = 2 * STAGE_CELLS, CODE_BITS = 16 / PAIRS;  // Of a register.
constexpr int ROW_STAGES = ceil_div(INPUTS, 64 * STAGE_CELLS), STAGE_BYTES = 16 * X_STAGE_PIECES;

// The first of two adjacent inputs of a stage. A register holds the first of each of its pairs, and then the seconds.
DEVICE int input_of(int q, int word, int pair) {
  if (MMA != MMA_FP4) return 16 * word + 8 * pair + 2 * q;
  return word / 2 * 64 + 16 * fp4_step(word % 2 * 2 + q / 2) + pair % 2 * 8 + q % 2 * 4 + pair / 2 * 2;
}

// No integer or FP4 code is NaN. Counted as infinite, a NaN makes its scale so, and none of the sums finite.
DEVICE float magnitude(float value) { return fminf(fabsf(value), __uint_as_float(0x7F800000u)); }

DEVICE float scale_of_token(const bf16* row) {
  __shared__ float scratch[1][WARPS];
  float largest[1] = {1e-12f};
  for (int at = 8 * threadIdx.x; at < INPUTS; at += 8 * THREADS) {
    const Bf16s<8> values = load<8>(row + at);
#pragma unroll
    for (int i = 0; i < 8; i++) largest[0] = fmaxf(largest[0], magnitude(values[i]));
  }
  reduce_block(largest, scratch, Max());
  return largest[0] * (MMA == MMA_FP4 ? 1.f / (6.f * 448.f) : 1.f / 448.f);
}

KERNEL(quantize_operand) {
  pdl_trigger();
  pdl_wait();
  const u64 token = args.rows ? args.rows[blockIdx.x] : blockIdx.x;
  const bf16* row = args.x + token * INPUTS;
  const float token_scale = HAS_TOKEN_SCALES ? scale_of_token(row) : 1.f;
  if (HAS_TOKEN_SCALES && threadIdx.x == 0) args.token_scales[token] = token_scale;

#pragma unroll 1
  for (int first = 0; first < ROW_STAGES; first += THREADS / 4) {
    const int stage = first + threadIdx.x / 4, q = threadIdx.x % 4;
    float values[4][2 * PAIRS], largest[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; i++) {
      const int word = i / PAIRS, pair = i % PAIRS, input = 64 * STAGE_CELLS * stage + input_of(q, word, pair);
      const Bf16s<2> two = input < INPUTS ? load<2>(row + input) : Bf16s<2>{};
      values[word][pair] = two[0], values[word][PAIRS + pair] = two[1];
      largest[word] = fmaxf(largest[word], fmaxf(magnitude(two[0]), magnitude(two[1])));
    }
    u32 words[4] = {}, scales[2] = {};
    float sums[2] = {};  // Of each 32 INT8 values.
#pragma unroll
    for (int word = 0; word < 4; word++) {
      float step = token_scale;
      if (MMA == MMA_INT8)
        step = fmaxf(reduce_lanes<4>(fmaxf(largest[word & 2], largest[word | 1]), Max()), 1e-30f) * (1.f / 127.f);
      if (MMA == MMA_FP4) {
        const u32 scale = pack_fp8(reduce_lanes<2>(largest[word], Max()) / (6.f * token_scale), 0.f);
        step = __uint_as_float(fp8_to_bf16<0>(scale) << 16) * token_scale;
        const u32 placed = scale << 8 * (word % 2 * 2 + q / 2);
        scales[word / 2] |= placed | __shfl_xor_sync(~0u, placed, 2);
      }
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) {
        const float value = values[word][i], whole = rintf(value / step);
        const u32 code = MMA == MMA_FP4   ? nearest_e2m1(value, step)
                         : MMA == MMA_FP8 ? pack_fp8(value / step, 0.f)
                                          : int(whole) & 0xFF;
        words[word] |= code << CODE_BITS * i, sums[word / 2] += whole;
      }
      if (MMA == MMA_INT8 && word % 2)
        scales[word / 2] = __float_as_uint(step), sums[word / 2] = reduce_lanes<4>(sums[word / 2], Sum()) * step;
    }
    const float own_sum = q % 2 ? sums[1] : sums[0], next_sum = MMA == MMA_INT8 ? __shfl_xor_sync(~0u, own_sum, 4) : 0;
    if (stage >= ROW_STAGES) continue;
    uint4* out = reinterpret_cast<uint4*>(args.out + (token * ROW_STAGES + stage) * STAGE_BYTES);
    out[q] = {words[0], words[1], words[2], words[3]};
    if (HAS_GROUP_SCALES && q == 0) out[X_PIECES] = {scales[0], scales[1], 0, 0};
    if (const float sum = q < 2 ? own_sum : next_sum; MMA == MMA_INT8 && stage % 2 == 0)
      reinterpret_cast<u32*>(out + X_PIECES + 1)[q] = pack_bf16(sum, sum - to_float(to_bf16(sum)));
  }
}
