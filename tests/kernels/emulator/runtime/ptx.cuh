// The host version of the kernels' ptx.cuh, which says what each function means.
#pragma once
#include "cuda.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE inline
#define KERNEL_IN_CLUSTERS(name, blocks)                                                                   \
  static void name(const Args& args);                                                                      \
  extern "C" bool launch(const Args* args, unsigned x, unsigned y, unsigned z, void (*on_wait)()) {        \
    static const Args* current;                                                                            \
    current = args, emulator::on_first_wait = on_wait;                                                     \
    const auto thread = [] { emulator::start_thread(), name(*current); };                                  \
    const bool ended = emulator::run_grid({x, y, z}, blocks, BLOCK_THREADS, SHARED_BYTES, thread);         \
    return ended && (!emulator::has_unfenced_refill || emulator::needs_no_fence(#name));                   \
  }                                                                                                        \
  static void name(const Args& args)
#define KERNEL(name) KERNEL_IN_CLUSTERS(name, 1)
#define WHOLE_SM_KERNEL KERNEL
#define BOUNDED_KERNEL(name, ...) KERNEL(name)
#define CLUSTER_KERNEL(name) KERNEL_IN_CLUSTERS(name, CLUSTER)

namespace emulator {

// An asynchronous copy lands as late as it may, and until then its target holds NaN.
struct Copy { void* to; uint4 value; int bytes, group; };
struct CopyQueue { Copy copies[512]; int size, group; };
static CopyQueue copy_queues[BLOCK_THREADS];

// A thread may refill a stage by bulk copy only if it, or all who released the stage, fenced the async proxy.
struct Proxy { bool is_fenced, follows_unfenced; };
static Proxy proxies[BLOCK_THREADS];
static bool has_unfenced_refill;
// Its stages are mostly read by wgmma, which is in the async proxy too.
static bool needs_no_fence(const char* kernel) { return !__builtin_strcmp(kernel, "tma_gemm"); }

static void (*on_first_wait)();  // Makes the results of earlier kernels visible.

static void start_thread() { copy_queues[threadIdx.x].size = 0, proxies[threadIdx.x] = {}; }

static void require_aligned(const void* pointer) {
  if (reinterpret_cast<size_t>(pointer) % 16) abort();
}

static float half_of(u32 pair, int half) { return __uint_as_float(half ? pair & 0xFFFF0000u : pair << 16); }

static float fp8_value(u8 code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  return (code & 128 ? -1.f : 1.f) * (exponent ? 8 + mantissa : 2 * mantissa) * (1 << exponent) / 1024.f;
}

static u8 fp8_code(float x) {
  const float magnitude = fminf(fabsf(x), 448.f);
  const int exponent = max(ilogbf(fmaxf(magnitude, 1e-9f)), -6);
  return (signbit(x) ? 128 : 0) | (8 * (exponent + 6) + int(nearbyintf(ldexpf(magnitude, 3 - exponent))));
}

static u32 bf16_bits(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static u32 f16_bits(float x) {
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000;
  if (x != x || fabsf(x) >= 65520.f) return sign | (x != x ? 0x7FFF : 0x7C00);
  const int exponent = max(ilogbf(fmaxf(fabsf(x), 1e-9f)), -14);
  return sign | (1024 * (exponent + 14) + int(nearbyintf(ldexpf(fabsf(x), 10 - exponent))));
}

static float f16_value(u16 bits) {
  const u32 sign = (bits & 0x8000u) << 16, rest = (bits & 0x7FFFu) << 13;
  return __uint_as_float(sign | rest | ((bits & 0x7C00) == 0x7C00 ? 0x7F800000u : 0)) * 0x1p112f;
}

}  // namespace emulator

DEVICE u8* dynamic_shared() { return emulator::shared_memory; }
DEVICE u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - dynamic_shared(); }
DEVICE u32 shared_word(u32 address) { return *reinterpret_cast<const u32*>(dynamic_shared() + address); }
DEVICE void pdl_trigger() {}
DEVICE void fence_async_proxy() { emulator::proxies[threadIdx.x] = {true, false}; }

DEVICE void pdl_wait() {
  if (emulator::on_first_wait) emulator::on_first_wait(), emulator::on_first_wait = nullptr;
}

// Reads a byte, so that a wild address faults.
DEVICE void prefetch_l2(const void* global, int) {
  emulator::require_aligned(global);
  static_cast<void>(*static_cast<const volatile u8*>(global));
}

DEVICE u64 evict_first_policy() { return 0; }
DEVICE u64 evict_normal_policy() { return 0; }

DEVICE uint4 load_early(const void* global) {
  emulator::require_aligned(global);
  return *static_cast<const uint4*>(global);
}

DEVICE float load_early(const float* global) { return *global; }
DEVICE u64 load_early(const u64* global) { return *global; }
DEVICE u32 load_early(const u16* global) { return *global; }

// Blocks run in turn, so only a flag from an earlier block ever comes.
DEVICE void raise_flag(int* global) { ++*global; }
DEVICE void take_flag(int* global) {
  if (--*global) __builtin_trap();
}

DEVICE void cp_async(void* shared, const void* global, bool valid = true, u64 = 0) {
  emulator::CopyQueue& queue = emulator::copy_queues[threadIdx.x];
  if (queue.size == 512) abort();
  emulator::require_aligned(shared);
  queue.copies[queue.size++] = {shared, valid ? load_early(global) : uint4{}, 16, queue.group};
  memset(shared, 0xFF, 16);
}

DEVICE void cp_async_word(void* shared, const void* global) {
  emulator::CopyQueue& queue = emulator::copy_queues[threadIdx.x];
  queue.copies[queue.size++] = {shared, {*static_cast<const u32*>(global)}, 4, queue.group};
  *static_cast<u32*>(shared) = ~0u;
}

DEVICE void cp_async_commit() { emulator::copy_queues[threadIdx.x].group++; }

template <int PENDING>
DEVICE void cp_async_wait() {
  emulator::CopyQueue& queue = emulator::copy_queues[threadIdx.x];
  int kept = 0;
  for (int i = 0; i < queue.size; i++) {
    const emulator::Copy copy = queue.copies[i];
    if (copy.group < queue.group - PENDING) memcpy(copy.to, &copy.value, copy.bytes);
    else queue.copies[kept++] = copy;
  }
  queue.size = kept;
}

DEVICE void sync_consumers() { emulator::wait(emulator::workers_barrier, THREADS); }

DEVICE bool any_in_first_warpgroup(bool value) {
  static bool offered[2][128];
  bool* values = offered[emulator::warpgroup_barrier.generation % 2];
  values[threadIdx.x] = value;
  emulator::wait(emulator::warpgroup_barrier, 128);
  return memchr(values, true, 128);
}

constexpr int SIGNAL_THREADS = 32 + BLOCK_THREADS - THREADS;

DEVICE void signal_producers() {
  emulator::Barrier& barrier = emulator::warpgroup_barrier;
  if (++barrier.arrived == SIGNAL_THREADS) barrier = {0, barrier.generation + 1};
  emulator::progress++;
}

DEVICE void wait_for_signal() { emulator::wait(emulator::warpgroup_barrier, SIGNAL_THREADS); }

struct alignas(8) Barrier {
  int bytes;
  u16 pending, arrivals : 14, parity : 1, is_unfenced : 1;

  void init(int count) { *this = {0, u16(count), u16(count), 0, 0}; }
  void prepare(int count) { init(count); }
  void arrive() { is_unfenced |= !emulator::proxies[threadIdx.x].is_fenced, pending--, settle(); }
  template <int BLOCKS>
  void arrive_in_block(int) { arrive(); }  // Blocks run in turn, so each stands in for the others of its cluster.
  void arrive_after_copies() { cp_async_commit(), cp_async_wait<0>(), arrive(); }
  void arrive_expecting(int count) { bytes += count, pending--, settle(); }

  void wait(u32 awaited) {
    if (const int landed = bytes > 0 ? emulator::deliver(this) : 0) bytes -= landed, settle();
    while (parity == awaited) emulator::yield();
    emulator::Proxy& proxy = emulator::proxies[threadIdx.x];
    proxy = {false, proxy.follows_unfenced || is_unfenced};
    emulator::progress++;
  }

  void settle() {
    if (!pending && !bytes) pending = arrivals, parity ^= 1;
    emulator::progress++;
  }
};

DEVICE void cp_async_bulk(void* shared, const void* global, int bytes, Barrier& landed, u64 = 0) {
  emulator::require_aligned(shared), emulator::require_aligned(global);
  emulator::has_unfenced_refill |= emulator::proxies[threadIdx.x].follows_unfenced;
  memcpy(shared, global, bytes);
  landed.bytes -= bytes, landed.settle();
}

struct MatrixRow { u16 values[8]; };

DEVICE const MatrixRow* exchange_rows(const void* shared) {
  emulator::require_aligned(shared);
  return emulator::exchange(*static_cast<const MatrixRow*>(shared));
}

DEVICE void ldmatrix(u32 (&m)[4], const void* shared) {
  const MatrixRow* rows = exchange_rows(shared);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) m[i] = rows[8 * i + g].values[2 * q] | u32(rows[8 * i + g].values[2 * q + 1]) << 16;
}

DEVICE void ldmatrix_trans(u32 (&m)[4], const void* shared) {
  const MatrixRow* rows = exchange_rows(shared);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) m[i] = rows[8 * i + 2 * q].values[g] | u32(rows[8 * i + 2 * q + 1].values[g]) << 16;
}

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { emulator::warp_mma(c, a, b0, b1); }
DEVICE void mma_k8(float (&c)[4], const u32 (&a)[2], u32 b) { mma(c, {a[0], a[1], 0, 0}, b, 0); }

DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  using Floats [[gnu::vector_size(16)]] = float;
  struct Fragments { Floats a[4]; float b[4]; } own;
  for (int k = 0; k < 4; k++) {
    const int shift = k % 2 * 16;
    const float upper = emulator::f16_value(a[k / 2 * 2] >> shift), lower = emulator::f16_value(a[k | 1] >> shift);
    own.a[k] = Floats{upper, upper, lower, lower}, own.b[k] = emulator::f16_value((k / 2 ? b1 : b0) >> shift);
  }
  const Fragments* lanes = emulator::exchange(own);
  const Fragments *rows = lanes + threadIdx.x % 32 / 4 * 4, *columns = lanes + threadIdx.x % 4 * 8;
  Floats sums = {c[0], c[1], c[2], c[3]};
  for (int pair = 0; pair < 4; pair++)
    for (int k = 0; k < 4; k++) {
      const float even = columns[pair].b[k], odd = columns[4 + pair].b[k];
      sums += rows[pair].a[k] * Floats{even, odd, even, odd};
    }
  memcpy(c, &sums, sizeof sums);
}

namespace emulator {

// The PTX ISA's fragments for types narrower than 16 bits, with COUNT to a register. Element i of lane 4g + q's
// register r is at k = COUNT * (4 * (r / 2) + q) + i of row g + 8 * (r % 2) of a, and at k = COUNT * (4 * r + q) + i
// of column g of b. Each lane decodes its own with `left(r, i, k)` and `right(r, i, k)`.
template <int COUNT, class Left, class Right>
static void narrow_mma(float (&c)[4], Left left, Right right) {
  struct Values { float a[4][COUNT], b[2][COUNT]; } own;
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int i = 0; i < COUNT; i++) {
    for (int r = 0; r < 4; r++) own.a[r][i] = left(r, i, COUNT * (4 * (r / 2) + q) + i);
    for (int r = 0; r < 2; r++) own.b[r][i] = right(r, i, COUNT * (4 * r + q) + i);
  }
  const Values* lanes = exchange(own);
  for (int at = 0; at < 4; at++)
    for (int run = 0; run < 8; run++) {
      const float* row = lanes[4 * g + run % 4].a[run / 4 * 2 + at / 2];
      const float* column = lanes[4 * (2 * q + at % 2) + run % 4].b[run / 4];
      for (int i = 0; i < COUNT; i++) c[at] += row[i] * column[i];
    }
}

}  // namespace emulator

