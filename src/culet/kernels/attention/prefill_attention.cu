// FlashAttention-2 on mma.sync, for prefill and shared prefixes on GPUs without wgmma, within 99 KB of shared memory.
//
// A warp keeps 16 queries by at most 256 columns of both Q and O in registers, and P never leaves them, so shared
// memory holds only K and V. At head_dim 512 a team of two warps takes half the columns each. They add up each other's
// partial scores, and both compute the softmax. Q and O fill the registers, so there are no producer warps.
//
// With three stages, half the warps lag: they reach a tile's barrier before they multiply the last tile's values.
// One of a scheduler's two warps then has MMAs to issue while the other does its softmax.
#include <attention/task.cuh>
#include <attention/tiles.cuh>

constexpr int COLUMNS = smaller(HEAD_DIM, 256), TEAM = HEAD_DIM / COLUMNS;
constexpr int RUN = 16 / sizeof(Cached), PIECES = COLUMNS / RUN;  // A piece is 16 bytes: RUN values of a key.
constexpr int SCORE_TILES = KEYS / 8, TILE_PAGES = KEYS / PAGE_TOKENS;
constexpr int CHAINS = SCORE_TILES < 4 ? 2 : 1;  // Accumulators per score, so that four mma's are independent.
constexpr int SPAN = 15 / GROUP + (16 % GROUP != 0);  // The most tokens from a warp's first query to its last.
constexpr bool STAGGERS = STAGES == 3;
constexpr float MAX_LOG_PROB = 8.f;  // Base 2, and well within fp16.

static_assert(TEAM <= 2 && (WARPS == 4 || WARPS == 8) && 16 * WARPS == QUERIES * TEAM);
static_assert(PAGE_TOKENS == 16 && KEYS % PAGE_TOKENS == 0 && (STAGES == 2 || (STAGGERS && TEAM == 1)));

// One warp's columns of a page of K or V. The swizzle spreads over all banks both one piece from each of eight rows, as
// V is read, and four pieces from each of two rows, as K is.
struct Page {
  uint4 pieces[PAGE_TOKENS][PIECES];

  DEVICE uint4* piece(u32 row, u32 index) {
    const u32 swizzle = row / 2 % 4 | (PIECES > 4 ? row % 2 * 4 : 0);
    return pieces[row] + index / 8 * 8 + (index % 8 ^ swizzle);
  }
};

using Tile = Page[TILE_PAGES];
using Stage = Tile[2][TEAM];  // Keys, then values.
using PartialScores = float4[SCORE_TILES][THREADS];  // They follow the stages, if there are teams.
static_assert(STAGES * sizeof(Stage) + (TEAM - 1) * sizeof(PartialScores) == SHARED_BYTES);

struct PageIds {
  int ids[TILE_PAGES];
};

// A lane has two queries, in the mma accumulator layout.
struct Warp : Task {
  using Task::Task;

  Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
  const u32 lane = threadIdx.x % 32, member = threadIdx.x / 32 % TEAM;
  const int warp_position = uniform(position + threadIdx.x / 32 / TEAM * 16 / GROUP);  // Of its first query.
  u32 q[COLUMNS / 16][4];
  float out[COLUMNS / 8][4] = {}, scores[SCORE_TILES][4];
  float row_sum[2] = {}, maximum[2] = {LOWEST, LOWEST};

  // What is seldom needed is read again, since holding it through the loop would spill registers.
  DEVICE Work reread_work() const { return args.work[blockIdx.y]; }

  DEVICE int query_of(int half) const { return threadIdx.x / 32 / TEAM * 16 + lane / 4 + 8 * half; }

  // A tile goes by the position of its first key, which saves the registers of a counter.
  DEVICE Stage& stage_of(u32 start) const { return stages[start / KEYS % STAGES]; }

  DEVICE PageIds pages_of(int start) const {
    PageIds pages;
#pragma unroll
    for (int i = 0; i < TILE_PAGES; i++) pages.ids[i] = page_of(start + i * PAGE_TOKENS);
    return pages;
  }

