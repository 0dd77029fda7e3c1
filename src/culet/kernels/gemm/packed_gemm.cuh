// The main loop of a GEMM over packed weights, for dense layers and experts. Weights are dequantized in registers, and
// are the A operand of mma.sync or, on Hopper, of wgmma.
//
// A job is STRIPS strips by TOKENS tokens, over a run of the blocks of k. Each warp has WARP_STRIPS of the strips,
// which share every fragment of x. In a short job, WARPS_K warps divide the cells of a block, and TURNS sets of those
// take the blocks in turn. Weights and x have a pipeline each, and two producer warps each: weights stream before the
// previous kernel has ended, and on from one job into the next.
#pragma once
#include <gemm/dequantizer.cuh>
#include <gemm/epilogue.cuh>
#include <runtime/pipeline.cuh>

constexpr int TEAM = 64;  // Producers of one pipeline.
constexpr int MAX_STAGES = 16;
constexpr int SHARERS = WARPS_K * TURNS;  // The warps with the same strips.
constexpr int WARPS_N = WARPS / SHARERS, STRIPS = WARPS_N * WARP_STRIPS, JOB_OUTPUTS = 16 * STRIPS / HALVES;
constexpr int WARP_CELLS = CELLS / WARPS_K;
// A warp needs both the gate and the up of an output. If it cannot have whole strips of both, each of its operands is
// half a gate strip, in lanes 0 to 15, and the same half of the up strip.
constexpr bool MIXES_HALVES = WARP_STRIPS % HALVES != 0;
// Whether wgmma runs on from one cell into the next. Branches for a short last block would make it wait anyway.
constexpr bool OVERLAPS_CELLS = WGMMA && STRIP_CELLS % CELLS == 0;

static_assert(BLOCK_THREADS == THREADS + 2 * TEAM && STRIPS % HALVES == 0 && TOKENS % 8 == 0);
static_assert((SHARERS == 1 || X_CELLS == CELLS) && (!WGMMA || WARPS_N % 4 == 0));

struct Job {
  int first_row;     // Of the matrix that it is part of, among all the weight's rows.
  int first_output;  // Within that matrix.
  int num_strips;    // Any further warps may multiply stale weights, and their sums are dropped.
  int first_block, end_block;
  int first_x_row, first_out_row, num_tokens;
  u64 displacement = 0;  // In bytes, of weights that are not where their rows say, as moe/offload.cuh describes.

  // Gate and up strips alternate. Rows past the end repeat the last.
  DEVICE int weight_row(int outputs, int strip, int row) const {
    return first_row + min(first_output + strip / HALVES * 16 + row, outputs - 1) + strip % HALVES * outputs;
  }
};

// Where this lane's part of a job's `operand`-th A operand is stored.
struct Source {
  int strip, lane;

  DEVICE explicit Source(int operand) : strip(operand), lane(threadIdx.x % 32) {
    if (MIXES_HALVES) strip = operand / 2 * 2 + lane / 16, lane = operand % 2 * 16 + lane % 16;
  }
};

using Accumulators = float[WARP_STRIPS][TOKENS / 2];
using Fragments = u32[WARP_STRIPS][2][4];  // Of half a cell.
// A token's 128 bytes of a cell are swizzled, as wgmma wants them, and so that ldmatrix has no bank conflicts.
using XStage = uint4[X_CELLS][TOKENS][8];
using WeightStage = u8[STRIPS][BLOCK_BYTES];

// Whole kilobytes, as the swizzle needs. The stages of x follow it, and then those of the weights.
struct Shared : SharedCodebook<> {
  Pipeline<MAX_STAGES> of_weights, of_x;
  u8 padding[1024 - 2 * sizeof(Pipeline<MAX_STAGES>)];
};

// One thread's way around a pipeline of `count` stages.
struct Ring {
  Pipeline<MAX_STAGES>& barriers;
  int count;
  u32 stage = 0, lap = 0;

  DEVICE Barrier& full() const { return barriers.full[stage]; }
  DEVICE Barrier& empty() const { return barriers.empty[stage]; }
  DEVICE void wait_filled() const { full().wait(lap % 2); }

  // By the producers. A proxy fence stalls its warp until all its loads and stores are done, so consumers have none.
  DEVICE void wait_for_room(bool is_bulk) const {
    if (lap == 0) return;
    empty().wait((lap - 1) % 2);
    if (is_bulk) fence_async_proxy();
  }

  DEVICE void advance(int stages = 1) {
    if (stage += stages; stage >= count) stage -= count, lap++;
  }
};

