// Part of ptx.cuh: the MMA instructions, and the loading of their operands.
#pragma once

// Four 8x8 matrices of 16-bit values. Lane 8 * i + r gives the address of row r of matrix i.
DEVICE void ldmatrix(u32 (&m)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(shared))
               : "memory");
}

DEVICE void ldmatrix_trans(u32 (&m)[4], const void* shared) {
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

// c[16x8] += a[16x8] b[8x8], in half the time. a[0] is of row g.
DEVICE void mma_k8(float (&c)[4], const u32 (&a)[2], u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// As the first, in float16.
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The block-scaled instructions exist only in builds for the sm_120 family: see compiler.py.
#if defined(__CUDA_ARCH_FEAT_SM120_ALL) || __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 12
#define HAS_BLOCK_SCALING
#endif
#define MMA_OPERANDS \
  "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)
#define MMA_REGISTERS " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"
#define BLOCK_SCALED(kind, shape, types, scale_type) \
  "mma.sync.aligned.kind::" kind "." shape ".row.col.f32." types ".f32." scale_type \
  MMA_REGISTERS ", %10, {0,0}, %11, {0,0};"

// c[16x8] += a[16x32] b[32x8] in E4M3, from sm_89 on. a[0] and a[2] are of row g, and meet b0 and b1.
// A GeForce 50 runs the plain form at half rate, so it takes the block-scaled one with scales of one.
DEVICE void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#ifdef HAS_BLOCK_SCALING
  asm(BLOCK_SCALED("mxf8f6f4.block_scale.scale_vec::1X", "m16n8k32", "e4m3.e4m3", "ue8m0")
      : MMA_OPERANDS, "r"(0x7F7F7F7Fu), "r"(0x7F7F7F7Fu));
#else
  WITH_FP8("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" MMA_REGISTERS ";" : MMA_OPERANDS);
#endif
}

// c[16x8] += a[16x64] b[64x8] in E2M1, each 16 of k times an unsigned E4M3 scale on either side. Lane 4g + q holds
// inputs 8q to 8q + 7 in a[0], a[1] and b0, and those 32 later in the others. It gives the four scales of row
// g + 8 * (q % 2), and of column g.
DEVICE void mma_fp4(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
#ifdef HAS_BLOCK_SCALING
  asm(BLOCK_SCALED("mxf4nvf4.block_scale.scale_vec::4X", "m16n8k64", "e2m1.e2m1", "ue4m3")
      : MMA_OPERANDS, "r"(a_scales), "r"(b_scales));
#else
  __trap();
#endif
}

// d[16x8] = c + a[16x16] b[16x8] in signed bytes. a[0] is of row g.
DEVICE void mma_int8(u32 (&d)[4], const u32 (&a)[2], u32 b, const u32 (&c)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
}

// Two of those in one instruction.
DEVICE void mma_int8(u32 (&d)[4], const u32 (&a0)[2], const u32 (&a1)[2], u32 b0, u32 b1, const u32 (&c)[4]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0[0]), "r"(a0[1]), "r"(a1[0]), "r"(a1[1]), "r"(b0), "r"(b1),
        "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
}

// The rest are Hopper's wgmma, which four warps issue together.

DEVICE void wgmma_fence() { ON_HOPPER("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { ON_HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across this point: wgmma uses them asynchronously.
DEVICE void hold(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void hold(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int N>
DEVICE void hold(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) hold(values[i]);
}

// An operand in shared memory. Its rows are 128 bytes apart from a multiple of 1,024, and piece i of row r lies at
// i ^ r % 8. One wgmma's part of it starts `skip_bytes` in, were its pieces in order.
DEVICE u64 describe_operand(const void* rows, int skip_bytes) {
  const u32 start = ((shared_address(rows) & 0x3FFFF) >> 4 | 64 << 16) + skip_bytes / 16;
  return start | 64ull << 32 | 1ull << 62;
}

#define FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define LOW_SUMS "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HIGH_SUMS "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TOP_SUMS "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                 "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_32 "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" LOW_SUMS "}, "
#define WGMMA_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LOW_SUMS "," HIGH_SUMS "}, "

// For each warp, c[16xN] += a[16x16] b[Nx16]^T, with a and each eight columns of c laid out as for `mma`. If
// TRANSPOSED, b is stored as [16xN].
template <int N, bool TRANSPOSED = false>
DEVICE void wgmma(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  static_assert(N == 64 || ((N == 16 || N % 32 == 0) && N <= 128 && !TRANSPOSED));
  if constexpr (N == 128) {
    ON_HOPPER("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" LOW_SUMS "," HIGH_SUMS "," TOP_SUMS "}, "
              "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
              : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)));
  } else if constexpr (N == 96) {
    wgmma<64>(c, a, b, b_skip), wgmma<32>(c + 32, a, b, b_skip + 64 * 128);
  } else if constexpr (N == 16) {
    ON_HOPPER("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7}, "
              "{%8,%9,%10,%11}, %12, 1, 1, 1, 0;"
              : FOUR(0), FOUR(4)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)));
  } else if constexpr (N == 32) {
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
DEVICE void wgmma(float* c, const void* a, int a_skip, const void* b, int b_skip) {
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
DEVICE void wgmma_wide(float* c, const void* a, int a_skip, const void* b, int b_skip) {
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
DEVICE void wgmma_f16(float* c, const u32 (&a)[4], const void* b, int b_skip) {
  ON_HOPPER("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" LOW_SUMS "," HIGH_SUMS "}, "
            "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
            : SIXTEEN(0), SIXTEEN(16)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b, b_skip)), "n"(int(TRANSPOSED)));
}
