// Averages the outputs of the blocks that shared a sequence's keys, by their softmax mass. The grid is attention's, and
// each of a sequence's blocks takes a share of the columns. A dependent launch costs less here than an atomic counter.
// With PREFIX_QUERIES, blocks of so many queries have read the prefixes that sequences share, and theirs count too.
#include <attention_work.cuh>

struct Args {
  const Work* work;
  const Share* shares;
  const bf16* split_out;
  const float* split_log_mass;
  const bf16* prefix_out;
  const float* prefix_log_mass;
  bf16* out;
  int num_items;
};

// Of four columns of one query.
struct Average {
  float out[4] = {}, mass = 0.f, maximum = LOWEST;

  // For splits whose indices lie STRIDE apart. The loads of BATCH are in flight at once: latency is the cost here.
  template <int STRIDE>
  DEVICE void add(const bf16* columns, const float* log_masses, int first_index, int num_splits) {
    for (int first = 0; first < num_splits; first += BATCH) {
      Packed<4> parts[BATCH];
      float log_mass[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int index = first_index + (first + i) * STRIDE;
        const bool present = first + i < num_splits;
        parts[i] = present ? load<4>(columns + index * HEAD_DIM) : Packed<4>{};
        log_mass[i] = present ? log_masses[index] : minus_infinity();
      }
      const float earlier = maximum;
#pragma unroll
      for (int i = 0; i < BATCH; i++) maximum = fmaxf(maximum, log_mass[i]);
      const float shrink = fast_exp2(earlier - maximum);
      mass *= shrink;
#pragma unroll
      for (int c = 0; c < 4; c++) out[c] *= shrink;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const float weight = fast_exp2(log_mass[i] - maximum);
        mass += weight;
#pragma unroll
        for (int c = 0; c < 4; c++) out[c] += weight * parts[i][c];
      }
    }
  }
};

DEVICE Packed<4> merged(const Args& args, const Work& work, int query, int column) {
  const Share share = PREFIX_QUERIES ? args.shares[work.row_of(query)] : Share{};
  const int own = work.split_index(0, query), shared = share.first_index + blockIdx.x * PREFIX_QUERIES + query % GROUP;
  Average average;
  average.add<KV_HEADS * QUERIES>(args.split_out + column, args.split_log_mass, own, work.num_splits);
  average.add<KV_HEADS * PREFIX_QUERIES>(args.prefix_out + column, args.prefix_log_mass, shared, share.num_splits);
#pragma unroll
  for (float& value : average.out) value = __fdividef(value, average.mass);
  return pack(average.out);
}

KERNEL(merge_splits) {
  launch_dependents();
  const Work work = read_work(args.work, args.num_items);
  wait_for_inputs();
  if (work.num_splits <= (PREFIX_QUERIES ? 0 : 1)) return;
  const int stride = 4 * THREADS * work.num_splits;
  for (int at = 4 * (work.split * THREADS + threadIdx.x); at < work.num_queries() * HEAD_DIM; at += stride)
    store(args.out + work.output_of(at / HEAD_DIM) + at % HEAD_DIM, merged(args, work, at / HEAD_DIM, at % HEAD_DIM));
}