// With HAS_SHORT_JOBS, mma.sync skips the strips and the second half of the tokens where a job lacks them.
template <class Args, bool HAS_SHORT_JOBS = false>
struct Gemm {
  const Args& args;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  XStage* const x_stages = reinterpret_cast<XStage*>(&shared + 1);
  WeightStage* const weight_stages = reinterpret_cast<WeightStage*>(x_stages + args.x_stages);
  Ring weights = {shared.of_weights, args.stages}, x = {shared.of_x, args.x_stages};
  const int warp = uniform(threadIdx.x / 32);

  DEVICE bool loads_weights() const { return warp >= WARPS && warp < WARPS + TEAM / 32; }

  // A warp initializes barriers one after another, whichever of its lanes ask, so each warp takes a stage.
  DEVICE void prepare() const {
#pragma unroll
    for (int first = 0; first < MAX_STAGES; first += BLOCK_THREADS / 32)
      if (const int stage = first + warp; stage < max(weights.count, x.count) && threadIdx.x % 32 == 0) {
        shared.of_weights.full[stage].init(TEAM), shared.of_x.full[stage].init(X_BY_TMA ? 1 : TEAM);
        shared.of_weights.empty[stage].init(WARPS / TURNS), shared.of_x.empty[stage].init(WARPS / TURNS);
        fence_async_proxy();
      }
    __syncthreads();
  }

  // At first, more than `in_flight` stages at once would delay the loads of earlier kernels that are still running.
  DEVICE void produce_weights(const Job& job, int in_flight, u64 policy) {
#pragma unroll 1
    for (int block = job.first_block; block < job.end_block; block++, weights.advance()) {
      const auto block_of = [&](int strip) {
        const u8* first = args.weight + u64(job.weight_row(args.outputs, strip, 0) / 16) * STRIP_BYTES;
        return BlockAt{first + job.displacement, strip < job.num_strips ? block : STRIP_BLOCKS};
      };
      if (weights.lap == 0 && weights.stage >= in_flight) shared.of_weights.wait_filled(weights.stage - in_flight);
      if (weights.lap == 1 && weights.stage == 0) pdl_wait_then_trigger();
      weights.wait_for_room(BULK);
      copy_blocks<TEAM>(weight_stages[weights.stage], block_of, weights.full(), threadIdx.x - THREADS, policy);
    }
  }

  // `copy(stage, first_cell)` fills a stage, and arrives at its barrier.
  template <class Copy>
  DEVICE void produce_x(const Job& job, Copy copy) {
    const int end_cell = min(job.end_block * CELLS, STRIP_CELLS);
    pdl_wait_then_trigger();
#pragma unroll 1
    for (int first = job.first_block * CELLS; first < end_cell; first += X_CELLS, x.advance()) {
      x.wait_for_room(X_BY_TMA);
      copy(x_stages[x.stage], first);
    }
  }