DEVICE void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const auto left = [&](int r, int i, int) { return emulator::fp8_value(a[r] >> 8 * i); };
  emulator::narrow_mma<4>(c, left, [&](int r, int i, int) { return emulator::fp8_value((r ? b1 : b0) >> 8 * i); });
}

// With both thread selectors at zero, a quad's lanes 0 and 1 give the scales of rows g and g + 8, and its lane 0 those
// of column g. Byte j scales k from 16j on.
DEVICE void mma_fp4(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
  const uint2* quad = emulator::exchange(uint2{a_scales, b_scales}) + threadIdx.x % 32 / 4 * 4;
  const u32 of_rows[2] = {quad[0].x, quad[1].x}, of_column = quad[0].y;
  const auto value = [](u32 codes, int i, u32 scales, int k) {
    static constexpr float SIZES[] = {0.f, .5f, 1.f, 1.5f, 2.f, 3.f, 4.f, 6.f};
    const u32 code = codes >> 4 * i;
    return (code & 8 ? -1.f : 1.f) * SIZES[code & 7] * emulator::fp8_value(scales >> k / 16 * 8 & 127);
  };
  const auto left = [&](int r, int i, int k) { return value(a[r], i, of_rows[r % 2], k); };
  emulator::narrow_mma<8>(c, left, [&](int r, int i, int k) { return value(r ? b1 : b0, i, of_column, k); });
}