  // A thread copies from one row of each page. Rows past the last key are zero-filled, as they may hold NaN.
  DEVICE void load_tile(int start, const PageIds& pages) const {
    constexpr int ROW_THREADS = THREADS / PAGE_TOKENS;
    const u32 row = threadIdx.x / ROW_THREADS, first_piece = threadIdx.x % ROW_THREADS;
    if (start < end_key && first_piece < PIECES) {
#pragma unroll
      for (int page = 0; page < TILE_PAGES; page++) {
        const Cached* key = cache_row(args, pages.ids[page], blockIdx.x, row) + RUN * first_piece;
        const bool is_known = start + page * PAGE_TOKENS + row < end_key;
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int piece = 0; piece < TEAM * PIECES; piece += ROW_THREADS)
            cp_async(stage_of(start)[half][piece / PIECES][page].piece(row, first_piece) + piece % PIECES,
                     key + half * KV_HEADS * PAGE_TOKENS * HEAD_DIM + RUN * piece, is_known);
      }
    }
    cp_async_commit();
  }

  // A dot product allows any order of columns, so a lane takes every fourth piece of K whole, and those columns of Q.
  // Each mma gets four of them.
  DEVICE void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bf16* head = input_of(query_of(half)) + member * COLUMNS + lane % 4 * RUN;
#pragma unroll
      for (int step = 0; step < COLUMNS / 16; step += 2) {
        Bf16s<8> x = load<8>(head + 4 * step / RUN * 4 * RUN + 4 * step % RUN);
        if (FP8_CACHE) x = pack_operand<8>({x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]});
#pragma unroll
        for (int i = 0; i < 4; i++) q[step + i / 2][half + i % 2 * 2] = x.pairs[i];
      }
    }
  }

  // S = QK^T over this warp's columns.
  DEVICE void score(Tile& keys) {
    constexpr int STEPS = RUN / 4;  // Per piece.
    float sums[CHAINS][SCORE_TILES][4] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 4)
#pragma unroll
      for (int j = 0; j < SCORE_TILES; j++) {
        const Bf16s<8> k = load<8>(keys[j / 2].piece(lane / 4, piece + lane % 4) + j % 2 * 8 * PIECES);
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
          const int step = piece / 4 * STEPS + i;
          if constexpr (FP8_CACHE) {
            const u32 codes = k.pairs[i], nan = step == 0 && !HAS_FP8_CONVERSIONS ? nan_bits(codes) : 0;
            mma_f16(sums[i % CHAINS][j], q[step], fp8_to_f16<0>(codes) | nan, fp8_to_f16<1>(codes));
          } else {
            mma(sums[i % CHAINS][j], q[step], k.pairs[2 * i], k.pairs[2 * i + 1]);
          }
        }
      }
