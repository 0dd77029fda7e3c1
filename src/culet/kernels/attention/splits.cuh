// The split-KV reduction: averages the splits' partial outputs, weighted by their log-sum-exp (LSE).
// PREFIX_QUERIES, if nonzero, is the query tile of the shared-prefix kernel, whose splits are merged in too.
#pragma once
#include <attention/work.cuh>

struct Args {
  const Work* work;
  const Share* shares;
  const bf16* split_out;
  const float* split_lse;
  const bf16* prefix_out;
  const float* prefix_lse;
  const bf16* whole;
  void* out;
  float* out_scales;
  int num_items;
  int tokens;
  const int* adapters;  // For LoRA's shrink, in merge_rows.cu.
  const bf16* a;
  float* shrunk;
};

// If not, attention has already written the final output.
DEVICE bool is_split(const Work& work) { return work.num_splits > (PREFIX_QUERIES ? 0 : 1); }

// The merged output for N columns of one query.
template <int N>
struct Merged {
  float out[N] = {}, row_sum = 0.f, maximum = LOWEST;

  // `first_item` is the work item of the rows' first split.
  DEVICE Merged(const Args& args, const Work& work, int first_item, int kv_head, int query, int column) {
    const Share share = PREFIX_QUERIES ? args.shares[work.row_of(query)] : Share{};
    const int own = split_index(kv_head, first_item, query);
    const int shared = share.first_index + kv_head * PREFIX_QUERIES + query % GROUP;
    add<KV_HEADS * QUERIES>(args.split_out + column, args.split_lse, own, work.num_splits);
    add<KV_HEADS * PREFIX_QUERIES>(args.prefix_out + column, args.prefix_lse, shared, share.num_splits);
#pragma unroll
    for (float& value : out) value = __fdividef(value, row_sum);
  }

  // Adds splits whose indices are STRIDE apart. This is latency-bound, so BATCH loads are in flight at once.
  template <int STRIDE>
  DEVICE void add(const bf16* columns, const float* lses, int first_index, int num_splits) {
    for (int first = 0; first < num_splits; first += BATCH) {
      Bf16s<N> parts[BATCH];
      float lse[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int index = first_index + (first + i) * STRIDE;
        const bool present = first + i < num_splits;
        parts[i] = present ? load<N>(columns + index * HEAD_DIM) : Bf16s<N>{};
        lse[i] = present ? lses[index] : minus_infinity();
      }
      const float earlier = maximum;
#pragma unroll
      for (int i = 0; i < BATCH; i++) maximum = fmaxf(maximum, lse[i]);
      const float rescale = fast_exp2(earlier - maximum);
      row_sum *= rescale;
#pragma unroll
      for (int c = 0; c < N; c++) out[c] *= rescale;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const float weight = fast_exp2(lse[i] - maximum);
        row_sum += weight;
#pragma unroll
        for (int c = 0; c < N; c++) out[c] += weight * parts[i][c];
      }
    }
  }
};
