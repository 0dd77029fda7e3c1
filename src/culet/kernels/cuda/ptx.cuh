// Every line of inline PTX. The tests put a host version of this header in its place and run the kernels on the CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
// A kernel takes one `struct Args`, which the launcher fills by field name.
#define BOUNDED_KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args args)
#define KERNEL(name) BOUNDED_KERNEL(name, BLOCK_THREADS)
#define WHOLE_SM_KERNEL(name) BOUNDED_KERNEL(name, BLOCK_THREADS, 1)  // A block gets all of an SM's registers.
// Blocks start in clusters of CLUSTER, and each thread with REGISTERS.
#define CLUSTER_KERNEL(name) \
  extern "C" __global__ void __maxnreg__(REGISTERS) __cluster_dims__(CLUSTER, 1, 1) \
  name(const __grid_constant__ Args args)

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Dependent launch. Once every block has called `launch_dependents`, the next kernel may start, and so in turn may the
// ones after it. Until `wait_for_inputs` a kernel may read only what no kernel of this step writes, and write nothing.
// Some block of every kernel must wait, since the next kernel's wait covers earlier kernels only through this one.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A load that stays where it is written. The compiler would sink a plain one below `wait_for_inputs`.
DEVICE uint4 load_early(const void* global) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  return v;
}

DEVICE float load_early(const float* global) {
  float v;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(v) : "l"(global));
  return v;
}

// Asks L2 for `bytes`, a multiple of 16.
DEVICE void prefetch_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#else
#pragma unroll 4
  for (int at = 0; at < bytes; at += 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(global) + at));
#endif
}

// Starts copying 16 bytes to shared memory, or zeros unless `valid`.
DEVICE void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The L2 policy for data that is read once a step, so that it does not push out activations, keys and code.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void copy_async(void* shared, const void* global, bool valid, u64 policy) {
  // The mask changes no address. It stops CUDA 13.0's assembler from moving part of one into a uniform register, which
  // beside a cache hint it encodes as an illegal instruction.
  const u32 address = shared_address(shared) & 0x3FFFFu;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(global),
               "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

DEVICE void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than the latest PENDING groups of this thread's copies are under way.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier for the block's first THREADS threads, which is all of them unless it has extra warps.
DEVICE void sync_workers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// A barrier for the block's first four warps, which tells them whether any of their threads has a `value`.
DEVICE bool any_in_first_warpgroup(bool value) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 2, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(u32(value)) : "memory");
  return any;
}

// In shared memory. A phase ends with the last of a set count of arrivals, once any bytes expected have landed.
struct alignas(8) Barrier {
  u64 state;

  DEVICE void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 old; mbarrier.arrive.shared.b64 old, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // At this barrier's counterpart in a block of the cluster.
  template <int BLOCKS>
  DEVICE void arrive_in_block(int rank) {
    if (BLOCKS == 1) return arrive();
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
#endif
  }

  // Arrives once every `copy_async` that this thread has started has landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For `copy_bulk`.
  DEVICE void arrive_expecting(int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
#endif
  }

  // Until the latest phase of this parity has ended. The first phase is even.
  DEVICE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"
#else
#define POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; again: " POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#undef POLL
  }
};

// From sm_90 on. The copy engine does it, so it is not in the queue in which other loads of this SM wait their turn.
DEVICE void copy_bulk(void* shared, const void* global, int bytes, Barrier& landed, u64 policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
               : "memory");
#endif
}

DEVICE void copy_bulk(void* shared, const void* global, int bytes, Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed)) : "memory");
#endif
}

// Four 8x8 matrices of 16-bit values. Lane 8 * i + r gives the address of row r of matrix i.
DEVICE void load_matrices(u32 (&m)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(shared))
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&m)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(shared))
               : "memory");
}

// c[16x8] += a[16x16] b[16x8] in bfloat16. Lane 4 * g + q holds rows g and g + 8, columns 2 * q and 2 * q + 1 of c.
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same in float16.
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Hopper's products by four warps at once. On other GPUs these compile to nothing, and no tile choice calls for them.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define ON_HOPPER(...)
#endif

