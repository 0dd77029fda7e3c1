// Part of ptx.cuh: loads and asynchronous copies, and the barriers that say when they have landed.
#pragma once

// A load that stays where it is written. The compiler would sink a plain one below `pdl_wait`.
// It bypasses L1, so a second load after the wait sees what the kernels before have written since.
DEVICE uint4 load_early(const void* global) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  return v;
}

DEVICE u64 load_early(const u64* global) {
  u64 v;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(v) : "l"(global));
  return v;
}

DEVICE float load_early(const float* global) {
  float v;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(v) : "l"(global));
  return v;
}

DEVICE u32 load_early(const u16* global) {
  u16 v;
  asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(v) : "l"(global));
  return v;
}

// A flag between two blocks. Whoever takes it waits for it, clears it, and sees what was written before it was raised.
DEVICE void raise_flag(int* global) { asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(global) : "memory"); }

DEVICE void take_flag(int* global) {
  int is_raised;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(is_raised) : "l"(global) : "memory");
  while (!is_raised);
  *global = 0;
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
DEVICE void cp_async(void* shared, const void* global, bool valid = true) {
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

DEVICE u64 evict_normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void cp_async(void* shared, const void* global, bool valid, u64 policy) {
  // The mask changes no address. It stops CUDA 13.0's assembler from moving part of one into a uniform register, which
  // beside a cache hint it encodes as an illegal instruction.
  const u32 address = shared_address(shared) & 0x3FFFFu;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(global),
               "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

DEVICE void cp_async_word(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than the latest PENDING groups of this thread's copies are under way.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Orders ordinary accesses to shared memory against those of the async proxy, which TMA and wgmma use. A barrier alone
// does not: without this, a bulk copy may overwrite a stage that is still being read, or wgmma read a stale one.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// In shared memory. A phase ends with the last of a set count of arrivals, once any bytes expected have landed.
struct alignas(8) Barrier {
  u64 state;

  // Copies may use it after a proxy fence.
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void prepare(int arrivals) { init(arrivals), fence_async_proxy(); }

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

  // Arrives once every `cp_async` that this thread has started has landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For `cp_async_bulk`.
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
DEVICE void cp_async_bulk(void* shared, const void* global, int bytes, Barrier& landed, u64 policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
               : "memory");
#endif
}

DEVICE void cp_async_bulk(void* shared, const void* global, int bytes, Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed)) : "memory");
#endif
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

DEVICE void tma_load(void* shared, const TensorMap& map, int row, int byte, Barrier& landed, u64 policy) {
  ON_HOPPER(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3, 0}], [%4], %5;" ::BOX_OPERANDS, "l"(policy) : "memory");
}

// To the same place in every block of a cluster, which between them copy adjacent boxes in order of rank.
template <int BLOCKS>
DEVICE void tma_load_multicast(void* shared, const TensorMap& map, int row, int byte, Barrier& landed) {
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

// To the counterpart of `shared` in a block of the cluster, where the counterpart of `landed` counts the bytes.
template <int WORDS>
DEVICE void store_in_block(int rank, void* shared, const u32* words, Barrier& landed) {
#define STORE(type, values)                                                                                     \
  ON_HOPPER("{ .reg .b32 at, signal; mapa.shared::cluster.u32 at, %1, %0; mapa.shared::cluster.u32 signal, %2, %0;" \
            "st.async.shared::cluster.mbarrier::complete_tx::bytes." type " [at], " values ", [signal]; }"      \
            ::"r"(rank), "r"(shared_address(shared)), "r"(shared_address(&landed)),                             \
            "r"(words[0]), "r"(words[1 % WORDS]), "r"(words[2 % WORDS]), "r"(words[3 % WORDS]) : "memory")
  static_assert(WORDS == 1 || WORDS == 2 || WORDS == 4);
  if constexpr (WORDS == 1) STORE("b32", "%3");
  if constexpr (WORDS == 2) STORE("v2.b32", "{%3, %4}");
  if constexpr (WORDS == 4) STORE("v4.b32", "{%3, %4, %5, %6}");
#undef STORE
}
