// out[tokens, outputs] = x[tokens, INPUTS] @ weight[outputs, INPUTS]^T for row-major bfloat16 or FP8 weights, and up to
// 128 tokens. FP8 is converted in registers.
//
// A block owns ROWS rows of the weight. Producer warps stream them through a pipeline in shared memory, starting before
// the previous kernel has ended, which keeps DRAM busy across the gap between the two.
#include <fused/residual.cuh>
#include <gemm/prefetch.cuh>
#include <lora/update.cuh>

struct Args : ResidualArgs {  // With NORMED, x is computed here from the residual stream.
  const void* weight;
  const float* weight_scales;
  const bf16* x;
  const bf16* factor;
  void* out;
  Prefetch prefetch;
  float logit_cap;
  int tokens;
  int outputs;
  int out_stride;
  int factor_stride;
  int in_flight;
  int late_trigger;
  Update update;
  const bf16* a;  // LoRA's, with SHRINKERS.
};

#include <gemm/skinny_block.cuh>
#include <gemm/skinny_mainloop.cuh>
#include <gemm/skinny_gemv.cuh>
#include <lora/block_update.cuh>

// With many tokens the sums are large, and take the ring's place once it is done with.
constexpr bool SUMS_IN_RING = TOKENS > 8;

struct Shared {
  union {
    Ring ring;
    float spent_ring[SUMS_IN_RING ? sizeof(SharedSums) / 4 : 4];
  };
  float own_sums[SUMS_IN_RING ? 4 : sizeof(SharedSums) / 4];
  alignas(16) bf16 normed[NORMED ? TOKENS : 1][NORMED ? INPUTS : 8];
  Pipeline<STAGES> of_weights, of_x;
  float scales[ROWS];
  Bf16s<2> factors[EPILOGUE == GATE_FACTOR ? TOKENS : 1][ROWS / 2];

  DEVICE SharedSums& sums() { return *reinterpret_cast<SharedSums*>(SUMS_IN_RING ? spent_ring : own_sums); }
};
static_assert(sizeof(Shared) + (SHRINKERS ? sizeof(BlockUpdate) : 0) == SHARED_BYTES && ROWS <= THREADS);

DEVICE BlockUpdate& block_update() { return *reinterpret_cast<BlockUpdate*>(dynamic_shared() + sizeof(Shared)); }

DEVICE void load_factors(const Block& block, Shared& shared) {
  for_each_piece<TOKENS, COLUMNS / 2>([&](int token, int pair) {
    const bf16* row = block.args.factor + block.token_row(token) * block.args.factor_stride;
    cp_async_word(&shared.factors[token][pair], row + min(block.first_output + 2 * pair, block.args.outputs - 2));
  });
}

// Of two adjacent rows.
DEVICE float2 total(Shared& shared, int token, int row) {
  float2 sum = {-0.f, -0.f};
#pragma unroll
  for (int part = 0; part < WARPS_K; part++) {
    const float2 sums = *reinterpret_cast<const float2*>(&shared.sums()[part][token][row]);
    sum.x += sums.x, sum.y += sums.y;
  }
  const float2 scales = FP8 ? *reinterpret_cast<const float2*>(&shared.scales[row]) : float2{1.f, 1.f};
  const float2 added = SHRINKERS ? *reinterpret_cast<const float2*>(&block_update().added[row]) : float2{-0.f, -0.f};
  return {sum.x * scales.x + added.x, sum.y * scales.y + added.y};
}

// In the epilogue, a thread takes two columns of every STRIDE-th token.
constexpr int STRIDE = THREADS / (COLUMNS / 2), BATCH = smaller(ceil_div(TOKENS, STRIDE), 4);
constexpr bool EXPANDS = RANK && !SHRINKERS;  // What an earlier kernel has shrunk.
static_assert((!RANK || (GEMV && BATCH * STRIDE >= TOKENS)) && (!SHRINKERS || TOKENS == 1));

// LoRA's updates to a thread's outputs. They are computed while x is on its way, so their loads cost no time.
struct Expand : FusedExpand<RANK ? TOKENS : 1> {
  float2 added[BATCH][2] = {};

  DEVICE void compute(const Block& block) {
    const int output = block.first_output + threadIdx.x % (COLUMNS / 2) * 2;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int token = threadIdx.x / (COLUMNS / 2) + i * STRIDE;
      if (block.split || token >= block.args.tokens || output >= block.args.outputs) return;
#pragma unroll
      for (int half = 0; half < HALVES; half++) add(added[i][half], token, output + half * block.args.outputs);
    }
  }
};

DEVICE float2 finished(const Block& block, Shared& shared, const float2 (&added)[2], int token, int column) {
  float2 sum = total(shared, token, column);
  const Bf16s<2>& given = shared.factors[EPILOGUE == GATE_FACTOR ? token : 0][column / 2];
  float2 factor = EPILOGUE == GATE_UP ? total(shared, token, column + ROWS - COLUMNS) : float2{given[0], given[1]};
  if (EXPANDS) sum.x += added[0].x, sum.y += added[0].y, factor.x += added[1].x, factor.y += added[1].y;
  return epilogue(sum, factor, block.args.logit_cap);
}

