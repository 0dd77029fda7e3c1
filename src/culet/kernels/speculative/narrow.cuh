// Common to the GEMMs of a narrow drafter: see narrow.py. A block takes up to eight tokens, as the columns of its MMAs.
#pragma once
#include <runtime/common.cuh>

struct Args {
  const bf16* hidden;
  const bf16* branch;  // BRANCHES partial sums.
  const bf16* branch_norm;
  const bf16* norm;
  const bf16* weight;
  const bf16* down;
  bf16* new_hidden;
  bf16* out;
  float residual_scale;
  float eps;
  int tokens;
  int hidden_stride;
  int outputs;
};

constexpr int WIDTH = 32 * 8;  // A warp holds a row of the residual stream.
// The warps that share the adding up of a token's branches.
constexpr int TEAM = BRANCHES > 4 ? WARPS / TOKENS : 1;

static_assert(TOKENS <= 8 && WARPS % TOKENS == 0);

// Rows in shared memory, padded against bank conflicts.
template <int INPUTS>
struct alignas(16) Operand {
  bf16 rows[TOKENS][INPUTS + 32];
};

// Sixteen rows of weights in a warp's registers. A dot product allows any order of inputs, so where an MMA expects a
// lane to hold pairs that lie apart, it holds eight adjacent inputs of every 32, of both operands.
template <int INPUTS>
struct WeightTile {
  uint4 upper[INPUTS / 32], lower[INPUTS / 32];

  // Each half is eight rows, `stride` apart.
  DEVICE void load(const bf16* upper_rows, const bf16* lower_rows, int stride) {
    const int own = threadIdx.x % 32 / 4 * stride + threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < INPUTS / 32; i++)
      upper[i] = load_early(upper_rows + own + 32 * i), lower[i] = load_early(lower_rows + own + 32 * i);
  }

  // Calls `emit(token, row, upper sum, lower sum)` for this lane's row of each half.
  template <class Emit>
  DEVICE void multiply(const Operand<INPUTS>& x, Emit emit) const {
    const int row = threadIdx.x % 32 / 4;
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < INPUTS / 32; i++) {
      const Bf16s<8> b = ::load<8>(&x.rows[min(row, TOKENS - 1)][32 * i + threadIdx.x % 4 * 8]);
      mma(even, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, b.pairs[0], b.pairs[1]);
      mma(odd, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, b.pairs[2], b.pairs[3]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (const int token = threadIdx.x % 4 * 2 + i; token < TOKENS)
        emit(token, row, even[i] + odd[i], even[2 + i] + odd[2 + i]);
  }
};

DEVICE void normalize(float (&x)[8], uint4 weight, float eps) {
  float squares = 0.f;
#pragma unroll
  for (const float value : x) squares += value * value;
  const float inverse = rsqrtf(reduce_lanes<32>(squares, Sum()) * (1.f / WIDTH) + eps);
  const Bf16s<8> weights = as_bf16s(weight);
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] *= inverse * weights[i];
}

// Waits for the kernel before, and does what `add_norm_reference` does. Every block repeats that.
DEVICE void wait_and_norm(const Args& args, Operand<WIDTH>& normed) {
  const int warp = threadIdx.x / 32, column = threadIdx.x % 32 * 8, member = warp / TOKENS;
  const int token = min(int(blockIdx.y) * TOKENS + warp % TOKENS, args.tokens - 1);
  const uint4 norm = load_early(args.norm + column);
  const uint4 branch_norm = BRANCH_NORM ? load_early(args.branch_norm + column) : uint4{};
  pdl_wait();

  const Bf16s<8> hidden = load<8>(args.hidden + token * args.hidden_stride + column);
  constexpr int OWN = ceil_div(BRANCHES, TEAM), BATCH = smaller(OWN, 8);
  float x[8] = {};
#pragma unroll 1
  for (int first = member * OWN; first < min((member + 1) * OWN, BRANCHES); first += BATCH) {
    Bf16s<8> parts[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
      const bool is_own = first + j < min((member + 1) * OWN, BRANCHES);
      parts[j] = is_own ? load<8>(args.branch + ((first + j) * args.tokens + token) * WIDTH + column) : Bf16s<8>{};
    }
#pragma unroll
    for (int i = 0; i < 8 * BATCH; i++) x[i % 8] += parts[i / 8][i % 8];
  }
  if constexpr (TEAM > 1) {
    __shared__ float4 sums[WARPS][2][32];
    sums[warp][0][column / 8] = {x[0], x[1], x[2], x[3]}, sums[warp][1][column / 8] = {x[4], x[5], x[6], x[7]};
    __syncthreads();
#pragma unroll
    for (int i = 2; i < 2 * TEAM && member == 0; i++) {
      const float4 four = sums[warp + i / 2 * TOKENS][i % 2][column / 8];
      x[i % 2 * 4] += four.x, x[i % 2 * 4 + 1] += four.y, x[i % 2 * 4 + 2] += four.z, x[i % 2 * 4 + 3] += four.w;
    }
  }
  if (member == 0) {
    if (BRANCH_NORM) normalize(x, branch_norm, args.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = (hidden[i] + x[i]) * args.residual_scale;
    if (blockIdx.x == 0) store(args.new_hidden + token * WIDTH + column, pack(x));
    normalize(x, norm, args.eps);
    store(&normed.rows[warp][column], pack(x));
  }
  __syncthreads();
}
