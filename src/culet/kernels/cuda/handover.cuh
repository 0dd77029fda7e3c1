// The barriers by which some warps hand the stages of a ring to others. Turns take the stages in rotation.
#pragma once
#include <common.cuh>

template <int COUNT>
struct Handover {
  Barrier fillings[COUNT], emptyings[COUNT];

  // By at least COUNT threads, with the arrivals that end each side's part in a turn.
  DEVICE void prepare(int fillers, int users) {
    if (threadIdx.x < COUNT) fillings[threadIdx.x].prepare(fillers), emptyings[threadIdx.x].prepare(users);
  }

  DEVICE Barrier& filled(u32 turn) { return fillings[turn % COUNT]; }
  DEVICE Barrier& emptied(u32 turn) { return emptyings[turn % COUNT]; }
  DEVICE void wait_filled(u32 turn) { filled(turn).wait(turn / COUNT % 2); }

  DEVICE void wait_for_room(u32 turn) {
    if (turn >= COUNT) emptied(turn).wait((turn / COUNT - 1) % 2);
  }
};
