// What the two sampling kernels share. A row of logits is cut into NUM_SEGMENTS segments: `summarise_logits` reads them
// all on the whole GPU, so that `pick_tokens`, which has one block a row, need reread only the few that can matter.
#pragma once
#include <common.cuh>

constexpr int LANE_LOGITS = 4 * ceil_div(VOCAB_SIZE, NUM_SEGMENTS * 32 * 4);
constexpr int SEGMENT_LOGITS = 32 * LANE_LOGITS;

struct Settings {
  float temperature;
  int top_k;
  float top_p;
  int num_logprobs;  // Negative when not even the picked token's is wanted.
  u64 seed;

  DEVICE bool is_greedy() const { return temperature == 0.f; }
  DEVICE bool has_top_k() const { return top_k > 0 && top_k < VOCAB_SIZE; }
  // A small top-k leaves so few tokens that making noise for all the others would be the larger part of the work.
  DEVICE bool draws_in_segments() const { return !is_greedy() && !(has_top_k() && top_k <= NUM_SEGMENTS / 2); }
};

struct alignas(16) Summary {
  float max;            // +inf if there is a NaN.
  int winner;           // Of a draw among all the segment's tokens if `draws_in_segments`, else the first at `max`.
  float mass;           // The sum of exp(logit - max), if logprobs are wanted.
  float tempered_mass;  // The same at the request's temperature, if top-p applies to the whole vocabulary.
};

// One lane's share of a segment. Past the vocabulary it holds -inf.
struct LaneLogits {
  int first_token;
  float values[LANE_LOGITS];

  DEVICE LaneLogits(const float* logits, int segment) : first_token(segment * SEGMENT_LOGITS + threadIdx.x % 32 * 4) {
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i += 4) {
      if (ALIGNED && token(i) < VOCAB_SIZE) {
        const float4 four = *reinterpret_cast<const float4*>(logits + token(i));
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
      } else {
#pragma unroll
        for (int j = i; j < i + 4; j++)
          values[j] = !ALIGNED && token(j) < VOCAB_SIZE ? logits[token(j)] : minus_infinity();
      }
    }
  }

  DEVICE int token(int i) const { return first_token + i / 4 * 128 + i % 4; }

  template <class Visitor>
  DEVICE void for_each(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) visit(values[i], token(i));
  }
};

DEVICE bool is_finite(float x) { return fabsf(x) < -minus_infinity(); }

// Integers in the order of the floats, with neighbours adjacent. Adding zero turns -0 into the +0 that it equals.
DEVICE u32 to_ordered(float x) {
  const u32 bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? 0u - bits : bits | 0x80000000u;
}

DEVICE float from_ordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : 0u - key); }

// A token and its score as one integer, largest for the highest score and, in a tie, the lowest id.
using Ranked = u64;
constexpr Ranked NOBODY = 0;

DEVICE Ranked ranked(float score, int token) { return u64(to_ordered(score)) << 32 | u32(~token); }
DEVICE float score_of(Ranked entry) { return from_ordered(u32(entry >> 32)); }
DEVICE int token_of(Ranked entry) { return ~int(u32(entry)); }

// Output `index` of the SplitMix64 generator.
DEVICE u64 split_mix(u64 state, int index) {
  u64 bits = state + u64(u32(index) + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

// The Gumbel-max draw at one position. Logits count from the largest, or a low temperature would round the noise away.
struct Draw {
  u64 stream;
  float max_logit, inverse_temperature;

  DEVICE Draw(const Settings& settings, int position, float max_logit)
      : stream(split_mix(split_mix(settings.seed, 0), position)),
        max_logit(max_logit),
        inverse_temperature(1.f / settings.temperature) {}

  DEVICE float mass(float logit) const { return fast_exp2((logit - max_logit) * inverse_temperature * LOG2_E); }

  DEVICE Ranked entry(float logit, int token) const {
    const float uniform = fminf(float(split_mix(stream, token) >> 1 | 1) * 0x1p-63f, 1.f - 0x1p-24f);
    return ranked((logit - max_logit) * inverse_temperature - logf(-log1pf(-uniform)), token);
  }
};

struct Add {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Larger {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// `reduce_lanes` for integers too.
template <int LANES = 32, class T, class Op>
DEVICE T across_lanes(T value, Op op) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value = op(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
