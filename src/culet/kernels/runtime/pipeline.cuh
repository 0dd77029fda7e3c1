// The full and empty mbarriers of a ring buffer of stages, by which producer warps hand data to consumer warps.
// Iteration i of a main loop uses stage i % COUNT.
#pragma once
#include <runtime/common.cuh>

// One thread block's run of `count` units of work, dealt evenly to `blocks`. Any further blocks get none.
struct Portion {
  int first, size;

  DEVICE Portion(int count, int block, int blocks)
      : first(min(block, blocks) * count / blocks), size(min(block + 1, blocks) * count / blocks - first) {}
};

template <int COUNT>
struct Pipeline {
  Barrier full[COUNT], empty[COUNT];

  // By every thread, and then a block-wide barrier. Takes the arrival counts of the full and empty barriers.
  // A warp's lanes would take turns at initializing, so the stages are dealt to warps.
  DEVICE void prepare(int producers, int consumers) {
    if (threadIdx.x % 32 != 0) return;
    for (int i = threadIdx.x / 32; i < COUNT; i += BLOCK_THREADS / 32)
      full[i].init(producers), empty[i].init(consumers);
    fence_async_proxy();
  }

  DEVICE Barrier& filled(u32 iteration) { return full[iteration % COUNT]; }
  DEVICE Barrier& emptied(u32 iteration) { return empty[iteration % COUNT]; }
  DEVICE void wait_filled(u32 iteration) { filled(iteration).wait(iteration / COUNT % 2); }

  DEVICE void wait_for_room(u32 iteration) {
    if (iteration >= COUNT) emptied(iteration).wait((iteration / COUNT - 1) % 2);
  }
};
