// FlashAttention on mma.sync: causal GQA over a paged KV cache, for any head_dim, with or without a sliding window.
//
// A block takes a few adjacent tokens of one sequence with all the query heads of one KV head, so each key is read
// once. Its warps split a tile by keys for QK^T and by columns for PV, which lets head_dim 512 fit in registers.
//
// attention.cu and cluster_attention.cu differ in what they do with the result.
//
// DECODE: few queries, with split-KV. Earlier steps' keys load before the PDL wait.
// EARLIER_ROWS: how many keys before the block's tokens may also be new, when a sequence's drafts span several blocks.
// RAW: fuses the norms and RoPE of rotate.cu and, if OWNS_KV, the KV cache write. A block that needs the new keys
// of another prepares them too, and both write the same bytes.
// SHARES: skips the row's shared prefix, which another kernel reads once for several sequences (cascade attention).
// OVERLAPS: runs concurrently with the preceding prefill or prefix kernel. That one is launched without PDL, so stream
// order has made the inputs of both final before either starts.
// SEES_AHEAD: tokens attend bidirectionally within an image or a drafter's block, whose keys are already cached.
#pragma once
#include <attention/tiles.cuh>
#include <attention/work.cuh>
#include <attention/qkv_head.cuh>

struct Args {
  const bf16* qkv;
  const bf16* q_norm;
  const bf16* k_norm;
  const float* rope;
  const Row* rows;
  const Work* work;
  const Share* shares;
  const int* page_table;
  Cached* cache;
  bf16* out;
  bf16* split_out;
  float* split_lse;
  float eps;
  float score_scale;  // Includes the FP8 key scale.
  float value_scale;
  float inverse_key_scale;
  float inverse_value_scale;
  int num_items;
  int qkv_stride;
  int rope_stride;
  int table_stride;
  int page_stride;
};

constexpr int TEAM = WARPS / (QUERIES / 16);  // The warps that share 16 queries.
constexpr int QK_WARPS = smaller(TEAM, KEYS / 8);
constexpr int SCORE_TILES = KEYS / 8 / QK_WARPS;
constexpr int OUT_TILES = HEAD_DIM / 8 / TEAM;
constexpr int PIECES = HEAD_DIM / 8;  // 16-byte vectors in a bf16 head.
constexpr int TILE_PAGES = KEYS / PAGE_TOKENS;

static_assert(OUT_TILES % 2 == 0 && KEYS % PAGE_TOKENS == 0 && GROUP <= QUERIES && (!RAW || (DECODE && !SEES_AHEAD)));

using Tile = Heads<Cached, KEYS>;

struct Shared {
  Heads<u16, QUERIES> q;  // Q and P are in the format of `pack_operand`.
  Tile kv[STAGES][2];
  u16 probs[QUERIES][KEYS + 8];
  float maxima[QUERIES][QK_WARPS];
};

struct Pages {
  int ids[TILE_PAGES];
};

// Online softmax state for a lane's two queries, in the mma accumulator layout.
struct Softmax {
  float out[OUT_TILES][4] = {};
  float row_sum[4] = {};
  float maximum[2] = {LOWEST, LOWEST};

  DEVICE float sum(int half) const { return fmaxf(row_sum[2 * half], 1e-30f); }
  DEVICE float lse(int half) const { return maximum[half] + log2f(sum(half)); }
};

struct Block {
  const Args& args;
  Shared& shared;
  const Work work;
  const int kv_head, lane = threadIdx.x % 32, member = threadIdx.x / 32 % TEAM;
  const int first_query = threadIdx.x / 32 / TEAM * 16;
  const int* page_table;
  int first_new, end_new;  // The positions of this block's tokens.
  int num_earlier = EARLIER_ROWS;  // The new keys before them: exact if this block prepares keys, and else a bound.
  int first_key, num_tiles;
  int most_ahead, ahead[2];  // With SEES_AHEAD, visible future positions: the block's, and each query's.

  DEVICE Block(const Args& args, Shared& shared, Work work, int kv_head)
      : args(args), shared(shared), work(work), kv_head(kv_head) {
    const Row row = args.rows[work.first_row];
    page_table = args.page_table + row.slot * args.table_stride;
    first_new = row.position, end_new = row.position + work.num_rows;
    if (RAW && OWNS_KV && EARLIER_ROWS > 0) {
      num_earlier = 0;
#pragma unroll
      for (int back = 1; back <= EARLIER_ROWS; back++) {
        // The slot alone would not do: a block drafter's padding repeats its first sequence.
        const Row earlier = args.rows[max(work.first_row - back, 0)];
        num_earlier += (back <= work.first_row) & (earlier.slot == row.slot) & (earlier.position == first_new - back);
      }
    }
    if (SEES_AHEAD) {
      most_ahead = work.most_ahead(args.rows);
      ahead[0] = work.ahead_of(args.rows, query_of(0)), ahead[1] = work.ahead_of(args.rows, query_of(1));
    }
    const int first_own = SHARES ? args.shares[work.first_row].num_keys : 0;
    const int first_visible = WINDOW ? max(first_new - WINDOW + 1, 0) / PAGE_TOKENS * PAGE_TOKENS : first_own;
    const int all_tiles = ceil_div(end_key() - first_visible, KEYS);
    const int first_tile = all_tiles * work.split / work.num_splits;
    first_key = first_visible + first_tile * KEYS;
    num_tiles = all_tiles * (work.split + 1) / work.num_splits - first_tile;
  }

