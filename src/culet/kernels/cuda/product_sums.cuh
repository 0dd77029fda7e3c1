// Multiplies the slices of a product's ring. Weights are the tensor cores' wide operand and are widened in registers,
// so up to eight tokens cost the same, and every layout takes the same path.
#pragma once

constexpr int WARPS_N = WARPS / WARPS_K;             // Warps divide a slice both ways.
constexpr int TILES = ceil_div(ROWS, 16 * WARPS_N);  // Of 16 weight rows, for each warp.
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
// With so few accumulators, two sets keep one mma from waiting on the last.
constexpr int CHAINS = TILES * TOKEN_TILES <= 2 ? 2 : 1;

static_assert(WARPGROUPS ? WARPS_N % 4 == 0 && TOKENS % 32 == 0 && SLICE_INPUTS % (64 * WARPS_K) == 0 && !NORMED
                         : SLICE_BYTES % (64 * WARPS_K) == 0);

// Each warp's part of the result, for the threads that finish it.
using SharedSums = float[WARPS_K][TOKENS][ceil_div(ROWS, 8) * 8 + 4];

struct Sums {
  float values[CHAINS][TILES][4 * TOKEN_TILES] = {};
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  // Through a shuffle, so that the compiler knows it to be the same across the warp.
  const int warp_k = WARPS_K == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / 32 / WARPS_N, 0);
  const int first_row = threadIdx.x / 32 % WARPS_N * TILES * 16 + g;

  // This lane's row in the warp's i-th set of eight.
  DEVICE int row(int i) const { return ROWS == 16 * TILES * WARPS_N ? first_row + 8 * i : min(first_row + 8 * i, ROWS - 1); }

  DEVICE void add(Ring& ring, int slice) { WARPGROUPS ? add_by_warpgroups(ring, slice) : add_by_warps(ring, slice); }

  // A dot product does not care about the order of its terms. So each lane takes 16 adjacent bytes of a weight row and
  // the matching run of x, whichever columns the instruction believes them to be, and nothing needs shuffling.
  DEVICE void add_by_warps(Ring& ring, int slice) {
#pragma unroll
    for (int step = 0; step < SLICE_BYTES / 64 / WARPS_K; step++) {
      const u32 piece = 4 * (step * WARPS_K + warp_k) + q, input = piece * PIECE_WEIGHTS;
      Packed<8> codes[2 * TILES];
      PieceScales scales[2 * TILES];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        codes[i] = load<8>(ring.piece(slice, row(i), piece));
        scales[i].read(ring.trailer(slice, row(i), input), input % BLOCK_WEIGHTS);
      }
      const auto pair = [&](int i, int p) { return 8 * i < ROWS ? scales[i].apply(code_pair(codes[i].pairs, p), 2 * p) : 0; };
#pragma unroll
      for (int run = 0; run < PIECE_WEIGHTS / 8; run++) {
        Packed<8> x[TOKEN_TILES] = {};
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j++)
          if (TOKENS >= 8 || g < TOKENS) x[j] = load<8>(ring.x(slice, 8 * j + g, input + 8 * run));
#pragma unroll
        for (int n = 0; n < 2 * TILES; n++) {
          const int half = n / TILES, tile = n % TILES, p = 4 * run + 2 * half;
          const u32 a[4] = {pair(2 * tile, p), pair(2 * tile + 1, p), pair(2 * tile, p + 1), pair(2 * tile + 1, p + 1)};
#pragma unroll
          for (int j = 0; j < TOKEN_TILES; j++) {
            float(&c)[4] = reinterpret_cast<float(&)[4]>(values[half % CHAINS][tile][4 * j]);
            mma(c, a, x[j].pairs[2 * half], x[j].pairs[2 * half + 1]);
          }
        }
      }
    }
  }

  // Hopper's tensor cores read x from shared memory themselves, once for four warps, which is what many tokens need.
  // They take it in its own order, so here a lane picks its pair out of every eight weights.
  DEVICE void add_by_warpgroups(Ring& ring, int slice) {
    constexpr int WIDTH = TOKENS % 64 ? 32 : 64;  // Tokens in one instruction.
#pragma unroll
    for (int step = 0; step < SLICE_INPUTS / 64 / WARPS_K; step++) {
      const u32 first = 64 * (step * WARPS_K + warp_k);
      u32 a[TILES][4][4];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const u8* codes = reinterpret_cast<u8*>(ring.piece(slice, row(i), first / PIECE_WEIGHTS));
        PieceScales scales;
#pragma unroll
        for (int input = 0; input < 64; input += 8) {
          if (input % smaller(PieceScales::SPAN, 64) == 0)
            scales.read(ring.trailer(slice, row(i), first), (first + input) % BLOCK_WEIGHTS);
          a[i / 2][input / 16][input / 8 % 2 * 2 + i % 2] =
              scales.apply(load_pair(codes + input * CODE_BITS / 8, q), input % PieceScales::SPAN);
        }
      }
      const bf16* x = ring.x(slice, 0, first);
      hold(values[0]), hold(a);
      begin_warpgroup_products();
#pragma unroll
      for (int n = 0; n < 4 * TILES; n++)
#pragma unroll
        for (int token = 0; token < TOKENS / WIDTH * WIDTH; token += WIDTH)
          warpgroup_mma<WIDTH>(&values[0][n % TILES][token / 2], a[n % TILES][n / TILES], x, 128 * token + n / TILES * 32);
      finish_warpgroup_products();
      hold(values[0]), hold(a);
    }
  }

  DEVICE void share(SharedSums& shared) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < 4 * TOKEN_TILES; i++) {
        const int token = i / 4 * 8 + 2 * q + i % 2, row = first_row + 16 * tile + i % 4 / 2 * 8;
        const float sum = values[0][tile][i] + (CHAINS == 2 ? values[CHAINS - 1][tile][i] : 0.f);
        if ((TOKENS >= 8 || token < TOKENS) && row < ROWS) shared[warp_k][token][row] = sum;
      }
  }
};
