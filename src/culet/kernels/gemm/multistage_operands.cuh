// How each MMA type gets its operands from a stage. A `Strip` is a lane's weights of 16 rows, and an `Octet` its inputs
// of eight tokens. A stage is multiplied in PARTS, each decoded once and then taken in STEPS instructions for an octet.
// An MMA sums over k in any order, so x is laid out to meet the weights as they lie.
#pragma once
#include <gemm/dequantizer.cuh>
#include <gemm/mma_types.cuh>

#ifdef HAS_BLOCK_SCALING
constexpr bool IS_SM_120 = true;  // Or of its family, whose assembler schedules the INT8 loop differently.
#else
constexpr bool IS_SM_120 = false;
#endif

constexpr bool HAS_GROUP_SUMS = MMA == MMA_INT8 && MINIMUM_TYPE;

template <bool WITH_SCALES>
struct Stage {
  uint4 pieces[TOKENS][X_PIECES], scales[(1 + HAS_GROUP_SUMS) * TOKENS];  // Any sums follow the scales.
};

template <>
struct Stage<false> {
  uint4 pieces[TOKENS][X_PIECES];
  static constexpr uint4* scales = nullptr;
};

using XStage = Stage<HAS_GROUP_SCALES>;
static_assert(sizeof(XStage) % 128 == 0, "cp.async is fastest where it is aligned to 128 bytes");

// Where the weights have k in its own order, ldmatrix reads x. Otherwise a lane reads one whole piece.
constexpr bool K_IN_ORDER = MMA == (PACKED ? MMA_BF16 : MMA_FP8);

// Where a piece of a row lies, so that reads have no bank conflicts.
DEVICE u32 swizzled(u32 piece, u32 row) {
  return piece ^ (MMA == MMA_BF16 ? row % 8 : K_IN_ORDER ? row / 2 % 4 : 0);
}

template <int TYPE>
struct Octet {
  u32 b[4];
  u32 fp4_scales[2];      // Of each cell, for token g.
  u32 int8_scales[2][2];  // Floats, for tokens 2q and 2q + 1, whose sums this lane holds.
  const u32* group_sum;   // Of token g's group q.

  DEVICE Octet(u32 b0, u32 b1) : b{b0, b1, b0, b1} {}  // For just one step, whichever it is.

  DEVICE Octet(const XStage& x, int first, int part) {
    const u32 lane = threadIdx.x % 32, g = lane / 4, q = lane % 4;
    read<4>(b, x.pieces[first + g] + swizzled(TYPE == MMA_BF16 ? 2 * q + part : q, g));
    if (TYPE == MMA_FP4) read<2>(fp4_scales, x.scales + first + g);
#pragma unroll
    for (int i = 0; TYPE == MMA_INT8 && i < 2; i++) read<2>(int8_scales[i], x.scales + first + 2 * q + i);
    if (HAS_GROUP_SUMS) group_sum = reinterpret_cast<const u32*>(x.scales + TOKENS + first) + lane;
  }

  template <int COUNT>
  static DEVICE void read(u32* words, const uint4* from) {
    load_words<COUNT>(words, reinterpret_cast<const u8*>(from));
  }
};

// Row-major FP8 lands as one row's four words and then the other's, and is put in the order of a packed cell.
DEVICE Cell read_cell(const u8* codes) {
  Cell stored, cell;
  stored.read(codes - HEADER_BYTES, 0);
#pragma unroll
  for (int i = 0; !PACKED && i < CODE_BITS; i++)
    cell.words[i] = __byte_perm(stored.words[(i % 2 * 4 + i / 2) % CODE_BITS], 0, 0x3120);
  return PACKED ? stored : cell;
}

template <int TYPE>
struct Strip;

// Any weights, dequantized in registers.
template <>
struct Strip<MMA_BF16> {
  static constexpr int PARTS = 2, STEPS = 2;
  Cell cell;
  Dequantizer<1> dequantizer;
  u32 a[2][4];

  // What a row's sums must be multiplied by.
  static DEVICE float gain(int row) {
    constexpr float GAIN = power_of_two(WEIGHT_SHIFT);
    return row ? GAIN / ODD_ROW_GAIN : GAIN;
  }

  // The codes are those of the header's block from its cell `index` on.
  DEVICE void read(const u8* header, const u8* codes, int index) {
    cell = read_cell(codes), dequantizer.read(header, index);
  }

  DEVICE void decode(int part, const u32* codebook) { dequantizer.apply(a, cell, 0, 2 * part, codebook); }

