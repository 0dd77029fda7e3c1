// All inline PTX is here or in the parts included at the end. The tests put one host header in place of them all.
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

// Hopper's own instructions. On other GPUs they compile to nothing, and no tile choice calls for them.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define ON_HOPPER(...)
#endif

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }
DEVICE u32 shared_word(u32 address) { return *static_cast<const u32*>(__cvta_shared_to_generic(address)); }

// Dependent launch. Once every block has called `pdl_trigger`, the next kernel may start, and so in turn may the
// ones after it. NVIDIA promises that earlier results are visible only after a kernel's own `pdl_wait`. Until
// then it writes nothing, and reads only what was final at the last launch without PDL, such as a step's `embed`.
// Some block of every kernel must wait, since the next kernel's wait covers earlier kernels only through this one.
DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A barrier for the block's first THREADS threads, which is all of them unless it has extra warps.
DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// A barrier for the block's first four warps, which tells them whether any of their threads has a `value`.
DEVICE bool any_in_first_warpgroup(bool value) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 2, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(u32(value)) : "memory");
  return any;
}

// The block's extra warps wait for one other warp, which does not wait for them. This takes the same barrier as above.
constexpr int SIGNAL_THREADS = 32 + BLOCK_THREADS - THREADS;
DEVICE void signal_producers() { asm volatile("bar.arrive 2, %0;" ::"n"(SIGNAL_THREADS) : "memory"); }
DEVICE void wait_for_signal() { asm volatile("bar.sync 2, %0;" ::"n"(SIGNAL_THREADS) : "memory"); }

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

#include <runtime/ptx_copies.cuh>
#include <runtime/ptx_numbers.cuh>
#include <runtime/ptx_mma.cuh>
