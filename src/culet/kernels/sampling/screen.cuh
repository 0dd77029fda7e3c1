// Common to the two passes of the LM head screen (see screen.py). Tokens are interleaved over NUM_SEGMENTS segments,
// four at a time. Likely tokens often have nearby ids, so this both tightens the threshold and balances the blocks. The
// grid is (NUM_SEGMENTS / BLOCK_SEGMENTS, rows).
#pragma once
#include <sampling/sampling.cuh>

constexpr int ROUND_TOKENS = 4 * NUM_SEGMENTS * (THREADS / BLOCK_SEGMENTS);  // One load by each of a row's threads.
constexpr int ROUNDS = ceil_div(VOCAB_SIZE, ROUND_TOKENS);

static_assert(VOCAB_SIZE % 4 == 0 && INPUTS % 8 == 0 && 32 % BLOCK_SEGMENTS == 0);

// The output of `bound_scores` for one row.
struct alignas(16) Bounds {
  float segment_floors[NUM_SEGMENTS];  // Some token of the segment has a raw logit of at least this.
  float hidden_norm;
  int num_wanted;  // How many of the likeliest tokens the sampler needs; zero for padding.
};

DEVICE int own_segment() { return blockIdx.x * BLOCK_SEGMENTS + threadIdx.x % BLOCK_SEGMENTS; }

// The first of this thread's four tokens.
DEVICE int first_token(int round) {
  return round * ROUND_TOKENS + 4 * (threadIdx.x / BLOCK_SEGMENTS * NUM_SEGMENTS + own_segment());
}

// Which of this thread's tokens the row's mask allows, if it has one.
struct Allowed {
  u32 bits[ROUNDS];

  DEVICE Allowed(const u32* masks, int mask_index) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int token = min(first_token(round), VOCAB_SIZE - 4);
      bits[round] = mask_index < 0 ? ~0u : masks[mask_index * ceil_div(VOCAB_SIZE, 32) + token / 32] >> token % 32;
    }
  }

  DEVICE bool operator()(int round, int i) const { return bits[round] >> i & 1; }
};

// One value for each of this thread's tokens. Past the vocabulary the last four repeat, so no load needs a branch.
struct PerToken {
  Bf16s<4> values[ROUNDS];

  DEVICE explicit PerToken(const bf16* row) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const u64 four = load_early(reinterpret_cast<const u64*>(row + min(first_token(round), VOCAB_SIZE - 4)));
      values[round] = {{u32(four), u32(four >> 32)}};
    }
  }
};

// How far a raw logit can be from its score, which was rounded to bfloat16.
DEVICE float margin(float score, float error, float hidden_norm) { return hidden_norm * error + 0x1p-8f * fabsf(score); }
