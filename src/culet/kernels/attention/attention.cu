// The attention of attention.cuh, with a block for each work item and KV head. Splits are left for merge_splits.cu.
#include <attention/attention.cuh>

static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void write(const Block& block, const Softmax& softmax) {
  const Args& args = block.args;
  const bool is_split = DECODE && (SHARES || block.work.num_splits > 1);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int query = block.query_of(half), index = own_split_index(query);
    if (query >= block.work.num_queries()) continue;
    bf16* out = is_split ? args.split_out + index * HEAD_DIM : args.out + block.work.output_of(query);
    const float factor = __fdividef(FP8_CACHE ? args.value_scale : 1.f, softmax.sum(half));
    store_output(out, softmax.out, half, factor, block.member * OUT_TILES);
    if (is_split && block.member == 0 && block.lane % 4 == 0) args.split_lse[index] = softmax.lse(half);
  }
}

// The grid is (KV_HEADS, work items).
BOUNDED_KERNEL(attention, BLOCK_THREADS, RESIDENT_BLOCKS) {
  if (!LATE_TRIGGER) pdl_trigger();
  const Work work = read_work(args.work, args.num_items);
  if (work.num_rows == 0) return late_pdl_wait();
  const Block block(args, *reinterpret_cast<Shared*>(dynamic_shared()), work, blockIdx.x);
  write(block, block.attend());
  if (OVERLAPS) late_pdl_wait();
}
