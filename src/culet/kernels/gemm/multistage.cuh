// The main loop of the GEMM for many rows, on GPUs whose tensor cores take only mma.sync. Dense layers and experts
// share it, and so do the four MMA types, whose operands multistage_operands.cuh reads.
//
// A block takes one tile. Each warp has WARP_STRIPS strips of its own against all TOKENS tokens, so a weight is decoded
// once and used TOKENS / 8 times. There are no producer warps, since the accumulators need their registers: every
// thread copies by cp.async into a ring of STAGES, with one barrier for each stage. A stage is a cell or two of k and
// not a whole packed block, which is what lets two tiles of 128 rows by 128 tokens fit in 99 KB. One block
// then multiplies while the other waits at its barrier.
#pragma once
#include <gemm/epilogue.cuh>
#include <gemm/multistage_operands.cuh>

constexpr int STRIPS = WARPS * WARP_STRIPS, TILE_OUTPUTS = 16 * STRIPS / HALVES;
constexpr int STAGES_PER_BLOCK = CELLS / STAGE_CELLS, ROW_STAGES = ceil_div(STRIP_CELLS, STAGE_CELLS);
constexpr int STAGE_BYTES = STAGE_CELLS * CELL_BYTES;  // Of a strip.
// A trip round the loop takes UNROLL stages. With several, most of their addresses differ by constants.
constexpr int ROW_TRIPS = ceil_div(ROW_STAGES, UNROLL);
// A block's header arrives with its first stage and outlives it, so headers have a ring of their own.
constexpr int HEADERS = ceil_div(STAGES - 1, STAGES_PER_BLOCK) + 1;
// One stage is too little time for DRAM. So with two, weights are copied a stage before x, in groups of their own.
// That takes no more room, since a stage's weights are in registers before its barrier.
constexpr bool WEIGHTS_LEAD = STAGES == 2;
// A token's whole row in global memory, in 16-byte pieces.
constexpr int X_ROW_PIECES = MMA == MMA_BF16 ? INPUTS / 8 : PACKED ? ROW_STAGES * X_STAGE_PIECES : INPUTS / 16;
// On sm_120, INT8's MMAs run so far ahead of their scaling that they spill. A branch past absent tokens
// holds them back.
constexpr bool STOPS_EARLY = IS_SM_120 && MMA == MMA_INT8;

static_assert(WARP_STRIPS % HALVES == 0 && TOKENS % 16 == 0 && TOKENS <= THREADS && STAGES >= 2);
static_assert(THREADS / X_PIECES % 8 == 0, "The tokens that a thread copies have one swizzle");

struct Tile {
  const void* weight;
  int first_row;     // Of the matrix that it is part of, among all the weight's rows.
  int first_output;  // Within that matrix.
  int first_trip, end_trip;
  int first_out_row, num_tokens;
};