// Each split writes its own partial sums.
DEVICE void write_outputs(const Block& block, Shared& shared, const Expand& expand) {
  const Args& args = block.args;
  const int column = threadIdx.x % (COLUMNS / 2) * 2, output = block.first_output + column;
  const int num_tokens = min(TOKENS, args.tokens - block.first_token);
  if (threadIdx.x >= STRIDE * (COLUMNS / 2) || output >= args.outputs) return;
  const u64 corner = u64(block.split * args.tokens + block.first_token) * args.out_stride + output;
#pragma unroll 1
  for (int first = threadIdx.x / (COLUMNS / 2); first < num_tokens; first += BATCH * STRIDE) {
    float2 values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      values[i] = finished(block, shared, expand.added[i], min(first + i * STRIDE, TOKENS - 1), column);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i * STRIDE >= num_tokens) break;
      const u64 at = corner + (first + i * STRIDE) * args.out_stride;
      if (EPILOGUE != LOGITS) store(static_cast<bf16*>(args.out) + at, Bf16s<2>{{pack_bf16(values[i].x, values[i].y)}});
      if (EPILOGUE == LOGITS) static_cast<float*>(args.out)[at] = values[i].x;
      if (EPILOGUE == LOGITS && output + 1 < args.outputs) static_cast<float*>(args.out)[at + 1] = values[i].y;
    }
  }
}

// Every block repeats the norm: for one or two tokens that is quicker than one more kernel.
DEVICE void compute_x(const Block& block, Shared& shared, const NormWeights& weights) {
  constexpr int COUNT = NORMED ? TOKENS : 1;
  float x[COUNT][VECTORS][8];
  add_norm(x, block.args, weights, 0, block.first_output == 0);
#pragma unroll
  for (int token = 0; token < COUNT; token++)
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      if (vector_column(v) < INPUTS) store(&shared.normed[token][vector_column(v)], pack(x[token][v]));
  sync_consumers();
  if (SHRINKERS && threadIdx.x == 0) block_update().has_x.arrive();
}

DEVICE void gemv_mainloop(const Block& block, Shared& shared, Expand& expand) {
  const int first_input = block.split * SLICES * SLICE_INPUTS;
  Quartet x[QUARTETS];
#pragma unroll
  for (int j = 0; j < QUARTETS; j++)
    x[j].read(4 * j, [&](int token, int input) {
      const bf16* row = NORMED ? shared.normed[token] : block.args.x + block.token_row(token) * INPUTS + first_input;
      return !RAGGED || first_input + input < INPUTS ? load<8>(row + input) : Bf16s<8>{};
    });
  if (EXPANDS) expand.compute(block);
#pragma unroll
  for (int j = 0; IN_F16 && j < QUARTETS; j++) x[j].convert_to_f16();

  u32 stage = 0, parity = 0;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; pass++) {
    GemvSums sums = {x};
#pragma unroll
    for (int slice = 0; slice < (GEMV ? SLICES : 1); slice++) {
      block.of_weights.full[stage].wait(parity);
      sums.add(shared.ring, stage, slice);
      block.release(stage);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    sums.share(shared.sums(), pass);
  }
}

DEVICE void gemm_mainloop(const Block& block, Shared& shared) {
  Sums sums;
#pragma unroll(SLICES <= 2 && !WGMMA ? 2 : 1)
  for (int slice = 0; slice < SLICES; slice++) {
    block.of_weights.wait_filled(slice);
    block.of_x.wait_filled(slice);
    if (WGMMA) fence_async_proxy();
    sums.add(shared.ring, slice, slice);
    block.release(slice % STAGES);
  }
  if (SUMS_IN_RING) sync_consumers();
  sums.share(shared.sums());
}

// skinny_tiles.py explains `late_trigger`, and `Target.whole_waves` why some blocks have no outputs.
KERNEL(skinny_gemm) {
  if (!args.late_trigger) pdl_trigger();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Block block = {args, shared.ring, shared.of_weights, shared.of_x};
  shared.of_weights.prepare(BULK ? 1 : PRODUCERS, WARPS), shared.of_x.prepare(PRODUCERS, WARPS);
  if (SHRINKERS) block_update().prepare();
  __syncthreads();
  if (SHRINKERS && threadIdx.x >= THREADS + PRODUCERS)
    return block_update().run(block, NORMED ? shared.normed[0] : args.x);
  if (threadIdx.x >= THREADS) return block.produce();

  NormWeights norm_weights;
  if (NORMED) norm_weights.load(args);
  const bool holds_scale = FP8 && threadIdx.x < ROWS;
  const float scale = holds_scale ? load_early(args.weight_scales + block.weight_row(threadIdx.x)) : 1.f;
  Expand expand = {{args.update}};
  if (EXPANDS) expand.load_adapters(args.tokens);

  pdl_wait();
  if (args.late_trigger) pdl_trigger();
  if (EPILOGUE == GATE_FACTOR) load_factors(block, shared), cp_async_commit();
  if (NORMED) compute_x(block, shared, norm_weights);
  GEMV ? gemv_mainloop(block, shared, expand) : gemm_mainloop(block, shared);
  if (EPILOGUE == GATE_FACTOR) cp_async_wait<0>();
  if (holds_scale) shared.scales[threadIdx.x] = scale;
  if (SHRINKERS) block_update().has_added.wait(0);
  sync_consumers();
  write_outputs(block, shared, expand);
}
