// Reads weights in the layout that packed.py describes. Needs the constants of `format_constants`.
//
// A code is never converted. Its bits are only moved to where they make a bfloat16 that is 2^CODE_SHIFT times too
// small: an integer becomes a subnormal, which is in proportion to it. Whoever applies the scales makes up for that.
// So nothing here may be compiled to flush subnormals. The main loops split the shift so that, without overflow, the
// GEMV takes inputs up to 2^64, and the GEMM scales up to 2^27 and K-quants' factors up to 2^11. MXFP4's least
// scale, 2^-127, reads as zero.
#pragma once
#include <quant/codebook.cuh>
#include <runtime/common.cuh>

enum Code { BF16, E4M3, UINT8, UINT6, UINT5, UINT4, E2M1, UINT3, UINT2, IQ4, IQ3_S, IQ3_XXS };
enum ScaleType {
  NO_SCALE, SCALE_E4M3, SCALE_INT8, SCALE_UINT8, SCALE_F16, SCALE_BF16, SCALE_F32,  // By dtype.
  SCALE_EXPONENT, SCALE_NIBBLE, SCALE_ODD_NIBBLE
};

constexpr int CELLS = BLOCK_INPUTS / 64, CELL_BYTES = 128 * CODE_BITS + (CODE == IQ3_S ? 32 : 0);
constexpr int BLOCK_BYTES = HEADER_BYTES + CELLS * CELL_BYTES;
constexpr int STRIP_CELLS = ceil_div(INPUTS, 64), STRIP_BLOCKS = ceil_div(STRIP_CELLS, CELLS);
constexpr int STRIP_BYTES = STRIP_BLOCKS * HEADER_BYTES + STRIP_CELLS * CELL_BYTES;
constexpr int CODE_SHIFT = CODE == BF16 ? 0 : CODE == E4M3 ? 120 : CODE == E2M1 ? 126 : CODEBOOK ? 132 : 133;
// Where two rows' codes fit in a byte, the odd row's are the higher bits, and are masked in place.
constexpr int ODD_ROW_GAIN = CODE == UINT4 || CODE == UINT3 || CODE == UINT2 ? 1 << CODE_BITS : 1;

__host__ __device__ constexpr float power_of_two(int exponent) {
  float value = 1.f;
  for (int i = 0; i < exponent || i < -exponent; i++) value *= exponent > 0 ? 2.f : .5f;
  return value;
}

// Zero past the end of the strip, where splitting k can reach.
DEVICE int cells_in(int block) { return min(max(STRIP_CELLS - block * CELLS, 0), CELLS); }
DEVICE int bytes_in(int block, int most = BLOCK_BYTES) { return min(max(STRIP_BYTES - block * BLOCK_BYTES, 0), most); }

template <int COUNT>
DEVICE void load_words(u32* words, const u8* from) {
  constexpr int RUN = smaller(COUNT, 4);
#pragma unroll
  for (int i = 0; i < COUNT; i += RUN) {
    const Bf16s<2 * RUN> run = load<2 * RUN>(from + 4 * i);
#pragma unroll
    for (int j = 0; j < RUN; j++) words[i + j] = run.pairs[j];
  }
}

// A row's four IQ4 codes, from its half of a word, to bytes that are 128 more than their levels.
//
// prmt looks up eight bytes, and where a selector's fourth bit is set it gives a byte's sign instead, which here is
// zero. So one lookup has the magnitudes of the negative levels, and one with that bit flipped has the positive ones.
DEVICE u32 iq4_bytes(u32 word, int row) {
  const auto half = [&](u32 both) { return row ? dot_halves(both, 0x0100, 0, 0) : both; };  // Spares the ALU a shift.
  constexpr auto table = [](u32 a, u32 b, u32 c, u32 d) { return a | b << 8 | c << 16 | d << 24; };
  const u32 zero = threadIdx.y;  // Keeps two words in registers. As constants, each prmt would have its own mov.
  const u32 below = permute_bytes(table(127, 104, 83, 65) + zero, table(49, 35, 22, 10), half(word));
  const u32 above = permute_bytes(table(1, 13, 25, 38) + zero, table(53, 69, 89, 113), half(word ^ 0x88888888u));
  return 0x80808080u + above - below;
}