struct Shared : SharedCodebook<> {
  XStage x[STAGES];
  u8 cells[STAGES][STRIPS][STAGE_BYTES];
  float row_scales[STRIPS][16], token_scales[HAS_TOKEN_SCALES ? TOKENS : 4];
  u8 headers[HEADER_BYTES ? HEADERS : 1][STRIPS][HEADER_BYTES ? HEADER_BYTES : 16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Accumulators = float[WARP_STRIPS][TOKENS / 8][4];

struct Strips {
  Strip<MMA> each[WARP_STRIPS];

  DEVICE void decode(int part, const u32* codebook) {
#pragma unroll
    for (Strip<MMA>& strip : each) strip.decode(part, codebook);
  }
};

// In bytes, within a stage of x.
DEVICE u32 place_of(u32 token, u32 piece) { return 16 * (token * X_PIECES + swizzled(piece, token)); }

// Keeps a value in a register, where the assembler would work it out again in every stage. threadIdx.y is zero.
DEVICE u32 pinned(u32 value) { return __shfl_xor_sync(~0u, value, threadIdx.y); }

// Only the tile's first LIVE_TOKENS are copied and multiplied.
template <class Args, int LIVE_TOKENS = TOKENS>
struct Multistage {
  static constexpr int OCTETS = LIVE_TOKENS / 8, X_TEAM = THREADS / X_PIECES, X_COPIES = ceil_div(LIVE_TOKENS, X_TEAM);

  const Args& args;
  const Tile tile;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const u32 lane = threadIdx.x % 32;
  // INT8 has no register to spare for this one.
  const u32 first_strip = MMA == MMA_INT8 ? threadIdx.x / 32 * WARP_STRIPS : pinned(threadIdx.x / 32 * WARP_STRIPS);
  const u32 x_read_place = pinned(place_of(lane % 8 + lane / 16 * 8, lane / 8 % 2));
  const u32 x_copy_place = pinned(place_of(threadIdx.x / X_PIECES, threadIdx.x % X_PIECES));
  // What this thread copies next. Rows and tokens past the end repeat the last.
  const uint4 *next_weights[WARP_STRIPS][PACKED ? 1 : 2], *next_x, *next_scales;
  u32 x_starts[X_COPIES];  // In pieces, after `next_x`.

  // Gate and up strips alternate.
  DEVICE int first_output_of(int strip) const { return tile.first_output + (first_strip + strip) / HALVES * 16; }

  DEVICE u32 weight_row(int strip, int row) const {
    return tile.first_row + min(first_output_of(strip) + row, args.outputs - 1) + strip % HALVES * args.outputs;
  }

  // Adds the tile's products to `sums`. `x_row(token)` finds a token of the tile in x.
  template <class Row>
  DEVICE void accumulate(Accumulators& sums, Row x_row) {
    const u32 first = tile.first_trip * UNROLL, end = min(tile.end_trip * UNROLL, ROW_STAGES);
    const auto row_of = [&](int token) { return u32(x_row(min(token, tile.num_tokens - 1))); };
    shared.fetch_codebook();
    seek_x(first, row_of), seek_weights(first);
#pragma unroll
    for (int row = lane; row < 16 * WARP_STRIPS; row += 32)  // They land with the first stage.
      cp_async_word(shared.row_scales[first_strip] + row, args.weight_scales + weight_row(row / 16, row % 16));
    shared.wait_for_codebook();

    // Stages past the end are filled with zeros and never multiplied, which keeps the loop free of branches.
    const auto fetch = [&](u32 stage) {
      if (!WEIGHTS_LEAD) copy_weights(stage, stage < end);
      copy_x(stage, stage < end), cp_async_commit();
      if (WEIGHTS_LEAD) copy_weights(stage + 1, stage + 1 < end), cp_async_commit();
    };
    if (first % STAGES_PER_BLOCK) copy_headers(first, first % STAGES_PER_BLOCK, true);
    if (WEIGHTS_LEAD) copy_weights(first, true), cp_async_commit();
#pragma unroll 1
    for (u32 stage = first; stage < first + STAGES - 1; stage++) fetch(stage);
    if (HAS_TOKEN_SCALES && threadIdx.x < TOKENS)
      shared.token_scales[threadIdx.x] = args.token_scales[row_of(threadIdx.x)];

    // The copies and the next stage's first weights are set among the MMAs, so that only ldmatrix follows a barrier.
    // INT8 lacks the registers to read ahead.
    constexpr bool READS_AHEAD = MMA != MMA_INT8;
    constexpr int LATE = ceil_div(OCTETS, 4) * 2, LAST = Strip<MMA>::PARTS - 1, EARLY = 2;
    Strips next;
    if (READS_AHEAD) next = read_weights(first);
#pragma unroll 1
    for (u32 trip = tile.first_trip; trip < tile.end_trip; trip++) {
      __builtin_assume(trip < ROW_TRIPS);
#pragma unroll
      for (u32 i = 0; i < UNROLL; i++) {
        const u32 stage = trip * UNROLL + i;
        if (i > 0 && i == ROW_STAGES % UNROLL && stage == ROW_STAGES) break;
        Strips strips = READS_AHEAD ? next : read_weights(stage);
        if (WEIGHTS_LEAD) cp_async_wait<1>();
        __syncthreads();  // This stage's x has landed, and all have finished with the last, which `fetch` refills.
        const auto multiply = [&](int part, int first_run, int end_run) {
          multiply_runs(sums, strips, shared.x[stage % STAGES], part, first_run, end_run);
        };
        multiply(0, 0, EARLY);
        fetch(stage + STAGES - 1);
        if (LAST) multiply(0, EARLY, OCTETS), strips.decode(LAST, shared.codebook());
        multiply(LAST, LAST ? 0 : EARLY, LATE);
        if (READS_AHEAD) next = read_weights(stage + 1);
        multiply(LAST, LATE, OCTETS);
      }
    }
    cp_async_wait<0>();
  }

  template <class Row>
  DEVICE void seek_x(u32 stage, Row row_of) {
    const uint4* x = static_cast<const uint4*>(args.x) + stage * X_STAGE_PIECES;
    next_x = x + threadIdx.x % X_PIECES, next_scales = x + row_of(threadIdx.x) * X_ROW_PIECES + X_PIECES;
#pragma unroll
    for (int i = 0; i < X_COPIES; i++) x_starts[i] = row_of(i * X_TEAM + threadIdx.x / X_PIECES) * X_ROW_PIECES;
  }

  DEVICE void seek_weights(u32 stage) {
    const uint4* weight = static_cast<const uint4*>(tile.weight);
    const u32 piece = PACKED ? ((stage / STAGES_PER_BLOCK + 1) * HEADER_BYTES + stage * STAGE_BYTES) / 16 + lane
                             : 4 * stage + lane % 4;
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; strip++)
#pragma unroll
      for (int row = 0; row < (PACKED ? 1 : 2); row++) {
        const u32 start = PACKED ? weight_row(strip, 0) / 16 * (STRIP_BYTES / 16)
                                 : weight_row(strip, lane / 4 * 2 + row) * (INPUTS / 16);
        next_weights[strip][row] = weight + (start + piece);
      }
  }

  // A warp copies its own weights, so it need not wait for the block.
  DEVICE Strips read_weights(u32 stage) const {
    cp_async_wait<WEIGHTS_LEAD ? 2 : STAGES - 2>();
    __syncwarp();
    Strips strips;
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; strip++) {
      const u8* cells = shared.cells[stage % STAGES][first_strip + strip];
      strips.each[strip].read(header_of(stage, strip), cells, stage % STAGES_PER_BLOCK * STAGE_CELLS);
    }
    strips.decode(0, shared.codebook());
    return strips;
  }

