// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for a few tokens, at the speed of the weights.
//
// Weights are the tensor cores' wide operand, so up to eight tokens cost the same. A block owns ROWS rows of the weight
// and streams them, a slice of columns at a time, through a ring in shared memory. It fills the ring before it waits
// for the previous kernel, which keeps DRAM busy across the gap between the two.
//
// A dot product does not care about the order of its terms. So each lane takes 16 adjacent bytes of a weight row and
// the matching run of x, whichever columns the mma instruction believes them to be, and no layout needs shuffling.
#include <formats.cuh>
#include <residual.cuh>

struct Args {
  const void* weight;
  const float* weight_scales;
  const bf16* x;
  const bf16* factor;
  void* out;
  // With NORMED, x is computed here from the residual stream.
  const bf16* hidden;
  const bf16* branch;
  const bf16* branch_norm;
  const bf16* norm;
  bf16* new_hidden;
  float stream_scale;
  float eps;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
};

// What becomes of the sums. Under GATE_UP the weight is `outputs` rows of gate and then as many of up.
enum Finish { SUMS, GATE_UP, GATE_FACTOR, LOGITS };

constexpr int WARPS_N = WARPS / WARPS_K;       // Warps divide a slice both ways.
constexpr int TILES = ROWS / 16 / WARPS_N;     // Of 16 weight rows, for each warp.
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
constexpr int COLUMNS = FINISH == GATE_UP ? ROWS / 2 : ROWS;  // Of the output, for each block.
constexpr int SLICE_INPUTS = SLICE_BYTES * 8 / CODE_BITS;     // SLICE_BYTES counts codes, not their trailers.
constexpr int SLICES = ceil_div(INPUTS, SLICE_INPUTS * SPLITS);  // For each block.
constexpr bool RAGGED = SLICES * SPLITS * SLICE_INPUTS != INPUTS;
constexpr int TRAILER_PIECES = SLICE_INPUTS / BLOCK_WEIGHTS * TRAILER_BYTES / 16;  // Of a row, in a slice.
// With so few accumulators, two sets keep one mma from waiting on the last.
constexpr int CHAINS = TILES * TOKEN_TILES <= 2 ? 2 : 1;
// The padding spreads the eight lanes that read together over all the banks.
constexpr int X_STRIDE = (NORMED ? SLICES : 1) * SLICE_INPUTS + (CODE == BF16 ? 32 : 8);

static_assert(TILES * 16 * WARPS_N == ROWS && SLICE_BYTES % 128 == 0 && SLICE_BYTES % (64 * WARPS_K) == 0);
static_assert(INPUTS % 16 == 0 && STAGES <= SLICES && (STAGES >= 2 || SLICES == 1));
static_assert(!TRAILER_BYTES || SLICE_INPUTS % BLOCK_WEIGHTS == 0);
static_assert(SPLITS == 1 || (FINISH == SUMS && !NORMED));

