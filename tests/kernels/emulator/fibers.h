// What every kernel's build shares. fibers.cpp is built once and optimised, and this header is precompiled.
#ifndef FIBERS_H
#define FIBERS_H
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr int MAX_THREADS = 1024;

struct Barrier { int arrived; unsigned generation; };

// Each block starts with these at zero.
extern Barrier block_barrier, workers_barrier, warpgroup_barrier, warp_barriers[MAX_THREADS / 32];
extern long progress;  // A block is deadlocked if all its threads take a turn and none adds to this.
extern unsigned char* shared_memory;

// Returns false on a deadlock, a write past the shared memory, or mail that a block did not wait for.
bool run_grid(dim3 grid, int cluster, int threads, int shared_bytes, void (*body)());
void yield();
// Sends a word to the same place in a block of the cluster. It lands when that block waits on the barrier.
void post(int rank, const void* place, unsigned word, const void* barrier);
int deliver(const void* barrier);  // Returns the bytes that landed.
void wait(Barrier& barrier, int count);

// Every lane of the warp offers a value and sees all 32. Two buffers take turns, so one barrier is enough.
template <class T>
static const T* exchange(const T& value) {
  static T offered[2][MAX_THREADS];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* buffer = offered[barrier.generation % 2];
  buffer[threadIdx.x] = value;
  wait(barrier, 32);
  return buffer + threadIdx.x / 32 * 32;
}

void warp_mma(float* c, const unsigned* a, unsigned b0, unsigned b1);

}  // namespace emulator

#endif
