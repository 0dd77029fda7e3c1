// out = norm(residual) @ weight^T, with sixteen outputs for each warp. The grid is (outputs, tokens), in blocks.
#include <speculative/narrow.cuh>

KERNEL(narrow_linear) {
  __shared__ Operand<WIDTH> normed;
  pdl_trigger();
  const int first = min(int(blockIdx.x * WARPS + threadIdx.x / 32) * 16, args.outputs - 16);
  WeightTile<WIDTH> tile;
  tile.load(args.weight + first * WIDTH, args.weight + (first + 8) * WIDTH, WIDTH);
  wait_and_norm(args, normed);
  tile.multiply(normed, [&](int own_token, int row, float upper, float lower) {
    const int token = blockIdx.y * TOKENS + own_token;
    bf16* out = args.out + token * args.outputs + first + row;
    if (token < args.tokens) out[0] = to_bf16(upper), out[8] = to_bf16(lower);
  });
}
