// The expand inside tma_gemm.cu, as extra K: after a tile's weights, its rows of each adapter's B come through the same
// pipeline. A warp multiplies them by the shrunk values of those of its tokens that have the adapter, and zeros for the
// others, straight into the GEMM's accumulators. Needs RANK, PARTS, SLOTS (the resident adapters) and SHRUNK_SPLITS.
//
// The splits of K take the adapters in turn, so each B is read once. A split's `index`-th is `index * SPLITS + split`.
#pragma once
#include <gemm/tma_stages.cuh>
#include <lora/update.cuh>

constexpr int HELD_RANK = RANK ? RANK : 16;  // No array may be empty.
using StageOfB = bf16[STAGE_ADAPTERS][ROWS][HELD_RANK];
static_assert(sizeof(StageOfB) <= sizeof(Shared::weights[0]) && SLOTS <= 32);

DEVICE StageOfB& stage_of_b(Shared& shared, u32 iteration) {
  return *reinterpret_cast<StageOfB*>(shared.weights[iteration % STAGES]);
}

// Bit `index` for a token whose adapter falls to this tile, and otherwise zero.
DEVICE u32 adapter_bit(const Args& args, const Tile& tile, int token) {
  const int adapter = args.update.adapters[min(token, args.tokens - 1)];
  const bool is_own = adapter >= 0 && adapter % SPLITS == tile.split && token < args.tokens;
  return is_own && tile.first_output < args.outputs ? 1u << adapter / SPLITS : 0;
}

// A tile's rows of one adapter's B, for the gate or for the up.
struct RunOfB {
  const bf16* first;
  int bytes;

  DEVICE RunOfB(const Args& args, const Tile& tile, int index, int half)
      : first(args.update.b_row(index * SPLITS + tile.split, half * args.outputs + tile.first_output)),
        bytes(2 * RANK * min(COLUMNS, args.outputs - tile.first_output)) {}
};

// By the whole of the weights' producer warp, with a lane for each adapter.
DEVICE void produce_b(const Args& args, Shared& shared, const Tile& tile) {
  const int lane = threadIdx.x % 32;
  u32 present = 0;
#pragma unroll
  for (int first = 0; first < TOKENS; first += 32)
    present |= adapter_bit(args, tile, tile.first_token + min(first + lane, TOKENS - 1));
  present = __reduce_or_sync(~0u, present);
#pragma unroll 1
  for (int slice = 0; slice < ITERATIONS - SLICES; slice++) {
    const u32 iteration = tile.first_iteration() + SLICES + slice;
    const bool copies = lane / STAGE_ADAPTERS == slice && present >> lane & 1;
    const int count = __popc(__reduce_or_sync(~0u, u32(copies) << lane));
    shared.weight_pipeline.wait_for_room(iteration);
    Barrier& full = shared.weight_pipeline.filled(iteration);
    __syncwarp();
    if (lane == 0) full.arrive_expecting(count * HALVES * RunOfB(args, tile, 0, 0).bytes);
#pragma unroll
    for (int half = 0; copies && half < HALVES; half++) {
      const RunOfB run(args, tile, lane, half);
      cp_async_bulk(stage_of_b(shared, iteration)[lane % STAGE_ADAPTERS][half * COLUMNS], run.first, run.bytes, full);
    }
    if (iteration == smaller(STAGES, ITERATIONS) - 1) pdl_wait_then_trigger();
  }
  __syncwarp();
}

// A consumer's side. Lane 4 * g + q has its warp's tokens g and g + 8, and of every 16 ranks the four from 4 * q.
struct TileExpand {
  const Args& args;
  Shared& shared;
  const Tile& tile;
  const int first_token;
  u32 bits[2];
  Bf16s<4> shrunk[HELD_RANK / 16][PARTS][2];

  // Before the PDL wait, since B's turn in the pipeline may come too late to hide DRAM's latency.
  DEVICE void prefetch() {
#pragma unroll
    for (int i = 0; i < 2; i++) bits[i] = adapter_bit(args, tile, first_token + 8 * i);
    const bool is_present = __reduce_or_sync(~0u, bits[0] | bits[1]) >> threadIdx.x % 32 & 1;
#pragma unroll
    for (int half = 0; is_present && half < HALVES; half++) {
      const RunOfB run(args, tile, threadIdx.x % 32, half);
      prefetch_l2(run.first, run.bytes);
    }
  }

  DEVICE void load_shrunk() {
#pragma unroll
    for (int i = 0; i < 2 * PARTS * RANK / 16; i++) {
      const int token = first_token + i % 2 * 8, part = i / 2 % PARTS, first = i / 2 / PARTS * 16;
      const float* values = args.update.shrunk_for(token, 0) + part * RANK + first;
      Bf16s<4>& own = shrunk[first / 16][part][i % 2];
      own = args.update.sum_of_splits<SHRUNK_SPLITS>(values, args.tokens, bits[i % 2]);
      hold(own.pairs);  // Or the compiler could keep every split's floats until after the main loop.
    }
  }

  // Once the sums have their scales. Every consumer warp must call it, to release the stages.
  DEVICE void add(float (&sums)[ROWS / 2]) {
    u32 left = __reduce_or_sync(~0u, bits[0] | bits[1]);
#pragma unroll 1
    for (int slice = 0; slice < ITERATIONS - SLICES; slice++) {
      const u32 iteration = tile.first_iteration() + SLICES + slice;
      shared.wait_full(iteration);
#pragma unroll 1
      for (int index; left && (index = __ffs(left) - 1) < (slice + 1) * STAGE_ADAPTERS; left &= left - 1)
        add_adapter(sums, stage_of_b(shared, iteration)[index - slice * STAGE_ADAPTERS], 1u << index);
      fence_async_proxy(), __syncwarp();
      shared.release(iteration);
    }
  }

  DEVICE void add_adapter(float (&sums)[ROWS / 2], const bf16 (&b)[ROWS][HELD_RANK], u32 bit) const {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if (part < part_of(0) || part > part_of(ROWS - 8)) continue;
#pragma unroll
      for (int first = 0; first < RANK; first += 16) {
        u32 fragment[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fragment[i] = bits[i % 2] == bit ? shrunk[first / 16][part][i % 2].pairs[i / 2] : 0;
#pragma unroll
        for (int row = 0; row < ROWS; row += 8) {
          const Bf16s<4> ranks = load<4>(&b[row + threadIdx.x % 32 / 4][first + threadIdx.x % 4 * 4]);
          float(&four)[4] = *reinterpret_cast<float(*)[4]>(sums + row / 2);
          if (part_of(row) == part) mma(four, fragment, ranks.pairs[0], ranks.pairs[1]);
        }
      }
    }
  }

  // Of eight rows of the tile.
  DEVICE int part_of(int row) const {
    return PARTS == 1 ? 0 : HALVES == 2 ? row / COLUMNS : args.update.part_of(tile.first_output + row);
  }
};
