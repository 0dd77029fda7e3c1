// The whole of one token's update inside skinny_gemm.cu, by SHRINKERS extra threads, while the others multiply.
//
// Every block repeats the shrink. A comes from L2, which has bandwidth to spare beside DRAM, so a block with several
// times as many bytes of weights hides it, and there is no launch to wait for. Each split of K takes its own inputs.
#pragma once
#include <gemm/skinny_block.cuh>
#include <lora/update.cuh>

struct alignas(16) BlockUpdate {
  static constexpr int SPLIT_INPUTS = SLICES * SLICE_INPUTS, VECTORS = ceil_div(SPLIT_INPUTS, 256);  // For each lane.
  static constexpr int AT_ONCE = ceil_div(VECTORS, ceil_div(VECTORS, 10));

  float shrunk[SHRINKERS ? SHRUNK_WIDTH : 4];
  float added[ROWS];
  Barrier has_x, has_shrunk, has_added;

  DEVICE void prepare() {
    if (threadIdx.x == 0) has_x.prepare(1), has_shrunk.prepare(SHRINKERS / 32), has_added.prepare(SHRINKERS / 32);
  }

  // With NORMED, a consumer arrives at `has_x` once it has written `x`.
  DEVICE void run(const Block& block, const bf16* x) {
    const Args& args = block.args;
    const int member = threadIdx.x - THREADS - PRODUCERS, adapter = args.update.adapters[0];
    const bf16* a = args.a + u64(max(adapter, 0)) * SHRUNK_WIDTH * INPUTS;
    const auto b_row = [&](int row) { return args.update.b_row(adapter, block.weight_row(row)); };
    if (adapter >= 0) {
      for (int row = blockIdx.x + member * gridDim.x; row < SHRUNK_WIDTH; row += SHRINKERS * gridDim.x)
        prefetch_l2(a + row * INPUTS, 2 * INPUTS);
      if (member < HALVES && block.first_output < args.outputs)
        prefetch_l2(b_row(member * COLUMNS), 2 * RANK * min(COLUMNS, args.outputs - block.first_output));
    }
    pdl_wait_then_trigger();
    if (NORMED) has_x.wait(0);
#pragma unroll 1
    for (int row = member / 32; adapter >= 0 && row < SHRUNK_WIDTH; row += SHRINKERS / 32) {
      const float sum = dot(a + row * INPUTS, x, block.split * SPLIT_INPUTS);
      if (member % 32 == 0) shrunk[row] = sum;
    }
    arrive_as_warp(has_shrunk), has_shrunk.wait(0);
#pragma unroll
    for (int first = 0; first < ROWS; first += SHRINKERS) {
      const int row = min(first + member, ROWS - 1);
      const float* values = shrunk + args.update.part_of(block.weight_row(row)) * RANK;
      float sum = 0.f;
#pragma unroll
      for (int rank = 0; adapter >= 0 && rank < RANK; rank += 8) {
        const Bf16s<8> b = load<8>(b_row(row) + rank);
#pragma unroll
        for (int i = 0; i < 8; i++) sum += b[i] * values[rank + i];
      }
      if (first + member < ROWS) added[row] = sum;
    }
    arrive_as_warp(has_added);
  }

  // By a warp, over one split's inputs.
  DEVICE static float dot(const bf16* a, const bf16* x, int first_input) {
    const int end = min(first_input + SPLIT_INPUTS, INPUTS);
    float sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < VECTORS; first += AT_ONCE) {
      const auto input_of = [&](int v) { return first_input + 256 * (first + v) + 8 * int(threadIdx.x % 32); };
      const auto exists = [&](int v) { return (!RAGGED && SPLIT_INPUTS % (256 * AT_ONCE) == 0) || input_of(v) < end; };
      uint4 words[AT_ONCE];
#pragma unroll
      for (int v = 0; v < AT_ONCE; v++) words[v] = exists(v) ? load_early(a + input_of(v)) : uint4{};
#pragma unroll
      for (int v = 0; v < AT_ONCE; v++) {
        const Bf16s<8> weights = as_bf16s(words[v]);
        const Bf16s<8> values = exists(v) ? load<8>(x + input_of(v)) : Bf16s<8>{};
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i % 2] += weights[i] * values[i];
      }
    }
    return reduce_lanes<32>(sums[0] + sums[1], Sum());
  }
};