  DEVICE void multiply(float (&sums)[4], const Octet<MMA_BF16>& x, int step) const {
    mma(sums, a[step], x.b[2 * step], x.b[2 * step + 1]);
  }
};

// FP8 with a scale for each row, which is an operand as it is.
template <>
struct Strip<MMA_FP8> {
  static constexpr int PARTS = 1, STEPS = 2;
  u32 a[2][4];

  static DEVICE float gain(int) { return 1.f; }

  DEVICE void read(const u8*, const u8* codes, int) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < 2; step++) {
      if (PACKED) load_words<4>(a[step], codes + 512 * step + 16 * lane);
      else ldmatrix(a[step], codes + lane % 16 * 64 + 16 * swizzled(2 * step + lane / 16, lane));
    }
  }

  DEVICE void decode(int, const u32*) {}

  DEVICE void multiply(float (&sums)[4], const Octet<MMA_FP8>& x, int step) const {
    mma_fp8(sums, a[step], x.b[2 * step], x.b[2 * step + 1]);
  }
};

// Integer codes, which stay exact: each group's integer sum is scaled afterwards, as in llama.cpp. That costs two FMAs
// for a sum, which bound this loop more than the MMAs do. Minimums would cost a third. Instead, in even stages, a short
// bfloat16 MMA adds four groups' offsets times the sums of their inputs. An offset is the weight of the middle code.
template <>
struct Strip<MMA_INT8> {
  static constexpr int PARTS = 1, STEPS = 2, GROUPS = ceil_div(64, GROUP);
  static constexpr bool IS_PAIRED = GROUP == 16;  // Two groups then share a step, and its scale of x.
  // A code moves to the top of its byte, where flipping one bit subtracts the format's zero.
  static constexpr int SPARE_BITS = CODE_BITS < 8 && CODE != IQ4 ? 8 - CODE_BITS : 0;
  // Integer sums start at the bits of this float, so that they read as floats that are this much too large.
  static constexpr float BIAS = 0x1.8p23f;
  Cell cell;
  u32 a[4][2], offsets[2];  // Each row's offset of group q, twice.
  float scales[GROUPS][2], unbiases[STEPS][2];
  bool adds_offsets;

  static DEVICE float gain(int) { return 1.f / (1 << SPARE_BITS); }

  DEVICE void read(const u8* header, const u8* codes, int index) {
    cell = read_cell(codes);
    const Affine<GROUPS> affine(header, threadIdx.x % 32 / 4, 64 * index / GROUP);
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) scales[i / 2][i % 2] = affine.scales[i / 2][i % 2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {  // Exact, since a K-quant's scale or two add up to at most 20 bits.
      const int group = i / 2 * 32 / GROUP, row = i % 2;
      unbiases[i / 2][row] = -BIAS * (scales[group][row] + (IS_PAIRED ? scales[group + IS_PAIRED][row] : -0.f));
    }
    adds_offsets = HAS_GROUP_SUMS && index % 2 == 0;
    if (!adds_offsets) return;
    const Affine<1> own(header, threadIdx.x % 32 / 4, (64 * index + threadIdx.x % 4 * 32) / GROUP, 1 << SPARE_BITS);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float offset = ZERO * own.scales[0][row] - own.minimums[0][row];
      offsets[row] = pack_bf16(offset, offset);
    }
  }

  DEVICE void decode(int, const u32*) {
    constexpr u32 MASK = (0xFFu << SPARE_BITS & 0xFFu) * 0x01010101u;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int step = i / 2, row = i % 2;
      const u32 top = CODE == IQ4      ? iq4_bytes(cell.both_rows(step), row)
                      : CODE_BITS <= 4 ? cell.both_rows(step) << (SPARE_BITS - CODE_BITS * row)
                                       : cell.bytes(step, row) << SPARE_BITS;
      a[step][row] = (top & MASK) ^ 0x80808080u;
    }
  }

  DEVICE void multiply(float (&sums)[4], const Octet<MMA_INT8>& x, int step) const {
    const int first = 2 * step, group = 32 * step / GROUP;
    // threadIdx.y is zero. Before sm_120 it keeps these in registers, where each MMA could have four movs of its own.
    const u32 bits = __float_as_uint(BIAS), zero = IS_SM_120 ? 0 : threadIdx.y;
    const u32 start[4] = {bits + zero, bits - zero, bits ^ zero, bits | zero};
    u32 biased[4], paired[4];
    if (IS_PAIRED) mma_int8(biased, a[first], x.b[first], start), mma_int8(paired, a[first + 1], x.b[first + 1], start);
    else mma_int8(biased, a[first], a[first + 1], x.b[first], x.b[first + 1], start);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float sum = fmaf(__uint_as_float(biased[i]), scales[group][i / 2], unbiases[step][i / 2]);
      // That still lacked the second group's bias, and so was rounded, by less than one in that group's integer sum.
      if constexpr (IS_PAIRED) sum = fmaf(__uint_as_float(paired[i]), scales[group + 1][i / 2], sum);
      sums[i] = fmaf(sum, __uint_as_float(x.int8_scales[i % 2][step]), sums[i]);
    }
    if (adds_offsets && step == STEPS - 1) mma_k8(sums, offsets, *x.group_sum);
  }
};

