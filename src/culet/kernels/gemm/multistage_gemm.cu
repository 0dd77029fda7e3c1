// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for many tokens. multistage.cuh has the loop.
//
// A job is one split of one tile. Jobs are numbered by band of token tiles, row tile, split and token tile, so that
// blocks that run together cover a squarish patch of the output, and share both operands through L2.
//
// The first `whole_jobs` blocks take one each. With STREAM_K, one more wave of blocks divides the trips of the other
// jobs evenly, so that no SM idles. A block that ends within a tile hands its sums to the block that finishes the tile.
// Blocks take their tiles from last to first, so they hand over first, and wait only for blocks that started earlier.
#include <gemm/multistage.cuh>

struct Args {
  const void* weight;
  const float* weight_scales;
  const void* x;
  const float* token_scales;
  const bf16* factor;
  void* out;
  float* handed_sums;  // [sharing blocks][pieces of Accumulators][THREADS][4]
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int splits;
  int band_tiles;
  int whole_jobs;
  int trips_each;  // Of the other jobs' trips divided by the sharing blocks: the quotient,
  int trips_left;  // and the remainder.
};

constexpr int MAX_SHARING_WARPS = 4096, SUM_PIECES = WARP_STRIPS * TOKENS / 8;
__device__ int are_handed[STREAM_K ? MAX_SHARING_WARPS : 1];  // Whoever takes a warp's sums clears its flag.

struct Handover {
  float4* pieces;
  int* flag;

  DEVICE Handover(const Args& args, u32 block)
      : pieces(reinterpret_cast<float4*>(args.handed_sums) + block * SUM_PIECES * THREADS + threadIdx.x),
        flag(are_handed + block * WARPS + threadIdx.x / 32) {}

  DEVICE void give(const Accumulators& sums) const {
#pragma unroll
    for (int i = 0; i < SUM_PIECES; i++) {
      const float* own = sums[i % WARP_STRIPS][i / WARP_STRIPS];
      pieces[i * THREADS] = {own[0], own[1], own[2], own[3]};
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) raise_flag(flag);
  }

  // Once the flag is taken.
  DEVICE void add_to(Accumulators& sums) const {
#pragma unroll
    for (int i = 0; i < SUM_PIECES; i++) {
      const float4 other = pieces[i * THREADS];
      float* own = sums[i % WARP_STRIPS][i / WARP_STRIPS];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
  }
};

DEVICE Tile tile_of(const Args& args, int job) {
  const int columns = ceil_div(args.outputs, TILE_OUTPUTS) * args.splits, band_jobs = args.band_tiles * columns;
  const int band = quotient(job, band_jobs), before = band * args.band_tiles, in_band = job - band * band_jobs;
  const int band_tiles = min(args.band_tiles, ceil_div(args.tokens, TOKENS) - before);
  const int column = quotient(in_band, band_tiles), first_token = (before + in_band - column * band_tiles) * TOKENS;
  const int row = STREAM_K ? column : quotient(column, args.splits), split = STREAM_K ? 0 : column - row * args.splits;
  const auto trip_of = [&](int split) { return quotient(split * ROW_TRIPS, args.splits); };
  const int num_tokens = min(args.tokens - first_token, TOKENS), first_out_row = split * args.tokens + first_token;
  return {args.weight, 0, row * TILE_OUTPUTS, trip_of(split), trip_of(split + 1), first_out_row, num_tokens};
}

// Where a block's work starts, among the trips of all jobs.
DEVICE u32 start_of(const Args& args, int block) {
  const int whole = min(block, args.whole_jobs), sharer = block - whole, num_sharing = gridDim.x - args.whole_jobs;
  return whole * ROW_TRIPS + sharer * args.trips_each + quotient(sharer * args.trips_left, num_sharing);
}

WHOLE_SM_KERNEL(multistage_gemm) {
  pdl_wait_then_trigger();
  if (!STREAM_K) {
    Multistage<Args> loop{args, tile_of(args, blockIdx.x)};
    Accumulators sums = {};
    const int first_token = loop.tile.first_out_row - quotient(loop.tile.first_out_row, args.tokens) * args.tokens;
    loop.accumulate(sums, [&](int token) { return first_token + token; });
    return loop.write(sums);
  }
  const u32 start = start_of(args, blockIdx.x);
#pragma unroll 1
  for (u32 end = start_of(args, blockIdx.x + 1); end > start; __syncthreads()) {
    const u32 job = (end - 1) / ROW_TRIPS, job_start = job * ROW_TRIPS;
    Tile tile = tile_of(args, job);
    tile.end_trip = end - job_start, end = max(start, job_start), tile.first_trip = end - job_start;
    Multistage<Args> loop{args, tile};
    Accumulators sums = {};
    loop.accumulate(sums, [&](int token) { return tile.first_out_row + token; });
    if (tile.end_trip < ROW_TRIPS) {
      Handover(args, blockIdx.x - args.whole_jobs).give(sums);
      continue;
    }
    u32 givers = 0;
    while (start_of(args, blockIdx.x - givers) > job_start) givers++;
    const auto from = [&](u32 giver) { return Handover(args, blockIdx.x - 1 - giver - args.whole_jobs); };
    for (u32 giver = threadIdx.x % 32; giver < givers; giver += 32) take_flag(from(giver).flag);
    __syncwarp();
#pragma unroll(SUM_PIECES > 8 ? 1 : 2)
    for (u32 giver = 0; giver < givers; giver++) from(giver).add_to(sums);
    loop.write(sums);
  }
}
