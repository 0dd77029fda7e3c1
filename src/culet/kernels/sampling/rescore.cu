// Pass 2 of the LM head screen (see screen.py): tokens that could be in the top k get exact logits from the bf16
// weights, and the rest stay -inf. Any number may survive; more only take longer.
#include <sampling/screen.cuh>

struct Args {
  float* logits;
  const bf16* scores;
  const bf16* errors;
  const bf16* hidden;
  const bf16* weight;
  const Bounds* bounds;
  const int* mask_indices;
  const u32* masks;
  int* live;
  int* total_survivors;
  float cap;
  float cap_slack;
};

// One warp's copy of the segments' lower bounds, as order-preserving integers.
struct Floors {
  u32 keys[NUM_SEGMENTS / 32];

  DEVICE explicit Floors(const Bounds& bounds) {
#pragma unroll
    for (int i = 0; i < NUM_SEGMENTS / 32; i++) keys[i] = to_ordered(bounds.segment_floors[32 * i + threadIdx.x % 32]);
  }

  // The k-th largest or a little less, found a bit at a time from the top; -inf if there are fewer than k.
  DEVICE float kth_largest(int k) const {
    constexpr u32 FINEST_BIT = 1 << 12;  // A 2,048th of the value, far below the scores' errors.
    u32 found = 0;
    if (k == 1) {
#pragma unroll
      for (const u32 key : keys) found = max(found, key);
      return from_ordered(__reduce_max_sync(~0u, found));
    }
#pragma unroll 1
    for (u32 bit = 1u << 31; bit >= FINEST_BIT; bit /= 2) {
      int count = 0;
#pragma unroll
      for (const u32 key : keys) count += key >= (found | bit);
      if (__reduce_add_sync(~0u, count) >= k) found |= bit;
    }
    return from_ordered(max(found, to_ordered(minus_infinity())));
  }
};

// The soft cap can round distinct logits to a tie, so lower the threshold to where they differ again.
DEVICE float allow_for_cap(float threshold, float cap, float slack) {
  return cap ? cap * atanhf(fmaxf(tanhf(threshold / cap) - slack, -1.f)) : threshold;
}

// One warp computes one token's logit. This is latency-bound, so a whole batch of weight loads is in flight.
DEVICE float raw_logit(const bf16* weights, const bf16* hidden) {
  constexpr int STRIDE = 32 * 8, BATCH = smaller(ceil_div(INPUTS, STRIDE), 12);
  float sum = 0.f;
#pragma unroll 1
  for (int start = 0; start < INPUTS; start += BATCH * STRIDE) {
    const int first = start + threadIdx.x % 32 * 8;
    uint4 loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      loaded[i] = load_early(static_cast<const void*>(weights + min(first + i * STRIDE, INPUTS - 8)));
    __syncwarp();  // Otherwise the compiler delays half of those loads to save registers.
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i * STRIDE >= INPUTS) break;
      const Bf16s<8> w = {{loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w}};
      const Bf16s<8> x = load<8>(hidden + first + i * STRIDE);
#pragma unroll
      for (int j = 0; j < 8; j++) sum += w[j] * x[j];
    }
  }
  return reduce_lanes<32>(sum, Sum{});
}

KERNEL(rescore) {
  alignas(16) __shared__ bf16 hidden[INPUTS];
  __shared__ int survivors[4 * ROUNDS * THREADS], num_survivors;
  __shared__ float threshold;
  pdl_trigger();
  const PerToken errors(args.errors);
  pdl_wait();
  float* logits = args.logits + u64(blockIdx.y) * VOCAB_SIZE;
  const Bounds& bounds = args.bounds[blockIdx.y];
  const PerToken scores(args.scores + u64(blockIdx.y) * VOCAB_SIZE);
  const Allowed allows(args.masks, args.mask_indices[blockIdx.y]);
  const float hidden_norm = bounds.hidden_norm;
  const int num_wanted = bounds.num_wanted;
  for (int column = 8 * threadIdx.x; column < INPUTS; column += 8 * THREADS)
    cp_async(hidden + column, args.hidden + u64(blockIdx.y) * INPUTS + column);
  cp_async_commit();
  if (threadIdx.x < 32) {
    const float lowest = allow_for_cap(Floors(bounds).kth_largest(num_wanted), args.cap, args.cap_slack);
    if (threadIdx.x == 0) threshold = lowest, num_survivors = 0;
  }
  cp_async_wait<0>();
  if (num_wanted == 0) return;
  __syncthreads();

#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int token = first_token(round);
    if (token >= VOCAB_SIZE) break;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // Written so that a NaN survives and reaches the sampler.
      const float score = scores.values[round][i];
      const bool loses = score + margin(score, errors.values[round][i], hidden_norm) < threshold;
      if (!loses && allows(round, i)) survivors[atomicAdd(&num_survivors, 1)] = token + i;
    }
  }
  __syncthreads();

  if (threadIdx.x == 0 && num_survivors) atomicAdd(args.total_survivors, num_survivors);
  for (int i = threadIdx.x / 32; i < num_survivors; i += WARPS) {
    const int token = survivors[i];
    const float raw = raw_logit(args.weight + u64(token) * INPUTS, hidden);
    if (threadIdx.x % 32 != 0) continue;
    logits[token] = args.cap ? soft_capped(raw, args.cap) : raw;
    args.live[blockIdx.y * NUM_SEGMENTS + token / SEGMENT_LOGITS] = 1;
  }
}
