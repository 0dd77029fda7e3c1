// The fused per-layer embedding block: from the MLP's split-K partial sums to the next layer's normed input.
//
// That is two small GEMMs between three norms, which as four kernels is mostly launch overhead. Here one cluster does
// it all for TOKENS tokens, exchanging results through distributed shared memory. A block owns COLUMNS of the residual
// stream, with those columns of the gate and those rows of the projection. It activates 16 of the UNITS.
//
// An exchange takes about 0.4 µs, so a norm's sum of squares travels with the next results instead of before them. The
// gate GEMM takes the residual and the MLP's output (`branch`) separately, and the latter is scaled afterwards.
#include <runtime/cluster.cuh>
#include <fused/row_output.cuh>

struct Args {
  const bf16* hidden;
  const bf16* branch;
  const bf16* branch_norm;
  const bf16* gate;
  const bf16* embedding;
  const bf16* projection;
  const bf16* post_norm;
  const bf16* norm;
  bf16* new_hidden;
  void* out;
  float* out_scales;
  float layer_scale;
  float eps;
  int tokens;
  int embedding_stride;
};

constexpr int UNITS = 16 * CLUSTER, COLUMNS = INPUTS / CLUSTER;

static_assert(CLUSTER == 16 && WARPS == CLUSTER && COLUMNS % 32 == 0 && COLUMNS <= 256 && TOKENS <= 2 * WARPS);

// Rows that one load reads together are an odd multiple of 64 bytes apart, to avoid bank conflicts.
struct Shared {
  bf16 projection[2][COLUMNS / 2 * UNITS + 32];
  bf16 terms[2 * TOKENS][COLUMNS | 32];  // Each token's residual, and then its branch.
  bf16 projected[TOKENS][COLUMNS + 8];
  bf16 norms[3][COLUMNS];
  Inbox<Bf16s<4>[CLUSTER][TOKENS][8]> gate_sums;  // By sender, token and pair of units, for both terms.
  Inbox<bf16[TOKENS][UNITS + 32], 2 * TOKENS * UNITS> gated;
  Totals<TOKENS, 1> branch_squares, largest;
  Totals<TOKENS, 4> moments;
  Barrier norms_in, projection_in;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A warp's tile of 16 rows by 32 * STEPS columns. As in skinny_mainloop.cuh, a lane takes 16 adjacent bytes of a row.
template <int STEPS>
struct WeightTile {
  uint4 rows[STEPS][2];

  template <class Read>
  DEVICE WeightTile(const bf16* pair_of_rows, int stride, Read sixteen_bytes) {
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++)
      rows[i / 2][i % 2] = sixteen_bytes(pair_of_rows + i % 2 * stride + i / 2 * 32 + threadIdx.x % 4 * 8);
  }

  // Multiplies by eight vectors from `first`. Lane 4 * g + q gets its two rows' sums for vectors 2 * q and 2 * q + 1.
  template <int COUNT, int STRIDE>
  DEVICE Bf16s<4> times(const bf16 (&x)[COUNT][STRIDE], int first) const {
    const bf16* vector = x[min(first + int(threadIdx.x % 32 / 4), COUNT - 1)] + threadIdx.x % 4 * 8;
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const Bf16s<8> b = load<8>(vector + 32 * step);
      const uint4 &upper = rows[step][0], &lower = rows[step][1];
      mma(even, {upper.x, lower.x, upper.y, lower.y}, b.pairs[0], b.pairs[1]);
      mma(odd, {upper.z, lower.z, upper.w, lower.w}, b.pairs[2], b.pairs[3]);
    }
    return pack<4>({even[0] + odd[0], even[2] + odd[2], even[1] + odd[1], even[3] + odd[3]});
  }
};

// A block's part of the two GEMMs.
struct Block {
  const Args& args;
  Shared& shared;
  const int rank = blockIdx.x % CLUSTER, warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;

  // Lane 0 of every warp calls this. Each mbarrier init ends in a fence, so they are spread over the warps.
  DEVICE void prepare() const {
    if (warp == 0) shared.projection_in.prepare(1), shared.projection_in.arrive_expecting(2 * COLUMNS * UNITS);
    if (warp == 1) load_norms();
    if (warp == 2) shared.gate_sums.prepare();
    if (warp == 3) shared.gated.prepare();
    if (warp == 4) shared.branch_squares.prepare();
    if (warp == 5) shared.moments.prepare();
    if (warp == 6) shared.largest.prepare();
  }

