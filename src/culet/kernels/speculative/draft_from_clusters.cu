// The centroid head's candidates. PARTS blocks of a sequence score the tokens of each of its best clusters, for
// choose_draft.cu. Each block ranks the centroids itself, to save a kernel. The reference is
// `cluster_logits_reference`.
#include <sampling/draws.cuh>

struct Args {
  const bf16* centroid_scores;
  const bf16* hidden;
  const bf16* norm;
  const bf16* table;
  const int* tokens;
  u64* candidates;
  float eps;
  int scores_stride;
};

constexpr int THREAD_CLUSTERS = ceil_div(CLUSTERS, THREADS);
constexpr int BATCH = 16 / PARTS;  // Rows of the table that a warp loads at once.
constexpr int TEAM = SEARCHED <= THREADS / 8 ? 4 : 1, TEAMS = THREADS / TEAM;  // Of adjacent lanes, in the ranking.

static_assert(SEARCHED <= THREADS && CLUSTERS < 1 << 16 && WIDTH % 8 == 0);

// A score and its cluster in one integer, so that no two are equal and none is zero.
DEVICE u32 key_of(bf16 score, int cluster) {
  return u32(score.bits ^ (score.bits >> 15 ? 0xFFFF : 0x8000)) << 16 | (0xFFFF - cluster);
}

// By a team, and every lane of its warp must come.
DEVICE int count_above(const u32* keys, int count, u32 key) {
  int above = 0;
#pragma unroll 16
  for (int i = 0; i < count; i += TEAM)
    if (const int own = i + threadIdx.x % TEAM; own < count) above += keys[own] > key;
  return across_lanes<TEAM>(above, Add{});
}

// Ranks by counting, in two rounds. The SEARCHED-th best of the teams' maxima is a floor that few other keys reach.
DEVICE int cluster_of_rank(const bf16* scores, int rank) {
  alignas(16) __shared__ u32 maxima[TEAMS];
  alignas(16) __shared__ u32 finalists[SEARCHED * TEAM * THREAD_CLUSTERS];
  __shared__ u32 floor;
  __shared__ int num_finalists, found;
  const int team = threadIdx.x / TEAM;
  u32 keys[THREAD_CLUSTERS], maximum = 0;
#pragma unroll
  for (int i = 0; i < THREAD_CLUSTERS; i++) {
    const int cluster = i * THREADS + threadIdx.x % TEAM * TEAMS + team;
    keys[i] = cluster < CLUSTERS ? key_of(scores[cluster], cluster) : 0;
    maximum = max(maximum, keys[i]);
  }
  maxima[team] = maximum = across_lanes<TEAM>(maximum, Larger{});
  __syncthreads();
  if (count_above(maxima, TEAMS, maximum) == SEARCHED - 1) floor = maximum, num_finalists = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < THREAD_CLUSTERS; i++)
    if (keys[i] >= floor) finalists[atomicAdd(&num_finalists, 1)] = keys[i];
  __syncthreads();
  for (int first = 0; first < num_finalists; first += TEAMS) {
    const u32 key = first + team < num_finalists ? finalists[first + team] : 0;  // Zero ranks past the last.
    if (count_above(finalists, num_finalists, key) == rank) found = 0xFFFF - (key & 0xFFFF);
  }
  __syncthreads();
  return found;
}

// Scores BATCH table rows from `first`. Lane i gets row i.
DEVICE Ranked score_batch(const Args& args, int first, int last) {
  const int lane = threadIdx.x % 32;
  const int token = args.tokens[min(first + lane % BATCH, last)];
  float sums[BATCH] = {}, squares = 0.f;
  for (int column = 8 * lane; column < WIDTH; column += 8 * 32) {
    Bf16s<8> weights[BATCH];
#pragma unroll
    for (int row = 0; row < BATCH; row++)
      weights[row] = load<8>(args.table + u64(min(first + row, last)) * WIDTH + column);
    const Bf16s<8> hidden = load<8>(args.hidden + blockIdx.y * WIDTH + column), norm = load<8>(args.norm + column);
#pragma unroll
    for (int i = 0; i < 8; i++) squares += hidden[i] * hidden[i];
#pragma unroll
    for (int row = 0; row < BATCH; row++)
#pragma unroll
      for (int i = 0; i < 8; i++) sums[row] += weights[row][i] * (hidden[i] * norm[i]);
  }
  float own = 0.f;
#pragma unroll
  for (int row = 0; row < BATCH; row++) {
    const float logit = reduce_lanes<32>(sums[row], Sum());
    if (row == lane % BATCH) own = logit;
  }
  return ranked(own * rsqrtf(reduce_lanes<32>(squares, Sum()) / WIDTH + args.eps), token);
}

KERNEL(draft_from_clusters) {
  pdl_trigger();
  pdl_wait();
  const bf16* scores = args.centroid_scores + blockIdx.y * args.scores_stride;
  const int rank = blockIdx.x / PARTS, first = cluster_of_rank(scores, rank) * CLUSTER_TOKENS;
  u64* candidates = args.candidates + (blockIdx.y * SEARCHED + rank) * CLUSTER_TOKENS;
  const int lane = threadIdx.x % 32, warp = blockIdx.x % PARTS * WARPS + threadIdx.x / 32;
  for (int row = warp * BATCH; row < CLUSTER_TOKENS; row += PARTS * WARPS * BATCH) {
    const Ranked candidate = score_batch(args, first + row, first + CLUSTER_TOKENS - 1);
    if (lane < BATCH && row + lane < CLUSTER_TOKENS) candidates[row + lane] = candidate;
  }
}
