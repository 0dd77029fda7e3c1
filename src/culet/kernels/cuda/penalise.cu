// Copies logits, less the penalties for the tokens up to each row's own. A block counts the occurrences of BLOCK_TOKENS
// ids in shared memory. The twin is `penalise_twin`.
#include <common.cuh>

struct Penalties {
  float presence;
  float frequency;
  float repetition;
  int prompt_length;
};

struct Args {
  const float* logits;
  const Row* rows;
  const Penalties* penalties;
  const int* history;
  float* out;
  int history_stride;
  int vocab_size;
};

KERNEL(penalise) {
  __shared__ int reply_counts[BLOCK_TOKENS];
  __shared__ bool seen[BLOCK_TOKENS];
  launch_dependents();
  for (int i = threadIdx.x; i < BLOCK_TOKENS; i += THREADS) reply_counts[i] = 0, seen[i] = false;
  wait_for_inputs();
  const Row row = args.rows[blockIdx.y];
  if (row.slot < 0) return;
  const Penalties penalties = args.penalties[row.slot];
  const int first_token = blockIdx.x * BLOCK_TOKENS;
  __syncthreads();

  if (penalties.presence != 0.f || penalties.frequency != 0.f || penalties.repetition != 1.f)
    for (int position = threadIdx.x; position <= row.position; position += THREADS) {
      const u32 i = args.history[row.slot * args.history_stride + position] - first_token;
      if (i >= BLOCK_TOKENS) continue;
      seen[i] = true;
      if (position >= penalties.prompt_length) atomicAdd(&reply_counts[i], 1);
    }
  __syncthreads();

  for (int i = threadIdx.x; i < min(BLOCK_TOKENS, args.vocab_size - first_token); i += THREADS) {
    const u64 at = u64(blockIdx.y) * args.vocab_size + first_token + i;
    float logit = args.logits[at];
    if (seen[i]) logit = logit > 0.f ? logit / penalties.repetition : logit * penalties.repetition;
    if (reply_counts[i]) logit -= penalties.frequency * reply_counts[i] + penalties.presence;
    args.out[at] = logit;
  }
}
