// Number formats, vectors and reductions. The launcher defines THREADS and each kernel's other capitals ahead of this.
#pragma once
#include <runtime/ptx.cuh>

constexpr int WARPS = THREADS / 32;
constexpr u32 BF16_MINUS_ZEROS = 0x80008000u;
constexpr float LOG2_E = 1.4426950408889634f;

struct bf16 {
  u16 bits;
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Exact below 2^20. For what a first copy waits on: dividing integers takes several times as many instructions.
DEVICE int quotient(int dividend, int divisor) { return __fdividef(dividend + .5f, divisor); }

DEVICE float minus_infinity() { return __uint_as_float(0xFF800000u); }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE bf16 to_bf16(float x) { return {u16(pack_bf16(x, 0.f))}; }
DEVICE float clamped(float x, float low, float high) { return x < low ? low : x > high ? high : x; }  // Keeps a NaN.

// N bfloat16 values that move in one access.
template <int N>
struct alignas(2 * N) Bf16s {
  u32 pairs[N / 2];

  DEVICE float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000u : pairs[i / 2] << 16);
  }
};

DEVICE Bf16s<8> as_bf16s(uint4 words) { return {{words.x, words.y, words.z, words.w}}; }

template <int N>
DEVICE Bf16s<N> pack(const float (&values)[N]) {
  Bf16s<N> packed;
#pragma unroll
  for (int i = 0; i < N / 2; i++) packed.pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
  return packed;
}

template <int N>
DEVICE Bf16s<N> load(const void* pointer) {
  return *static_cast<const Bf16s<N>*>(pointer);
}

template <int N>
DEVICE void store(void* pointer, const Bf16s<N>& packed) {
  *static_cast<Bf16s<N>*>(pointer) = packed;
}

// Deals the cells of a HEIGHT by WIDTH grid out to a team of threads, adjacent cells to adjacent members.
template <int HEIGHT, int WIDTH, int TEAM = THREADS, class Visit>
DEVICE void for_each_piece(Visit visit, u32 member = threadIdx.x) {
#pragma unroll
  for (int first = 0; first < HEIGHT * WIDTH; first += TEAM) {
    const u32 cell = first + member;
    if (first + TEAM > HEIGHT * WIDTH && cell >= HEIGHT * WIDTH) break;
    // Spelled so that the compiler sees a member's column, or a round's row, stay fixed when it does.
    if (TEAM % WIDTH == 0) visit(int(first / WIDTH + member / WIDTH), int(member % WIDTH));
    else if (WIDTH % TEAM == 0) visit(first / WIDTH, int(first % WIDTH + member));
    else visit(int(cell / WIDTH), int(cell % WIDTH));
  }
}

DEVICE u32 shuffle_in_quad(u32 value, int lane) { return __shfl_sync(~0u, value, lane, 4); }

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each aligned run of LANES lanes; all of them get the result.
template <int LANES, class Op>
DEVICE float reduce_lanes(float value, Op op) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value = op(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Reduces N values over the block with one barrier; every thread gets the results. Each call needs its own scratch.
template <int N, class Op>
DEVICE void reduce_block(float (&values)[N], float (&scratch)[N][WARPS], Op op) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float of_warp = reduce_lanes<32>(values[i], op);
    if (threadIdx.x % 32 == 0) scratch[i][threadIdx.x / 32] = of_warp;
  }
  sync_consumers();
#pragma unroll
  for (int i = 0; i < N; i++) {
    values[i] = scratch[i][0];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) values[i] = op(values[i], scratch[i][warp]);
  }
}

// Both activations are x * sigmoid(z): SiLU with z = x, and GELU's tanh form with a cubic.
template <bool GELU>
DEVICE float activate(float x) {
  const float z = GELU ? 1.5957691216057308f * (x + 0.044715f * x * x * x) : x;
  return __fdividef(x, 1.f + fast_exp2(-LOG2_E * z));
}

DEVICE float soft_capped(float logit, float cap) { return cap * tanhf(__fdividef(logit, cap)); }

// One row of a step, as `culet.kernels.batch` describes it.
struct alignas(16) Row {
  int slot;  // Negative for padding.
  int position;
  int token;
  union {
    int source;
    int soft;
  };
};

// The next kernel starts only once the last has ended. So it finds every SM alike.
DEVICE void pdl_wait_then_trigger() { pdl_wait(), pdl_trigger(); }

// One arrival, once every lane has come.
DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// Through a shuffle, the compiler knows a value to be the same across the warp, as an operand's address must be.
// Nor does it then work out every MMA's address ahead of the loop, for which there are no registers.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
