// Hopper's persistent TMA + wgmma GEMM: out[tokens, outputs] = x[tokens, inputs] @ weight[outputs, inputs]^T.
//
// Both operands are FP8 or both bf16, so nothing is dequantized: TMA loads them into shared memory and wgmma reads them
// there. A tile is TOKENS by ROWS of the weight, and each consumer warpgroup takes 64 of its tokens.
#include <gemm/prefetch.cuh>
#include <lora/update.cuh>

struct Args {
  TensorMap weight;
  TensorMap x;
  const float* weight_scales;
  const float* x_scales;
  const bf16* factor;
  void* out;
  Prefetch prefetch;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  Update update;
};

#include <gemm/tma_stages.cuh>
#include <lora/tile_expand.cuh>

// wgmma's N. One instruction must fit in the registers that a thread starts with, of which ptxas keeps 26.
constexpr int WIDTH = ROWS / 2 + 26 > REGISTERS ? ROWS / 2 : ROWS;

// Lane 4 * g + q holds its warp's tokens g and g + 8, and of each the columns 2 * q and 2 * q + 1 out of every eight.
struct Consumer {
  const Args& args;
  Shared& shared;
  const Tile& tile;
  const int q = threadIdx.x % 4, first_token = tile.first_token + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  float* const weight_scales = shared.scales[tile.wave % 2];
  float sums[ROWS / 2] = {}, x_scales[2];
  Bf16s<2> factors[2][EPILOGUE == GATE_FACTOR ? COLUMNS / 8 : 1];

  DEVICE void load_weight_scales() {
    for_each_piece<ROWS / COLUMNS, COLUMNS>([&](int half, int column) {
      const int row = min(tile.first_output + column, args.outputs - 1) + half * args.outputs;
      cp_async_word(weight_scales + half * COLUMNS + column, args.weight_scales + row);
    });
    cp_async_commit();
  }

  DEVICE void load_token_factors() {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u64 token = min(first_token + 8 * i, args.tokens - 1);
      x_scales[i] = FP8 ? load_early(args.x_scales + token) : 1.f;
#pragma unroll
      for (int j = 0; EPILOGUE == GATE_FACTOR && j < COLUMNS / 8; j++) {
        const int output = min(tile.first_output + 8 * j + 2 * q, args.outputs - 2);
        factors[i][j] = load<2>(args.factor + token * args.factor_stride + output);
      }
    }
  }

  DEVICE void mainloop(int group) {
#pragma unroll 1
    for (u32 iteration = tile.first_iteration(); iteration < tile.first_iteration() + SLICES; iteration++) {
      shared.wait_full(iteration);
      const u8 *x = shared.x[iteration % STAGES][0][64 * group], *weights = shared.weights[iteration % STAGES][0][0];
      hold(sums);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4 * DEPTH; step++)
#pragma unroll
        for (int row = 0; row < ROWS; row += WIDTH) {
          const int run = step / 4, skip = step % 4 * 32;
          const int x_skip = 128 * run * TOKENS + skip, weight_skip = 128 * (run * ROWS + row) + skip;
          wgmma_wide<WIDTH, FP8>(sums + row / 2, x, x_skip, weights, weight_skip);
        }
      wgmma_commit();
      wgmma_wait<0>();
      shared.release(iteration);
    }
    hold(sums);
  }

  // For a warpgroup without tokens: releases each stage without using the tensor cores.
  DEVICE void skip_mainloop() {
#pragma unroll 1
    for (u32 iteration = tile.first_iteration(); iteration < tile.first_iteration() + SLICES; iteration++) {
      shared.wait_full(iteration);
      __syncwarp();
      shared.release(iteration);
    }
  }

  // The scaled accumulators of this lane's token i, in the j-th group of eight weight rows.
  DEVICE float2 total(int i, int j) const {
    if (RANK) return {sums[4 * j + 2 * i], sums[4 * j + 2 * i + 1]};
    const float2 scale = FP8 ? *reinterpret_cast<const float2*>(weight_scales + 8 * j + 2 * q) : float2{1.f, 1.f};
    return {sums[4 * j + 2 * i] * scale.x * x_scales[i], sums[4 * j + 2 * i + 1] * scale.y * x_scales[i]};
  }

  // LoRA's update is added to scaled accumulators. Multiplying each only once keeps it in its register.
  DEVICE void apply_scales() {
#pragma unroll
    for (int i = 0; FP8 && i < ROWS / 2; i++)
      sums[i] *= weight_scales[i / 4 * 8 + 2 * q + i % 2] * x_scales[i / 2 % 2];
  }

  DEVICE float2 finished(int i, int j) const {
    const Bf16s<2> given = EPILOGUE == GATE_FACTOR ? factors[i][EPILOGUE == GATE_FACTOR ? j : 0] : Bf16s<2>{};
    const float2 factor = EPILOGUE == GATE_UP ? total(i, j + (ROWS - COLUMNS) / 8) : float2{given[0], given[1]};
    return epilogue(total(i, j), factor, args.logit_cap);
  }

  DEVICE u32 packed(int i, int j) const {
    const float2 values = finished(i, j);
    return pack_bf16(values.x, values.y);
  }

  // Adjacent lanes swap halves, so that four lanes write a whole 32-byte sector. Each K split has its own output.
  DEVICE void write(int end_token) const {
    bf16* out = static_cast<bf16*>(args.out) + u64(tile.split * args.tokens + first_token) * args.out_stride;
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; j += 2)
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const bool has_second = j + 1 < COLUMNS / 8, is_odd = q % 2;
        const u32 first = packed(i, j), second = has_second ? packed(i, j + 1) : 0;
        const u32 given = __shfl_xor_sync(~0u, is_odd ? first : second, 1);
        const int column = tile.first_output + 8 * (j + is_odd) + q / 2 * 4;
        if (first_token + 8 * i < end_token && (has_second || !is_odd) && column < args.outputs)
          store(out + 8 * i * args.out_stride + column, Bf16s<4>{{is_odd ? given : first, is_odd ? second : given}});
      }
  }

  DEVICE void write_logits(int end_token) const {
    float* out = static_cast<float*>(args.out) + u64(first_token) * args.out_stride;
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; j++)
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int column = tile.first_output + 8 * j + 2 * q;
        const float2 logits = finished(i, j);
        if (first_token + 8 * i < end_token && column < args.outputs)
          *reinterpret_cast<float2*>(out + 8 * i * args.out_stride + column) = logits;
      }
  }
};

