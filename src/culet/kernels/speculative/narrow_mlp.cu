// A whole gated MLP on norm(residual). A block takes some of the hidden units through the gate, up and down, and
// leaves a partial sum. `weight` is the gate stacked on up, with `outputs` units each. The grid is (units, tokens).
#include <speculative/narrow.cuh>

constexpr int UNITS = 8 * WARPS, DOWN_TILES = WIDTH / 16 / WARPS;

KERNEL(narrow_mlp) {
  __shared__ Operand<WIDTH> normed;
  __shared__ Operand<UNITS> units;
  pdl_trigger();
  const int warp = threadIdx.x / 32, first_unit = blockIdx.x * UNITS, first_output = warp * DOWN_TILES * 16;
  const bf16* gate = args.weight + (first_unit + 8 * warp) * WIDTH;
  WeightTile<WIDTH> gate_up;
  gate_up.load(gate, gate + args.outputs * WIDTH, WIDTH);
  WeightTile<UNITS> down[DOWN_TILES];
#pragma unroll
  for (int i = 0; i < DOWN_TILES; i++) {
    const bf16* rows = args.down + (first_output + 16 * i) * args.outputs + first_unit;
    down[i].load(rows, rows + 8 * args.outputs, args.outputs);
  }
  wait_and_norm(args, normed);

  gate_up.multiply(normed, [&](int token, int row, float gate, float up) {
    units.rows[token][8 * warp + row] = to_bf16(activate<GELU>(gate) * up);
  });
  __syncthreads();
#pragma unroll
  for (int i = 0; i < DOWN_TILES; i++)
    down[i].multiply(units, [&](int own_token, int row, float upper, float lower) {
      const int token = blockIdx.y * TOKENS + own_token;
      bf16* out = args.out + (blockIdx.x * args.tokens + token) * WIDTH + first_output + 16 * i + row;
      if (token < args.tokens) out[0] = to_bf16(upper), out[8] = to_bf16(lower);
    });
}
