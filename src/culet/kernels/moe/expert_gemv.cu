// The chosen experts of a few tokens, with no lists and no routing kernel. The grid is (blocks, tokens).
//
// Under GATE_UP a block takes a run of the chosen experts' outputs, and weighs them by their share. Otherwise it takes
// some rows of down, across CHOSEN / SPLITS experts, and adds those up. packed_gemv.cuh has the arithmetic.
//
// Each block picks the experts itself. The router ran a few kernels ago, so its scores are nearly always there before
// the PDL wait, though nothing promises it. So the block picks at once, and weights start to stream while the dense MLP
// still runs. If the scores differ after the wait, it picks again and throws those stages away. So it does if
// an expert is to be staged from host memory, since fetch_experts.cu may not have done that yet.
#include <fused/residual.cuh>
#include <gemm/packed_gemv.cuh>
#include <gemm/prefetch.cuh>
#include <moe/offload.cuh>
#include <moe/routing.cuh>

struct Args : ResidualArgs {  // Under GATE_UP, x is the residual stream under the experts' norm.
  const u8* weight;
  const float* weight_scales;
  const Row* rows;
  const bf16* scores;
  const bf16* expert_scales;
  const bf16* x;  // For down: [tokens, CHOSEN, INPUTS].
  bf16* out;
  const u8* down;  // Under GATE_UP, the first `down_prefetch_bytes` of each chosen expert's down go to L2.
  Prefetch prefetch;
  float score_scale;
  int tokens;
  int row_blocks;
  int in_flight;
  int down_bytes;  // Of one expert.
  int down_prefetch_bytes;
  int is_staged;
  const int* slots;  // From here on, for offload.cuh.
  const u8* staging;
  int resident;
  int slot_bytes;
};

constexpr bool GATED = EPILOGUE == GATE_UP;
constexpr int RANKS = GATED ? 1 : CHOSEN / SPLITS;  // Chosen experts that add up to one output.
constexpr int SHARING = HALVES * RANKS;             // Strips of weights for one strip of outputs.
constexpr int OUT_STRIPS = OUTPUTS / 16;            // Of one expert.
constexpr int COUNT = GATED ? CHOSEN * OUT_STRIPS : OUT_STRIPS;

struct Shared : Gemv<RANKS> {
  int guessed[32], experts[32];
  float shares[32];
  alignas(16) int skipped;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TOKENS == 1 && OUTPUTS % 16 == 0 && STRIPS % SHARING == 0);

// Which of the token's choices a strip is of, and which outputs it has. Strips past the end repeat the last.
struct Place {
  int rank, first_output;

  DEVICE Place(Portion portion, int strip) {
    const int index = min(portion.first + strip / SHARING, COUNT - 1);
    rank = GATED ? index / OUT_STRIPS : blockIdx.x % SPLITS * RANKS + strip % RANKS;
    first_output = index % OUT_STRIPS * 16;
  }
};

DEVICE int first_row(const int* experts, Portion portion, int strip) {
  const Place place(portion, strip);
  return (experts[place.rank] * HALVES + strip % HALVES) * OUTPUTS + place.first_output;
}

// Down's blocks cannot start until these have left their shared memory, and DRAM would idle meanwhile.
DEVICE void prefetch_down(const Args& args, const int* experts) {
  const int run = ceil_div(args.down_prefetch_bytes, 128 * args.row_blocks) * 128, first = blockIdx.x * run;
  const int rank = threadIdx.x - THREADS, bytes = min(args.down_prefetch_bytes - first, run);
  if (rank < CHOSEN && bytes > 0) prefetch_l2(args.down + u64(experts[rank]) * args.down_bytes + first, bytes);
}

DEVICE void produce(const Args& args, Shared& shared, Portion portion, Work work) {
  const int* experts = shared.guessed;
  const auto strip_of = [&](int strip) {
    const u64 moved = displacement(args, experts[Place(portion, strip).rank], u64(HALVES * OUT_STRIPS) * STRIP_BYTES);
    return args.weight + u64(first_row(experts, portion, strip) / 16) * STRIP_BYTES + moved;
  };
  shared.produce(0, STAGES, strip_of, work, args.in_flight);
  wait_for_signal();  // The pick is final.
  const int skipped = shared.skipped;
  if (skipped) experts = shared.experts;
  shared.produce(STAGES - skipped, ITERATIONS, strip_of, work, args.in_flight + 1, skipped);
  shared.pipeline.wait_filled(skipped + ITERATIONS - 1);  // Or slower blocks' weights would queue behind prefetches.
  if (GATED && work.num_strips) prefetch_down(args, experts);
  if (blockIdx.y == 0) args.prefetch.fetch(threadIdx.x - THREADS, PRODUCERS);
  cp_async_commit(), cp_async_wait<0>();
}