// Between this thread's writes to shared memory and the barrier after which the tensor cores read it.
DEVICE void publish_to_warpgroups() { ON_HOPPER("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_warpgroup_products() { ON_HOPPER("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_warpgroup_products() { ON_HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_warpgroup_products() {
  ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across this point: the products use them asynchronously.
DEVICE void hold(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void hold(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int N>
DEVICE void hold(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) hold(values[i]);
}

// A warpgroup of a WHOLE_SM_KERNEL or CLUSTER_KERNEL changes its count of registers. One waits for those that
// another gives up.
template <int COUNT>
DEVICE void give_up_registers() {
  ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
  ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An operand in shared memory. Its rows are 128 bytes apart from a multiple of 1,024, and piece i of row r lies at
// i ^ r % 8. One product's part of it starts `skip_bytes` in, were its pieces in order.
DEVICE u64 describe_operand(const void* rows, int skip_bytes) {
  const u32 start = ((shared_address(rows) & 0x3FFFF) >> 4 | 64 << 16) + skip_bytes / 16;
  return start | 64ull << 32 | 1ull << 62;
}

// A matrix as the copy engine knows it. A box lands as an operand for each of its runs, and is zero outside the matrix.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

// True in one lane of a warp. Under this test the compiler starts a copy at once, and not in a loop over the lanes.
DEVICE bool is_elected() {
  u32 elected = 0;
  ON_HOPPER("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE void prefetch_map(const TensorMap& map) { ON_HOPPER("prefetch.tensormap [%0];" ::"l"(&map)); }

#define COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS "r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&landed))

DEVICE void copy_box(void* shared, const TensorMap& map, int row, int byte, Barrier& landed, u64 policy) {
  ON_HOPPER(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3, 0}], [%4], %5;" ::BOX_OPERANDS, "l"(policy) : "memory");
}

// To the same place in every block of a cluster, which between them copy adjacent boxes in order of rank.
template <int BLOCKS>
DEVICE void copy_box_to_cluster(void* shared, const TensorMap& map, int row, int byte, Barrier& landed) {
  if constexpr (BLOCKS == 1) {
    ON_HOPPER(COPY_BOX " [%0], [%1, {%2, %3, 0}], [%4];" ::BOX_OPERANDS : "memory");
  } else {
    const u16 all = (1 << BLOCKS) - 1;
    ON_HOPPER(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3, 0}], [%4], %5;" ::BOX_OPERANDS, "h"(all) : "memory");
  }
}

// Also shows each block's prepared barriers to the others.
DEVICE void sync_cluster() {
  ON_HOPPER("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

#define FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define LOW_SUMS "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HIGH_SUMS "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_32 "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" LOW_SUMS "}, "
#define WGMMA_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LOW_SUMS "," HIGH_SUMS "}, "

// For each warp, c[16xN] += a[16x16] b[Nx16]^T, with a and each eight columns of c laid out as for `mma`. If
// TRANSPOSED, b is stored as [16xN].
template <int N, bool TRANSPOSED = false>
DEVICE void warpgroup_mma(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  static_assert(N == 64 || (N == 32 && !TRANSPOSED));
  if constexpr (N == 32) {
    ON_HOPPER(WGMMA_32 "{%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
              : SIXTEEN(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)));
  } else {
    ON_HOPPER(WGMMA_64 "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
              : SIXTEEN(0), SIXTEEN(16)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)), "n"(int(TRANSPOSED)));
  }
}

// The same with a in shared memory too, 16 rows for each warp in turn.
template <int N>
DEVICE void warpgroup_mma(float* c, const void* a, int a_skip, const void* b, int b_skip) {
  static_assert(N == 32 || N == 64);
  const u64 left = describe_operand(a, a_skip), right = describe_operand(b, b_skip);
  if constexpr (N == 32) {
    ON_HOPPER(WGMMA_32 "%16, %17, 1, 1, 1, 0, 0;" : SIXTEEN(0) : "l"(left), "l"(right));
  } else {
    ON_HOPPER(WGMMA_64 "%32, %33, 1, 1, 1, 0, 0;" : SIXTEEN(0), SIXTEEN(16) : "l"(left), "l"(right));
  }
}

#define SIXTY_FOUR(i) SIXTEEN(i), SIXTEEN(i + 16), SIXTEEN(i + 32), SIXTEEN(i + 48)
// The descriptors come first, as outputs, so that their numbers do not depend on the count of sums.
#define SUMS_8 "%2,%3,%4,%5"
#define SUMS_16 SUMS_8 ",%6,%7,%8,%9"
#define SUMS_24 SUMS_16 ",%10,%11,%12,%13"
#define SUMS_32 SUMS_24 ",%14,%15,%16,%17"
#define SUMS_40 SUMS_32 ",%18,%19,%20,%21"
#define SUMS_48 SUMS_40 ",%22,%23,%24,%25"
#define SUMS_64 SUMS_48 ",%26,%27,%28,%29,%30,%31,%32,%33"
#define SUMS_80 SUMS_64 ",%34,%35,%36,%37,%38,%39,%40,%41"
#define SUMS_96 SUMS_80 ",%42,%43,%44,%45,%46,%47,%48,%49"
#define SUMS_128 SUMS_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define SUMS_160 SUMS_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define SUMS_192 SUMS_160 ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define SUMS_256 SUMS_192 ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114," \
  "%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define WIDE_WGMMA(n, types, tail, ...) \
  ON_HOPPER("wgmma.mma_async.sync.aligned.m64n" #n types " {" SUMS_##n "}, %0, %1, 1, 1, 1" tail \
            : "+l"(left), "+l"(right), __VA_ARGS__)
#define IF_WIDTH(n, ...) \
  if constexpr (N == n && E4M3) WIDE_WGMMA(n, "k32.f32.e4m3.e4m3", ";", __VA_ARGS__); \
  else if constexpr (N == n) WIDE_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 0;", __VA_ARGS__); \
  else

// As the second form, over 32 bytes of each row, which are bfloat16 or E4M3.
template <int N, bool E4M3>
DEVICE void wide_warpgroup_mma(float* c, const void* a, int a_skip, const void* b, int b_skip) {
  u64 left = describe_operand(a, a_skip), right = describe_operand(b, b_skip);
  IF_WIDTH(8, FOUR(0))
  IF_WIDTH(16, FOUR(0), FOUR(4))
  IF_WIDTH(24, FOUR(0), FOUR(4), FOUR(8))
  IF_WIDTH(32, SIXTEEN(0))
  IF_WIDTH(40, SIXTEEN(0), FOUR(16))
  IF_WIDTH(48, SIXTEEN(0), FOUR(16), FOUR(20))
  IF_WIDTH(64, SIXTEEN(0), SIXTEEN(16))
  IF_WIDTH(80, SIXTEEN(0), SIXTEEN(16), FOUR(32), FOUR(36))
  IF_WIDTH(96, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32))
  IF_WIDTH(128, SIXTY_FOUR(0))
  IF_WIDTH(160, SIXTY_FOUR(0), SIXTEEN(64))
  IF_WIDTH(192, SIXTY_FOUR(0), SIXTEEN(64), SIXTEEN(80))
  IF_WIDTH(256, SIXTY_FOUR(0), SIXTY_FOUR(64))
  static_assert(N < 0, "no instruction of this width is spelled out");
}

// As the first form, for float16 and 64 columns.
template <bool TRANSPOSED>
DEVICE void warpgroup_mma_f16(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  ON_HOPPER("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" LOW_SUMS "," HIGH_SUMS "}, "
            "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
            : SIXTEEN(0), SIXTEEN(16)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)), "n"(int(TRANSPOSED)));
}

DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
constexpr bool HAS_FP8_CONVERSIONS = true;
#define WITH_FP8(...) asm(__VA_ARGS__)
#else
constexpr bool HAS_FP8_CONVERSIONS = false;
#define WITH_FP8(...) __trap()
#endif

// Of two pairs of bfloat16, with either sign.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  u32 pair = 0;
  WITH_FP8("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// Saturates at the largest e4m3 value. Only GPUs with FP8 tensor cores quantise activations.
DEVICE u16 pack_fp8(float low, float high) {
  u16 pair = 0;
  WITH_FP8("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// (a & b) | c in one instruction. Given two constants, the compiler would make it two.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Bytes 2 * HALF and 2 * HALF + 1 of `codes`, from e4m3 to a pair of bfloat16, exactly and on any GPU. Sign-extending
// and shifting puts each field in its place; the product makes up the difference of 120 in the exponents' biases.
template <int HALF>
DEVICE u32 widen_fp8(u32 codes) {
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(HALF ? 0xB3A2 : 0x9180));
  return fma_pairs((extended << 4) & 0x87F087F0u, 0x7B807B80u, 0x80008000u);
}

// The same to float16. From sm_89 on that is one instruction, which keeps NaN.
template <int HALF>
DEVICE u32 widen_fp8_to_f16(u32 codes) {
  u32 pair;
#if __CUDA_ARCH__ >= 890
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));  // A shift would cost an instruction.
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[HALF]));
#else
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(HALF ? 0xB3A2 : 0x9180));
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"((pair << 7) & 0xBF80BF80u), "r"(0x5C005C00u));
#endif
  return pair;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
