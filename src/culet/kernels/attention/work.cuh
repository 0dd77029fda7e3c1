// Attention's work items, as work.py makes them. Needs HEADS, KV_HEADS, HEAD_DIM and QUERIES.
#pragma once
#include <runtime/common.cuh>

constexpr int GROUP = HEADS / KV_HEADS;  // GQA: a block's query i is head i % GROUP of token i / GROUP.
constexpr float LOWEST = -1e30f;  // A finite floor for row maxima, so that a fully masked query yields no NaN.

// For the block (KV head, item) of the grid.
struct alignas(16) Work {
  int first_row;
  int num_rows;  // Zero for padding.
  int split;
  int num_splits;  // KV splits of the same rows, which are adjacent in the list.

  DEVICE int num_queries() const { return num_rows * GROUP; }
  DEVICE int row_of(int query) const { return first_row + query / GROUP; }
  DEVICE int head_of(int query, int kv_head = blockIdx.x) const { return kv_head * GROUP + query % GROUP; }
  DEVICE u64 output_of(int query, int kv_head = blockIdx.x) const {
    return (u64(row_of(query)) * HEADS + head_of(query, kv_head)) * HEAD_DIM;
  }

  // How many future positions a query sees in a bidirectional image. The last row sees farthest.
  DEVICE int ahead_of(const Row* rows, int query) const {
    return max(rows[row_of(min(query, num_queries() - 1))].soft - 1, 0);
  }
  DEVICE int most_ahead(const Row* rows) const { return ahead_of(rows, num_queries() - 1); }
};

// The index of a query's partial output from the block (KV head, item).
DEVICE int split_index(int kv_head, int item, int query) { return (item * KV_HEADS + kv_head) * QUERIES + query; }
DEVICE int own_split_index(int query) { return split_index(blockIdx.x, blockIdx.y, query); }

// One per row, in a step with shared prefixes. `PrefixWork` fills them.
struct alignas(16) Share {
  int num_keys;  // The length of the row's shared prefix, or zero.
  int first_index;  // The `split_index` of the row's first query in the prefix's first split.
  int num_splits;
  int member;  // A separate list, of rows in group order: a prefix item's `first_row` indexes it.
};

// The grid may be padded past the list.
DEVICE Work read_work(const Work* list, int length) { return blockIdx.y < length ? list[blockIdx.y] : Work{}; }
