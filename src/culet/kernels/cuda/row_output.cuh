// Writes one token's activations from a block, as bfloat16 or, with QUANTIZE, as FP8 under one scale.
#pragma once
#include <common.cuh>

// Thread t holds the eight values from column 8 * (t + v * THREADS), with zeros past WIDTH.
template <int WIDTH, int COUNT>
DEVICE void write_row(const float (&x)[COUNT][8], void* out, float* scales, int token) {
  float inverse = 1.f;
  if (QUANTIZE) {
    __shared__ float scratch[1][WARPS];
    float largest[1] = {1e-12f};
#pragma unroll
    for (int i = 0; i < 8 * COUNT; i++) largest[0] = fmaxf(largest[0], fabsf(x[i / 8][i % 8]));
    reduce_block(largest, scratch, Max());
    if (threadIdx.x == 0) scales[token] = largest[0] / 448.f;
    inverse = 448.f / largest[0];
  }
#pragma unroll
  for (int v = 0; v < COUNT; v++) {
    const int column = 8 * (threadIdx.x + v * THREADS);
    if (column >= WIDTH) break;
    const u64 at = u64(token) * WIDTH + column;
    if (QUANTIZE) {
      u32 codes[4];
#pragma unroll
      for (int i = 0; i < 4; i++) codes[i] = pack_fp8(x[v][2 * i] * inverse, x[v][2 * i + 1] * inverse);
      *reinterpret_cast<uint2*>(static_cast<u8*>(out) + at) = {codes[0] | codes[1] << 16, codes[2] | codes[3] << 16};
    } else {
      store(static_cast<bf16*>(out) + at, pack(x[v]));
    }
  }
}
