// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for packed weights and more than four tokens.
// One block runs on each SM, and takes every so many of the jobs. A long prompt has such a row of blocks for each band
// of its tokens. packed_gemm.cuh has the main loop.
#include <gemm/packed_gemm.cuh>
#include <gemm/page_prefetch.cuh>
#include <gemm/prefetch.cuh>

struct Args {
  TensorMap x_map;
  const u8* weight;
  const float* weight_scales;
  const bf16* x;
  const bf16* factor;
  void* out;
  Prefetch prefetch;
  PagePrefetch pages;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int in_flight;
  int stages;
  int x_stages;
  int band_tokens;  // For each row of the grid.
  int splits;
  int slices;  // The blocks of k in one split.
};

// By the weights' producers, once they have no more to load. The pages go out as the consumers finish stages, since all
// at once they would hold up x.
DEVICE void prefetch(const Args& args, Ring& weights) {
  const int member = threadIdx.x - THREADS;
  const u8* run = args.pages.find_run(member * gridDim.x + blockIdx.x);
  pdl_wait_then_trigger();
  args.prefetch.fetch(member, TEAM);
#pragma unroll 1
  for (int step = 0; args.pages.items && step < weights.count; step++) {
    if (step > 0) weights.wait_for_room(false), weights.advance();
    if (run && member * weights.count / TEAM == step) prefetch_l2(run, args.pages.run_bytes);
  }
}

WHOLE_SM_KERNEL(packed_gemm) {
  Gemm<Args> gemm = {args};
  if (X_BY_TMA && threadIdx.x == THREADS + TEAM) prefetch_map(args.x_map);
  gemm.prepare();

  // Jobs with the same weights run side by side, and share them through L2.
  const int band_start = blockIdx.y * args.band_tokens, band_end = min(band_start + args.band_tokens, args.tokens);
  const int token_tiles = ceil_div(band_end - band_start, TOKENS);
  const int num_jobs = token_tiles * args.splits * ceil_div(args.outputs, JOB_OUTPUTS);
  const auto for_each_job = [&](auto visit) {
#pragma unroll 1
    for (int number = blockIdx.x; number < num_jobs; number += gridDim.x) {
      const int part = quotient(number, token_tiles), row = quotient(part, args.splits);
      const int first_token = band_start + (number - part * token_tiles) * TOKENS;
      const int first_output = row * JOB_OUTPUTS, split = part - row * args.splits;
      const int num_tokens = min(band_end - first_token, TOKENS);
      const int num_strips = ceil_div(args.outputs - first_output, 16) * HALVES;
      const int first_block = split * args.slices, end_block = min(first_block + args.slices, STRIP_BLOCKS);
      const int first_out_row = split * args.tokens + first_token;
      visit(Job{0, first_output, num_strips, first_block, end_block, first_token, first_out_row, num_tokens});
    }
    if (gemm.loads_weights()) prefetch(args, gemm.weights);
  };
  const auto fill_x = [&](const Job& job) {
    if constexpr (X_BY_TMA) gemm.load_x(job, args.x_map, job.first_x_row);
    else gemm.gather_x(job, [&](int token) { return job.first_x_row + token; });
  };
  gemm.run(for_each_job, fill_x, args.in_flight, token_tiles > 1 ? evict_normal_policy() : evict_first_policy());
}