#pragma unroll
    for (int i = 0; i < 4 * SCORE_TILES; i++)
      scores[i / 4][i % 4] = sums[0][i / 4][i % 4] + (CHAINS > 1 ? sums[CHAINS - 1][i / 4][i % 4] : -0.f);
  }

  // Addition commutes, so both warps get the same bits. The next tile's barrier keeps them from overwriting too soon.
  DEVICE void add_partners_scores() {
    PartialScores& partial = *reinterpret_cast<PartialScores*>(stages + STAGES);
#pragma unroll
    for (int j = 0; j < SCORE_TILES; j++)
      partial[j][threadIdx.x] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
    __syncthreads();
#pragma unroll
    for (int j = 0; j < SCORE_TILES; j++) {
      const float4 other = partial[j][threadIdx.x ^ 32];
      scores[j][0] += other.x, scores[j][1] += other.y, scores[j][2] += other.z, scores[j][3] += other.w;
    }
  }

  // Only tiles on the diagonal or at the window's far edge need it.
  DEVICE void mask(int start) {
    if (PREFIX || (start + KEYS - 1 <= warp_position && (!WINDOW || warp_position + SPAN - start < WINDOW))) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int ahead = SEES_AHEAD ? reread_work().ahead_of(args.rows, query_of(half)) : 0;
      const int first_distance = position + query_of(half) / GROUP - start - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 2 * SCORE_TILES; i++) {
        const int distance = first_distance - i / 2 * 8 - i % 2;
        if (distance < -ahead || (WINDOW && distance >= WINDOW)) scores[i / 2][2 * half + i % 2] = minus_infinity();
      }
    }
  }

  // Lazy rescaling: a row maximum may be stale, which cancels out as long as P does not overflow.
  DEVICE void follow_maxima(float scale) {
    float raised[2] = {maximum[0], maximum[1]};
#pragma unroll
    for (int i = 0; i < 4 * SCORE_TILES; i++) raised[i / 2 % 2] = fmaxf(raised[i / 2 % 2], scores[i / 4][i % 4]);
    if (!__any_sync(~0u, fmaxf(raised[0] - maximum[0], raised[1] - maximum[1]) * scale > MAX_LOG_PROB)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float latest = reduce_lanes<4>(raised[half], Max()), rescale = fast_exp2((maximum[half] - latest) * scale);
      maximum[half] = latest, row_sum[half] *= rescale;
#pragma unroll
      for (auto& sums : out) sums[2 * half] *= rescale, sums[2 * half + 1] *= rescale;
    }
  }

  // Online softmax. Two tiles of S in the accumulator layout are one of P in the operand layout.
  DEVICE void softmax(u32 (&probs)[TILE_PAGES][4]) {
    const float scale = args.score_scale * LOG2_E;
    follow_maxima(scale);
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; pair++) {
      const float *two = &scores[pair / 2][pair % 2 * 2], offset = maximum[pair % 2] * scale;
      const float weights[2] = {fast_exp2(two[0] * scale - offset), fast_exp2(two[1] * scale - offset)};
      probs[pair / 4][pair % 4] = pack_operand(weights).pairs[0];
      row_sum[pair % 2] += weights[0] + weights[1];
    }
  }

  DEVICE void write() const {
    const Task task(args, reread_work());
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int query = query_of(half);
      const float total = reduce_lanes<4>(row_sum[half], Sum());
      const bool exists = query < task.work.num_queries();
      const float factor = __fdividef(args.value_scale, total);
      if (exists && member == 0 && lane % 4 == 0) task.store_lse(query, maximum[half], total);
      bf16* row = task.output_of(query) + member * COLUMNS;
      if (!FP8_CACHE) store_sectors(row, half, factor, exists);
      else if (exists) store_output(row, out, half, factor, 0);
    }
  }

  // Adjacent lanes trade a pair of columns, so that a quad fills a 32-byte sector, as it does anyway with FP8.
  DEVICE void store_sectors(bf16* row, int half, float factor, bool exists) const {
    const auto packed = [&](int j) { return pack_bf16(out[j][2 * half] * factor, out[j][2 * half + 1] * factor); };
    row += lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; j += 2) {
      const u32 even = packed(j), odd = packed(j + 1), other = __shfl_xor_sync(~0u, lane % 2 ? even : odd, 1);
      if (exists) store(row + 8 * j, Bf16s<4>{{lane % 2 ? other : even, lane % 2 ? odd : other}});
    }
  }

  DEVICE void run() {
    const bool lags = STAGGERS && threadIdx.x >= THREADS / 2;
    load_queries();  // First, as keys wait for the row and then the page table.
    load_tile(first_key, pages_of(first_key));
    PageIds pages = pages_of(first_key + KEYS);  // Read a tile early, to hide their latency.
    // After it a tile has landed, and every warp is done with the stage that the next one takes.
    const auto meet = [] { cp_async_wait<0>(), sync_consumers(); };
    const auto fetch = [&](int start) { load_tile(start, pages), pages = pages_of(start + KEYS); };
    if (lags) meet(), fetch(first_key + KEYS);  // Every block has a tile.
#pragma unroll 1
    for (int start = first_key; start < end_key; start += KEYS) {
      if (!lags) meet();
      if (!STAGGERS) fetch(start + KEYS);
      score(stage_of(start)[0][member]);
      if (TEAM > 1) add_partners_scores();
      mask(start);
      u32 probs[TILE_PAGES][4];
      softmax(probs);
      if (lags && start + KEYS < end_key) meet();
      if (STAGGERS) fetch(start + KEYS + lags * KEYS);
#pragma unroll
      for (int page = 0; page < TILE_PAGES; page++) mma_pv(out, probs[page], stage_of(start)[1][member][page], 0, 0);
    }
    write();
  }
};

// The grid is (KV_HEADS, work items).
WHOLE_SM_KERNEL(prefill_attention) {
  const Work work = read_work(args.work, args.num_items);
  pdl_wait_then_trigger();
  if (work.num_rows > 0) Warp(args, work).run();
}