// One lane's codes of 16 rows by 64 inputs.
struct Cell {
  Quartets quartets;  // In place of the words, under a codebook.
  u32 words[CODE_BITS] = {};

  template <bool IN_QUARTETS = false>
  DEVICE void read(const u8* block, int index, int lane = threadIdx.x % 32) {
    const u8* cell = block + HEADER_BYTES + index * CELL_BYTES;
    if constexpr (CODEBOOK != 0) {
      quartets.read<IN_QUARTETS>(cell, lane);
    } else if constexpr (CODE_BITS < 4) {
      load_words<2>(words, cell + 8 * lane);
      if (CODE_BITS == 3) load_words<1>(words + 2, cell + 256 + 4 * lane);
    } else {
#pragma unroll
      for (int word = 0; word + 4 <= CODE_BITS; word += 4) load_words<4>(words + word, cell + 128 * word + 16 * lane);
      if constexpr (CODE_BITS % 4 != 0) load_words<CODE_BITS % 4>(words + 4, cell + 512 + 4 * (CODE_BITS % 4) * lane);
    }
  }

  // Of codes up to a nibble: a step's, with the even row's in the low bits of each byte, and the odd row's above them.
  DEVICE u32 both_rows(int step) const {
    if (CODE == UINT2) return words[step / 2] >> step % 2 * 4;
    if (CODE != UINT3 || step < 3) return words[step % CODE_BITS];
    const u32 low = select_bits(0x03030303u, words[0] >> 6, words[1] >> 4);
    return select_bits(0x0F0F0F0Fu, low, words[2 % CODE_BITS] >> 2);
  }

  // The four codes of a step and row, in the low bits of four bytes. The bits above them hold anything.
  DEVICE u32 bytes(int step, int row) const {
    constexpr int HIGH_BITS = CODE_BITS % 4 ? CODE_BITS % 4 : 1, PER_WORD = 8 / HIGH_BITS;
    const int slot = 2 * step + row, shift = slot % PER_WORD * HIGH_BITS;
    if (CODE_BITS == 8) return words[slot % CODE_BITS];
    const u32 high = words[(4 + slot / PER_WORD) % CODE_BITS];
    return select_bits(0x0F0F0F0Fu, words[step] >> 4 * row, shift < 4 ? high << (4 - shift) : high >> (shift - 4));
  }

  // The A operand of one m16n8k16 step. a[0] and a[2] are of the lane's even row.
  DEVICE void fragment(int step, u32 (&a)[4], const u32* codebook = CODEBOOK_WORDS, int copies = 1) const {
    const u32 word = both_rows(step);
    if constexpr (CODEBOOK != 0) {
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = quartets.weights(2 * step + i % 2, i / 2, codebook, copies);
    } else if constexpr (CODE == BF16) {
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = words[4 * step + i];
    } else if constexpr (CODE == E2M1) {
      constexpr u32 MASK = 0x81C081C0u;
      a[0] = word & MASK, a[1] = word << 3 & MASK, a[2] = word << 6 & MASK;
      a[3] = (word >> 7 & 0x00D800D8u) * 2081u & MASK;  // Three shifted copies, each of which places some bits.
    } else if constexpr (CODE == IQ4) {
#pragma unroll
      for (int row = 0; row < 2; row++) {  // A multiply-add takes the place of a mask, since the integer ALU is full.
        const u32 four = iq4_bytes(word, row);
        a[row + 2] = __byte_perm(four, 0, 0x4341), a[row] = four - 256 * a[row + 2];
      }
    } else if constexpr (ODD_ROW_GAIN > 1) {
      constexpr u32 EVEN = (ODD_ROW_GAIN - 1) * 0x10001u, ODD = EVEN * ODD_ROW_GAIN;
      a[0] = word & EVEN, a[1] = word & ODD;
      a[2] = word >> 8 & EVEN, a[3] = word >> 8 & ODD;
    } else {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        constexpr u32 MASK = ((1u << CODE_BITS) - 1) * 0x10001u;
        const u32 four = bytes(step, row);
        if (CODE == E4M3) a[row] = place_fp8<0x8, 0xA>(four), a[row + 2] = place_fp8<0x9, 0xB>(four);
        else a[row] = four & MASK, a[row + 2] = CODE == UINT8 ? __byte_perm(four, 0, 0x4341) : four >> 8 & MASK;
      }
    }
  }
};

