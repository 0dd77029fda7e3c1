// Averages the outputs of the blocks that shared a sequence's keys, by their softmax mass. The grid is attention's, and
// each of a sequence's blocks takes a share of the columns. A dependent launch costs less here than an atomic counter.
#include <attention_work.cuh>

struct Args {
  const Work* work;
  const bf16* split_out;
  const float* split_log_mass;
  bf16* out;
  int num_items;
};

// The loads of BATCH splits are in flight at once: latency is the cost here.
DEVICE Packed<4> merged(const Args& args, const Work& work, int query, int column) {
  float out[4] = {}, mass = 0.f, maximum = LOWEST;
  for (int first = 0; first < work.num_splits; first += BATCH) {
    Packed<4> parts[BATCH];
    float log_mass[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int index = work.split_index(first, query) + i * KV_HEADS * QUERIES;
      const bool present = first + i < work.num_splits;
      parts[i] = present ? load<4>(args.split_out + index * HEAD_DIM + column) : Packed<4>{};
      log_mass[i] = present ? args.split_log_mass[index] : minus_infinity();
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
#pragma unroll
  for (int c = 0; c < 4; c++) out[c] = __fdividef(out[c], mass);
  return pack(out);
}

KERNEL(merge_splits) {
  if (!LATE) launch_dependents();
  const Work work = read_work(args.work, args.num_items);
  wait_for_inputs();
  if (LATE) launch_dependents();
  if (work.num_splits <= 1) return;
  const int stride = 4 * THREADS * work.num_splits;
  for (int at = 4 * (work.split * THREADS + threadIdx.x); at < work.num_queries() * HEAD_DIM; at += stride)
    store(args.out + work.output_of(at / HEAD_DIM) + at % HEAD_DIM, merged(args, work, at / HEAD_DIM, at % HEAD_DIM));
}
