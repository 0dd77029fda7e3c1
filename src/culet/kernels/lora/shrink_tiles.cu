// shrunk[split][token] = A[its adapter] @ x[token] over one split of the inputs, for many tokens.
//
// A block takes a tile of 16 tokens, 16 rows of A and SPLIT_INPUTS inputs, which its warps divide. A lane loads eight
// adjacent inputs of both operands: an MMA's order of k does not matter, so long as it is the same for the two.
//
// With QUANTIZE, further blocks round one token each to FP8 for the GEMM, which spares that a launch.
#include <fused/row_output.cuh>
#include <lora/row_tile.cuh>
#include <lora/shrink_input.cuh>

struct Args {
  const void* x;
  const float* x_scales;
  const int* adapters;
  const bf16* a;
  float* shrunk;
  void* out;
  float* out_scales;
  int tokens;
  int shrinking_rows;  // Of the grid.
  int mixed_tiles;
  int ways;
};

constexpr int STEPS = SPLIT_INPUTS / (32 * WARPS), CHUNKS = SHRUNK_WIDTH / 16;
using Shared = float[WARPS][2][4][32];  // Each warp's accumulators.
static_assert(sizeof(Shared) == SHARED_BYTES && WARPS == 8 && SPLIT_INPUTS % (32 * WARPS) == 0);

DEVICE void quantize_token(const Args& args, int token) {
  pdl_wait();
  if (token >= args.tokens) return;
  float x[ceil_div(INPUTS, 8 * THREADS)][8];
#pragma unroll
  for (int v = 0; v < ceil_div(INPUTS, 8 * THREADS); v++) {
    const int column = 8 * (threadIdx.x + v * THREADS);
    const Bf16s<8> values = in_bf16(column < INPUTS ? row_of(args.x, token)[column / 8] : Stored{});
#pragma unroll
    for (int i = 0; i < 8; i++) x[v][i] = values[i];
  }
  write_row<INPUTS>(x, args.out, args.out_scales, token);
}

KERNEL(shrink_tiles) {
  pdl_trigger();
  if (QUANTIZE && blockIdx.y >= args.shrinking_rows)
    return quantize_token(args, (blockIdx.y - args.shrinking_rows) * gridDim.x + blockIdx.x);
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const RowTile tile(args, args.adapters);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
  const int first_row = blockIdx.x % CHUNKS * 16, split = blockIdx.x / CHUNKS, first_input = split * SPLIT_INPUTS;
  const u32 input = first_input + 32 * warp * STEPS + 8 * q;  // Of this lane's first step.
  const auto exists = [&](int step) { return input + (INPUTS % (32 * STEPS) ? 32 * step : 0) < INPUTS; };
  // In the end, warp w adds up every warp's accumulator w.
  const int own_token = tile.row(warp / 2 % 2), own_adapter = warp / 2 % 2 ? tile.adapters[1] : tile.adapters[0];

  tile.for_each_adapter([&](int adapter) {
    Stored x[STEPS][2] = {};
    Bf16s<8> a[STEPS][2] = {};
#pragma unroll
    for (int i = 0; adapter >= 0 && i < 2 * STEPS; i++) {
      const bf16* first = args.a + (u64(adapter) * SHRUNK_WIDTH + first_row + g) * INPUTS + input;
      const uint4 words = exists(i / 2) ? load_early(first + (i % 2 * 8 * INPUTS + i / 2 * 32)) : uint4{};
      a[i / 2][i % 2] = {{words.x, words.y, words.z, words.w}};
    }
    pdl_wait();  // Only now, so that the first adapter's A is here when x is.
    const float scale = FP8_INPUT && adapter >= 0 && own_adapter == adapter ? args.x_scales[own_token] : 1.f;
    float sums[2][4] = {};
    if (adapter >= 0) {
#pragma unroll
      for (int i = 0; i < 2 * STEPS; i++)
        if (exists(i / 2) && tile.adapters[i % 2] == adapter)
          x[i / 2][i % 2] = (row_of(args.x, tile.row(i % 2)) + input / 8)[i / 2 * 4];
#pragma unroll
      for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int p = 0; p < 4; p += 2) {
          const Bf16s<8> upper = in_bf16(x[step][0]), lower = in_bf16(x[step][1]);
          const u32 fragment[] = {upper.pairs[p], lower.pairs[p], upper.pairs[p + 1], lower.pairs[p + 1]};
#pragma unroll
          for (int j = 0; j < 2; j++) mma(sums[j], fragment, a[step][j].pairs[p], a[step][j].pairs[p + 1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) shared[warp][i / 4][i % 4][lane] = sums[i / 4][i % 4];
    __syncthreads();

    if (own_adapter == adapter) {
      float total = 0.f;
#pragma unroll
      for (int other = 0; other < WARPS; other++) total += shared[other][warp / 4][warp % 4][lane];
      const int row = first_row + warp / 4 * 8 + 2 * q + warp % 2;
      args.shrunk[(u64(split) * args.tokens + own_token) * SHRUNK_WIDTH + row] = total * scale;
    }
    __syncthreads();
  });
  pdl_wait();  // For a block without an adapter.
}