// N adjacent groups' entries of one part of a header, for rows 2g and 2g + 1, each times its row's factor.
template <int TYPE, int N>
DEVICE void read_header(float (&values)[N][2], const u8* part, int g, int first_group, const float* factors) {
  constexpr bool IN_NIBBLES = TYPE == SCALE_NIBBLE || TYPE == SCALE_ODD_NIBBLE;
  constexpr int BITS = TYPE == SCALE_F32 ? 32 : TYPE == SCALE_F16 || TYPE == SCALE_BF16 ? 16 : IN_NIBBLES ? 4 : 8;
  constexpr int BYTES = N * BITS / 4, WORDS = ceil_div(BYTES, 4);
  const u8* first = part + (g * (BLOCK_INPUTS / GROUP) + first_group) * (BITS / 4);
  u32 words[WORDS];
  if (BYTES == 1) words[0] = *first;
  else if (BYTES == 2) words[0] = *reinterpret_cast<const u16*>(first);
  else load_words<WORDS>(words, first);
#pragma unroll
  for (int i = 0; i < 2 * N; i++) {
    const u32 word = words[i * BITS / 32];
    const float factor = factors[i % 2];
    float& value = values[i / 2][i % 2];
    if (IN_NIBBLES) {  // A row's become bytes, and go on as below.
      const u32 nibbles = word >> i % 2 * 4 & 0x0F0F0F0Fu;
      const u32 bytes = TYPE == SCALE_NIBBLE ? nibbles : 2 * nibbles + 0x01010101u;
      const u32 biased = __byte_perm(bytes, 0x47000000u, 0x7404 + i / 2 % 4 * 16);
      value = fmaf(__uint_as_float(biased), factor, -32768.f * factor);
    }
    if (TYPE == SCALE_INT8 || TYPE == SCALE_UINT8) {
      // A byte in the mantissa of 2^15 is that much more than 2^15. Beside a float16 factor, all of this is exact.
      const u32 biased = __byte_perm(TYPE == SCALE_INT8 ? word ^ 0x80808080u : word, 0x47000000u, 0x7404 + i % 4 * 16);
      value = fmaf(__uint_as_float(biased), factor, (TYPE == SCALE_INT8 ? -32896.f : -32768.f) * factor);
    }
    if (TYPE == SCALE_E4M3)  // By way of float16, in half the instructions that shifts and masks take.
      value = f16_to_float((i % 4 < 2 ? fp8_to_f16<0>(word) : fp8_to_f16<1>(word)) >> i % 2 * 16) * factor;
    if (TYPE == SCALE_EXPONENT) value = __uint_as_float(word >> i % 4 * 8 << 23 & 0x7F800000u) * factor;
    if (TYPE == SCALE_F16) value = f16_to_float(word >> i % 2 * 16) * factor;
    if (TYPE == SCALE_BF16) value = Bf16s<2>{{word}}[i % 2] * factor;
    if (TYPE == SCALE_F32) value = __uint_as_float(word) * factor;
  }
}

// weight * gain = code * scale - minimum, for N adjacent groups of rows 2g and 2g + 1.
template <int N>
struct Affine {
  float scales[N][2], minimums[N][2];

  DEVICE Affine(const u8* block, int g, int first_group, float gain = 1.f) {
    constexpr int COUNT = MINIMUM_TYPE ? 2 : 1;
    const float ones[2] = {1.f, 1.f};
    float factors[2][2] = {{gain, gain}, {gain, gain}};
    u32 stored[COUNT];
    if (FACTORS) load_words<COUNT>(stored, block + FACTORS_AT + 4 * COUNT * g);
#pragma unroll
    for (int i = 0; FACTORS && i < 2 * COUNT; i++) factors[i / 2][i % 2] *= f16_to_float(stored[i / 2] >> i % 2 * 16);
    if (SCALE_TYPE) read_header<SCALE_TYPE>(scales, block, g, first_group, factors[0]);
    constexpr bool HAS_ZERO_POINTS = MINIMUM_TYPE == SCALE_UINT8;
    if (MINIMUM_TYPE)
      read_header<MINIMUM_TYPE>(minimums, block + MINIMUMS_AT, g, first_group, HAS_ZERO_POINTS ? ones : factors[1]);
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      float &scale = scales[i / 2][i % 2], &minimum = minimums[i / 2][i % 2];
      if (!SCALE_TYPE) scale = gain;
      if (!MINIMUM_TYPE || HAS_ZERO_POINTS) minimum = (HAS_ZERO_POINTS ? minimum : ZERO) * scale;
    }
  }

  // In float32, from a register of `Cell::fragment`.
  DEVICE float2 dequantize(u32 codes, int group, int row) const {
    constexpr float FIRST = power_of_two(CODE_SHIFT / 2), SECOND = power_of_two(CODE_SHIFT - CODE_SHIFT / 2);
    const Bf16s<2> pair = {{codes}};
    const float scale = scales[group][row] * (row ? SECOND / ODD_ROW_GAIN : SECOND), minimum = minimums[group][row];
    return {pair[0] * FIRST * scale - minimum, pair[1] * FIRST * scale - minimum};
  }
};

