// shrunk[token] = A[its adapter] @ x[token], in a kernel whose blocks each hold the whole of one token. A block takes
// ROWS rows of A, which it loads before the PDL wait. Needs SHRUNK_WIDTH, which is zero for no shrink.
#pragma once
#include <runtime/common.cuh>

constexpr int TOKEN_BLOCKS = SHRUNK_WIDTH ? SHRUNK_WIDTH / ROWS : 1;

DEVICE u32 block_token() { return blockIdx.x / TOKEN_BLOCKS; }
DEVICE u32 block_part() { return blockIdx.x % TOKEN_BLOCKS; }

// Thread t holds the eight inputs from 8 * (t + v * THREADS), for each v.
template <int WIDTH, int VECTORS>
struct RowShrink {
  int adapter;
  Bf16s<8> a[ROWS][VECTORS] = {};

  template <class Args>
  DEVICE void load(const Args& args) {
    adapter = block_token() < args.tokens ? args.adapters[block_token()] : -1;
    if (adapter < 0) return;
    const bf16* rows = args.a + (u64(adapter) * SHRUNK_WIDTH + block_part() * ROWS) * WIDTH;
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS; i++) {
      const int column = min(8 * int(threadIdx.x + i % VECTORS * THREADS), WIDTH - 8);
      a[i / VECTORS][i % VECTORS] = as_bf16s(load_early(rows + i / VECTORS * WIDTH + column));
    }
  }

  // `x` has zeros past WIDTH.
  DEVICE void write(const float (&x)[VECTORS][8], float* shrunk) const {
    __shared__ float scratch[ROWS][WARPS];
    float sums[ROWS] = {};
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; i++)
#pragma unroll
      for (int row = 0; row < ROWS; row++) sums[row] += a[row][i / 8][i % 8] * x[i / 8][i % 8];
    reduce_block(sums, scratch, Sum());
#pragma unroll
    for (int row = 0; row < ROWS; row++)
      if (threadIdx.x == 0) shrunk[blockIdx.x * ROWS + row] = adapter < 0 ? 0.f : sums[row];
  }
};
