// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for up to a few hundred tokens.
//
// A block owns ROWS rows of the weight and streams them, a slice of columns at a time, through a ring in shared memory.
// It fills the ring before it waits for the previous kernel, which keeps DRAM busy across the gap between the two.
#include <formats.cuh>
#include <residual.cuh>

struct Args {
  const void* weight;
  const float* weight_scales;
  const bf16* x;
  const bf16* factor;
  void* out;
  // With NORMED, x is computed here from the residual stream.
  const bf16* hidden;
  const bf16* branch;
  const bf16* branch_norm;
  const bf16* norm;
  bf16* new_hidden;
  float stream_scale;
  float eps;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
};

#include <product_ring.cuh>
#include <product_sums.cuh>

struct Shared {
  union {
    Ring ring;
    SharedSums sums;
  };
  float scales[ROWS];
  Packed<2> factors[FINISH == GATE_FACTOR ? TOKENS : 1][ROWS / 2];
};
static_assert(sizeof(Shared) == SHARED_BYTES && ROWS <= THREADS);

DEVICE void fetch_factors(const Block& block, Shared& shared) {
  for_each_piece<TOKENS, COLUMNS / 2>([&](int token, int pair) {
    const int output = min(block.first_output + 2 * pair, block.args.outputs - 2);
    copy_word_async(&shared.factors[token][pair], block.args.factor + block.token_row(token) * block.args.factor_stride + output);
  });
}

// Of two adjacent rows.
DEVICE float2 total(const Shared& shared, int token, int row) {
  float2 sum = {0.f, 0.f};
#pragma unroll
  for (int part = 0; part < WARPS_K; part++) {
    const float2 sums = *reinterpret_cast<const float2*>(&shared.sums[part][token][row]);
    sum.x += sums.x, sum.y += sums.y;
  }
  const float2 scales = ROW_SCALED ? *reinterpret_cast<const float2*>(&shared.scales[row]) : float2{1.f, 1.f};
  return {sum.x * scales.x, sum.y * scales.y};
}

DEVICE void finish(const Block& block, const Shared& shared) {
  const Args& args = block.args;
#pragma unroll 2
  for (u32 cell = threadIdx.x; cell < TOKENS * COLUMNS / 2; cell += THREADS) {
    const int token = cell / (COLUMNS / 2), column = cell % (COLUMNS / 2) * 2, output = block.first_output + column;
    if (block.first_token + token >= args.tokens || output >= args.outputs) continue;
    const u64 at = u64(block.split * args.tokens + block.first_token + token) * args.out_stride + output;
    const float2 sum = total(shared, token, column);
    float2 factor = {};
    if (FINISH == GATE_UP) factor = total(shared, token, column + ROWS - COLUMNS);
    if (FINISH == GATE_FACTOR) factor = {shared.factors[token][column / 2][0], shared.factors[token][column / 2][1]};
    if (FINISH == LOGITS) {
      const auto capped = [&](float x) { return args.logit_cap ? args.logit_cap * tanhf(__fdividef(x, args.logit_cap)) : x; };
      static_cast<float*>(args.out)[at] = capped(sum.x);
      if (output + 1 < args.outputs) static_cast<float*>(args.out)[at + 1] = capped(sum.y);
    } else {
      const float values[2] = {FINISH == SUMS ? sum.x : activate<GELU>(sum.x) * factor.x,
                               FINISH == SUMS ? sum.y : activate<GELU>(sum.y) * factor.y};
      store(static_cast<bf16*>(args.out) + at, pack(values));
    }
  }
}

// Each split writes its own partial sums. product_tiles.py explains LATE, and why some blocks have no outputs.
KERNEL(product) {
  if (!LATE) launch_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Block block = {args, shared.ring};
  const u64 policy = evict_first_policy();

  NormWeights norm_weights;
  if (NORMED) norm_weights.fetch(args.branch_norm, args.norm);
  const bool holds_scale = ROW_SCALED && threadIdx.x < ROWS;
  const float scale = holds_scale ? load_early(args.weight_scales + block.weight_row(threadIdx.x)) : 1.f;
#pragma unroll 1
  for (int slice = 0; slice < STAGES; slice++) block.fetch_weights(slice, policy);
  if (AHEAD) block.prefetch_weights();

  wait_for_inputs();
  if (LATE) launch_dependents();
  if (FINISH == GATE_FACTOR) fetch_factors(block, shared);
  if (NORMED) block.compute_x(norm_weights);
  for (int slice = 0; slice < STAGES; slice++) {
    if (!NORMED) block.fetch_x(slice);
    commit_copies();
  }

  Sums sums;
#pragma unroll 1
  for (int slice = 0; slice < SLICES; slice++) {
    if (slice == 0) wait_copies<STAGES - 1>();
    else wait_copies<(STAGES > 2 ? STAGES - 2 : 0)>();
    if (WARPGROUPS) publish_to_warpgroups();
    __syncthreads();  // This slice is in, and the last one's place is free.
    if (slice > 0) {
      if (const int next = slice - 1 + STAGES; next < SLICES) {
        block.fetch_weights(next, policy);
        if (!NORMED) block.fetch_x(next);
      }
      commit_copies();
    }
    sums.add(shared.ring, slice);
  }

  __syncthreads();
  sums.share(shared.sums);
  if (holds_scale) shared.scales[threadIdx.x] = scale * ROW_GAIN;
  __syncthreads();
  finish(block, shared);
}