DEVICE void mma_int8(u32 (&d)[4], const u32 (&a0)[2], const u32 (&a1)[2], u32 b0, u32 b1, const u32 (&c)[4]) {
  const auto byte = [](u32 word, int i) { return float(static_cast<signed char>(word >> 8 * i)); };
  const auto left = [&](int r, int i, int) { return byte((r / 2 ? a1 : a0)[r % 2], i); };
  float sums[4] = {};  // Exact, being under 2^24.
  emulator::narrow_mma<4>(sums, left, [&](int r, int i, int) { return byte(r ? b1 : b0, i); });
  for (int i = 0; i < 4; i++) d[i] = c[i] + int(sums[i]);
}

DEVICE void mma_int8(u32 (&d)[4], const u32 (&a)[2], u32 b, const u32 (&c)[4]) {
  mma_int8(d, a, {0, 0}, b, 0, c);
}

DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() {}
template <int PENDING>
DEVICE void wgmma_wait() {}
template <class T>
DEVICE void hold(T&) {}

template <int COUNT>
DEVICE void give_up_registers() {}
template <int COUNT>
DEVICE void take_registers() {}

// Two values of an operand: side by side in a row, or else one above the other.
template <bool TRANSPOSED>
DEVICE u32 operand_pair(const void* rows, int skip_bytes, int outer, int inner) {
  const auto value = [&](int row, int column) {
    const size_t at = static_cast<const u8*>(rows) - dynamic_shared() + skip_bytes + 128 * row + 2 * column;
    return u32(*reinterpret_cast<const u16*>(dynamic_shared() + (at ^ (at >> 3 & 0x70))));
  };
  if (TRANSPOSED) return value(inner, outer) | value(inner + 1, outer) << 16;
  return value(outer, inner) | value(outer, inner + 1) << 16;
}

template <int N, bool TRANSPOSED = false>
DEVICE void wgmma(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int j = 0; j < N / 8; j++) {
    const auto word = [&](int half) { return operand_pair<TRANSPOSED>(b, b_skip, 8 * j + g, 8 * half + 2 * q); };
    mma(reinterpret_cast<float(&)[4]>(c[4 * j]), a, word(0), word(1));
  }
}

template <int N>
DEVICE void wgmma(float* c, const void* a, int a_skip, const void* b, int b_skip) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  u32 left[4];
  for (int i = 0; i < 4; i++) left[i] = operand_pair<false>(a, a_skip, row + i % 2 * 8, i / 2 * 8 + 2 * q);
  wgmma<N>(c, left, b, b_skip);
}

template <int N, bool E4M3>
DEVICE void wgmma_wide(float* c, const void* a, int a_skip, const void* b, int b_skip) {
  constexpr int TERMS = E4M3 ? 32 : 16;
  struct Terms { float values[TERMS]; };
  const auto read = [](const void* rows, int skip, int row) {
    Terms terms;
    for (int k = 0; k < TERMS; k++) {
      const u32 pair = operand_pair<false>(rows, skip, row, k / (TERMS / 8) * 2);
      terms.values[k] = E4M3 ? emulator::fp8_value(pair >> k % 4 * 8) : emulator::half_of(pair, k % 2);
    }
    return terms;
  };
  // Each lane reads one row of each operand for the whole warp.
  const int lane = threadIdx.x % 32;
  const Terms* rows = emulator::exchange(read(a, a_skip, threadIdx.x / 32 % 4 * 16 + lane % 16));
  const Terms left[2] = {rows[lane / 4], rows[lane / 4 + 8]};
  for (int first = 0; first < N; first += 32) {
    const Terms* right = emulator::exchange(read(b, b_skip, min(first + lane, N - 1)));
    for (int i = 0; i < min(16, (N - first) / 2); i++) {
      const float *one = left[i / 2 % 2].values, *other = right[i / 4 * 8 + lane % 4 * 2 + i % 2].values;
      for (int k = 0; k < TERMS; k++) c[first / 2 + i] += one[k] * other[k];
    }
  }
}

// The fields of `TensorMap` in gpu.py.
struct TensorMap {
  const u8* values;
  u64 rows, row_bytes, stride_bytes, box_rows, box_runs, unused[10];
};

DEVICE bool is_elected() { return threadIdx.x % 32 == 0; }
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE void sync_cluster() { __syncthreads(); }

template <int WORDS>
DEVICE void store_in_block(int rank, void* shared, const u32* words, Barrier& landed) {
  if (reinterpret_cast<size_t>(shared) % (4 * WORDS)) abort();
  for (int i = 0; i < WORDS; i++) emulator::post(rank, static_cast<u32*>(shared) + i, words[i], &landed);
}

