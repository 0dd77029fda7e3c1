// A low-rank update after its shrink, as `Update` in spec.py describes it. Needs RANK, which is zero for none.
#pragma once
#include <runtime/common.cuh>

struct Update {
  const int* adapters;  // Of each token; negative for none.
  const float* shrunk;
  const bf16* b;
  int weight_rows, second_part, third_part, shrunk_width;

  DEVICE const bf16* b_row(int adapter, int row) const { return b + (u64(adapter) * weight_rows + row) * RANK; }

  DEVICE int part_of(int row) const { return (row >= second_part) + (row >= third_part); }

  // The RANK values of a token that go with a row of the weight.
  DEVICE const float* shrunk_for(u64 token, int row) const {
    return shrunk + token * shrunk_width + part_of(row) * RANK;
  }

  // For an MMA. `values` are 16 in the first split, of which lane 4 * g + q gets the four from 4 * q, or else zeros.
  template <int SPLITS>
  DEVICE Bf16s<4> sum_of_splits(const float* values, int tokens, bool is_wanted) const {
    float total[4] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; split++) {
      const float4* four = reinterpret_cast<const float4*>(values + u64(split) * tokens * shrunk_width);
      const float4 part = is_wanted ? four[threadIdx.x % 4] : float4{};
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    return pack(total);
  }
};

// The expand in the epilogue of a GEMV, which spares it a launch. The shrink has prefetched B into L2.
template <int COUNT>
struct FusedExpand {
  const Update& update;
  int adapters[COUNT];

  // Before the PDL wait, so that the epilogue's loads need not wait for one another.
  DEVICE void load_adapters(int tokens) {
#pragma unroll
    for (int token = 0; token < COUNT; token++) {
      const int* at = update.adapters + min(token, tokens - 1);
      adapters[token] = __float_as_int(load_early(reinterpret_cast<const float*>(at)));
    }
  }

  // To the sums of two adjacent rows of the weight.
  DEVICE void add(float2& sums, int token, int row) const {
    int adapter = adapters[0];
#pragma unroll
    for (int other = 1; other < COUNT; other++) adapter = token == other ? adapters[other] : adapter;
    // Without a branch, so that the loads for gate and up are in flight together.
    const bf16* b = update.b_row(max(adapter, 0), row);
    const float4* shrunk = reinterpret_cast<const float4*>(update.shrunk_for(token, row));
    float2 added = {};
#pragma unroll 2
    for (int first = 0; first < RANK; first += 8) {
      const Bf16s<8> even = load<8>(b + first), odd = load<8>(b + RANK + first);
      const float4 low = shrunk[first / 4], high = shrunk[first / 4 + 1];
      const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; i++) added.x += even[i] * values[i], added.y += odd[i] * values[i];
    }
    if (adapter >= 0) sums.x += added.x, sums.y += added.y;
  }
};