  DEVICE int end_key() const { return SEES_AHEAD ? end_new + most_ahead : end_new; }

  DEVICE Pages pages_of(int tile) const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < TILE_PAGES; i++)
      pages.ids[i] = page_table[min(first_key + tile * KEYS + i * PAGE_TOKENS, end_key() - 1) / PAGE_TOKENS];
    return pages;
  }

  // Loads a tile's `wanted` positions with cp.async. Those past the last key are zero-filled, as they may hold NaN.
  template <class Wanted>
  DEVICE void load_tile(int tile, const Pages& pages, Wanted wanted) const {
#pragma unroll
    for (int page = 0; page < TILE_PAGES; page++)
      for_each_piece<PAGE_TOKENS, Tile::PIECES>([&](int offset, int piece) {
        const int key = page * PAGE_TOKENS + offset, position = first_key + tile * KEYS + key;
        if (!wanted(position)) return;
        const bool is_known = position < end_key();
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const Cached* source = cache_row(args, pages.ids[page], half * KV_HEADS + kv_head, offset);
          uint4* target = shared.kv[tile % STAGES][half].piece(key, piece);
          if (EVICT_FIRST) cp_async(target, source + Tile::RUN * piece, is_known, evict_first_policy());
          else cp_async(target, source + Tile::RUN * piece, is_known);
        }
      });
  }

  template <class Wanted>
  DEVICE void fill_pipeline(const Pages (&pages)[STAGES], Wanted wanted) const {
#pragma unroll
    for (int tile = 0; tile < STAGES; tile++)
      if (tile < num_tiles) load_tile(tile, pages[tile], wanted);
  }

  DEVICE bool is_new(int position) const { return position >= first_new - num_earlier && position < end_key(); }

  DEVICE void load_queries() const {
    for_each_piece<QUERIES, PIECES>([&](int query, int piece) {
      const bf16* head = args.qkv + u64(work.row_of(query)) * args.qkv_stride + work.head_of(query, kv_head) * HEAD_DIM;
      if (!FP8_CACHE) return cp_async(shared.q.piece(query, piece), head + 8 * piece, query < work.num_queries());
      const Bf16s<8> q = query < work.num_queries() ? load<8>(head + 8 * piece) : Bf16s<8>{};
      store(shared.q.piece(query, piece), pack_operand<8>({q[0], q[1], q[2], q[3], q[4], q[5], q[6], q[7]}));
    });
  }

  // Norm and RoPE, one warp per head: every query, and the new keys and values that fall in this block's tiles.
  DEVICE void prepare_heads() const {
    const int num_jobs = work.num_queries() + (OWNS_KV ? 2 * (num_earlier + work.num_rows) : 0);
    for (int job = threadIdx.x / 32; job < num_jobs; job += WARPS) {
      const int token = (job - work.num_queries()) / 2 - num_earlier, half = (job - work.num_queries()) % 2;
      const int key = first_new + token - first_key, cache_head = half * KV_HEADS + kv_head;
      const bool is_query = !OWNS_KV || job < work.num_queries();
      if (!is_query && (key < 0 || key >= num_tiles * KEYS)) continue;
      const int page = is_query ? 0 : page_table[(first_new + token) / PAGE_TOKENS];
      const int row = is_query ? work.row_of(job) : work.first_row + token;
      const int head = is_query ? work.head_of(job, kv_head) : HEADS + cache_head;
      prepare_head(args, row, head, [&](int column, const float (&values)[RUN]) {
        if (is_query) return store(shared.q.at(job, column), pack_operand(values));
        store_cached(cache_row(args, page, cache_head, first_new + token) + column, values);
        if (key < STAGES * KEYS) store_cached(shared.kv[key / KEYS][half].at(key % KEYS, column), values);
      });
    }
  }

  // S = QK^T for this warp's keys and 16 queries, masked and scaled for exp2.
  DEVICE void score(float (&scores)[SCORE_TILES][4], int tile) const {
    float second[SCORE_TILES][4] = {};
    mma_qk(scores, second, shared.q, first_query, shared.kv[tile % STAGES][0], 8 * member * SCORE_TILES);
#pragma unroll
    for (int j = 0; j < SCORE_TILES; j++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int key = first_key + tile * KEYS + 8 * (member * SCORE_TILES + j) + lane % 4 * 2 + i % 2;
        const int distance = first_new + query_of(i / 2) / GROUP - key;
        const bool visible = distance >= (SEES_AHEAD ? -ahead[i / 2] : 0) && (!WINDOW || distance < WINDOW);
        scores[j][i] = visible ? (scores[j][i] + second[j][i]) * (args.score_scale * LOG2_E) : minus_infinity();
      }
  }

  DEVICE int query_of(int half) const { return first_query + lane / 4 + 8 * half; }

  // Online softmax: writes P to shared memory, and rescales the accumulators to the new row maxima.
  DEVICE void softmax_step(Softmax& softmax, int tile) const {
    float scores[SCORE_TILES][4] = {};
    if (member < QK_WARPS) {
      score(scores, tile);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float maximum = LOWEST;
#pragma unroll
        for (int j = 0; j < SCORE_TILES; j++)
          maximum = fmaxf(maximum, fmaxf(scores[j][2 * half], scores[j][2 * half + 1]));
        maximum = reduce_lanes<4>(maximum, Max());
        if (lane % 4 == 0) shared.maxima[query_of(half)][member] = maximum;
      }
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float maximum = softmax.maximum[half];
#pragma unroll
      for (int warp = 0; warp < QK_WARPS; warp++) maximum = fmaxf(maximum, shared.maxima[query_of(half)][warp]);
      const float rescale = fast_exp2(softmax.maximum[half] - maximum);
      softmax.maximum[half] = maximum;
      softmax.row_sum[2 * half] *= rescale;
#pragma unroll
      for (int j = 0; j < OUT_TILES; j++) softmax.out[j][2 * half] *= rescale, softmax.out[j][2 * half + 1] *= rescale;
      if (member >= QK_WARPS) continue;
#pragma unroll
      for (int j = 0; j < SCORE_TILES; j++) {
        const float probs[2] = {fast_exp2(scores[j][2 * half] - maximum),
                                  fast_exp2(scores[j][2 * half + 1] - maximum)};
        store(&shared.probs[query_of(half)][8 * (member * SCORE_TILES + j) + lane % 4 * 2], pack_operand(probs));
      }
    }
    __syncthreads();
  }

  DEVICE void accumulate_pv(Softmax& softmax, int tile) const {
    constexpr u32 ONES = FP8_CACHE ? 0x3C003C00u : 0x3F803F80u;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      u32 probs[4];
      ldmatrix(probs, &shared.probs[first_query + lane % 16][key + lane / 16 * 8]);
      // Multiplying by ones gives every warp the row sums of P as it was rounded.
      (FP8_CACHE ? mma_f16 : mma)(softmax.row_sum, probs, ONES, ONES);
      mma_pv(softmax.out, probs, shared.kv[tile % STAGES][1], key, member * OUT_TILES);
    }
  }

  // Waits for the kernel before, unless it OVERLAPS, and goes through this block's keys.
  DEVICE Softmax attend() const {
    const auto every = [](int) { return true; };
    Pages first_pages[STAGES];
#pragma unroll
    for (int tile = 0; tile < STAGES; tile++) first_pages[tile] = pages_of(tile);
    if (DECODE) fill_pipeline(first_pages, [&](int position) { return !is_new(position); });
    if (RAW && HEAD_NORM && threadIdx.x < 1 + OWNS_KV)
      prefetch_l2(threadIdx.x ? args.k_norm : args.q_norm, 2 * HEAD_DIM);

    if (!OVERLAPS) pdl_wait();
    if (LATE_TRIGGER) pdl_trigger();
    if (!DECODE) fill_pipeline(first_pages, every);
    else if (!(RAW && OWNS_KV)) fill_pipeline(first_pages, [&](int position) { return is_new(position); });
    if (RAW) prepare_heads();
    else load_queries();
    cp_async_commit();
    cp_async_wait<0>();

    Softmax softmax;
    for (int tile = 0; tile < num_tiles; tile++) {
      const bool refills = tile + STAGES < num_tiles;
      const Pages pages = refills ? pages_of(tile + STAGES) : Pages{};
      cp_async_wait<STAGES - 1>();
      __syncthreads();
      softmax_step(softmax, tile);
      accumulate_pv(softmax, tile);
      if (refills) {
        __syncthreads();
        load_tile(tile + STAGES, pages, every);
      }
      cp_async_commit();
    }
    return softmax;
  }
};

// For a block that skipped the PDL wait. Some must wait to keep stream order; with OVERLAPS the rest free their SMs.
DEVICE void late_pdl_wait() {
  if (!OVERLAPS || blockIdx.y == 0) pdl_wait();
}