struct Shared {
  union {
    struct {
      uint4 weight[STAGES][ROWS][SLICE_BYTES / 16];
      uint4 trailers[TRAILER_PIECES ? STAGES * ROWS : 1][TRAILER_PIECES | 1];  // Odd, to spread rows over the banks.
      bf16 x[NORMED ? 1 : STAGES][TOKENS][X_STRIDE];
    } ring;
    float sums[WARPS_K][TOKENS][ROWS + 4];
  };
  bf16 factor[FINISH == GATE_FACTOR ? TOKENS : 1][ROWS];
  float scales[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Sums = float[CHAINS][TILES][TOKEN_TILES][4];

struct Block {
  const Args& args;
  Shared& shared;
  int first_token, first_output, first_slice;

  // Rows past the end repeat the last; their sums are dropped.
  DEVICE int weight_row(int row) const {
    return min(first_output + row % COLUMNS, args.outputs - 1) + row / COLUMNS * args.outputs;
  }

  DEVICE const u8* weight_at(int row, int byte) const {
    return static_cast<const u8*>(args.weight) + u64(weight_row(row)) * ROW_BYTES + byte;
  }

  DEVICE u64 token_row(int token) const { return min(first_token + token, args.tokens - 1); }

  // Odd rows swap the halves of each 128 bytes, so that two rows read together use different banks.
  DEVICE uint4& staged_weight(int slice, int row, int piece) const {
    return shared.ring.weight[slice % STAGES][row][piece ^ row % 2 * 4];
  }

  DEVICE uint4* staged_trailers(int slice, int row) const {
    return shared.ring.trailers[TRAILER_PIECES ? slice % STAGES * ROWS + row : 0];
  }

  // Beside 4-bit weights a lane reads 64 bytes of x, so every other pair of lanes takes them in another order.
  DEVICE bf16* staged_x(int stage, int token, int input) const {
    return &shared.ring.x[stage][token][CODE_BITS == 4 ? input ^ (input >> 2 & 16) : input];
  }

  DEVICE void fetch_weights(int slice, u64 policy) const {
    const int start = (first_slice + slice) * stored_byte(SLICE_BYTES);
    const auto fetch = [&](uint4* target, int row, int byte) {
      copy_async(target, weight_at(row, start + byte), !RAGGED || start + byte < ROW_BYTES, policy);
    };
    for_each_piece<ROWS, SLICE_BYTES / 16>(
        [&](int row, int piece) { fetch(&staged_weight(slice, row, piece), row, stored_byte(16 * piece)); });
    if (TRAILER_PIECES)
      for_each_piece<ROWS, TRAILER_PIECES + !TRAILER_PIECES>([&](int row, int piece) {
        const int blocks_before = 16 * piece / (TRAILER_BYTES + !TRAILER_BYTES);
        fetch(staged_trailers(slice, row) + piece, row, (blocks_before + 1) * CODE_BYTES + 16 * piece);
      });
  }

  // The slices that the ring has no room for yet can wait in L2.
  DEVICE void prefetch_weights() const {
    const int byte = stored_byte((first_slice + STAGES) * SLICE_BYTES);
    const int bytes = min(stored_byte(smaller(AHEAD, SLICES - STAGES) * SLICE_BYTES), ROW_BYTES - byte);
    if (bytes > 0) for_each_piece<ROWS, 1>([&](int row, int) { prefetch_l2(weight_at(row, byte), bytes); });
  }

  DEVICE void fetch_x(int slice) const {
    for_each_piece<TOKENS, SLICE_INPUTS / 8>([&](int token, int piece) {
      const int input = (first_slice + slice) * SLICE_INPUTS + 8 * piece;
      const bf16* source = args.x + token_row(token) * INPUTS + input;
      copy_async(staged_x(slice % STAGES, token, 8 * piece), source, !RAGGED || input < INPUTS);
    });
  }

  DEVICE void fetch_factor() const {
    for_each_piece<TOKENS, ROWS / 8>([&](int token, int piece) {
      const int output = first_output + 8 * piece;
      const bf16* source = args.factor + token_row(token) * args.factor_stride + output;
      copy_async(&shared.factor[token][8 * piece], source, output < args.outputs);
    });
  }

  // Every block repeats the norm: for a few tokens that is quicker than one more kernel.
  DEVICE void compute_x(const NormWeights& weights) const {
    constexpr int COUNT = NORMED ? TOKENS : 1, PADDED_INPUTS = SLICES * SLICE_INPUTS;
    float x[COUNT][VECTORS][8];
    add_norm(x, args, weights, 0, blockIdx.y == 0);
#pragma unroll
    for (int token = 0; token < COUNT; token++) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
        if (vector_column(v) < INPUTS) store(staged_x(0, token, vector_column(v)), pack(x[token][v]));
      for (int input = INPUTS + vector_column(0); input < PADDED_INPUTS; input += 8 * THREADS)
        store(staged_x(0, token, input), Packed<8>{});
    }
  }

  DEVICE void multiply(Sums& sums, int slice) const {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
#pragma unroll
    for (int step = 0; step < SLICE_BYTES / 64 / WARPS_K; step++) {
      const u32 piece = 4 * (step * WARPS_K + warp % WARPS_K) + q, input = piece * PIECE_WEIGHTS;
      Piece weights[TILES][2];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const int row = warp / WARPS_K * TILES * 16 + 8 * i + g;
        const u8* trailer = reinterpret_cast<u8*>(staged_trailers(slice, row)) + input / BLOCK_WEIGHTS * TRAILER_BYTES;
        weights[i / 2][i % 2].read(&staged_weight(slice, row, piece), trailer, input % BLOCK_WEIGHTS);
      }
#pragma unroll
      for (int run = 0; run < PIECE_WEIGHTS / 8; run++) {
        Packed<8> x[TOKEN_TILES] = {};
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j++) {
          if (TOKENS < 8 && g >= TOKENS) continue;
          x[j] = load<8>(staged_x(NORMED ? 0 : slice % STAGES, 8 * j + g, input + 8 * run) + NORMED * slice * SLICE_INPUTS);
        }
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
          const Piece &top = weights[i % TILES][0], &bottom = weights[i % TILES][1];
          const int half = i / TILES, p = 4 * run + 2 * half;
          const u32 a[4] = {top.pair(p), bottom.pair(p), top.pair(p + 1), bottom.pair(p + 1)};
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; j++)
            mma(sums[half % CHAINS][i % TILES][j], a, x[j].pairs[2 * half], x[j].pairs[2 * half + 1]);
        }
      }
    }
  }

  DEVICE void share(const Sums& sums) const {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < 4 * TOKEN_TILES; i++) {
        const int token = 8 * (i / 4) + 2 * q + i % 2, row = 16 * (warp / WARPS_K * TILES + tile) + g + i % 4 / 2 * 8;
        const float sum = sums[0][tile][i / 4][i % 4] + (CHAINS == 2 ? sums[CHAINS - 1][tile][i / 4][i % 4] : 0.f);
        if (token < TOKENS) shared.sums[warp % WARPS_K][token][row] = sum;
      }
  }

  DEVICE float total(int token, int row) const {
    float sum = 0.f;
#pragma unroll
    for (int part = 0; part < WARPS_K; part++) sum += shared.sums[part][token][row];
    return ROW_SCALED ? sum * shared.scales[row] : sum;
  }

  DEVICE void finish() const {
    for_each_piece<TOKENS, COLUMNS>([&](int token, int column) {
      if (first_token + token >= args.tokens || first_output + column >= args.outputs) return;
      const u64 at = u64(blockIdx.z * args.tokens + first_token + token) * args.out_stride + first_output + column;
      float value = total(token, column);
      if (FINISH == GATE_UP) value = activate<GELU>(value) * total(token, (column + COLUMNS) % ROWS);
      if (FINISH == GATE_FACTOR) value = activate<GELU>(value) * to_float(shared.factor[token][column]);
      if (FINISH == LOGITS && args.logit_cap) value = args.logit_cap * tanhf(__fdividef(value, args.logit_cap));
      if (FINISH == LOGITS) static_cast<float*>(args.out)[at] = value;
      else static_cast<bf16*>(args.out)[at] = to_bf16(value);
    });
  }
};

