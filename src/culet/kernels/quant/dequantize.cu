// Writes a matrix out as row-major bfloat16, for cuBLAS. The reference is the layout's own `dequantize`.
#include <quant/packed.cuh>

struct Args {
  const void* weight;
  const float* weight_scales;
  bf16* out;
  int outputs;
};

// A warp takes 16 rows by 64 inputs, and reads them before the wait. The grid is (runs of WARPS cells, strips),
// so that blocks which run together read and write adjacent memory.
KERNEL(dequantize) {
  __shared__ uint4 transposed[WARPS][16][9];  // Lanes hold pairs, and write runs of 16 bytes. The ninth is padding.
  pdl_trigger();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = 16 * blockIdx.y;
  const int cell_index = min(int(blockIdx.x * WARPS + warp), STRIP_CELLS - 1), column = 64 * cell_index + lane % 8 * 8;
  if constexpr (PACKED) {
    const int g = lane / 4, index = cell_index % CELLS;
    const u8* strip = static_cast<const u8*>(args.weight) + u64(blockIdx.y) * STRIP_BYTES;
    const u8* block = strip + cell_index / CELLS * BLOCK_BYTES;
    Cell cell;
    cell.read(block, index);
    const Affine<ceil_div(64, GROUP)> affine(block, g, 64 * index / GROUP);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float scale = args.weight_scales[min(first_row + 2 * g + row, args.outputs - 1)];
      u32 *pairs = reinterpret_cast<u32*>(transposed[warp][8 * row + g]), a[4];
#pragma unroll
      for (int eighth = 0; eighth < 8; eighth++) {
        cell.fragment(eighth / 2, a);
        const float2 weights = affine.dequantize(a[eighth % 2 * 2 + row], 8 * eighth / GROUP, row);
        pairs[4 * eighth + lane % 4] = pack_bf16(weights.x * scale, weights.y * scale);
      }
    }
    __syncwarp();
  }
  Bf16s<8> runs[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int row = 4 * i + lane / 8, source_row = min(first_row + row, args.outputs - 1);
    float weights[8];
    if (!PACKED) read_weights(weights, args.weight, args.weight_scales, source_row, min(column, INPUTS - 8));
    runs[i] = PACKED ? load<8>(&transposed[warp][row % 2 * 8 + row / 2][lane % 8]) : pack(weights);
  }
  pdl_wait();
  if (blockIdx.x * WARPS + warp >= STRIP_CELLS || column >= INPUTS) return;
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (const int row = first_row + 4 * i + lane / 8; row < args.outputs)
      store(args.out + u64(row) * INPUTS + column, runs[i]);
}