  DEVICE void load_projection() const {
    for (int half = 0; half < 2; half++) {
      const bf16* rows = args.projection + (2 * rank + half) * (COLUMNS / 2 * UNITS);
      cp_async_bulk(shared.projection[half], rows, COLUMNS * UNITS, shared.projection_in, evict_first_policy());
    }
  }

  DEVICE void load_norms() const {
    shared.norms_in.prepare(1), shared.norms_in.arrive_expecting(sizeof(shared.norms));
    const bf16* norms[] = {args.branch_norm, args.post_norm, args.norm};
    for (int i = 0; i < 3; i++) cp_async_bulk(shared.norms[i], norms[i] + rank * COLUMNS, 2 * COLUMNS, shared.norms_in);
  }

  // Warp w has the units that block w activates.
  DEVICE WeightTile<COLUMNS / 32> load_gate() const {
    const bf16* rows = args.gate + (16 * warp + 2 * g) * INPUTS + rank * COLUMNS;
    return {rows, INPUTS, [](const bf16* at) { return load_early(at); }};
  }

  DEVICE void send_gate_sums(const WeightTile<COLUMNS / 32>& gate) const {
#pragma unroll
    for (int first = 0; first < TOKENS; first += 4) {
      const Bf16s<4> sums = gate.times(shared.terms, 2 * first);
      if (first + q < TOKENS) shared.gate_sums.send(warp, &shared.gate_sums.items[rank][first + q][g], sums.pairs);
    }
  }

  // Even and odd lanes' rows come from the two halves of the block's part.
  DEVICE void project() const {
    const int row = 8 * warp + g / 2 * 2;
    shared.projection_in.wait(0);
    const auto read = [](const bf16* at) { return *reinterpret_cast<const uint4*>(at); };
    const WeightTile<UNITS / 32> tile(&shared.projection[g % 2][row * UNITS], UNITS, read);
    shared.gated.wait();
    const int column = g % 2 * COLUMNS / 2 + row;
#pragma unroll
    for (int first = 0; first < TOKENS; first += 8) {
      const Bf16s<4> sums = tile.times(shared.gated.items, first);
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (const int token = first + 2 * q + i; token < TOKENS)
          store(&shared.projected[token][column], Bf16s<2>{{sums.pairs[i]}});
    }
  }
};

// A token of one warp, in the block's columns. Spare lanes repeat the last eight columns, and spare warps the last row.
struct Token {
  const Args& args;
  Shared& shared;
  const int index;
  const int rank = blockIdx.x % CLUSTER, lane = threadIdx.x % 32, column = 8 * min(lane, COLUMNS / 8 - 1);
  const int row = blockIdx.x / CLUSTER * TOKENS + index, real_row = min(row, args.tokens - 1);
  const int place = real_row * INPUTS + rank * COLUMNS + column;
  const bool has_columns = lane < COLUMNS / 8, writes = has_columns && row == real_row;
  float x[8], weighted[8];  // The second is the latest branch, times its norm's weights.
  float norm_factor;
  Bf16s<8> hidden;
  Bf16s<2> embedding;

  DEVICE float inverse_rms(float squares) const { return rsqrtf(squares * (1.f / INPUTS) + args.eps); }

