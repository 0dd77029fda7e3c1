// As grouped_gemm.cu, for long lists on GPUs without wgmma. gemm/multistage.cuh has the main loop.
//
// The grid is (row tiles of an expert, the most tiles that the lists can have). Blocks past the last list end at once.
// Blocks of one tile run side by side and share x through L2, as tiles of one expert share weights.
#include <gemm/multistage.cuh>
#include <moe/expert_lists.cuh>
#include <moe/offload.cuh>

struct Args {
  const u8* weight;
  const float* weight_scales;
  const void* x;  // A row for each token under GATE_UP, and otherwise the tiles' rows.
  const float* token_scales;
  const bf16* factor;
  const int* counts;
  const int* members;
  int* places;
  void* out;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  const int* slots;  // From here on, for offload.cuh.
  const u8* staging;
  int resident;
  int slot_bytes;
};

// A list's last tile is part full. It takes the shortest of a few loops, as branches within one would stall it.
template <int LIVE_TOKENS = TOKENS, class Row>
DEVICE void accumulate(const Args& args, const Tile& tile, Accumulators& sums, Row x_row) {
  constexpr int FEWER = LIVE_TOKENS - (TOKENS > 64 ? 32 : 16);
  if constexpr (FEWER > 0 && !STOPS_EARLY)
    if (tile.num_tokens <= FEWER) return accumulate<FEWER>(args, tile, sums, x_row);
  Multistage<Args, LIVE_TOKENS>{args, tile}.accumulate(sums, x_row);
}

WHOLE_SM_KERNEL(multistage_experts) {
  pdl_wait_then_trigger();
  const ListTiles<TOKENS> tiles(args.counts);
  if (blockIdx.y >= tiles.num_tiles) return;
  const ListTile own = tiles[blockIdx.y];
  const int* list = args.members + own.expert * args.tokens + own.first;
  const int first_place = blockIdx.y * TOKENS, first_output = blockIdx.x * TILE_OUTPUTS;
  if (EPILOGUE == GATE_UP && blockIdx.x == 0 && threadIdx.x < own.count)
    args.places[list[threadIdx.x]] = first_place + threadIdx.x;
  const int first_row = own.expert * HALVES * args.outputs;
  const u8* weight = args.weight + displacement(args, own.expert, u64(HALVES * args.outputs / 16) * STRIP_BYTES);
  const Tile tile = {weight, first_row, first_output, 0, ROW_TRIPS, first_place, own.count};
  const auto x_row = [&](int token) { return EPILOGUE == GATE_UP ? list[token] / CHOSEN : first_place + token; };
  Accumulators sums = {};
  accumulate(args, tile, sums, x_row);
  Multistage<Args>{args, tile}.write(sums);
}
