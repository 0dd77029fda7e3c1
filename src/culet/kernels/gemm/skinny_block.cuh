// A block's part of skinny_gemm.cu's matrices, and how its producer warps stream that into a ring buffer of stages.
//
// The block takes its ROWS in passes of PASS_ROWS, and each pass in slices of k. One iteration brings one slice of one
// pass. DRAM is fastest on long runs, so a GEMV, which holds its few tokens in registers, has short passes and wide
// slices. With many tokens there is one pass, and x goes through the ring too.
#pragma once
#include <gemm/epilogue.cuh>
#include <runtime/pipeline.cuh>

constexpr int WEIGHT_BYTES = FP8 ? 1 : 2, PIECE_WEIGHTS = 16 / WEIGHT_BYTES, ROW_BYTES = INPUTS * WEIGHT_BYTES;
constexpr int PASSES = ceil_div(ROWS, PASS_ROWS);
constexpr int SLICE_INPUTS = SLICE_BYTES / WEIGHT_BYTES, SLICES = ceil_div(INPUTS, SLICE_INPUTS * SPLITS);
constexpr bool RAGGED = SLICES * SPLITS * SLICE_INPUTS != INPUTS;
constexpr int PRODUCERS = BLOCK_THREADS - THREADS - SHRINKERS;  // Those are LoRA's: see lora/block_update.cuh.
// The strides are padded against bank conflicts.
constexpr int ROW_STRIDE = SLICE_BYTES + (GEMV ? 0 : WGMMA ? 16 : 64);
constexpr int X_STRIDE = SLICE_INPUTS + (WGMMA ? 0 : FP8 ? 8 : 32);
constexpr int COLUMNS = ROWS / HALVES;  // Of the output.

static_assert(INPUTS % 16 == 0 && COLUMNS % 2 == 0 && STAGES <= PASSES * SLICES);
static_assert((SPLITS == 1 || (EPILOGUE == SUMS && !NORMED)) && (GEMV || (PASSES == 1 && !NORMED)));
static_assert(SLICE_BYTES % 128 == 0 && !(BULK && RAGGED), "a bulk copy cannot fill with zeros");

struct Ring {
  bf16 xs[STAGES][GEMV ? 64 : TOKENS * X_STRIDE];
  alignas(16) u8 rows[STAGES][PASS_ROWS][ROW_STRIDE];

  DEVICE bf16* x(int slice, int token, u32 input) {
    bf16* stage = xs[slice % STAGES];
    if (WGMMA) return stage + (input / 64 * TOKENS + token) * 64 + (input % 64 ^ token % 8 * 8);
    return stage + token * X_STRIDE + input;
  }
};

// Weights 2p and 2p + 1 of `words`, in bfloat16.
DEVICE u32 weight_pair(const u32* words, int p) {
  return !FP8 ? words[p] : p % 2 ? fp8_to_bf16<1>(words[p / 2]) : fp8_to_bf16<0>(words[p / 2]);
}

// Rows and tokens past the end repeat the last, and their sums are dropped.
struct Block {
  const Args& args;
  Ring& ring;
  Pipeline<STAGES> &of_weights, &of_x;  // A stage of x is free when that of the weights is.
  const u32 token_blocks = TOKENS < 8 && NORMED ? 1 : ceil_div(args.tokens, TOKENS);
  const int first_token = blockIdx.x % token_blocks * TOKENS;
  const int split = blockIdx.x / token_blocks % SPLITS;
  const int first_output = blockIdx.x / token_blocks / SPLITS * COLUMNS;

  DEVICE u64 token_row(int token) const { return min(first_token + token, args.tokens - 1); }

  DEVICE int weight_row(u32 row) const {
    const bool is_up = EPILOGUE == GATE_UP && row >= COLUMNS;
    return min(first_output + int(row % COLUMNS), args.outputs - 1) + is_up * args.outputs;
  }

  // The producers stay only `in_flight` iterations ahead of what has arrived: that is enough to
  // keep DRAM busy, and a longer queue would hold up the loads of the earlier kernels that are still running.
  DEVICE void produce() const {
    const u64 policy = evict_first_policy();
#pragma unroll 1
    for (int iteration = 0; iteration < PASSES * SLICES + 1; iteration++) {
      if (iteration == STAGES) {  // The ring is full, and nothing more can happen before the previous kernel has ended.
        pdl_wait();
        if (args.late_trigger) pdl_trigger();
#pragma unroll 1
        for (int slice = 0; !GEMV && slice < STAGES; slice++) load_x(slice);
      }
      if (iteration == PASSES * SLICES) break;
      of_weights.wait_for_room(iteration);
      if (args.in_flight < STAGES && iteration >= args.in_flight) of_weights.wait_filled(iteration - args.in_flight);
      if (!GEMV && iteration >= STAGES) load_x(iteration);
      load_weights(iteration, policy);
    }
    args.prefetch.fetch(threadIdx.x - THREADS, PRODUCERS);
    cp_async_commit();
    cp_async_wait<0>();
  }

  DEVICE void load_weights(u32 iteration, u64 policy) const {
    const int producer = threadIdx.x - THREADS, first_row = PASSES == 1 ? 0 : iteration / SLICES * PASS_ROWS;
    const int start = (split * SLICES + iteration % SLICES) * SLICE_BYTES;
    const auto source = [&](int row) {
      return static_cast<const u8*>(args.weight) + u64(weight_row(first_row + row)) * ROW_BYTES + start;
    };
    auto& stage = ring.rows[iteration % STAGES];
    Barrier& landed = of_weights.filled(iteration);
    if (BULK) {
      const int rows = min(PASS_ROWS, ROWS - first_row);
      if (producer == 0) landed.arrive_expecting(rows * SLICE_BYTES);
      // A warp's copies start one after another, so adjacent rows go to different warps.
      for (int row = producer % 32 * (PRODUCERS / 32) + producer / 32; row < rows; row += PRODUCERS)
        cp_async_bulk(stage[row], source(row), SLICE_BYTES, landed, policy);
      __syncwarp();  // Or a lane without a row could fall two phases behind, and wait for ever.
    } else {
      for_each_piece<PASS_ROWS, SLICE_BYTES / 16, PRODUCERS>([&](int row, int piece) {
        const bool in_row = !RAGGED || start + 16 * piece < ROW_BYTES;
        const bool valid = in_row && (ROWS % PASS_ROWS == 0 || first_row + row < ROWS);
        cp_async(stage[row] + 16 * piece, source(row) + 16 * piece, valid, policy);
      }, producer);
      landed.arrive_after_copies();
    }
  }

  DEVICE void load_x(int slice) const {
    for_each_piece<TOKENS, SLICE_INPUTS / 8, PRODUCERS>([&](int token, int piece) {
      const int input = (split * SLICES + slice) * SLICE_INPUTS + 8 * piece;
      const bool valid = !RAGGED || input < INPUTS;
      cp_async(ring.x(slice, token, 8 * piece), args.x + token_row(token) * INPUTS + input, valid);
    }, threadIdx.x - THREADS);
    of_x.filled(slice).arrive_after_copies();
  }

  // By each warp, once it has read the stage.
  DEVICE void release(u32 stage) const {
    if (STAGES == PASSES * SLICES) return;
    if (BULK) fence_async_proxy();
    arrive_as_warp(of_weights.empty[stage]);
  }
};
