// Looks up each row's token, a block to a row.
#include <common.cuh>

struct Args {
  const Row* rows;
  const bf16* table;
  bf16* out;
  float scale;
  int width;
};

KERNEL(embed) {
  wait_for_inputs();  // First, so that no later kernel starts before the step's rows and tables are final.
  launch_dependents();
  const bf16* source = args.table + u64(args.rows[blockIdx.x].token) * args.width;
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * THREADS) {
    const Packed<8> embedding = load<8>(source + column);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = embedding[i] * args.scale;
    store(args.out + u64(blockIdx.x) * args.width + column, pack(values));
  }
}
