// Enough of CUDA to run a kernel on the CPU. Blocks run in turn. Each thread is a fiber that runs until it reaches a
// barrier or a warp-wide instruction, so a missing barrier reads what has not been written yet, and reliably fails.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __host__
#define __shared__ static

struct dim3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16;

using Place = void* [5];
struct Fiber { Place resume; bool started, finished; };
struct Barrier { int arrived; unsigned generation; };

static Fiber fibers[MAX_THREADS];
static Barrier block_barrier, workers_barrier, warp_barriers[MAX_THREADS / 32];
static Place scheduler;
static long progress;
static unsigned char* shared_memory;
static void (*thread_body)();

// The compiler's own jumps save three words and call no library. One may not share a function with its setjmp.
[[gnu::noinline]] static void jump(Place place) { __builtin_longjmp(place, 1); }

[[gnu::noinline]] static void yield() {
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

static void wait(Barrier& barrier, int count) {
  const unsigned generation = barrier.generation;
  progress++;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

static void enter() {
  thread_body();
  fibers[threadIdx.x].finished = true;
  progress++;
  jump(scheduler);
}

// A context only gives a fiber its stack. Switching is by `jump`, which makes no system call.
[[gnu::noinline]] static void resume(int thread, char* stacks) {
  static ucontext_t context;
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].started) jump(fibers[thread].resume);
  fibers[thread].started = true;
  if (!context.uc_stack.ss_size) getcontext(&context);
  context.uc_stack.ss_sp = stacks + size_t(thread) * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, enter, 0);
  setcontext(&context);
}

// Returns false on a deadlock. Odd blocks run their warps backwards, so that neither order hides a race.
static bool run_block(int threads, char* stacks, bool backwards) {
  memset(fibers, 0, threads * sizeof(Fiber));
  memset(warp_barriers, 0, sizeof warp_barriers);
  block_barrier = workers_barrier = {};
  for (;;) {
    const long at_start = progress;
    bool finished = true;
    for (int i = 0; i < threads; i += 32) {
      const int first = backwards ? threads - 32 - i : i;
      for (long before = -1; before != progress;) {  // One warp gets as far ahead of the others as it can.
        before = progress;
        for (int thread = first; thread < first + 32; thread++)
          if (!fibers[thread].finished) resume(thread, stacks);
      }
      for (int thread = first; thread < first + 32; thread++) finished &= fibers[thread].finished;
    }
    if (finished) return true;
    if (progress == at_start) return false;
  }
}

static bool run_grid(dim3 grid, int threads, int shared_bytes, void (*body)()) {
  constexpr int GUARD_BYTES = 4096;
  char* stacks = static_cast<char*>(malloc(size_t(threads) * STACK_BYTES));
  shared_memory = static_cast<unsigned char*>(aligned_alloc(128, (shared_bytes + GUARD_BYTES + 127) / 128 * 128));
  gridDim = grid, thread_body = body;
  bool sound = true;
  for (unsigned block = 0; sound && block < grid.x * grid.y * grid.z; block++) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    memset(shared_memory, 0xFF, shared_bytes + GUARD_BYTES);  // NaN in every format.
    sound = run_block(threads, stacks, block % 2);
    for (int i = 0; i < GUARD_BYTES; i++) sound &= shared_memory[shared_bytes + i] == 0xFF;
  }
  free(stacks), free(shared_memory);
  return sound;
}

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

template <class To, class From>
static To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

}  // namespace emulator

static void __syncthreads() { emulator::wait(emulator::block_barrier, BLOCK_THREADS); }
static void __syncwarp() { emulator::wait(emulator::warp_barriers[threadIdx.x / 32], 32); }

template <class T>
static T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane % 32]; }
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T>
static T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}

template <class T>
static T min(T a, T b) { return a < b ? a : b; }
template <class T>
static T max(T a, T b) { return a > b ? a : b; }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

static float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
static float __int_as_float(int bits) { return emulator::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
static int __float_as_int(float value) { return emulator::bit_cast<int>(value); }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1.f / sqrtf(x); }

static int __reduce_add_sync(unsigned, int value) {
  const int* lanes = emulator::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += lanes[lane];
  return sum;
}

static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* lanes = emulator::exchange(value);
  for (int lane = 0; lane < 32; lane++) value = max(value, lanes[lane]);
  return value;
}

static bool __any_sync(unsigned mask, bool value) { return __reduce_max_sync(mask, value); }
