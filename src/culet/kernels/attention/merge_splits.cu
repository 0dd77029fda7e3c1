// Split-KV reduction. It uses attention's grid, and a sequence's blocks divide the output columns. A second kernel
// under PDL costs less here than an atomic counter in the first.
#include <attention/splits.cuh>

KERNEL(merge_splits) {
  pdl_trigger();
  const Work work = read_work(args.work, args.num_items);
  // Idle blocks leave at once, since their registers would keep the next GEMV off an SM. The first must still wait.
  const bool is_idle = !is_split(work) || 4 * work.split * THREADS >= work.num_queries() * HEAD_DIM;
  if (!is_idle || blockIdx.x + blockIdx.y == 0) pdl_wait();
  if (is_idle) return;
  const int stride = 4 * THREADS * work.num_splits;
  for (int at = 4 * (work.split * THREADS + threadIdx.x); at < work.num_queries() * HEAD_DIM; at += stride) {
    const Merged<4> merged(args, work, blockIdx.y - work.split, blockIdx.x, at / HEAD_DIM, at % HEAD_DIM);
    store(static_cast<bf16*>(args.out) + work.output_of(at / HEAD_DIM) + at % HEAD_DIM, pack(merged.out));
  }
}
