// Blocks run in turn. Each thread is a fiber that runs until it reaches a barrier or a warp-wide instruction, so a
// missing barrier reads what has not been written yet, and reliably fails.
#include "fibers.h"

#include <ucontext.h>

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

Barrier block_barrier, workers_barrier, warpgroup_barrier, warp_barriers[MAX_THREADS / 32];
long progress;
unsigned char* shared_memory;

namespace {

constexpr int STACK_BYTES = (1 << 16) + 320;  // At a power of two, the tops of all stacks would share a few cache sets.

using Place = void* [5];

struct Fiber {
  Place start, resume;
  const Barrier* awaited;  // If any, the fiber has nothing to do until that barrier leaves `generation`.
  unsigned generation;
  bool has_stack, started, finished;
};

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Place scheduler;
void (*thread_body)();

// The compiler's own jumps save three words and call no library. One may not share a function with its setjmp.
// Other fibers run during these calls, so their callers may assume nothing about registers or memory.
[[gnu::noipa]] void jump(Place place) { __builtin_longjmp(place, 1); }

void enter() {
  __builtin_setjmp(fibers[threadIdx.x].start);  // The thread of this index in every later block starts here.
  thread_body();
  fibers[threadIdx.x].finished = true;
  progress++;
  jump(scheduler);
}

// A context only gives a fiber its stack. Switching is by `jump`, which makes no system call.
[[gnu::noipa]] void resume(int thread) {
  static ucontext_t context;
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.resume);
  fiber.started = true;
  if (fiber.has_stack) jump(fiber.start);
  fiber.has_stack = true;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, enter, 0);
  setcontext(&context);
}

bool can_run(const Fiber& fiber) {
  return !fiber.finished && !(fiber.awaited && fiber.awaited->generation == fiber.generation);
}

// Returns false on a deadlock. Odd blocks run their warps backwards, so that neither order hides a race.
bool run_block(int threads, bool backwards) {
  for (int i = 0; i < threads; i++) fibers[i].started = fibers[i].finished = false, fibers[i].awaited = nullptr;
  memset(warp_barriers, 0, sizeof warp_barriers);
  block_barrier = workers_barrier = warpgroup_barrier = {};
  for (;;) {
    const long at_start = progress;
    bool finished = true;
    for (int i = 0; i < threads; i += 32) {
      const int first = backwards ? threads - 32 - i : i;
      for (long before = -1; before != progress;) {  // One warp gets as far ahead of the others as it can.
        before = progress;
        for (int thread = first; thread < first + 32; thread++)
          if (can_run(fibers[thread])) resume(thread);
      }
      for (int thread = first; thread < first + 32; thread++) finished &= fibers[thread].finished;
    }
    if (finished) return true;
    if (progress == at_start) return false;
  }
}

}  // namespace

bool run_grid(dim3 grid, int threads, int shared_bytes, void (*body)()) {
  constexpr int GUARD_BYTES = 4096;
  shared_memory = static_cast<unsigned char*>(aligned_alloc(128, (shared_bytes + GUARD_BYTES + 127) / 128 * 128));
  gridDim = grid, thread_body = body;
  unsigned char guard = 0xFF;
  bool sound = true;
  for (unsigned block = 0; sound && block < grid.x * grid.y * grid.z; block++) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    memset(shared_memory, 0xFF, shared_bytes + GUARD_BYTES);  // NaN in every format.
    sound = run_block(threads, block % 2);
    for (int i = 0; i < GUARD_BYTES; i++) guard &= shared_memory[shared_bytes + i];
  }
  free(shared_memory);
  return sound && guard == 0xFF;
}

[[gnu::noipa]] void yield() {
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

void wait(Barrier& barrier, int count) {
  progress++;
  if (++barrier.arrived == count) {
    barrier = {0, barrier.generation + 1};
    return;
  }
  Fiber& fiber = fibers[threadIdx.x];
  fiber.awaited = &barrier, fiber.generation = barrier.generation;
  yield();
  fiber.awaited = nullptr;
}

// A lane's four sums go side by side in one host vector, since this is where most of a test's arithmetic is.
void warp_mma(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  using Words [[gnu::vector_size(16)]] = unsigned;
  using Floats [[gnu::vector_size(16)]] = float;
  struct Fragments { Words a[2]; unsigned b[2]; };
  const Fragments own = {{{a[0], a[0], a[1], a[1]}, {a[2], a[2], a[3], a[3]}}, {b0, b1}};
  const Fragments* lanes = exchange(own);
  const Fragments *rows = lanes + threadIdx.x % 32 / 4 * 4, *columns = lanes + threadIdx.x % 4 * 8;
  Floats sums = {c[0], c[1], c[2], c[3]};
  for (int half = 0; half < 2; half++)
    for (int pair = 0; pair < 4; pair++) {
      const unsigned even = columns[pair].b[half], odd = columns[4 + pair].b[half];
      const Words left = rows[pair].a[half], right = {even, odd, even, odd};
      sums += Floats(left << 16) * Floats(right << 16);
      sums += Floats(left & 0xFFFF0000u) * Floats(right & 0xFFFF0000u);
    }
  memcpy(c, &sums, sizeof sums);
}

}  // namespace emulator
