// Copies the experts that a step needs from pinned host memory to the staging area, each once, and counts the uses of
// all experts. offload.py describes the slots. With `slot_bytes` of zero it only counts.
//
// With LISTED the experts are those whose lists have a token. Otherwise it picks them from the scores of up to four
// tokens, as expert_gemv.cu will. Every warp works that out for itself, and the whole grid shares each expert's copy.
#include <moe/expert_lists.cuh>
#include <moe/routing.cuh>

struct Args {
  const Row* rows;
  const bf16* scores;
  const int* counts;
  const int* slots;
  const u8* host;
  u8* staging;
  int* uses;  // The steps that needed each expert, and at MAX_EXPERTS the count of copies.
  float score_scale;
  int tokens;
  int resident;
  int slot_bytes;
};

constexpr int NONE = -1;
constexpr int LOADS = 4;  // In flight for each thread. The bus is saturated by about 100 KB, and a block has 8 KB.

// The i-th of the four experts that this lane answers for, if the step needs it. Two lanes may have the same.
DEVICE int needed_expert(const Args& args, int i) {
  if constexpr (LISTED) {
    const int expert = 32 * i + threadIdx.x % 32;
    return args.counts[expert] ? expert : NONE;
  }
  if (i >= args.tokens || args.rows[i].slot < 0) return NONE;
  Scores scores;
  scores.load(args.scores + i * EXPERTS);
  return Choice(scores, args.score_scale).expert;
}

// A warp's load is 512 adjacent bytes, so the bus carries requests of the largest size, 128 bytes.
DEVICE void copy(const uint4* from, uint4* to, int count) {
#pragma unroll 1
  for (int first = blockIdx.x * LOADS * THREADS + threadIdx.x; first < count; first += gridDim.x * LOADS * THREADS) {
    uint4 pieces[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + i * THREADS < count) pieces[i] = from[first + i * THREADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (first + i * THREADS < count) to[first + i * THREADS] = pieces[i];
  }
}

KERNEL(fetch_experts) {
  pdl_trigger();
  pdl_wait();  // The layer before may still be reading the staging area.
  int experts[4];
  u32 slots[4];  // Zero is always a slot on the GPU.
#pragma unroll
  for (int i = 0; i < 4; i++) experts[i] = needed_expert(args, i);
#pragma unroll
  for (int i = 0; i < 4; i++) slots[i] = experts[i] == NONE ? 0 : args.slots[experts[i]];

  // The distinct slots from the highest down, until one is on the GPU.
  u32 num_copies = 0;
#pragma unroll 1
  for (u32 slot = MAX_EXPERTS;; num_copies++) {
    u32 next = 0;
#pragma unroll
    for (const u32 own : slots) next = own < slot ? max(next, own) : next;
    slot = __reduce_max_sync(~0u, next);
    if (slot < args.resident) break;
    const u64 at = u64(slot - args.resident) * args.slot_bytes;
    copy(reinterpret_cast<const uint4*>(args.host + at), reinterpret_cast<uint4*>(args.staging + at),
         args.slot_bytes / 16);
  }

  if (blockIdx.x > 0 || threadIdx.x >= 32) return;
  // All read before any writes, so an expert that several tokens chose counts once. The counts wrap.
  u32 uses[4];
#pragma unroll
  for (int i = 0; i < 4; i++) uses[i] = experts[i] == NONE ? 0 : args.uses[experts[i]];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (experts[i] != NONE) args.uses[experts[i]] = uses[i] + 1;
  if (threadIdx.x == 0) args.uses[MAX_EXPERTS] += num_copies;
}