// NVFP4, whose scales the instruction applies. It wants eight codes of one group in a register, and a packed word has
// four of each of two rows. So a lane reads the words of two lanes, and gathers each row's codes from both.
template <>
struct Strip<MMA_FP4> {
  static constexpr int PARTS = 1, STEPS = 2;
  u32 words[2][2][2];  // [cell][lane][step]
  u32 a[2][4], scales[2];

  static DEVICE float gain(int) { return 1.f; }

  DEVICE void read(const u8* header, const u8* codes, int index) {
    const u32 g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    u32 stored[4];  // [cell][step][row], in bytes.
    load_words<4>(stored, header + 32 * g + 8 * index);
    constexpr u32 ORDER = 2 * (fp4_step(0) | fp4_step(1) << 4 | fp4_step(2) << 8 | fp4_step(3) << 12);
#pragma unroll
    for (int cell = 0; cell < 2; cell++) {
      scales[cell] = __byte_perm(stored[2 * cell], stored[2 * cell + 1], ORDER + q % 2 * 0x1111);
#pragma unroll
      for (int i = 0; i < 2; i++)
        load_words<2>(words[cell][i], codes + cell * CELL_BYTES + 16 * (4 * g + q % 2 * 2 + i) + q / 2 * 8);
    }
  }

  // A row's two codes of each half word, from where packed.py scatters their bits, to the byte's nibbles from bit `to`.
  static DEVICE u32 nibbles(u32 word, int row, int to) {
    const auto moved = [&](int from, int count, int at) {
      const u32 mask = ((1u << count) - 1) * 0x10001u << (to + at);
      return (to + at > from ? word << (to + at - from) : word >> (from - to - at)) & mask;
    };
    if (row == 0) return moved(6, 3, 0) | moved(15, 1, 3) | moved(0, 3, 4) | moved(9, 1, 7);
    return moved(3, 3, 0) | moved(12, 1, 3) | moved(13, 2, 4) | moved(10, 2, 6);
  }

  DEVICE void decode(int, const u32*) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int cell = i / 4, step = i / 2 % 2, row = i % 2;
      a[cell][i % 4] = nibbles(words[cell][0][step], row, 0) | nibbles(words[cell][1][step], row, 8);
    }
  }

  DEVICE void multiply(float (&sums)[4], const Octet<MMA_FP4>& x, int cell) const {
    if (FP4_STAND_IN) stand_in(sums, a[cell], x.b[2 * cell], x.b[2 * cell + 1], scales[cell], x.fp4_scales[cell]);
    else mma_fp4(sums, a[cell], x.b[2 * cell], x.b[2 * cell + 1], scales[cell], x.fp4_scales[cell]);
  }

  // `mma_fp4` for a GPU that imitates one that has it. A code times its scale is exact in bfloat16.
  static DEVICE void stand_in(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    const u32 of_row[2] = {shuffle_in_quad(a_scales, 0), shuffle_in_quad(a_scales, 1)};
    const u32 of_column = shuffle_in_quad(b_scales, 0);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int half = i / 2, group = 2 * half + threadIdx.x % 4 / 2;
      const auto scaled = [&](u32 codes, u32 scales, int pair) {
        const u32 two = codes >> 4 * (i % 2 * 2 + pair), tiny = (two & 0x00070007u) << 6 | (two & 0x00080008u) << 12;
        const u32 values = fma_pairs(tiny, 0x7E807E80u, BF16_MINUS_ZEROS);  // Times 2^126.
        return fma_pairs(values, both_halves(fp8_to_bf16<0>(scales >> 8 * group), 0), BF16_MINUS_ZEROS);
      };
      u32 left[4];
#pragma unroll
      for (int j = 0; j < 4; j++) left[j] = scaled(a[2 * half + j % 2], of_row[j % 2], j / 2);
      mma(c, left, scaled(half ? b1 : b0, of_column, 0), scaled(half ? b1 : b0, of_column, 1));
    }
  }
};