// The grid is (blocks of tokens, blocks of rows, SPLITS). Each split writes its own partial sums.
KERNEL(product) {
  launch_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Block block = {args, shared, int(blockIdx.x) * TOKENS, int(blockIdx.y) * COLUMNS, int(blockIdx.z) * SLICES};
  const u64 policy = evict_first_policy();

  NormWeights norm_weights;
  if (NORMED) norm_weights.fetch(args.branch_norm, args.norm);
  static_assert(ROWS <= THREADS);
  const bool holds_scale = ROW_SCALED && threadIdx.x < ROWS;
  const float scale = holds_scale ? load_early(args.weight_scales + block.weight_row(threadIdx.x)) : 1.f;
  for (int slice = 0; slice < STAGES; slice++) block.fetch_weights(slice, policy);
  if (AHEAD) block.prefetch_weights();

  wait_for_inputs();
  if (FINISH == GATE_FACTOR) block.fetch_factor();
  if (NORMED) block.compute_x(norm_weights);
  else for (int slice = 0; slice < STAGES; slice++) block.fetch_x(slice);
  commit_copies();
  wait_copies<0>();
  __syncthreads();

  Sums sums = {};
#pragma unroll 1
  for (int slice = 0; slice < SLICES; slice++) {
    if (STAGES < SLICES && slice > 0) {
      wait_copies<(STAGES > 2 ? STAGES - 2 : 0)>();
      __syncthreads();  // This slice is in, and the last one's place is free.
      if (const int next = slice - 1 + STAGES; next < SLICES) {
        block.fetch_weights(next, policy);
        if (!NORMED) block.fetch_x(next);
      }
      commit_copies();
    }
    block.multiply(sums, slice);
  }

  __syncthreads();
  block.share(sums);
  if (holds_scale) shared.scales[threadIdx.x] = scale * ROW_GAIN;
  __syncthreads();
  block.finish();
}
