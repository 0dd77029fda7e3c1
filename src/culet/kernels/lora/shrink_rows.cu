// The shrink for few tokens, as row_shrink.cuh divides it.
//
// Every block holds the whole of its token, so this kernel can stand in for the one that would make the GEMM's input:
// with NORMED it computes x from the residual stream, and with QUANTIZE it rounds x to FP8.
#include <fused/residual.cuh>
#include <fused/row_output.cuh>
#include <lora/row_shrink.cuh>
#include <lora/shrink_input.cuh>

struct Args : ResidualArgs {
  const void* x;
  const float* x_scales;
  const int* adapters;
  const bf16* a;
  const bf16* b;
  float* shrunk;
  void* out;
  float* out_scales;
  int tokens;
  int prefetched_bytes;  // Of one adapter's B, for a GEMM's epilogue. Zero for none.
};

constexpr int PREFETCH_BYTES = 2048;

// The bound allows 96 registers a thread, which leaves the next GEMM's block room to start beside this one. A plain
// shrink keeps to 64, so that more of its blocks start on the few SMs that the per-layer embedding block leaves free.
BOUNDED_KERNEL(shrink_rows, NORMED || QUANTIZE || VECTORS > 1 ? 640 : 1024) {
  pdl_trigger();
  RowShrink<INPUTS, VECTORS> shrink;
  const int token = block_token(), part = block_part();
  if (token >= args.tokens) return pdl_wait();  // See `Target.whole_waves`.
  shrink.load(args);
  if (shrink.adapter >= 0) {
    const int bytes = args.prefetched_bytes, member = threadIdx.x * TOKEN_BLOCKS + part;
    const u8* b = reinterpret_cast<const u8*>(args.b) + u64(shrink.adapter) * bytes;
    for (int at = member * PREFETCH_BYTES; at < bytes; at += THREADS * TOKEN_BLOCKS * PREFETCH_BYTES)
      prefetch_l2(b + at, min(bytes - at, PREFETCH_BYTES));
  }
  NormWeights weights;
  if (NORMED) weights.load(args);
  pdl_wait();

  float x[1][VECTORS][8];
  if constexpr (NORMED) {
    add_norm(x, args, weights, token, part == 0);
  } else {
    const float scale = FP8_INPUT ? args.x_scales[token] : 1.f;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      const int column = vector_column(v);
      const Bf16s<8> values = in_bf16(column < INPUTS ? row_of(args.x, token)[column / 8] : Stored{});
#pragma unroll
      for (int i = 0; i < 8; i++) x[0][v][i] = values[i] * scale;
    }
  }
  if ((NORMED || QUANTIZE) && part == 0) write_row<INPUTS>(x[0], args.out, args.out_scales, token);
  shrink.write(x[0], args.shrunk);
}
