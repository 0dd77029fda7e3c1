// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for packed weights and up to four tokens.
//
// One block runs on each SM. Producer warps start to stream its weights before the previous kernel has ended, which
// keeps DRAM busy across the gap between the two. packed_gemv.cuh has the arithmetic.
#include <fused/residual.cuh>
#include <gemm/packed_gemv.cuh>
#include <gemm/prefetch.cuh>
#include <lora/update.cuh>

struct Args : ResidualArgs {  // With NORMED, x is computed here from the residual stream.
  const u8* weight;
  const float* weight_scales;
  const bf16* x;
  const bf16* factor;
  void* out;
  Prefetch prefetch;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int row_blocks;  // Thread blocks for each split. Any more only pad the grid: see `Target.whole_waves`.
  int in_flight;
  int late_trigger;
  Update update;
};

using Shared = Gemv<TOKENS>;
static_assert(sizeof(Shared) == SHARED_BYTES && (SPLITS == 1 || (EPILOGUE == SUMS && !NORMED)));

WHOLE_SM_KERNEL(packed_gemv) {
  if (!args.late_trigger) pdl_trigger();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Portion portion(ceil_div(args.outputs, 16), blockIdx.x / SPLITS, args.row_blocks);
  const int split = blockIdx.x % SPLITS, first_output = 16 * portion.first;
  const Work work = {portion.size * HALVES, split * SLICES};
  // Gate and up strips alternate. Rows past the end repeat the last, and their sums are dropped.
  const auto row_of = [&](int strip, int row) {
    return min(first_output + strip / HALVES * 16 + row, args.outputs - 1) + strip % HALVES * args.outputs;
  };
  shared.prepare();
  __syncthreads();

  if (threadIdx.x >= THREADS) {
    const auto strip_of = [&](int strip) { return args.weight + u64(row_of(strip, 0) / 16) * STRIP_BYTES; };
    shared.produce(0, STAGES, strip_of, work, args.in_flight);
    pdl_wait_then_trigger();
    shared.produce(STAGES, ITERATIONS, strip_of, work, args.in_flight + 1);
    args.prefetch.fetch(threadIdx.x - THREADS, PRODUCERS);
    return cp_async_commit(), cp_async_wait<0>();
  }

  NormWeights norm_weights;
  if (NORMED) norm_weights.load(args);
  shared.load_row_scales([&](int strip, int row) { return args.weight_scales + row_of(strip, row); });
  FusedExpand<TOKENS> expand = {args.update};
  if (RANK) expand.load_adapters(args.tokens);
  pdl_wait();
  if (args.late_trigger) pdl_trigger();
  if constexpr (NORMED) {  // Every block repeats the norm: for so few tokens that is quicker than one more kernel.
    float x[TOKENS][VECTORS][8];
    add_norm(x, args, norm_weights, 0, blockIdx.x == 0);
#pragma unroll
    for (int i = 0; i < TOKENS * VECTORS; i++)
      shared.store_x(i / VECTORS, vector_column(i % VECTORS), pack(x[i / VECTORS][i % VECTORS]));
  } else {
    shared.load_x([&](int token) { return args.x + u64(min(token, args.tokens - 1)) * INPUTS; }, split * X_WIDTH);
  }
  sync_consumers();
  shared.consume(work);

  constexpr int PAIRS = 8 * STRIPS / HALVES;
  for (int i = threadIdx.x; i < args.tokens * PAIRS; i += THREADS) {
    const int token = i / PAIRS, strip = i % PAIRS / 8 * HALVES, row = i % 8 * 2;
    if (strip >= work.num_strips) continue;
    float2 sum = shared.total(strip, token, row), up = shared.total(strip + HALVES - 1, token, row);
    if (const int output = first_output + i % PAIRS * 2; RANK && split == 0 && output < args.outputs) {
      expand.add(sum, token, output);
      if (EPILOGUE == GATE_UP) expand.add(up, token, output + args.outputs);
    }
    write_pair(args, split * args.tokens + token, first_output + i % PAIRS * 2, sum, up);
  }
}