  // `row_of(token)` is its row of x. Tokens and inputs past the end become zeros.
  template <class Row>
  DEVICE void gather_x(const Job& job, Row row_of) {
    const int member = threadIdx.x - THREADS - TEAM, piece = member % 8, own_token = member / 8;
    u32 starts[TOKENS / 8];
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) starts[i] = row_of(min(8 * i + own_token, job.num_tokens - 1)) * (INPUTS / 8);
    produce_x(job, [&](XStage& stage, int first_cell) {
#pragma unroll
      for (int cell = 0; cell < X_CELLS; cell++) {
        const int at = 8 * (first_cell + cell) + piece;
        const uint4* column = reinterpret_cast<const uint4*>(args.x) + at;
#pragma unroll
        for (int i = 0; i < TOKENS / 8; i++) {
          const bool valid = 8 * i + own_token < job.num_tokens && (INPUTS % BLOCK_INPUTS == 0 || at < INPUTS / 8);
          cp_async(&stage[cell][8 * i + own_token][piece ^ own_token], column + starts[i], valid);
        }
      }
      x.full().arrive_after_copies();
    });
  }

  // Adjacent rows, by one thread.
  DEVICE void load_x(const Job& job, const TensorMap& map, int first_row) {
    if (warp != WARPS + TEAM / 32) return;
    produce_x(job, [&](XStage& stage, int first_cell) {
      if (is_elected()) {
        x.full().arrive_expecting(sizeof stage);
        tma_load(stage, map, first_row, 128 * first_cell, x.full(), evict_normal_policy());
      }
      __syncwarp();
    });
  }

  DEVICE void consume(const Job& job) {
    const int sharer = SHARERS > 1 ? warp / WARPS_N : 0, first_operand = (warp - sharer * WARPS_N) * WARP_STRIPS;
    const int turn = TURNS > 1 ? sharer / WARPS_K : 0, first_cell = sharer % WARPS_K * WARP_CELLS;
    if (TURNS > 1) weights.stage = x.stage = turn;
    float row_scales[WARP_STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * WARP_STRIPS; i++) {
      const Source source(first_operand + i / 2);
      const int row = job.weight_row(args.outputs, source.strip, source.lane / 4 * 2 + i % 2);
      row_scales[i / 2][i % 2] = load_early(args.weight_scales + row);
    }
    pdl_wait_then_trigger();  // A late trigger spreads the next grid evenly over the SMs.
    Accumulators sums = {};
    Fragments a[2] = {};
    int held = -1;  // A stage of x that wgmma may still be reading.
#pragma unroll 1
    for (int block = job.first_block + turn; block < job.end_block; block += TURNS, weights.advance(TURNS)) {
      weights.wait_filled();
      constexpr bool SKIPS = HAS_SHORT_JOBS && !WGMMA;
      if (SKIPS && first_operand >= job.num_strips) skip_block(cells_in(block));
      else if (SKIPS && TOKENS > 8 && job.num_tokens <= TOKENS / 2)
        multiply_block<TOKENS / 2>(sums, a, held, first_operand, first_cell, cells_in(block));
      else multiply_block<TOKENS>(sums, a, held, first_operand, first_cell, cells_in(block));
      arrive_as_warp(weights.empty());
    }
    if constexpr (OVERLAPS_CELLS) wgmma_wait<0>(), hold(sums), hold(a), release(held);
    if constexpr (SHARERS > 1) {
      reduce_over_warps(sums);
      if (sharer > 0) return;
    }
    write(job, sums, row_scales, first_operand);
  }

  DEVICE void skip_block(int num_cells) {
    for (int cell = 0; cell < num_cells; cell += X_CELLS, x.advance()) x.wait_filled(), arrive_as_warp(x.empty());
  }

  template <int COLUMNS>
  DEVICE void multiply_block(Accumulators& sums, Fragments (&a)[2], int& held, int first_operand, int first_cell,
                             int num_cells) {
    constexpr int STAGE_CELLS = smaller(X_CELLS, WARP_CELLS);  // This warp's, of a stage of x.
    const auto exists = [&](int cell) { return STRIP_CELLS % CELLS == 0 || cell < num_cells; };
    Dequantizer<WARP_CELLS> dequantizers[WARP_STRIPS];
    Cell cells[WARP_CELLS][WARP_STRIPS];
    const auto read_cells = [&](int index) {
#pragma unroll
      for (int i = 0; i < WARP_STRIPS; i++) {
        const Source source(first_operand + i);
        const u8* block = weight_stages[weights.stage][source.strip];
        if (index == 0) dequantizers[i].read(block, first_cell, source.lane / 4);
        cells[index][i].read(block, first_cell + index, source.lane);
      }
    };
    read_cells(0);
#pragma unroll
    for (int index = 0; index < WARP_CELLS; index++) {
      const bool has_stage = exists(index / X_CELLS * X_CELLS);
      if (index + 1 < WARP_CELLS) read_cells(index + 1);
      if (index % X_CELLS == 0 && has_stage) {
        x.wait_filled();
        if (WGMMA && !X_BY_TMA) fence_async_proxy();
      }
      if (exists(first_cell + index)) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
          for (int i = 0; i < WARP_STRIPS; i++)
            dequantizers[i].apply(a[half][i], cells[index][i], index, 2 * half, shared.codebook());
          if (WGMMA && !OVERLAPS_CELLS && half == 0) hold(sums);
          multiply_half<COLUMNS>(sums, a[half], &x_stages[x.stage][first_cell], index % X_CELLS, half);
          if constexpr (OVERLAPS_CELLS) {
            wgmma_wait<1>(), hold(a[1 - half]);
            if (half == 0 && index % X_CELLS == 0) release(held);
          }
        }
        if constexpr (WGMMA && !OVERLAPS_CELLS) wgmma_wait<0>(), hold(sums), hold(a);
      }
      if ((index + 1) % STAGE_CELLS == 0 && has_stage) {
        if (OVERLAPS_CELLS) held = x.stage;
        else arrive_as_warp(x.empty());
        x.advance(TURNS);
      }
    }
  }

  // Without a branch, at which the assembler would make every wgmma wait for the last.
  DEVICE void release(int held) const {
    if ((held >= 0) & (threadIdx.x % 32 == 0)) shared.of_x.empty[held].arrive();
  }

  // Two steps of a cell. wgmma runs them while the next two are dequantized.
  template <int COLUMNS>
  static DEVICE void multiply_half(Accumulators& sums, Fragments& a, const uint4 (*x)[TOKENS][8], int cell, int half) {
    if constexpr (WGMMA) {
      hold(a);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * WARP_STRIPS; i++) {
        const int strip = i % WARP_STRIPS, step = i / WARP_STRIPS;
        wgmma<TOKENS>(sums[strip], a[strip][step], x, cell * sizeof *x + 64 * half + 32 * step);
      }
      wgmma_commit();
    } else {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; j++) {
        u32 b[4];
        ldmatrix(b, &x[cell][8 * j + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
#pragma unroll
        for (int i = 0; i < 2 * WARP_STRIPS; i++) {
          const int strip = i % WARP_STRIPS, step = i / WARP_STRIPS;
          mma(reinterpret_cast<float(&)[4]>(sums[strip][4 * j]), a[strip][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }

  // Through the spent stages, so a block that splits k among its warps can take only one job.
  DEVICE void reduce_over_warps(Accumulators& sums) const {
    constexpr int COUNT = WARP_STRIPS * TOKENS / 8, FIRST = 32 * WARPS_N;
    const auto parts = reinterpret_cast<float4(*)[THREADS - FIRST]>(x_stages);
    const auto four = [&](int i) { return &sums[i / (TOKENS / 8)][i % (TOKENS / 8) * 4]; };
    sync_consumers();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (warp >= WARPS_N) parts[i][threadIdx.x - FIRST] = {four(i)[0], four(i)[1], four(i)[2], four(i)[3]};
    sync_consumers();
    if (warp >= WARPS_N) return;
#pragma unroll
    for (int i = 0; i < COUNT * (SHARERS - 1); i++) {
      const float4 part = parts[i % COUNT][i / COUNT * FIRST + threadIdx.x];
      float* own = four(i % COUNT);
      own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
    }
  }

  // A lane has two adjacent outputs of two adjacent tokens in each eight.
  DEVICE void write(const Job& job, const Accumulators& sums, const float (&row_scales)[WARP_STRIPS][2],
                    int first_operand) const {
    const auto total = [&](int i, int eight, int odd) {
      constexpr float GAIN = power_of_two(WEIGHT_SHIFT), ODD_GAIN = GAIN / ODD_ROW_GAIN;
      const float* own = &sums[i][4 * eight + odd];
      return float2{own[0] * (row_scales[i][0] * GAIN), own[2] * (row_scales[i][1] * ODD_GAIN)};
    };
#pragma unroll
    for (int i = 0; i < WARP_STRIPS; i += MIXES_HALVES ? 1 : HALVES) {
      if (first_operand + i >= job.num_strips) break;
      const Source source(first_operand + i);
      const int output = job.first_output + source.strip / HALVES * 16 + source.lane / 4 * 2;
      const bool has_up = MIXES_HALVES && source.strip % 2;
      const int first_token = threadIdx.x % 4 * 2 + has_up, first_row = job.first_out_row + first_token;
      const int num_tokens = output < args.outputs ? job.num_tokens - first_token : 0;
      const u64 stride = 2 * u64(args.out_stride);
      u8* out = static_cast<u8*>(args.out) + first_row * stride + 2 * output;
      const auto finish = [&](int token, float2 sum, float2 up) {
        if constexpr (EPILOGUE == SUMS || EPILOGUE == GATE_UP) {  // Without branches, so that all of them overlap.
          const float2 values = epilogue(sum, up, 0.f);
          Bf16s<2> pair = {{pack_bf16(values.x, values.y)}};
          hold(pair.pairs);
          if (token < num_tokens) store(out + token % 2 * stride, pair);
        } else if (token < num_tokens) {
          write_pair(args, first_row + token, output, sum, up);
        }
      };
#pragma unroll
      for (int eight = 0; eight < TOKENS / 8; eight++, out += 8 * stride) {
        const float2 even = total(i, eight, 0), odd = total(i, eight, 1);
        if constexpr (MIXES_HALVES) {  // The lanes with the gate finish the even token, and the others the odd one.
          const float2 given = has_up ? even : odd;
          const float2 taken = {__shfl_xor_sync(~0u, given.x, 16), __shfl_xor_sync(~0u, given.y, 16)};
          finish(8 * eight, has_up ? taken : even, has_up ? odd : taken);
        } else {
          finish(8 * eight, even, total(i + HALVES - 1, eight, 0));
          finish(8 * eight + 1, odd, total(i + HALVES - 1, eight, 1));
        }
      }
    }
  }

  // Gives each warp its role. `for_each_job(visit)` lists this block's jobs, and `fill_x(job)` produces their x.
  template <class Jobs, class Fill>
  DEVICE void run(Jobs for_each_job, Fill fill_x, int in_flight, u64 policy) {
    if (warp < WARPS) {
      if constexpr (CONSUMER_REGISTERS != 0) take_registers<CONSUMER_REGISTERS>();
      shared.fetch_codebook(), shared.wait_for_codebook();
      return for_each_job([&](const Job& job) { consume(job); });
    }
    if constexpr (CONSUMER_REGISTERS != 0) give_up_registers<56>();
    if (loads_weights()) for_each_job([&](const Job& job) { produce_weights(job, in_flight, policy); });
    else for_each_job(fill_x);
    cp_async_commit(), cp_async_wait<0>();
  }
};
