// Looks up each row's token, a block to a row.
#include <formats.cuh>

struct Args {
  const Row* rows;
  const void* weight;
  const float* weight_scales;
  bf16* out;
  float scale;
  int width;
};

KERNEL(embed) {
  wait_for_inputs();  // First, so that no later kernel starts before the step's rows and tables are final.
  launch_dependents();
  const int token = args.rows[blockIdx.x].token;
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * THREADS) {
    float values[8];
    read_weights(values, args.weight, args.weight_scales, token, column);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] *= args.scale;
    store(args.out + u64(blockIdx.x) * args.width + column, pack(values));
  }
}