DEVICE void tma_load(void* shared, const TensorMap& map, int row, int byte, Barrier& landed, u64) {
  const size_t start = static_cast<u8*>(shared) - dynamic_shared(), bytes = 128 * map.box_rows * map.box_runs;
  if (start % 1024 || map.stride_bytes % 16) abort();
  for (size_t i = 0; i < bytes; i += 16) {
    const u64 from_row = row + i / 128 % map.box_rows, from_byte = byte + i % 128, run = i / 128 / map.box_rows;
    const u8* from = map.values + from_row * map.stride_bytes + from_byte + 128 * run;
    const bool is_inside = from_row < map.rows && from_byte < map.row_bytes;
    const uint4 piece = is_inside ? load_early(from) : uint4{};
    memcpy(dynamic_shared() + start + (i ^ (i >> 3 & 0x70)), &piece, 16);
  }
  landed.bytes -= bytes, landed.settle();
}

template <int BLOCKS>
DEVICE void tma_load_multicast(void* shared, const TensorMap& map, int row, int byte, Barrier& landed) {
  for (int rank = 0; rank < BLOCKS; rank++) {
    const int further = (rank - int(blockIdx.x % BLOCKS)) * map.box_rows;
    tma_load(static_cast<u8*>(shared) + 128 * further, map, row + further, byte, landed, 0);
  }
}

template <bool TRANSPOSED>
DEVICE void wgmma_f16(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  struct Fragment { float values[8]; } own;
  for (int i = 0; i < 8; i++) own.values[i] = emulator::f16_value(a[i / 2] >> i % 2 * 16);
  const Fragment* row = emulator::exchange(own) + threadIdx.x % 32 / 4 * 4;
  for (int j = 0; j < 16; j++)
    for (int k = 0; k < 16; k += 2) {
      const u32 pair = operand_pair<TRANSPOSED>(b, b_skip, j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, k);
      const float low = emulator::f16_value(pair), high = emulator::f16_value(pair >> 16);
      for (int half = 0; half < 2; half++) {
        const float* left = row[k / 2 % 4].values + k / 8 * 4 + 2 * half;
        c[j / 2 * 4 + 2 * half + j % 2] += left[0] * low + left[1] * high;
      }
    }
}

DEVICE u32 pack_f16(float low, float high) { return emulator::f16_bits(low) | emulator::f16_bits(high) << 16; }
DEVICE u32 pack_bf16(float low, float high) { return emulator::bf16_bits(low) | emulator::bf16_bits(high) << 16; }
DEVICE u16 pack_fp8(float low, float high) { return emulator::fp8_code(low) | emulator::fp8_code(high) << 8; }

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  using emulator::half_of;
  const auto half = [&](int i) { return fmaf(half_of(a, i), half_of(b, i), half_of(c, i)); };
  return pack_bf16(half(0), half(1));
}

DEVICE u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }
DEVICE u32 both_halves(u32 pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001u; }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; i++)
    if (selector >> 4 * i & 8) result = select_bits(255u << 8 * i, result >> 8 * i & 128 ? ~0u : 0, result);
  return result;
}

DEVICE u32 dot_halves(u32 halves, u32 bytes, int half, u32 sum) {
  return sum + (halves & 0xFFFF) * (bytes >> 16 * half & 255) + (halves >> 16) * (bytes >> 16 * half + 8 & 255);
}

template <int LOW, int HIGH>
DEVICE u32 place_fp8(u32 codes) {
  const auto placed = [&](int byte) { return (codes >> 8 * byte & 0x80) << 8 | (codes >> 8 * byte & 0x7F) << 4; };
  return placed(LOW - 8) | placed(HIGH - 8) << 16;
}

DEVICE float f16_to_float(u16 bits) { return emulator::f16_value(bits); }

template <int HALF>
DEVICE u32 fp8_to_bf16(u32 codes) {
  return pack_bf16(emulator::fp8_value(codes >> 16 * HALF), emulator::fp8_value(codes >> (16 * HALF + 8)));
}

template <int HALF>
DEVICE u32 fp8_to_f16(u32 codes) {
  const auto value = [](u8 code) { return (code & 127) == 127 ? NAN : emulator::fp8_value(code); };
  return pack_f16(value(codes >> 16 * HALF), value(codes >> (16 * HALF + 8)));
}

constexpr bool HAS_FP8_CONVERSIONS = true;

DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  const auto half = [&](u32 mask) { return (a & mask) > (b & mask) ? a & mask : b & mask; };
  return half(0x7FFFu) | half(0x7FFF0000u) | ((a ^ b) & 0x80008000u);
}

DEVICE float fast_exp2(float x) { return exp2f(x); }