// Eight weights of a table in global memory, from a column that is a multiple of eight. It may be row-major.
DEVICE void read_weights(float (&weights)[8], const void* table, const float* row_scales, int row, int column) {
  const float row_scale = CODE == BF16 ? 1.f : row_scales[row];
  if constexpr (!PACKED) {
    constexpr int SIZE = CODE == BF16 ? 2 : 1;
    const auto codes = load<4 * SIZE>(static_cast<const u8*>(table) + (u64(row) * INPUTS + column) * SIZE);
#pragma unroll
    for (int p = 0; p < 4; p++) {
      const u32 word = codes.pairs[p * SIZE / 2];
      const Bf16s<2> pair = {{CODE == BF16 ? word : p % 2 ? fp8_to_bf16<1>(word) : fp8_to_bf16<0>(word)}};
      weights[2 * p] = pair[0] * row_scale, weights[2 * p + 1] = pair[1] * row_scale;
    }
  } else {
    const u8* block = static_cast<const u8*>(table) + u64(row / 16) * STRIP_BYTES + column / BLOCK_INPUTS * BLOCK_BYTES;
    const int g = row % 16 / 2, input = column % BLOCK_INPUTS;
    const Affine<1> affine(block, g, input / GROUP);
#pragma unroll
    for (int q = 0; q < 4; q++) {
      Cell cell;
      cell.read(block, input / 64, 4 * g + q);
      u32 codes = 0, a[4];
#pragma unroll
      for (int i = 0; i < 16; i++) {  // Registers cannot be indexed at run time.
        cell.fragment(i / 4, a);
        if (i == input % 64 / 8 * 2 + row % 2) codes = a[i % 4];
      }
      const float2 pair = row % 2 ? affine.dequantize(codes, 0, 1) : affine.dequantize(codes, 0, 0);
      weights[2 * q] = pair.x * row_scale, weights[2 * q + 1] = pair.y * row_scale;
    }
  }
}

// By a team of producer threads: fills `stage[i]` from `block_of(i)` on, and arrives at the stage's full barrier.
struct BlockAt {
  const u8* strip;
  int index;
};

template <int TEAM, int COUNT, int BYTES, class Source>
DEVICE void copy_blocks(u8 (&stage)[COUNT][BYTES], Source block_of, Barrier& full, int member, u64 policy) {
  if constexpr (BULK) {
    static_assert(COUNT <= TEAM);
    // A warp's bulk copies start one after another, so adjacent blocks go to different warps.
    const int i = member % 32 * (TEAM / 32) + member / 32;
    const BlockAt block = block_of(min(i, COUNT - 1));
    const int bytes = i < COUNT ? bytes_in(block.index, BYTES) : 0;
    full.arrive_expecting(bytes);
    if (bytes) cp_async_bulk(stage[i], block.strip + block.index * BLOCK_BYTES, bytes, full, policy);
    __syncwarp();
  } else {
#pragma unroll 1
    for (int i = member / 32; i < COUNT; i += TEAM / 32) {
      const BlockAt block = block_of(i);
      const u8* source = block.strip + block.index * BLOCK_BYTES;
      const int bytes = bytes_in(block.index, BYTES);
#pragma unroll
      for (int first = 0; first < BYTES; first += 512)
        if (const int at = first + member % 32 * 16; at < bytes) cp_async(stage[i] + at, source + at, true, policy);
    }
    full.arrive_after_copies();
  }
}
