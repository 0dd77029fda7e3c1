// Looks up each row's token, or takes its soft token as it is, a block to a row.
#include <quant/packed.cuh>

struct Args {
  const Row* rows;
  const void* weight;
  const float* weight_scales;
  const bf16* soft_tokens;  // Null if the step can have none.
  bf16* out;
  float scale;
};

KERNEL(embed) {
  pdl_trigger();
  pdl_wait();
  const Row row = args.rows[blockIdx.x];
  const u64 start = u64(blockIdx.x) * INPUTS;
  for (int column = 8 * threadIdx.x; column < INPUTS; column += 8 * THREADS) {
    if (args.soft_tokens && row.soft) {
      store(args.out + start + column, load<8>(args.soft_tokens + start + column));
      continue;
    }
    float values[8];
    read_weights(values, args.weight, args.weight_scales, row.token, column);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] *= args.scale;
    store(args.out + start + column, pack(values));
  }
}