DEVICE void compute(const Args& args, Shared& shared, const Tile& tile, int warp) {
  Consumer sums = {args, shared, tile};
  TileExpand expand = {args, shared, tile, sums.first_token};
  if (FP8) sums.load_weight_scales();
  if (RANK) expand.prefetch();
  if (tile.wave == 0) pdl_wait_then_trigger();
  sums.load_token_factors();
  if (RANK) expand.load_shrunk();
  if (GROUPS == 1 || tile.first_token + warp / 4 * 64 < args.tokens) sums.mainloop(warp / 4);
  else sums.skip_mainloop();
  if (FP8) cp_async_wait<0>(), sync_consumers();
  if (RANK) sums.apply_scales(), expand.add(sums.sums);
  const int end_token = min(args.tokens, tile.first_token + TOKENS);
  if (tile.is_spare || tile.first_token + 16 * warp >= end_token) return;
  EPILOGUE == LOGITS ? sums.write_logits(end_token) : sums.write(end_token);
}

CLUSTER_KERNEL(tma_gemm) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  shared.prepare();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < WARPS) {
    if constexpr (TAKEN_REGISTERS) take_registers<TAKEN_REGISTERS>();
    for_each_tile(args, [&](const Tile& tile) { compute(args, shared, tile, warp); });
  } else {
    if constexpr (TAKEN_REGISTERS) give_up_registers<32>();
    if (warp == WARPS && (RANK || is_elected())) {
      const u64 policy = evict_first_policy();
      for_each_tile(args, [&](const Tile& tile) {
        if (!RANK || is_elected()) produce_weights(args, shared, tile, policy);
        if (RANK) produce_b(args, shared, tile);
      });
    }
    if (warp == WARPS) __syncwarp(), args.prefetch.fetch(threadIdx.x % 32, 32);
    if (warp == WARPS + 1 && is_elected()) produce_x(args, shared);
  }
}
