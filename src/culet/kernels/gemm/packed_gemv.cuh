// The main loop of a GEMV over packed weights, for one, two or four tokens. It scales the sums and not the weights.
//
// A thread block has STRIPS strips of SLICES blocks each. Teams of warps divide those evenly, each taking an unbroken
// stretch. A pipeline stage holds every team's next run: adjacent blocks, one for each of its warps, in one copy.
// Bulk copies of single blocks take almost as long to issue as to multiply, and DRAM serves longer ones faster.
//
// mma.sync has eight columns, and a token needs one. So a token's columns hold the inputs of adjacent groups, and each
// group's codes are multiplied by all of them, unscaled. Only the column that matches is kept. A lane then scales four
// sums where it would have scaled 32 pairs of weights, and x takes two registers for 128 inputs.
#pragma once
#include <gemm/epilogue.cuh>
#include <quant/packed.cuh>
#include <runtime/pipeline.cuh>

constexpr int PRODUCERS = BLOCK_THREADS - THREADS;
constexpr int TEAMS = WARPS / TEAM_WARPS, STRIP_RUNS = SLICES / TEAM_WARPS;
constexpr int ITERATIONS = ceil_div(STRIPS * STRIP_RUNS, TEAMS);
constexpr bool RAGGED = SPLITS * SLICES * CELLS != STRIP_CELLS;  // Some blocks may lack cells.
constexpr int X_WIDTH = SLICES * BLOCK_INPUTS;
constexpr int COLUMNS = 8 / TOKENS;                           // For each token.
constexpr int SPAN = smaller(GROUP, BLOCK_INPUTS / COLUMNS);  // Inputs in one column.
constexpr int X_SHIFT = CODE_SHIFT ? 64 : 0;  // x is raised by this power of two, or its products would underflow.

static_assert(TOKENS <= 4 && STAGES <= ITERATIONS && WARPS % TEAM_WARPS == 0 && SLICES % TEAM_WARPS == 0);

// Through a shuffle, or the compiler would work out a lane's offsets anew for every block.
DEVICE u32 own_lane() { return __shfl_sync(~0u, threadIdx.x, threadIdx.x % 32) % 32; }

// `x` is the row of this lane's column, at the block's first input. The sums are of rows 2g and 2g + 1.
DEVICE void multiply_block(float (&sums)[2], const u8* block, const bf16* x, int num_cells, u32 lane,
                           const u32* codebook) {
  constexpr int STEPS = SPAN / 16, OWN_GROUPS = SPAN == GROUP ? 2 : 1;
  constexpr u32 EVEN_ONES = 0x00010001u, ODD_ONES = ODD_ROW_GAIN * EVEN_ONES;  // As codes.
  const u32 g = lane / 4, q = lane % 4, own_column = 2 * q % COLUMNS;
  Cell cell;
#pragma unroll
  for (int first = 0; first < BLOCK_INPUTS; first += COLUMNS * SPAN) {
    u32 b[STEPS][2];
    float kept[4] = {}, x_sums[4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const bf16* pairs = x + first + g % COLUMNS * SPAN + 16 * step + (CODEBOOK ? 4 : 2) * q;
      if (CODEBOOK) load_words<2>(b[step], reinterpret_cast<const u8*>(pairs));
      else b[step][0] = load<2>(pairs).pairs[0], b[step][1] = load<2>(pairs + 8).pairs[0];
      if (ZERO) mma(x_sums, {EVEN_ONES, ODD_ONES, EVEN_ONES, ODD_ONES}, b[step][0], b[step][1]);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      float c[4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        const int input = first + column * SPAN + 16 * step;
        if (input % 64 == 0) {
          cell = {};
          if (STRIP_CELLS % CELLS == 0 || input / 64 < num_cells) cell.read<CODEBOOK != 0>(block, input / 64, lane);
        }
        u32 a[4];
        cell.fragment(input % 64 / 16, a, codebook, CODEBOOK_COPIES);
        mma(c, a, b[step][0], b[step][1]);
      }
      const float is_own = own_column == column / 2 * 2;
#pragma unroll
      for (int i = column % 2; i < 4; i += 2) kept[i] = COLUMNS == 2 ? c[i] : fmaf(is_own, c[i], kept[i]);
    }
    const Affine<OWN_GROUPS> affine(block, g, (first + own_column * SPAN) / GROUP);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = i / 2, group = i % OWN_GROUPS;
      if (ZERO && !MINIMUM_TYPE) kept[i] = fmaf(x_sums[i], -ZERO, kept[i]);
      if (MINIMUM_TYPE) sums[row] = fmaf(x_sums[i], -affine.minimums[group][row], sums[row]);
      sums[row] = fmaf(kept[i], affine.scales[group][row], sums[row]);
    }
  }
}

// What a thread block multiplies: up to STRIPS strips, each from one block of k on.
struct Work {
  int num_strips, first_block;
};

// In shared memory. x has X_ROWS rows: one for each token, or with one token, for each set of strips that has its own.
template <int X_ROWS>
struct Gemv : SharedCodebook<CODEBOOK, CODEBOOK_COPIES> {
  alignas(16) u8 stages[STAGES][TEAMS][TEAM_WARPS * BLOCK_BYTES];
  alignas(16) bf16 x[X_ROWS * (X_WIDTH + 8) + 16];
  float partial_sums[STRIPS + TEAMS][TEAM_WARPS][TOKENS][16];  // What team w has of strip s is at s + w.
  float row_scales[STRIPS][16];
  Pipeline<STAGES> pipeline;

  // Staggered, so that the eight columns of an MMA read from different banks.
  DEVICE bf16* x_row(u32 row) { return x + row * (X_WIDTH + 8) + (TOKENS == 4 && SPAN == 16 ? row / 2 * 16 : 0); }

