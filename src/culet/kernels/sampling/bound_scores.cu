// Pass 1 of the LM head screen (see screen.py): each segment's highest lower bound on a logit. It also resets
// the logits to -inf, which after another screened step takes only a few writes.
#include <sampling/screen.cuh>

struct Args {
  const bf16* scores;
  const bf16* errors;
  const bf16* hidden;
  Row* rows;
  const Settings* settings;
  const int* mask_indices;
  const u32* masks;
  Bounds* bounds;
  float* logits;
  int* live;
};

DEVICE float norm_of(const bf16* hidden) {
  __shared__ float scratch[1][WARPS];
  float squares[1] = {1e-30f};  // Exceeds whatever the underflowing squares could add up to.
#pragma unroll
  for (int first = 0; first < INPUTS; first += 8 * THREADS) {
    const int column = first + 8 * threadIdx.x;
    const Bf16s<8> x = column < INPUTS ? load<8>(hidden + column) : Bf16s<8>{};
#pragma unroll
    for (int i = 0; i < 8; i++) squares[0] += x[i] * x[i];
  }
  reduce_block(squares, scratch, Sum{});
  return sqrtf(squares[0]);
}

DEVICE int num_wanted(const Settings& settings) {
  if (settings.num_logprobs >= 0) return VOCAB_SIZE;
  return settings.is_greedy() ? 1 : has_top_k(settings) ? settings.top_k : VOCAB_SIZE;
}

// `live` goes by the sampler's segments, which are contiguous. A warp takes one at a time.
DEVICE void clear_logits(const Args& args) {
  float* logits = args.logits + u64(blockIdx.y) * VOCAB_SIZE;
  for (int own = threadIdx.x / 32; own < BLOCK_SEGMENTS; own += WARPS) {
    const int segment = blockIdx.x * BLOCK_SEGMENTS + own, end = min((segment + 1) * SEGMENT_LOGITS, VOCAB_SIZE);
    int& is_live = args.live[blockIdx.y * NUM_SEGMENTS + segment];
    if (!__any_sync(~0u, is_live)) continue;
    const float out = minus_infinity();
    for (int token = segment * SEGMENT_LOGITS + threadIdx.x % 32 * 4; token < end; token += 128)
      *reinterpret_cast<float4*>(logits + token) = {out, out, out, out};
    if (threadIdx.x % 32 == 0) is_live = 0;
  }
}

KERNEL(bound_scores) {
  pdl_trigger();
  const PerToken errors(args.errors);
  pdl_wait();
  const int mask_index = args.mask_indices[blockIdx.y], own_slot = args.rows[blockIdx.y].slot;
  const int slot = mask_index == WITHHELD ? -1 : own_slot;
  const PerToken scores(args.scores + u64(blockIdx.y) * VOCAB_SIZE);
  const Allowed allows(args.masks, mask_index);
  Bounds& bounds = args.bounds[blockIdx.y];
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  const int wanted = leads && slot >= 0 ? num_wanted(args.settings[slot]) : 0;
  clear_logits(args);
  const float hidden_norm = norm_of(args.hidden + u64(blockIdx.y) * INPUTS);
  if (leads) bounds.hidden_norm = hidden_norm, bounds.num_wanted = wanted;
  if (leads && mask_index == WITHHELD) args.rows[blockIdx.y].slot = -1;
  if (slot < 0) return;

  float floor = minus_infinity();  // fmaxf ignores NaN, which bounds nothing.
#pragma unroll
  for (int round = 0; round < ROUNDS; round++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float score = scores.values[round][i], lowest = score - margin(score, errors.values[round][i], hidden_norm);
      if (first_token(round) < VOCAB_SIZE && allows(round, i)) floor = fmaxf(floor, lowest);
    }

  __shared__ float per_warp[WARPS][BLOCK_SEGMENTS];
#pragma unroll
  for (int distance = BLOCK_SEGMENTS; distance < 32; distance *= 2)
    floor = fmaxf(floor, __shfl_xor_sync(~0u, floor, distance));
  if (threadIdx.x % 32 < BLOCK_SEGMENTS) per_warp[threadIdx.x / 32][threadIdx.x % 32] = floor;
  __syncthreads();
  if (threadIdx.x >= BLOCK_SEGMENTS) return;
#pragma unroll
  for (int warp = 1; warp < WARPS; warp++) floor = fmaxf(floor, per_warp[warp][threadIdx.x]);
  bounds.segment_floors[own_segment()] = floor;
}
