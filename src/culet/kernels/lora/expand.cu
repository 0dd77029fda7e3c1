// out = epilogue(sums + B[adapter] @ shrunk), for a GEMM that was run without its epilogue. `out` may be `sums`.
//
// A warp takes a tile of 16 tokens by 32 * GROUPS outputs. The columns of its MMAs are permuted so that a lane holds
// eight adjacent outputs of each group, and their k so that it loads four adjacent ranks.
#include <gemm/epilogue.cuh>
#include <lora/row_tile.cuh>
#include <lora/update.cuh>

struct Args {
  const void* sums;  // float32 under LOGITS, as is `out`.
  const bf16* factor;
  void* out;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int sums_stride;
  int mixed_tiles;
  int ways;
  Update update;
};

constexpr int GROUPS = 2 / HALVES, WARP_OUTPUTS = 32 * GROUPS;
static_assert(WARPS * WARP_OUTPUTS == BLOCK_OUTPUTS);

// Eight values from `at`, of which only the first `count` exist. If ALIGNED that is all of them.
template <bool IS_FLOAT>
DEVICE void load_eight(float (&values)[8], const void* matrix, u64 at, int count) {
  const bf16* halves = static_cast<const bf16*>(matrix) + at;
  const Bf16s<8> whole = ALIGNED && !IS_FLOAT ? load<8>(halves) : Bf16s<8>{};
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (ALIGNED && !IS_FLOAT) values[i] = whole[i];
    else if (i < count) values[i] = IS_FLOAT ? static_cast<const float*>(matrix)[at + i] : to_float(halves[i]);
  }
}

DEVICE void store_eight(void* matrix, u64 at, const float (&values)[8], int count) {
  if (ALIGNED && EPILOGUE != LOGITS) return store(static_cast<bf16*>(matrix) + at, pack(values));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (i < count && EPILOGUE == LOGITS) static_cast<float*>(matrix)[at + i] = values[i];
    if (i < count && EPILOGUE != LOGITS) static_cast<bf16*>(matrix)[at + i] = to_bf16(values[i]);
  }
}

// The MMA's left operand: 16 ranks from `first` of the tile's rows that have this adapter.
DEVICE void load_shrunk(u32 (&fragment)[4], const Args& args, const RowTile& tile, int adapter, int row, int first) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float* values = args.update.shrunk_for(tile.row(i), row) + first;
    const Bf16s<4> four = args.update.sum_of_splits<SPLITS>(values, args.tokens, tile.adapters[i] == adapter);
    fragment[i] = four.pairs[0], fragment[2 + i] = four.pairs[1];
  }
}

KERNEL(expand) {
  pdl_trigger();
  const RowTile tile(args, args.update.adapters);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int first_output = (blockIdx.x * WARPS + threadIdx.x / 32) * WARP_OUTPUTS;
  if (first_output >= args.outputs) return;
  if (gridDim.y <= PREFETCHING_BLOCKS)
    tile.for_each_adapter([&](int adapter) {
      const int half = threadIdx.x % 32, bytes = 2 * RANK * min(args.outputs - first_output, WARP_OUTPUTS);
      if (adapter >= 0 && half < HALVES)
        prefetch_l2(args.update.b_row(adapter, half * args.outputs + first_output), bytes);
    });
  pdl_wait();

  tile.for_each_adapter([&](int adapter) {
    if (EPILOGUE == SUMS && adapter < 0) return;
    const auto for_each_run = [&](auto visit) {  // Of this lane's eight outputs, in the rows that have this adapter.
#pragma unroll
      for (int run = 0; run < 2 * GROUPS; run++) {
        const int i = run % 2, group = run / 2, output = first_output + 32 * group + 8 * q;
        if (tile.adapters[i] == adapter && output < args.outputs) visit(i, group, u64(tile.row(i)), output);
      }
    };
    float values[2][GROUPS][2][8] = {};  // The sums, and then the up projection's or the given factors.
    for_each_run([&](int i, int group, u64 token, int output) {
      const u64 at = token * args.sums_stride + output;
      const int count = args.outputs - output;
      load_eight<EPILOGUE == LOGITS>(values[0][group][i], args.sums, at, count);
      if (EPILOGUE == GATE_UP) load_eight<false>(values[1][group][i], args.sums, at + args.outputs, count);
      if (EPILOGUE == GATE_FACTOR)
        load_eight<false>(values[1][group][i], args.factor, token * args.factor_stride + output, count);
    });

    float added[HALVES][4 * GROUPS][4] = {};
#pragma unroll 1
    for (int first = 0; adapter >= 0 && first < RANK; first += 16)
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        u32 shrunk[4];
        load_shrunk(shrunk, args, tile, adapter, half * args.outputs + first_output, first);
#pragma unroll
        for (int j = 0; j < 4 * GROUPS; j++) {
          const int output = min(first_output + j / 4 * 32 + g / 2 * 8 + j % 4 * 2 + g % 2, args.outputs - 1);
          const Bf16s<4> b = load<4>(args.update.b_row(adapter, half * args.outputs + output) + first + 4 * q);
          mma(added[half][j], shrunk, b.pairs[0], b.pairs[1]);
        }
      }

    for_each_run([&](int i, int group, u64 token, int output) {
      float results[8];
#pragma unroll
      for (int column = 0; column < 8; column++) {
        const auto total = [&](int half) {
          const float update = added[half % HALVES][4 * group + column / 2][2 * i + column % 2];
          return values[half][group][i][column] + (half < HALVES ? update : 0.f);
        };
        results[column] = epilogue(total(0), total(1), args.logit_cap);
      }
      store_eight(args.out, token * args.out_stride + output, results, args.outputs - output);
    });
  });
}
