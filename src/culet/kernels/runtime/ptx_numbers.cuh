// Part of ptx.cuh: conversions between number formats, and arithmetic on pairs.
#pragma once

DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
constexpr bool HAS_FP8_CONVERSIONS = true;
#define WITH_FP8(...) asm(__VA_ARGS__)
#else
constexpr bool HAS_FP8_CONVERSIONS = false;
#define WITH_FP8(...) __trap()
#endif

// Of two pairs of bfloat16, with either sign.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  u32 pair = 0;
  WITH_FP8("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// Saturates at the largest e4m3 value. Only GPUs with FP8 tensor cores quantise activations.
DEVICE u16 pack_fp8(float low, float high) {
  u16 pair = 0;
  WITH_FP8("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// The bits of a where the mask has ones, and of b elsewhere, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(d) : "r"(mask), "r"(a), "r"(b));
  return d;
}

// Each of the selector's four low nibbles picks one of eight bytes. Unlike in __byte_perm, a nibble's top bit counts:
// it gives that byte's sign, eight times over.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

// `sum` plus the dot product of two half words with bytes 2 * half and 2 * half + 1, all unsigned.
DEVICE u32 dot_halves(u32 halves, u32 bytes, int half, u32 sum) {
  if (half) asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  else asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  return sum;
}

// One half of a pair, twice. Spelled so, it becomes a selector on the operand of the next instruction, and is free.
DEVICE u32 both_halves(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two e4m3 bytes of `codes`, as a pair of bfloat16 that is 2^120 times too small. LOW and HIGH are 8 plus a byte's
// index, which has prmt extend its sign. A shift then puts each field in its place.
template <int LOW, int HIGH>
DEVICE u32 place_fp8(u32 codes) {
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(HIGH << 12 | HIGH % 8 << 8 | LOW << 4 | LOW % 8));
  return (extended << 4) & 0x87F087F0u;
}

// Bytes 2 * HALF and 2 * HALF + 1 of `codes`, from e4m3 to a pair of bfloat16, exactly and on any GPU.
template <int HALF>
DEVICE u32 fp8_to_bf16(u32 codes) {
  return fma_pairs(place_fp8<8 + 2 * HALF, 9 + 2 * HALF>(codes), 0x7B807B80u, 0x80008000u);
}

// The same to float16. From sm_89 on that is one instruction, which keeps NaN.
template <int HALF>
DEVICE u32 fp8_to_f16(u32 codes) {
  u32 pair;
#if __CUDA_ARCH__ >= 890
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));  // A shift would cost an instruction.
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[HALF]));
#else
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(HALF ? 0xB3A2 : 0x9180));
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"((pair << 7) & 0xBF80BF80u), "r"(0x5C005C00u));
#endif
  return pair;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
