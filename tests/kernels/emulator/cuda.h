// Enough of CUDA to run a kernel on the CPU.
#pragma once
#include "fibers.h"

#define __host__
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

namespace emulator {

template <class To, class From>
static To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

}  // namespace emulator

static void __syncthreads() { emulator::wait(emulator::block_barrier, BLOCK_THREADS); }
static void __syncwarp() { emulator::wait(emulator::warp_barriers[threadIdx.x / 32], 32); }

template <class T>
static T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return emulator::exchange(value)[threadIdx.x % 32 / width * width + lane % width];
}
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T>
static T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}

template <class T>
static T min(T a, T b) { return a < b ? a : b; }
template <class T>
static T max(T a, T b) { return a > b ? a : b; }

static void atomicMax(int* address, int value) { *address = max(*address, value); }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

static float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
static float __int_as_float(int bits) { return emulator::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
static int __float_as_int(float value) { return emulator::bit_cast<int>(value); }
static float __fdividef(float a, float b) { return a / b; }
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static float rsqrtf(float x) { return 1.f / sqrtf(x); }

static int __reduce_add_sync(unsigned, int value) {
  const int* lanes = emulator::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += lanes[lane];
  return sum;
}

static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* lanes = emulator::exchange(value);
  for (int lane = 0; lane < 32; lane++) value = max(value, lanes[lane]);
  return value;
}

static unsigned __reduce_or_sync(unsigned, unsigned value) {
  const unsigned* lanes = emulator::exchange(value);
  for (int lane = 0; lane < 32; lane++) value |= lanes[lane];
  return value;
}

static bool __any_sync(unsigned mask, bool value) { return __reduce_max_sync(mask, value); }
