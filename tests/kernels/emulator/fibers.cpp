// Blocks run in turn. Each thread is a fiber that runs until it reaches a barrier or a warp-wide instruction, so a
// missing barrier reads what has not been written yet, and reliably fails. A block that waits for mail from the rest of
// its cluster runs again from the start, once they have had their turns.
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

constexpr int MAX_CLUSTER = 16, MAX_SHARED_WORDS = 1 << 16;

struct Mailbox {
  struct Letter { int place, barrier; unsigned word; bool has_landed; } letters[MAX_SHARED_WORDS];
  int size;
  bool is_posted[MAX_SHARED_WORDS];
};

Mailbox mailboxes[MAX_CLUSTER], *own_mailbox;
long num_posted;

int word_index(const void* place) { return (static_cast<const unsigned char*>(place) - shared_memory) / 4; }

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

constexpr int GUARD_BYTES = 4096;

// A block must outlive whatever is sent to it.
bool all_mail_has_landed(int cluster) {
  for (const Mailbox* mailbox = mailboxes; mailbox < mailboxes + cluster; mailbox++)
    for (int i = 0; i < mailbox->size; i++)
      if (!mailbox->letters[i].has_landed) return false;
  return true;
}

bool run_cluster(unsigned first_block, int cluster, int threads, int shared_bytes) {
  for (Mailbox* mailbox = mailboxes; mailbox < mailboxes + cluster; mailbox++)
    while (mailbox->size) mailbox->is_posted[mailbox->letters[--mailbox->size].place] = false;
  for (;;) {
    const long at_start = num_posted;
    bool finished = true;
    for (unsigned block = first_block; block < first_block + cluster; block++) {
      blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
      own_mailbox = &mailboxes[block - first_block];
      for (int i = 0; i < own_mailbox->size; i++) own_mailbox->letters[i].has_landed = false;
      memset(shared_memory, 0xFF, shared_bytes + GUARD_BYTES);  // NaN in every format.
      finished &= run_block(threads, block % 2);
      for (int i = 0; i < GUARD_BYTES; i++)
        if (shared_memory[shared_bytes + i] != 0xFF) return false;
    }
    if (finished) return all_mail_has_landed(cluster);
    if (num_posted == at_start) return false;
  }
}

}  // namespace

void post(int rank, const void* place, unsigned word, const void* barrier) {
  Mailbox& mailbox = mailboxes[rank];
  if (mailbox.is_posted[word_index(place)]) return;
  mailbox.is_posted[word_index(place)] = true, num_posted++;
  mailbox.letters[mailbox.size++] = {word_index(place), word_index(barrier), word};
}

int deliver(const void* barrier) {
  int bytes = 0;
  for (int i = 0; i < own_mailbox->size; i++) {
    Mailbox::Letter& letter = own_mailbox->letters[i];
    if (letter.has_landed || letter.barrier != word_index(barrier)) continue;
    reinterpret_cast<unsigned*>(shared_memory)[letter.place] = letter.word;
    letter.has_landed = true, bytes += 4;
  }
  return bytes;
}

bool run_grid(dim3 grid, int cluster, int threads, int shared_bytes, void (*body)()) {
  shared_memory = static_cast<unsigned char*>(aligned_alloc(128, (shared_bytes + GUARD_BYTES + 127) / 128 * 128));
  gridDim = grid, thread_body = body;
  bool sound = true;
  for (unsigned block = 0; sound && block < grid.x * grid.y * grid.z; block += cluster)
    sound = run_cluster(block, cluster, threads, shared_bytes);
  free(shared_memory);
  return sound;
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
