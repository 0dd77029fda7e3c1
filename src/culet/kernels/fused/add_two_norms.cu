// As add_norm.cu, for a residual stream that two GEMMs read under different norm weights.
#include <fused/residual.cuh>
#include <fused/row_output.cuh>

struct Args : ResidualArgs {
  const bf16* other_norm;
  bf16* out;  // [2, tokens, INPUTS]
  int tokens;
};

KERNEL(add_two_norms) {
  pdl_trigger();
  NormWeights weights;
  weights.load(args);
  Bf16s<8> both[2][VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    both[0][v] = NormWeights::read(args.norm, v), both[1][v] = NormWeights::read(args.other_norm, v);
  pdl_wait();
  if (blockIdx.x >= args.tokens) return;
  __shared__ float scratch[2][WARPS];
  float sum[1][VECTORS][8], x[2][VECTORS][8];
  add_norm(sum, args, weights, blockIdx.x, true);  // NORM is off.
#pragma unroll
  for (int i = 0; i < 8 * VECTORS; i++) x[0][i / 8][i % 8] = x[1][i / 8][i % 8] = sum[0][i / 8][i % 8];
  rms_norm(x, [&](int i) { return both[i]; }, args.eps, scratch);
#pragma unroll
  for (int i = 0; i < 2; i++) write_row<INPUTS>(x[i], args.out, nullptr, i * args.tokens + blockIdx.x);
}
