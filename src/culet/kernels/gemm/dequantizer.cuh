// Turns packed codes into the bfloat16 A operand of an MMA, in registers.
#pragma once
#include <quant/packed.cuh>

// Dequantized weights are this power of two too small, which leaves a scale the room to make up the rest of CODE_SHIFT.
constexpr int WEIGHT_SHIFT = CODE_SHIFT ? 32 : 0;
// An offset in bfloat16 is off by up to a 256th of itself: a small part of a 4-bit step, but half of an 8-bit one.
// So 8-bit codes spend an instruction on subtracting their zero points first, which is exact.
constexpr bool SUBTRACTS_FIRST = CODE == UINT8 && MINIMUM_TYPE == SCALE_UINT8;

// The scales of a warp's cells of one block. Each lane of a quad decodes a quarter of them, and shuffles share them.
template <int NUM_CELLS>
struct Dequantizer {
  static constexpr int GROUPS = ceil_div(64 * NUM_CELLS, GROUP), OWN = ceil_div(GROUPS, 4);
  u32 scales[OWN], offsets[OWN];  // In bfloat16: the even row's, and the odd row's.

  DEVICE void read(const u8* block, int first_cell, int g = threadIdx.x % 32 / 4) {
    constexpr float GAIN = power_of_two(CODE_SHIFT - WEIGHT_SHIFT), UNIT = power_of_two(-CODE_SHIFT);
    const int first_group = 64 * first_cell / GROUP + threadIdx.x % smaller(GROUPS, 4) * OWN;
    if constexpr (SCALE_TYPE == SCALE_E4M3 && !FACTORS && !ZERO) {  // Exact in bfloat16, both rows at once.
      constexpr u32 GAINS = ((127 + CODE_SHIFT - WEIGHT_SHIFT) << 7) * 0x10001u;
      const u16* stored = reinterpret_cast<const u16*>(block) + g * (BLOCK_INPUTS / GROUP) + first_group;
      u32 words[ceil_div(OWN, 2)] = {*stored};
      if constexpr (OWN > 1) load_words<OWN / 2>(words, reinterpret_cast<const u8*>(stored));
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const u32 both = i % 2 ? fp8_to_bf16<1>(words[i / 2]) : fp8_to_bf16<0>(words[i / 2]);
        scales[i] = fma_pairs(both, GAINS, BF16_MINUS_ZEROS);
      }
      return;
    }
    const Affine<OWN> affine(block, g, first_group, GAIN);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      const float(&scale)[2] = affine.scales[i], (&minimum)[2] = affine.minimums[i];
      scales[i] = pack_bf16(scale[0], scale[1]);
      // The offset makes up for the scale's rounding at the middle code, so that error grows only with the weight.
      const Bf16s<2> rounded = {{scales[i]}};
      const auto offset = [&](int row) { return (ZERO * (scale[row] - rounded[row]) - minimum[row]) * UNIT; };
      offsets[i] = pack_bf16(offset(0), offset(1) * ODD_ROW_GAIN);
      if constexpr (SUBTRACTS_FIRST) {  // The two rows' zero points, as negative codes.
        const u16* zeros = reinterpret_cast<const u16*>(block + MINIMUMS_AT);
        offsets[i] = __byte_perm(zeros[g * (BLOCK_INPUTS / GROUP) + first_group + i], 0x80, 0x4140);
      }
    }
  }

  // For two steps of one of the warp's cells. Odd rows stay ODD_ROW_GAIN times too large.
  DEVICE void apply(u32 (&a)[2][4], const Cell& cell, int cell_index, int first_step,
                    const u32* codebook = CODEBOOK_WORDS) const {
    constexpr u32 MINUS_ZERO = 0x80008000u | ZERO | ZERO * ODD_ROW_GAIN << 16;  // As the two rows' codes.
    u32 scale = 0, offset = BF16_MINUS_ZEROS;
#pragma unroll
    for (int step = 0; step < 2; step++) {
      const int input = 64 * cell_index + 16 * (first_step + step), group = input / GROUP;
      if (step == 0 || GROUP == 16) {
        constexpr bool IS_SPREAD = GROUPS > 1 && SCALE_TYPE;
        const auto of_group = [&](u32 own) { return IS_SPREAD ? shuffle_in_quad(own, group / OWN) : own; };
        scale = of_group(scales[group % OWN]);
        if (MINIMUM_TYPE) offset = of_group(offsets[group % OWN]);
        else if (ZERO) offset = fma_pairs(scale, MINUS_ZERO, BF16_MINUS_ZEROS);  // Exact, as ZERO is a power of two.
      }
      cell.fragment(first_step + step, a[step], codebook);
#pragma unroll
      for (int i = 0; CODE != BF16 && i < 4; i++) {
        if (SUBTRACTS_FIRST) a[step][i] = fma_pairs(a[step][i], 0x3F803F80u, both_halves(offset, i % 2));  // Times 1.
        const u32 addend = ZERO && !SUBTRACTS_FIRST ? both_halves(offset, i % 2) : BF16_MINUS_ZEROS;
        a[step][i] = fma_pairs(a[step][i], both_halves(scale, i % 2), addend);
      }
    }
  }
};
