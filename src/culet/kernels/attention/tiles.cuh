// Attention's shared memory tiles, and one warp's QK^T and PV. FP8 keys and values stay FP8 in shared memory, and are
// dequantized in registers to fp16, which is cheaper than bf16.
#pragma once
#include <attention/cache.cuh>

// Q and P must match the dequantized K and V: fp16 with an FP8 cache, otherwise bf16.
template <int N>
DEVICE Bf16s<N> pack_operand(const float (&values)[N]) {
  Bf16s<N> packed;
#pragma unroll
  for (int i = 0; i < N; i += 2) packed.pairs[i / 2] = (FP8_CACHE ? pack_f16 : pack_bf16)(values[i], values[i + 1]);
  return packed;
}

// COUNT rows of one head as 16-byte vectors ("pieces"), XOR-swizzled against bank conflicts.
template <class T, int COUNT>
struct Heads {
  static constexpr int RUN = 16 / sizeof(T), PIECES = HEAD_DIM / RUN;
  uint4 pieces[COUNT][PIECES];

  DEVICE uint4* piece(int row, int index) {
    // ldmatrix reads one piece from each of eight rows. With FP8 keys, Q is read as two pieces from each of four.
    const int swizzle = FP8_CACHE && sizeof(T) == 2 ? 2 * (row & 3) : PIECES == 4 ? row >> 1 & 3 : row & 7;
    // Spelled so that unrolled loops add constants to a few addresses, and do not keep one for each piece in registers.
    return &pieces[row][(index & 7) ^ swizzle] + (index & ~7);
  }

  DEVICE T* at(int row, int column) { return reinterpret_cast<T*>(piece(row, column / RUN)) + column % RUN; }
};

// S += QK^T for 16 queries by TILES * 8 keys. Two accumulators alternate, so consecutive mma's are independent.
template <int TILES, class Queries, class Keys>
DEVICE void mma_qk(float (&even)[TILES][4], float (&odd)[TILES][4], Queries& queries, int first_query,
                          Keys& keys, int first_key) {
  const int lane = threadIdx.x % 32;
  constexpr int STEPS = 4 * Keys::RUN / 16;  // k16 steps per ldmatrix of keys.
#pragma unroll
  for (int piece = 0; piece < Keys::PIECES; piece += 4) {
    u32 q[STEPS][4], k[4];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if constexpr (FP8_CACHE) {
        // ldmatrix gives a lane four adjacent bytes of a key, where mma expects two pairs eight columns apart. A dot
        // product allows any column order, so the lane reads the same four columns of Q.
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto four = load<4>(queries.at(first_query + lane / 4 + 8 * half, 16 * (piece + step) + lane % 4 * 4));
          q[step][half] = four.pairs[0], q[step][2 + half] = four.pairs[1];
        }
      } else {
        ldmatrix(q[step], queries.piece(first_query + lane % 16, piece + 2 * step + lane / 16));
      }
    }
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      ldmatrix(k, keys.piece(first_key + 8 * j + lane % 8, piece + lane / 8));
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        float(&sums)[4] = step % 2 ? odd[j] : even[j];
        if constexpr (FP8_CACHE) {
          const u32 nan = piece + step == 0 ? nan_bits(k[step]) : 0;
          mma_f16(sums, q[step], fp8_to_f16<0>(k[step]) | nan, fp8_to_f16<1>(k[step]));
        } else {
          mma(sums, q[step], k[2 * step], k[2 * step + 1]);
        }
      }
    }
  }
}

// O += PV for 16 keys by TILES * 8 columns. With FP8, a pair of tiles holds the even and the odd columns of 16, so a
// lane ends up with four adjacent columns.
template <int TILES, class Values>
DEVICE void mma_pv(float (&out)[TILES][4], const u32 (&probs)[4], Values& values, int first_key,
                            int first_tile) {
  const int lane = threadIdx.x % 32;
  u32 v[4];
#pragma unroll
  for (int j = 0; j < TILES; j += 2) {
    if constexpr (FP8_CACHE) {
      const int piece = first_tile / 2 + j / 2 + (j + 2 < TILES ? lane / 16 : 0);
      if (j % 4 == 0) ldmatrix_trans(v, values.piece(first_key + lane % 16, piece));
      // ldmatrix transposes byte pairs, so a register has two columns of one key, then the same two of the next.
      const u32 early = __byte_perm(v[j % 4], 0, 0x3120), late = __byte_perm(v[j % 4 + 1], 0, 0x3120);
      const u32 early_nan = j == 0 ? nan_bits(early) : 0, late_nan = j == 0 ? nan_bits(late) : 0;
      mma_f16(out[j], probs, fp8_to_f16<0>(early) | early_nan, fp8_to_f16<0>(late) | late_nan);
      mma_f16(out[j + 1], probs, fp8_to_f16<1>(early), fp8_to_f16<1>(late));
    } else {
      ldmatrix_trans(v, values.piece(first_key + lane % 16, first_tile + j + lane / 16));
      mma(out[j], probs, v[0], v[1]);
      mma(out[j + 1], probs, v[2], v[3]);
    }
  }
}

// Scales a lane's columns of O, and calls `emit(column, values)`. `half` selects one of the lane's two queries.
template <int TILES, class Emit>
DEVICE void for_each_output(const float (&out)[TILES][4], int half, float factor, int first_tile, Emit emit) {
  constexpr int SPAN = FP8_CACHE ? 2 : 1;  // Tiles whose columns interleave.
#pragma unroll
  for (int j = 0; j < TILES; j += SPAN) {
    float values[2 * SPAN];
#pragma unroll
    for (int i = 0; i < 2 * SPAN; i++) values[i] = out[j + i % SPAN][2 * half + i / SPAN] * factor;
    emit(8 * (first_tile + j) + int(threadIdx.x % 4) * 2 * SPAN, pack(values));
  }
}

template <int TILES>
DEVICE void store_output(bf16* row, const float (&out)[TILES][4], int half, float factor, int first_tile) {
  for_each_output(out, half, factor, first_tile, [&](int column, const auto& values) { store(row + column, values); });
}
