// Each expert's GEMM with the tokens in its list: gate and up under GATE_UP, and otherwise down.
//
// A job is some rows of one expert against one tile of its list. Only the GPU knows how many there are, so a block on
// each SM takes jobs until none is left. packed_gemm.cuh has the main loop.
#include <gemm/packed_gemm.cuh>
#include <gemm/prefetch.cuh>
#include <moe/expert_lists.cuh>
#include <moe/offload.cuh>

struct Args {
  const u8* weight;
  const float* weight_scales;
  const bf16* x;  // A row for each token under GATE_UP, and otherwise the tiles' rows.
  const bf16* factor;
  const int* counts;
  const int* members;
  int* places;
  void* out;
  Prefetch prefetch;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int stages;
  int x_stages;
  const int* slots;  // From here on, for offload.cuh.
  const u8* staging;
  int resident;
  int slot_bytes;
};

static_assert(SHARERS == 1 && !X_BY_TMA);

WHOLE_SM_KERNEL(grouped_gemm) {
  Gemm<Args, true> gemm = {args};
  gemm.prepare();
  pdl_wait_then_trigger();
  const ListTiles<TOKENS> tiles(args.counts);
  constexpr int UNIT = 16 * ceil_div(WARP_STRIPS, HALVES), JOB_UNITS = JOB_OUTPUTS / UNIT;  // Outputs for whole warps.
  const int num_tiles = uniform(tiles.num_tiles);
  const int tile_units = ceil_div(args.outputs, UNIT), tile_jobs = ceil_div(tile_units, JOB_UNITS);
  const int* list;
  const auto job_of = [&](int tile_index, int first_unit, int num_units) {
    const ListTile tile = tiles[tile_index];
    list = args.members + tile.expert * args.tokens + tile.first;
    const int first_row = tile.expert * HALVES * args.outputs;
    const u64 moved = displacement(args, tile.expert, u64(HALVES * args.outputs / 16) * STRIP_BYTES);
    const int num_strips = num_units * (UNIT / 16) * HALVES, place = tile_index * TOKENS;
    return Job{first_row, first_unit * UNIT, num_strips, 0, STRIP_BLOCKS, place, place, tile.count, moved};
  };
  const auto for_each_job = [&](auto visit) {
    if constexpr (TOKENS <= 16) {  // DRAM is the limit, so every block gets the same bytes, with no ragged last wave.
      const Portion portion(num_tiles * tile_units, blockIdx.x, gridDim.x);
#pragma unroll 1
      for (int unit = portion.first, end = unit + portion.size, count; unit < end; unit += count) {
        const int left = min(end - unit, tile_units - unit % tile_units);
        count = ceil_div(left, ceil_div(left, JOB_UNITS));
        visit(job_of(unit / tile_units, unit % tile_units, count));
      }
    } else {  // Jobs of one tile run side by side and share x through L2, as tiles of one expert share weights.
#pragma unroll 1
      for (int number = blockIdx.x; number < num_tiles * tile_jobs; number += gridDim.x) {
        const int first_unit = number % tile_jobs * JOB_UNITS;
        visit(job_of(number / tile_jobs, first_unit, min(tile_units - first_unit, JOB_UNITS)));
      }
    }
    if (gemm.loads_weights()) args.prefetch.fetch(threadIdx.x - THREADS, TEAM);
  };
  const auto x_row = [&](const Job& job, int token) {
    if (EPILOGUE != GATE_UP) return job.first_x_row + token;
    const int pair = list[token];
    if (job.first_output == 0) args.places[pair] = job.first_out_row + token;
    return pair / CHOSEN;
  };
  const auto fill_x = [&](const Job& job) { gemm.gather_x(job, [&](int token) { return x_row(job, token); }); };
  gemm.run(for_each_job, fill_x, MAX_STAGES, READ_ONCE ? evict_first_policy() : evict_normal_policy());
}