  DEVICE float dot(const float (&a)[8], const float (&b)[8]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i % 2] += a[i] * b[i];
    return reduce_lanes<32>(has_columns ? sums[0] + sums[1] : 0.f, Sum());
  }

  // Leaves the branch in `x`, before its norm.
  DEVICE void load_terms() {
    hidden = load<8>(args.hidden + place);
    Bf16s<8> parts[BRANCHES];
#pragma unroll
    for (int part = 0; part < BRANCHES; part++)
      parts[part] = load<8>(args.branch + part * args.tokens * INPUTS + place);
    embedding = load<2>(args.embedding + real_row * args.embedding_stride + 16 * rank + lane % 8 * 2);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      x[i] = parts[0][i];
#pragma unroll
      for (int part = 1; part < BRANCHES; part++) x[i] += parts[part][i];
    }
  }

  DEVICE void share_terms() {
    shared.norms_in.wait(0);
    const Bf16s<8> weight = load<8>(&shared.norms[0][column]);
#pragma unroll
    for (int i = 0; i < 8; i++) weighted[i] = x[i] * weight[i];
    if (has_columns) store(&shared.terms[2 * index][column], hidden);
    if (has_columns) store(&shared.terms[2 * index + 1][column], pack(weighted));
    shared.branch_squares.share(index, {dot(x, x)});
  }

  // Four lanes add up each pair of units. Then two lanes send all 16 to each block.
  DEVICE void send_gated(float branch_factor) const {
    float sums[2] = {};
    shared.gate_sums.wait();
#pragma unroll
    for (int sender = 0; sender < CLUSTER; sender += 4) {
      const Bf16s<4> part = shared.gate_sums.items[sender + lane / 8][index][lane % 8];
      sums[0] += part[0] + part[2] * branch_factor, sums[1] += part[1] + part[3] * branch_factor;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i % 2] += __shfl_xor_sync(~0u, sums[i % 2], 8 << i / 2);
    const u32 pair = pack_bf16(activate<GELU>(sums[0]) * embedding[0], activate<GELU>(sums[1]) * embedding[1]);
    u32 eight[4];
#pragma unroll
    for (int i = 0; i < 4; i++) eight[i] = __shfl_sync(~0u, pair, lane % 2 * 4 + i);
    shared.gated.send(lane / 2, &shared.gated.items[index][16 * rank + lane % 2 * 8], eight);
  }

  // Leaves the residual in `x`.
  DEVICE void add_branch() {
    float squares[1];
    shared.branch_squares.reduce(index, squares, Sum());
    const float factor = inverse_rms(squares[0]);
    send_gated(factor);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = hidden[i] + weighted[i] * factor;
  }

  // They give the new residual's sum of squares too, as |a + b|^2 = |a|^2 + 2 a.b + |b|^2.
  DEVICE void share_moments() {
    const Bf16s<8> stored = load<8>(&shared.projected[index][column]), weight = load<8>(&shared.norms[1][column]);
    float projected[8];
#pragma unroll
    for (int i = 0; i < 8; i++) projected[i] = stored[i], weighted[i] = stored[i] * weight[i];
    shared.moments.share(index, {dot(projected, projected), dot(x, x), dot(x, weighted), dot(weighted, weighted)});
  }

  // Leaves the new residual in `x`, times the next norm's weights.
  DEVICE void add_projected() {
    float sums[4];
    shared.moments.reduce(index, sums, Sum());
    const float factor = inverse_rms(sums[0]), scale = args.layer_scale;
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = (x[i] + weighted[i] * factor) * scale;
    if (writes) store(args.new_hidden + place, pack(x));
    norm_factor = inverse_rms(fabsf(sums[1] + (2.f * sums[2] + sums[3] * factor) * factor) * scale * scale);
    const Bf16s<8> weight = load<8>(&shared.norms[2][column]);
    float largest[] = {1e-12f};
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= weight[i], largest[0] = fmaxf(largest[0], fabsf(x[i]));
    if (QUANTIZE) {
      largest[0] = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest[0])));
      shared.largest.share(index, largest);
    }
  }

  DEVICE void write_normed() const {
    float factor = norm_factor, largest[1];
    if (QUANTIZE) {
      shared.largest.reduce(index, largest, Max());
      if (writes && rank == 0 && lane == 0) args.out_scales[row] = largest[0] * factor * (1.f / 448.f);
      factor = __fdividef(448.f, largest[0]);
    }
    if (writes) store_eight(args.out, place, x, factor);
  }
};

// The first warps hold the projection, so the last take the tokens. An inbox is full only once every token has sent, so
// a warp with two takes both through each phase before the next.
CLUSTER_KERNEL(per_layer_block) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Block block = {args, shared};
  if (threadIdx.x % 32 == 0) block.prepare();
  const auto gate = block.load_gate();
  Token first = {args, shared, WARPS - 1 - block.warp}, second = {args, shared, first.index + WARPS};
  const auto for_each_token = [&](auto phase) {
    if (TOKENS > WARPS && second.index < TOKENS) phase(first), phase(second);
    else if (TOKENS > WARPS || first.index < TOKENS) phase(first);
  };
  sync_cluster();

  const bool triggers_late = args.tokens <= 8;  // A GEMV would start at once, and its loads delay the residual's.
  pdl_wait();
  if (!triggers_late) pdl_trigger();
  for_each_token([](Token& token) { token.load_terms(); });
  for_each_token([](Token& token) { token.share_terms(); });
  __syncthreads();
  if (threadIdx.x == 0) block.load_projection();  // Any sooner would delay the residual's loads.
  if (triggers_late) pdl_trigger();
  block.send_gate_sums(gate);
  for_each_token([](Token& token) { token.add_branch(); });
  if (block.warp < COLUMNS / 16) block.project();
  __syncthreads();
  for_each_token([](Token& token) { token.share_moments(); });
  for_each_token([](Token& token) { token.add_projected(); });
  for_each_token([](Token& token) { token.write_normed(); });
}
