// Adds a branch to the residual stream and normalizes the result, with a whole block for a few tokens. The reference
// is `add_norm_reference`. Needs INPUTS (the stream's width), and the constants of `input_arguments`.
#pragma once
#include <runtime/common.cuh>

// The fields of `Normed`, in residual.py.
struct ResidualArgs {
  const bf16* hidden;
  const bf16* branch;  // BRANCHES partial sums.
  const bf16* branch_norm;
  const bf16* routed;  // ROUTED partial sums.
  const bf16* routed_norm;
  const bf16* dense_norm;
  const bf16* norm;
  bf16* new_hidden;
  float residual_scale;
  float eps;
};

// Thread t holds the eight values from column 8 * (t + v * THREADS), for each v.
constexpr int VECTORS = ceil_div(INPUTS / 8, THREADS);

DEVICE int vector_column(int v) { return 8 * (threadIdx.x + v * THREADS); }

// Adds `factor` times a row of a matrix that is INPUTS wide.
DEVICE void add_row(float (&x)[VECTORS][8], const bf16* matrix, u64 row, float factor) {
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    const int column = vector_column(v);
    const Bf16s<8> values = column < INPUTS ? load<8>(matrix + row * INPUTS + column) : Bf16s<8>{};
#pragma unroll
    for (int i = 0; i < 8; i++) x[v][i] += factor * values[i];
  }
}

// They come from DRAM, so they are loaded before the PDL wait.
struct NormWeights {
  Bf16s<8> branch[VECTORS], input[VECTORS], routed[VECTORS], dense[VECTORS];

  static DEVICE Bf16s<8> read(const bf16* weights, int v) {
    return as_bf16s(load_early(weights + min(vector_column(v), INPUTS - 8)));
  }

  DEVICE void load(const ResidualArgs& args) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      if (BRANCH_NORM) branch[v] = read(args.branch_norm, v);
      if (NORM) input[v] = read(args.norm, v);
      if (ROUTED) routed[v] = read(args.routed_norm, v), dense[v] = read(args.dense_norm, v);
    }
  }
};

// With one barrier for all COUNT rows. `weight_of(i)` is row i's.
template <int COUNT, class Weight>
DEVICE void rms_norm(float (*x)[VECTORS][8], Weight weight_of, float eps, float (&scratch)[COUNT][WARPS]) {
  float squares[COUNT] = {};
#pragma unroll
  for (int t = 0; t < COUNT; t++)
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; i++) squares[t] += x[t][i / 8][i % 8] * x[t][i / 8][i % 8];
  reduce_block(squares, scratch, Sum());
#pragma unroll
  for (int t = 0; t < COUNT; t++) {
    const float inverse = rsqrtf(squares[t] * (1.f / INPUTS) + eps);
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; i++) x[t][i / 8][i % 8] *= inverse * weight_of(t)[i / 8][i % 8];
  }
}

// Leaves in `x` the normalized stream of COUNT tokens from `first`, with zeros past INPUTS. One of the blocks that
// compute a token `keeps` the new stream, in a buffer of its own since the others may still be reading the old one.
template <int COUNT, class Args>
DEVICE void add_norm(float (&x)[COUNT][VECTORS][8], const Args& args, const NormWeights& weights, int first,
                     bool keeps) {
  __shared__ float scratch[2][COUNT][WARPS];
  Bf16s<8> hidden[COUNT][VECTORS];
  float sides[2 * COUNT][VECTORS][8] = {};  // Each token's branch, and then each token's routed experts.
#pragma unroll
  for (int t = 0; t < COUNT; t++) {
    const u64 token = min(first + t, args.tokens - 1);
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      hidden[t][v] = vector_column(v) < INPUTS ? load<8>(args.hidden + token * INPUTS + vector_column(v)) : Bf16s<8>{};
#pragma unroll
    for (int part = 0; part < BRANCHES; part++) add_row(sides[t], args.branch, part * args.tokens + token, 1.f);
#pragma unroll
    for (int part = 0; part < ROUTED; part++) add_row(sides[COUNT + t], args.routed, part * args.tokens + token, 1.f);
  }
  if constexpr (ROUTED != 0) {
    __shared__ float both[2 * COUNT][WARPS];
    rms_norm(sides, [&](int t) { return t < COUNT ? weights.dense : weights.routed; }, args.eps, both);
#pragma unroll
    for (int i = 0; i < COUNT * VECTORS * 8; i++) (&sides[0][0][0])[i] += (&sides[COUNT][0][0])[i];
  }
  if (BRANCH_NORM) rms_norm(sides, [&](int) { return weights.branch; }, args.eps, scratch[0]);
#pragma unroll
  for (int t = 0; t < COUNT; t++)
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
#pragma unroll
      for (int i = 0; i < 8; i++) x[t][v][i] = (hidden[t][v][i] + sides[t][v][i]) * args.residual_scale;
      if (keeps && first + t < args.tokens && vector_column(v) < INPUTS)
        store(args.new_hidden + u64(first + t) * INPUTS + vector_column(v), pack(x[t][v]));
    }
  if (NORM) rms_norm(x, [&](int) { return weights.input; }, args.eps, scratch[1]);
}
