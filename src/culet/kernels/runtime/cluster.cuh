// Messages between a cluster's blocks, by distributed shared memory. Each inbox is filled once, so it has one mbarrier.
#pragma once
#include <runtime/common.cuh>

// Prepare it before the `sync_cluster` that precedes any send. Its block must wait on it before exiting.
template <class Items, int BYTES = sizeof(Items)>
struct Inbox {
  alignas(16) Items items;
  alignas(16) Barrier filled;

  DEVICE void prepare(int bytes = BYTES) { filled.prepare(1), filled.arrive_expecting(bytes); }
  DEVICE void wait() { filled.wait(0); }

  // Stores to the address that corresponds to `place` in block `rank`.
  template <int WORDS>
  DEVICE void send(int rank, void* place, const u32 (&words)[WORDS]) {
    store_in_block<WORDS>(rank, place, words, filled);
  }
};

// A cluster-wide all-reduce of COUNT values, independently for each of SETS warps.
template <int SETS, int COUNT>
struct Totals : Inbox<Bf16s<2 * COUNT>[SETS][CLUSTER]> {
  DEVICE void share(int set, const float (&values)[COUNT]) {
    u32 words[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) words[i] = __float_as_uint(values[i]);
    if (threadIdx.x % 32 < CLUSTER) this->send(threadIdx.x % 32, &this->items[set][blockIdx.x % CLUSTER], words);
  }

  template <class Op>
  DEVICE void reduce(int set, float (&values)[COUNT], Op op) {
    this->wait();
    const Bf16s<2 * COUNT> words = this->items[set][threadIdx.x % CLUSTER];
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = reduce_lanes<CLUSTER>(__uint_as_float(words.pairs[i]), op);
  }
};
