// A product block's part of the matrices, and the ring in shared memory through which it streams them.
#pragma once

// What becomes of the sums. Under GATE_UP the weight is `outputs` rows of gate and then as many of up.
enum Finish { SUMS, GATE_UP, GATE_FACTOR, LOGITS };

constexpr int COLUMNS = FINISH == GATE_UP ? ROWS / 2 : ROWS;     // Of the output, for each block.
constexpr int SLICE_INPUTS = SLICE_BYTES * 8 / CODE_BITS;        // SLICE_BYTES counts codes, not their trailers.
constexpr int SLICES = ceil_div(INPUTS, SLICE_INPUTS * SPLITS);  // For each block.
constexpr bool RAGGED = SLICES * SPLITS * SLICE_INPUTS != INPUTS;
constexpr int TRAILER_PIECES = SLICE_INPUTS / BLOCK_WEIGHTS * TRAILER_BYTES / 16;  // Of a row, in a slice.
constexpr int X_STRIDE = (NORMED ? SLICES : 1) * SLICE_INPUTS + (WARPGROUPS ? 0 : CODE == BF16 ? 32 : 8);

static_assert(SLICE_BYTES % 128 == 0 && (!TRAILER_BYTES || SLICE_INPUTS % BLOCK_WEIGHTS == 0));
static_assert(INPUTS % 16 == 0 && COLUMNS % 2 == 0 && STAGES <= SLICES && (STAGES >= 2 || SLICES == 1));
static_assert(SPLITS == 1 || (FINISH == SUMS && !NORMED));

// Every stride here is padded, or its pieces permuted, so that the lanes that read together use different banks.
struct Ring {
  bf16 xs[NORMED ? 1 : STAGES][TOKENS * X_STRIDE];  // With NORMED, all of x at once.
  uint4 codes[STAGES][ROWS][SLICE_BYTES / 16 + WARPGROUPS];
  uint4 trailers[TRAILER_PIECES ? STAGES * ROWS : 1][TRAILER_PIECES | 1];

  DEVICE uint4* piece(int slice, int row, int index) {
    return &codes[slice % STAGES][row][WARPGROUPS ? index : index ^ row % 2 * 4];
  }

  DEVICE uint4* trailers_of(int slice, int row) { return trailers[TRAILER_PIECES ? slice % STAGES * ROWS + row : 0]; }

  // That of the block in which a slice's weight `input` lies.
  DEVICE const u8* trailer(int slice, int row, u32 input) {
    return reinterpret_cast<u8*>(trailers_of(slice, row)) + input / BLOCK_WEIGHTS * TRAILER_BYTES;
  }

  DEVICE bf16* x(int slice, int token, u32 input) {
    bf16* stage = NORMED ? xs[0] + slice * SLICE_INPUTS : xs[slice % STAGES];
    if (WARPGROUPS) return stage + (input / 64 * TOKENS + token) * 64 + (input % 64 ^ token % 8 * 8);
    // Beside 4-bit weights a lane reads 64 bytes of x, so every other pair of lanes takes them in another order.
    return stage + token * X_STRIDE + (CODE_BITS == 4 ? input ^ (input >> 2 & 16) : input);
  }
};

// Rows and tokens past the end repeat the last, and their sums are dropped.
struct Block {
  const Args& args;
  Ring& ring;
  const int token_blocks = ceil_div(args.tokens, TOKENS);
  const int first_token = blockIdx.x % token_blocks * TOKENS;
  const int split = blockIdx.x / token_blocks % SPLITS;
  const int first_output = blockIdx.x / token_blocks / SPLITS * COLUMNS;
  const int first_slice = split * SLICES;

  DEVICE u64 token_row(int token) const { return min(first_token + token, args.tokens - 1); }

  DEVICE int weight_row(int row) const {
    return min(first_output + row % COLUMNS, args.outputs - 1) + row / COLUMNS * args.outputs;
  }

  DEVICE const u8* weight_at(int row, int byte) const {
    return static_cast<const u8*>(args.weight) + u64(weight_row(row)) * ROW_BYTES + byte;
  }

  DEVICE void fetch_weights(int slice, u64 policy) const {
    const int start = (first_slice + slice) * stored_byte(SLICE_BYTES);
    const auto fetch = [&](uint4* target, int row, int byte) {
      copy_async(target, weight_at(row, start + byte), !RAGGED || start + byte < ROW_BYTES, policy);
    };
    for_each_piece<ROWS, SLICE_BYTES / 16>(
        [&](int row, int piece) { fetch(ring.piece(slice, row, piece), row, stored_byte(16 * piece)); });
    if (TRAILER_PIECES)
      for_each_piece<ROWS, TRAILER_PIECES + !TRAILER_PIECES>([&](int row, int piece) {
        const int blocks_before = 16 * piece / (TRAILER_BYTES + !TRAILER_BYTES);
        fetch(ring.trailers_of(slice, row) + piece, row, (blocks_before + 1) * CODE_BYTES + 16 * piece);
      });
  }

  // The slices that the ring has no room for yet can wait in L2.
  DEVICE void prefetch_weights() const {
    const int byte = stored_byte((first_slice + STAGES) * SLICE_BYTES);
    const int bytes = min(stored_byte(smaller(AHEAD, SLICES - STAGES) * SLICE_BYTES), ROW_BYTES - byte);
    if (bytes <= 0 || first_token > 0) return;
    for (int row = threadIdx.x % 32 * WARPS + threadIdx.x / 32; row < ROWS; row += THREADS)
      prefetch_l2(weight_at(row, byte), bytes);
  }

  DEVICE void fetch_x(int slice) const {
    for_each_piece<TOKENS, SLICE_INPUTS / 8>([&](int token, int piece) {
      const int input = (first_slice + slice) * SLICE_INPUTS + 8 * piece;
      copy_async(ring.x(slice, token, 8 * piece), args.x + token_row(token) * INPUTS + input, !RAGGED || input < INPUTS);
    });
  }

  // Every block repeats the norm: for a few tokens that is quicker than one more kernel.
  DEVICE void compute_x(const NormWeights& weights) const {
    constexpr int COUNT = NORMED ? TOKENS : 1;
    float x[COUNT][VECTORS][8];
    add_norm(x, args, weights, first_token, first_output == 0);
#pragma unroll
    for (int token = 0; token < COUNT; token++) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++)
        if (vector_column(v) < INPUTS) store(ring.x(0, token, vector_column(v)), pack(x[token][v]));
      for (int input = INPUTS + vector_column(0); input < SLICES * SLICE_INPUTS; input += 8 * THREADS)
        store(ring.x(0, token, input), Packed<8>{});
    }
  }
};