  DEVICE void prepare() { pipeline.prepare(PRODUCERS, WARPS); }

  // By the producers. The pipeline has had `skipped` iterations before the first that counts. More than `in_flight`
  // stages at once would only queue, ahead of the loads that some kernel is waiting for.
  template <class Strip>
  DEVICE void produce(int first, int end, Strip strip_of, Work work, int in_flight, int skipped = 0) {
#pragma unroll 1
    for (int iteration = first; iteration < end; iteration++) {
      const auto run_of = [&](int team) {
        const u32 run = team * ITERATIONS + iteration, strip = run / STRIP_RUNS;
        const int index = strip < work.num_strips ? work.first_block + run % STRIP_RUNS * TEAM_WARPS : STRIP_BLOCKS;
        return BlockAt{strip_of(min(int(strip), STRIPS - 1)), index};
      };
      const u32 turn = skipped + iteration, member = threadIdx.x - THREADS;
      if (in_flight < STAGES && turn >= in_flight) pipeline.wait_filled(turn - in_flight);
      pipeline.wait_for_room(turn);
      copy_blocks<PRODUCERS>(stages[turn % STAGES], run_of, pipeline.filled(turn), member, evict_first_policy());
    }
  }

  // By the consumers, as are the rest. `scale_of(strip, row)` says where a row's scale lies. Any codebook comes too.
  template <class Scale>
  DEVICE void load_row_scales(Scale scale_of) {
    for (int i = threadIdx.x; i < 16 * STRIPS; i += THREADS)
      cp_async_word(&row_scales[0][0] + i, scale_of(i / 16, i % 16));
    cp_async_commit();
    fetch_codebook();
  }

  DEVICE void store_x(int row, int column, Bf16s<8> values) {
    constexpr u32 RAISE = (0x3F80u + (X_SHIFT << 7)) * 0x10001u;
#pragma unroll
    for (u32& pair : values.pairs) pair = fma_pairs(pair, RAISE, BF16_MINUS_ZEROS);
    if (column < X_WIDTH) store(x_row(row) + column, values);
  }

  // `source_of(row)` is a row of INPUTS values.
  template <class Source>
  DEVICE void load_x(Source source_of, int first_input) {
    constexpr int PIECES = X_WIDTH / 8;
    Bf16s<8> pieces[ceil_div(X_ROWS * PIECES, THREADS)];
    int count = 0;
    for_each_piece<X_ROWS, PIECES>([&](int row, int piece) {
      const int input = first_input + 8 * piece;
      pieces[count++] = input < INPUTS ? load<8>(source_of(row) + input) : Bf16s<8>{};
    });
    count = 0;
    for_each_piece<X_ROWS, PIECES>([&](int row, int piece) { store_x(row, 8 * piece, pieces[count++]); });
  }

  DEVICE void release(u32 stage) {
    if (BULK) fence_async_proxy();
    arrive_as_warp(pipeline.empty[stage]);
  }

  // x must be complete, and visible to all consumers. `skipped` is 0 or STAGES.
  DEVICE void consume(Work work, int skipped = 0) {
    const u32 warp = uniform(threadIdx.x / 32), team = warp / TEAM_WARPS, member = warp % TEAM_WARPS;
    const u32 lane = own_lane(), g = lane / 4, q = lane % 4;
    u32 strip = team * ITERATIONS / STRIP_RUNS, run = team * ITERATIONS % STRIP_RUNS;
    u32 stage = 0, parity = skipped != 0;
    const u32* own_codebook = codebook();
#pragma unroll 1
    for (int left = ITERATIONS; left > 0; strip++, run = 0) {
      const bf16* row = x_row(TOKENS > 1 ? g / COLUMNS : strip % X_ROWS);
      float sums[2] = {};
#pragma unroll 1
      do {
        const int slice = run * TEAM_WARPS + member, num_cells = RAGGED ? cells_in(work.first_block + slice) : CELLS;
        const u8* block = stages[stage][0] + warp * BLOCK_BYTES;
        pipeline.full[stage].wait(parity);
        if (strip < work.num_strips && num_cells)
          multiply_block(sums, block, row + slice * BLOCK_INPUTS, num_cells, lane, own_codebook);
        if (left-- > STAGES) release(stage);
        if (++stage == STAGES) stage = 0, parity ^= 1;
      } while (++run < STRIP_RUNS && left > 0);
      const float2 total = {reduce_lanes<COLUMNS / 2>(sums[0], Sum()), reduce_lanes<COLUMNS / 2>(sums[1], Sum())};
      if (strip < STRIPS && 2 * q % COLUMNS == 0)
        *reinterpret_cast<float2*>(&partial_sums[strip + team][member][2 * q / COLUMNS][2 * g]) = total;
    }
    cp_async_wait<0>();
    sync_consumers();
  }

  // Of rows `row` and `row + 1`, after `consume`.
  DEVICE float2 total(int strip, int token, int row) const {
    constexpr float GAIN = power_of_two(CODE_SHIFT - X_SHIFT);
    const int first = strip * STRIP_RUNS / ITERATIONS, last = (strip * STRIP_RUNS + STRIP_RUNS - 1) / ITERATIONS;
    float2 sum = {};
#pragma unroll
    for (int i = 0; i <= ceil_div(STRIP_RUNS - 1, ITERATIONS); i++) {
      if (first + i > last) break;
#pragma unroll
      for (const auto& of_warp : partial_sums[strip + first + i]) {
        const float2 part = *reinterpret_cast<const float2*>(&of_warp[token][row]);
        sum.x += part.x, sum.y += part.y;
      }
    }
    return {sum.x * GAIN * row_scales[strip][row], sum.y * (GAIN / ODD_ROW_GAIN) * row_scales[strip][row + 1]};
  }
};