KERNEL(expert_gemv) {
  pdl_trigger();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int token = blockIdx.y, lane = threadIdx.x % 32;
  const Portion portion(COUNT, blockIdx.x / SPLITS, args.row_blocks);
  // Padding would bring in the weights of experts that nothing needs, and its outputs may hold anything.
  const Work work = {args.rows[token].slot < 0 ? 0 : portion.size * SHARING, 0};
  const bool picks = threadIdx.x / 32 == WARPS - 1;
  Scores early, late;
  float probability;
  const auto pick = [&](const Scores& scores, int* experts) {
    const Choice choice(scores, args.score_scale);
    experts[lane] = choice.expert, probability = choice.probability;
  };
  const auto weigh = [&](const int* experts) {
    if (GATED) shared.shares[lane] = probability * to_float(args.expert_scales[experts[lane]]);
  };
  if (picks) early.load(args.scores + token * EXPERTS), pick(early, shared.guessed);
  shared.prepare();
  __syncthreads();
  if (threadIdx.x >= THREADS) return produce(args, shared, portion, work);

  const auto load_row_scales = [&](const int* experts) {
    shared.load_row_scales([&](int strip, int row) {
      return args.weight_scales + first_row(experts, portion, strip) + row;
    });
  };
  load_row_scales(shared.guessed);
  NormWeights norm_weights;
  if (GATED) norm_weights.load(args);
  if (picks) weigh(shared.guessed);
  const bool awaits_fetch =
      OFFLOADED && args.is_staged && picks && __any_sync(~0u, args.slots[shared.guessed[lane]] >= args.resident);
  pdl_wait();
  if (picks) late.load(args.scores + token * EXPERTS);
  if constexpr (GATED) {
    __shared__ float scratch[1][WARPS];
    float x[1][VECTORS][8] = {};
    add_row(x[0], args.hidden, token, 1.f);
    rms_norm(x, [&](int) { return norm_weights.input; }, args.eps, scratch);
#pragma unroll
    for (int v = 0; v < VECTORS; v++) shared.store_x(0, vector_column(v), pack(x[0][v]));
  } else {
    const bf16* first = args.x + (token * CHOSEN + Place(portion, 0).rank) * INPUTS;
    shared.load_x([&](int rank) { return first + rank * INPUTS; }, 0);
  }
  if (picks) {
    const bool were_stale = late.differ_from(early) || awaits_fetch;
    if (were_stale) pick(late, shared.experts), weigh(shared.experts);
    if (lane == 0) shared.skipped = were_stale ? STAGES : 0;
    __syncwarp(), signal_producers();
  }
  sync_consumers();  // The producers may take microseconds yet to issue their last early stage.

  const int skipped = shared.skipped;
  if (skipped) cp_async_wait<0>(), load_row_scales(shared.experts);
  for (int stale = 0; stale < skipped; stale++) shared.pipeline.wait_filled(stale), shared.release(stale);
  shared.consume(work, skipped);

  for (int i = threadIdx.x; i < 8 * portion.size; i += THREADS) {
    const int strip = i / 8 * SHARING, row = i % 8 * 2;
    const Place place(portion, strip);
    float2 sum = shared.total(strip, 0, row);
#pragma unroll
    for (int other = 1; other < SHARING; other++) {
      const float2 next = shared.total(strip + other, 0, row);
      const float weight = shared.shares[place.rank];
      sum = GATED ? epilogue(sum, {next.x * weight, next.y * weight}, 0.f) : float2{sum.x + next.x, sum.y + next.y};
    }
    const int out_row = GATED ? token * CHOSEN + place.rank : blockIdx.x % SPLITS * args.tokens + token;
    store(args.out + out_row * OUTPUTS + place.first_output + row, Bf16s<2>{{pack_bf16(sum.x, sum.y)}});
  }
}
