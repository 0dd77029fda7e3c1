// The attention of attention.cuh for a few decodes in a sliding window, in one launch. The blocks of a cluster split a
// work item's keys, and then merge their outputs through distributed shared memory, each taking some of the columns.
#include <attention/attention.cuh>
#include <runtime/cluster.cuh>

constexpr int COLUMNS = HEAD_DIM / CLUSTER;

static_assert(DECODE && !SHARES && COLUMNS % 4 == 0);

struct Splits {
  bf16 out[CLUSTER][QUERIES][COLUMNS];
  float lse[QUERIES][CLUSTER];
};

struct ClusterShared : Shared {
  Inbox<Splits> splits;
};
static_assert(sizeof(ClusterShared) == SHARED_BYTES);

DEVICE void send(const Block& block, const Softmax& softmax, Inbox<Splits>& splits) {
  const int own = block.work.split;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int query = block.query_of(half);
    if (query >= block.work.num_queries()) continue;
    const float factor = __fdividef(FP8_CACHE ? block.args.value_scale : 1.f, softmax.sum(half));
    for_each_output(softmax.out, half, factor, block.member * OUT_TILES, [&](int column, const auto& values) {
      splits.send(column / COLUMNS, &splits.items.out[own][query][column % COLUMNS], values.pairs);
    });
    const u32 lse[1] = {__float_as_uint(softmax.lse(half))};
    for (int rank = 4 * block.member + block.lane % 4; rank < CLUSTER; rank += 4 * TEAM)
      splits.send(rank, &splits.items.lse[query][own], lse);
  }
}

DEVICE void merge(const Block& block, const Splits& splits) {
  for (int at = 2 * threadIdx.x; at < block.work.num_queries() * COLUMNS; at += 2 * THREADS) {
    const int query = at / COLUMNS, column = at % COLUMNS;
    float maximum = LOWEST, sum = 0.f, out[2] = {};
#pragma unroll
    for (const float lse : splits.lse[query]) maximum = fmaxf(maximum, lse);
#pragma unroll
    for (int split = 0; split < CLUSTER; split++) {
      const float weight = fast_exp2(splits.lse[query][split] - maximum);
      const Bf16s<2> part = load<2>(&splits.out[split][query][column]);
      sum += weight, out[0] += weight * part[0], out[1] += weight * part[1];
    }
    out[0] = __fdividef(out[0], sum), out[1] = __fdividef(out[1], sum);
    store(block.args.out + block.work.output_of(query, block.kv_head) + block.work.split * COLUMNS + column, pack(out));
  }
}

// The grid is (KV_HEADS * CLUSTER, work items), and no item is split already.
CLUSTER_KERNEL(cluster_attention) {
  if (!LATE_TRIGGER) pdl_trigger();
  Work work = read_work(args.work, args.num_items);
  if (work.num_rows == 0) return late_pdl_wait();
  work.split = blockIdx.x % CLUSTER, work.num_splits = CLUSTER;
  ClusterShared& shared = *reinterpret_cast<ClusterShared*>(dynamic_shared());
  if (threadIdx.x == 0) shared.splits.prepare(work.num_queries() * (sizeof(Splits) / QUERIES));
  const Block block(args, shared, work, blockIdx.x / CLUSTER);
  sync_cluster();
  send(block, block.attend(), shared.splits);
  shared.splits.wait();
  merge(block, shared.splits.items);
  if (OVERLAPS) late_pdl_wait();
}