  DEVICE u8* header_of(u32 stage, int strip) const {
    return shared.headers[HEADER_BYTES ? stage / STAGES_PER_BLOCK % HEADERS : 0][first_strip + strip];
  }

  // By the warp. Each lane's `from` is of its own first piece.
  DEVICE void copy_run(u8* to, const uint4* from, int bytes, bool exists, int valid_bytes) const {
#pragma unroll
    for (int at = 0; at < bytes; at += 512)
      if (at + 512 <= bytes || at + 16 * lane < bytes)
        cp_async(to + at + 16 * lane, from + at / 16, exists && (valid_bytes == bytes || at + 16 * lane < valid_bytes));
  }

  // If `stage` is not its block's first, the header lies that many stages further back.
  DEVICE void copy_headers(u32 stage, u32 stages_back, bool exists) const {
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; strip++) {
      const uint4* header = next_weights[strip][0] - stages_back * (STAGE_BYTES / 16) - HEADER_BYTES / 16;
      copy_run(header_of(stage, strip), header, HEADER_BYTES, exists, HEADER_BYTES);
    }
  }

  // Of row-major FP8, a lane takes the same 16 inputs of its two rows.
  DEVICE void copy_weights(u32 stage, bool exists) {
    if (stage % STAGES_PER_BLOCK == 0) copy_headers(stage, 0, exists);
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; strip++) {
      u8* cells = shared.cells[stage % STAGES][first_strip + strip];
      if constexpr (PACKED) {
        const bool is_whole = STRIP_CELLS % STAGE_CELLS == 0 || stage < ROW_STAGES - 1;
        copy_run(cells, next_weights[strip][0], STAGE_BYTES, exists, is_whole ? STAGE_BYTES : CELL_BYTES);
        next_weights[strip][0] += (STAGE_BYTES + ((stage + 1) % STAGES_PER_BLOCK ? 0 : HEADER_BYTES)) / 16;
      } else {
        const bool is_valid = exists && (INPUTS % 64 == 0 || 4 * stage + lane % 4 < INPUTS / 16);
        const u32 place = K_IN_ORDER ? lane / 4 * 4 + swizzled(lane % 4, lane / 4) : lane;
#pragma unroll
        for (int row = 0; row < (PACKED ? 1 : 2); row++) {
          cp_async(cells + 512 * row + 16 * place, next_weights[strip][row], is_valid);
          next_weights[strip][row] += 4;
        }
      }
    }
  }

  // Inputs past the end become zeros.
  DEVICE void copy_x(u32 stage, bool exists) {
    XStage& to = shared.x[stage % STAGES];
    const int piece = threadIdx.x % X_PIECES, own_token = threadIdx.x / X_PIECES;
    const bool is_valid = exists && (X_ROW_PIECES % X_STAGE_PIECES == 0 || stage * X_PIECES + piece < X_ROW_PIECES);
    u8* first = reinterpret_cast<u8*>(&to) + x_copy_place;
#pragma unroll
    for (int i = 0; i < X_COPIES; i++)
      if (LIVE_TOKENS % X_TEAM == 0 || i * X_TEAM + own_token < LIVE_TOKENS)
        cp_async(first + 16 * i * THREADS, next_x + x_starts[i], is_valid);
    if (HAS_GROUP_SCALES && threadIdx.x < LIVE_TOKENS) cp_async(to.scales + threadIdx.x, next_scales, exists);
    if (HAS_GROUP_SUMS && threadIdx.x < LIVE_TOKENS && stage % 2 == 0)
      cp_async(to.scales + TOKENS + threadIdx.x, next_scales + 1, exists);
    next_x += X_STAGE_PIECES, next_scales += X_STAGE_PIECES;
  }

  // A part's MMAs come in OCTETS runs, each with one read of x. That is all steps of one octet, or with ldmatrix one
  // step of two. The assembler would put off the second step, and hold a register for it in the meantime.
  DEVICE void multiply_runs(Accumulators& sums, const Strips& strips, const XStage& x, int part, int first,
                            int end) const {
#pragma unroll
    for (int run = first; run < end; run++) {
      if (STOPS_EARLY && run % 4 == 0 && run > 0 && 8 * run >= tile.num_tokens) break;
      if constexpr (K_IN_ORDER) {
        const int step = run / (OCTETS / 2), octet = run % (OCTETS / 2) * 2;
        u32 b[4];
        const u8* row = reinterpret_cast<const u8*>(&x) + (x_read_place ^ 32 * (2 * part + step));
        ldmatrix(b, row + 8 * octet * sizeof(x.pieces[0]));
#pragma unroll
        for (int i = 0; i < 2 * WARP_STRIPS; i++)
          strips.each[i / 2].multiply(sums[i / 2][octet + i % 2], {b[i % 2 * 2], b[i % 2 * 2 + 1]}, step);
      } else {
        const Octet<MMA> tokens(x, 8 * run, part);
#pragma unroll
        for (int step = 0; step < Strip<MMA>::STEPS; step++)
#pragma unroll
          for (int strip = 0; strip < WARP_STRIPS; strip++) strips.each[strip].multiply(sums[strip][run], tokens, step);
      }
    }
  }

  DEVICE void write(const Accumulators& sums) const {
    float row_scales[WARP_STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * WARP_STRIPS; i++)
      row_scales[i / 2][i % 2] = shared.row_scales[first_strip + i / 2][lane / 4 * 2 + i % 2] * Strip<MMA>::gain(i % 2);
    bf16* out = static_cast<bf16*>(args.out) + u64(tile.first_out_row + lane % 4 * 2) * args.out_stride;
    out += first_output_of(0) + lane / 4 * 2;
#pragma unroll
    for (int j = 0; j < TOKENS / 4; out += (j++ % 2 ? 7 : 1) * args.out_stride) {
      const int token = j / 2 * 8 + lane % 4 * 2 + j % 2;
      if (j % 8 == 0 && 4 * j >= tile.num_tokens) break;
      const float token_scale = HAS_TOKEN_SCALES ? shared.token_scales[token] : 1.f;
      const auto total = [&](int strip) {
        const float* own = sums[strip][j / 2] + j % 2;
        return float2{own[0] * row_scales[strip][0] * token_scale, own[2] * row_scales[strip][1] * token_scale};
      };
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; strip += HALVES) {
        const int output = first_output_of(strip) + lane / 4 * 2;
        const float2 sum = total(strip), up = total(strip + HALVES - 1);
        if constexpr (EPILOGUE == SUMS || EPILOGUE == GATE_UP) {  // Without branches, so that all of them overlap.
          const float2 values = epilogue(sum, up, 0.f);
          Bf16s<2> pair = {{pack_bf16(values.x, values.y)}};
          hold(pair.pairs);
          if ((token < tile.num_tokens) & (output < args.outputs)) store(out + strip / HALVES * 16, pair);
        } else if (token < tile.num_tokens) {
          write_pair(args, tile.first_out_row + token, output, sum, up);
        }
      }
    }
  }
};
