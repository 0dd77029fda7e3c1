// Split-KV reduction fused with per-token FP8 quantization, one block per token.
// Prefill rows and unsplit decodes are read from `whole`.
// With LoRA, a token has several blocks, which divide its shrink.
#include <fused/row_output.cuh>
#include <attention/splits.cuh>
#include <lora/row_shrink.cuh>

constexpr int WIDTH = HEADS * HEAD_DIM, VECTORS = ceil_div(WIDTH / 8, THREADS);

// The first work item that holds this block's token, or -1.
DEVICE int find_item(const Args& args) {
  __shared__ int found;
  if (threadIdx.x == 0) found = -1;
  __syncthreads();
  for (int item = threadIdx.x; item < args.num_items; item += THREADS) {
    const Work work = args.work[item];
    if (work.split == 0 && block_token() - work.first_row < u32(work.num_rows)) found = item;
  }
  __syncthreads();
  return found;
}

KERNEL(merge_rows) {
  pdl_trigger();
  RowShrink<WIDTH, VECTORS> shrink;
  if (SHRUNK_WIDTH) shrink.load(args);
  const int item = find_item(args);
  const Work work = item < 0 ? Work{} : args.work[item];
  pdl_wait();
  if (block_token() >= args.tokens) return;
  float x[VECTORS][8] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; v++) {
    const int column = 8 * (threadIdx.x + v * THREADS), head = column / HEAD_DIM;
    if (column >= WIDTH) break;
    if (is_split(work)) {
      const int query = (block_token() - work.first_row) * GROUP + head % GROUP;
      const Merged<8> merged(args, work, item, head / GROUP, query, column % HEAD_DIM);
#pragma unroll
      for (int i = 0; i < 8; i++) x[v][i] = merged.out[i];
    } else {
      const Bf16s<8> whole = load<8>(args.whole + u64(block_token()) * WIDTH + column);
#pragma unroll
      for (int i = 0; i < 8; i++) x[v][i] = whole[i];
    }
  }
  if (block_part() == 0) write_row<WIDTH>(x, args.out, args.out_scales, block_token());
  if (SHRUNK_WIDTH) shrink.write(x, args.shrunk);
}
