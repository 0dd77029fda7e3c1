// Reads the input of a shrink, which is FP8 with a scale for each token if FP8_INPUT, and otherwise bfloat16.
#pragma once
#include <runtime/common.cuh>

using Stored = Bf16s<FP8_INPUT ? 4 : 8>;  // Eight values, without their scale.

DEVICE const Stored* row_of(const void* x, u64 token) { return static_cast<const Stored*>(x) + token * (INPUTS / 8); }

DEVICE Bf16s<8> in_bf16(Bf16s<8> values) { return values; }

DEVICE Bf16s<8> in_bf16(Bf16s<4> codes) {
  const u32 low = codes.pairs[0], high = codes.pairs[1];
  return {{fp8_to_bf16<0>(low), fp8_to_bf16<1>(low), fp8_to_bf16<0>(high), fp8_to_bf16<1>(high)}};
}
