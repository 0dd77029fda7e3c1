// The tile scheduler and the producers of tma_gemm.cu, with one pipeline for the weights and one for the activations.
//
// Each has its own producer warp. The weights start loading before the PDL wait, and both run ahead into the next tile
// during this one's epilogue.
#pragma once
#include <gemm/epilogue.cuh>
#include <runtime/pipeline.cuh>

constexpr int SLICES = ceil_div(ROW_BYTES, 128 * DEPTH * SPLITS);  // K slices: DEPTH 128-byte runs of each row.
// LoRA adds iterations to a tile, in which the weights' stages hold B: see lora/tile_expand.cuh.
constexpr int STAGE_ADAPTERS = RANK ? 64 * DEPTH / RANK : 1;
constexpr int ITERATIONS = SLICES + ceil_div(SLOTS, SPLITS * STAGE_ADAPTERS);
constexpr int COLUMNS = ROWS / HALVES;  // Of the output.
constexpr int GROUPS = THREADS / 128;

static_assert(COLUMNS % 8 == 0 && TOKENS % (8 * CLUSTER) == 0 && GROUPS == ceil_div(TOKENS, 64));
static_assert((SPLITS == 1 || EPILOGUE == SUMS) && (DEPTH == 1 || (CLUSTER == 1 && ROW_BYTES % (128 * DEPTH) == 0)));

// A warpgroup with fewer than 64 tokens reads past them, and discards those results.
struct Shared {
  u8 x[STAGES][DEPTH][TOKENS][128];
  u8 weights[STAGES][DEPTH][ROWS][128];
  float scales[2][ROWS];  // Successive tiles alternate.
  Pipeline<STAGES> x_pipeline, weight_pipeline;  // An iteration is one K slice of one tile.

  DEVICE void prepare() {
    weight_pipeline.prepare(1, WARPS), x_pipeline.prepare(1, WARPS * CLUSTER);
    CLUSTER > 1 ? sync_cluster() : __syncthreads();
  }

  DEVICE void wait_full(u32 iteration) { weight_pipeline.wait_filled(iteration), x_pipeline.wait_filled(iteration); }

  // Only wgmma has read the stage, and it is in the async proxy as TMA is, so this needs no proxy fence.
  DEVICE void release(u32 iteration) {
    const int lane = threadIdx.x % 32;
    if (lane == 0) weight_pipeline.emptied(iteration).arrive();
    if (lane < CLUSTER) x_pipeline.emptied(iteration).arrive_in_block<CLUSTER>(lane);
  }
};
static_assert(sizeof(Shared) == SHARED_BYTES && sizeof(Shared::weights) >= 128 * (64 * GROUPS - TOKENS));

// A block takes one tile in each wave. Tiles with the same weights run side by side, and share them through L2.
struct Tile {
  int wave, first_token, first_output, split;
  bool is_spare;  // Past the last tile. In the first wave it repeats another, to keep the SMs evenly occupied.

  DEVICE Tile(const Args& args, u32 wave) : wave(wave) {
    const u32 token_tiles = ceil_div(args.tokens, TOKENS), clusters = gridDim.x / CLUSTER;
    const u32 weight_tiles = ceil_div(args.outputs, COLUMNS * CLUSTER) * SPLITS;
    const u32 index = wave * clusters + blockIdx.x / CLUSTER, weight_tile = index / token_tiles % weight_tiles;
    // The last token tile may be short, so it rotates among the blocks from wave to wave.
    first_token = (index + (clusters % token_tiles ? 0 : wave)) % token_tiles * TOKENS;
    first_output = (weight_tile / SPLITS * CLUSTER + blockIdx.x % CLUSTER) * COLUMNS;
    split = weight_tile % SPLITS;
    is_spare = index >= token_tiles * weight_tiles;
  }

  DEVICE u32 first_iteration() const { return wave * ITERATIONS; }
  DEVICE int first_byte(int slice) const { return 128 * DEPTH * (split * SLICES + slice); }
};

template <class Visit>
DEVICE void for_each_tile(const Args& args, Visit visit) {
#pragma unroll 1
  for (u32 wave = 0;; wave++) {
    const Tile tile(args, wave);
    if (wave && tile.is_spare) return;
    visit(tile);
  }
}

DEVICE void produce_weights(const Args& args, Shared& shared, const Tile& tile, u64 policy) {
  Pipeline<STAGES>& pipeline = shared.weight_pipeline;
#pragma unroll 1
  for (int slice = 0; slice < SLICES; slice++) {
    const u32 iteration = tile.first_iteration() + slice;
    // During the initial fill, a deep queue would delay the loads of earlier kernels that are still running.
    if (iteration >= IN_FLIGHT && iteration < STAGES) pipeline.wait_filled(iteration - IN_FLIGHT);
    pipeline.wait_for_room(iteration);
    Barrier& full = pipeline.filled(iteration);
    full.arrive_expecting(sizeof(shared.weights[0]));
#pragma unroll
    for (int half = 0; half < ROWS / COLUMNS; half++)
#pragma unroll
      for (int run = 0; run < DEPTH; run++) {
        const int row = tile.first_output + half * args.outputs, byte = tile.first_byte(slice) + 128 * run;
        tma_load(shared.weights[iteration % STAGES][run][half * COLUMNS], args.weight, row, byte, full, policy);
      }
    if (iteration == smaller(STAGES, ITERATIONS) - 1) pdl_wait_then_trigger();
  }
}

// A cluster's blocks have the same tokens. Each loads its share and multicasts it.
DEVICE void produce_x(const Args& args, Shared& shared) {
  Pipeline<STAGES>& pipeline = shared.x_pipeline;
  const int share = blockIdx.x % CLUSTER * (TOKENS / CLUSTER);
  u32 iteration = 0;
  prefetch_map(args.x);
  for_each_tile(args, [&](const Tile& tile) {
    if (tile.wave == 0) pdl_wait_then_trigger();
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++, iteration++) {
      pipeline.wait_for_room(iteration);
      Barrier& full = pipeline.filled(iteration);
      full.arrive_expecting(sizeof(shared.x[0]));
      u8* stage = shared.x[iteration % STAGES][0][share];
      tma_load_multicast<CLUSTER>(stage, args.x, tile.first_token + share, tile.first_byte(slice), full);
    }
#pragma unroll 1
    for (int slice = SLICES; slice < ITERATIONS; slice++, iteration++)
      pipeline.wait_for_room(iteration), pipeline.filled(iteration).arrive();
  });
  // A block must not exit while the others may still arrive on its barriers.
  for (int stage = 0; CLUSTER > 1 && stage < STAGES; stage++) pipeline.wait_for_room(iteration + stage);
}
