// Where an expert's weights are when some are in host memory. offload.py describes the slots.
#pragma once
#include <runtime/common.cuh>

// What to add to the address that an expert's `bytes` of one matrix would have if all were on the GPU, in order.
// Row scales always are. `args.staging` is at this matrix's part of the first staging slot, or of the first host
// slot where experts are read in place.
template <class Args>
DEVICE u64 displacement(const Args& args, int expert, u64 bytes) {
  if constexpr (!OFFLOADED) return 0;
  const int slot = args.slots[expert];
  const u8* staged = args.staging + u64(slot - args.resident) * args.slot_bytes;
  return u64(slot < args.resident ? args.weight + slot * bytes : staged) - u64(args.weight + expert * bytes);
}
