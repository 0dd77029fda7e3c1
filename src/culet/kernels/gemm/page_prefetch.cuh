// L2 prefetch of the keys and values that decode attention will read next, as `PrefetchPages` plans it.
#pragma once
#include <runtime/common.cuh>

struct PagePrefetch {
  const int* items;  // Attention's: first row, count of rows, split and count of splits. Null for no prefetch.
  const Row* rows;
  const int* page_table;
  const u8* cache;
  int num_items, item_runs, run_bytes, window, table_stride, page_stride, page_bytes;

  // Where a run starts, or null. An item's runs go back from the end of its keys: attention asks for the first of
  // them while it prepares its queries, so that DRAM has work then too. All that this reads is final when a step begins.
  DEVICE const u8* find_run(int run) const {
    if (run >= num_items * item_runs) return nullptr;
    const int *item = items + run / item_runs * 4, offset = run % item_runs * run_bytes;
    const int first_row = item[0], num_rows = item[1], split = item[2], num_splits = item[3];
    if (num_rows == 0) return nullptr;
    const Row row = rows[first_row];
    const int first_visible = window ? max(row.position + 1 - window, 0) / PAGE_TOKENS : 0;
    const auto start_of = [&](int part) {
      return first_visible + (row.position / PAGE_TOKENS - first_visible) * part / num_splits;
    };
    const int page = start_of(split + 1) - 1 - offset / page_bytes;
    if (page < start_of(split)) return nullptr;
    return cache + u64(page_table[row.slot * table_stride + page]) * page_stride + offset % page_bytes;
  }
};
