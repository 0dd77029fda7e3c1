// Decodes IQ3 weights, in which a quartet of adjacent weights has four signs and one index into a codebook.
//
// CODEBOOK is the count of entries, or 0 in other formats. Each of CODEBOOK_WORDS has four doubled magnitudes as bytes.
#pragma once
#include <runtime/common.cuh>

// One lane's weights of a cell, in eight slots, 2 * step + row, of two pairs each.
//
// Lane 4g + q stores the quartets at inputs 4q to 4q + 3, but an MMA gives it inputs 2q, 2q + 1, 2q + 8 and 2q + 9. So
// its pairs are halves of two quartets, which takes two lookups. IN_QUARTETS keeps its own, for a caller that reads x
// in that order too. Both pairs then come from the same loads, which the compiler merges.
struct Quartets {
  u32 indices[2][2] = {}, ninth_bits[2][2] = {};  // For each pair, a byte for each slot.
  u32 signs = 0;                                  // For each of a slot's four weights a byte, with a bit for each slot.
  int halves[2] = {};                             // Which half of its quartet each pair is.

  template <bool IN_QUARTETS>
  DEVICE void read(const u8* cell, int lane) {
    u32 of_quartet[2];
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      const int holder = IN_QUARTETS ? lane : (lane & 28) + 2 * pair + lane % 4 / 2;
      const Bf16s<4> low = load<4>(cell + 8 * holder);
      const u32 ninth = CODEBOOK > 256 ? cell[384 + holder] : 0;
      halves[pair] = IN_QUARTETS ? pair : lane % 2, of_quartet[pair] = load<2>(cell + 256 + 4 * holder).pairs[0];
#pragma unroll
      for (int i = 0; i < 2; i++)  // Four copies of a nibble, seven places apart, put its bits eight apart.
        indices[pair][i] = low.pairs[i], ninth_bits[pair][i] = (ninth >> 4 * i & 15) * 0x00204081u & 0x01010101u;
    }
    signs = IN_QUARTETS ? of_quartet[0] : permute_bytes(of_quartet[0], of_quartet[1], 0x5410 + lane % 2 * 0x2222);
  }

  // A codebook with several `copies` is a `SharedCodebook`. One dot product then makes an address of an index's bytes.
  DEVICE u32 entry(int slot, int pair, const u32* codebook, int copies) const {
    const u32 low = indices[pair][slot / 4], ninth = ninth_bits[pair][slot / 4], size = 4 * copies;
    if (copies == 1) return codebook[permute_bytes(low, ninth, 0xCC40 + slot % 4 * 0x11)];
    const u32 first = shared_address(codebook), half = slot % 4 / 2;
    if (CODEBOOK <= 256) return shared_word(dot_halves(size << slot % 2 * 16, low, half, first));
    const u32 two_indices = permute_bytes(low, ninth, half ? 0x7362 : 0x5140);
    return shared_word(dot_halves(size | size << 24, two_indices, slot % 2, first));
  }

  // As subnormal bfloat16, each a byte of magnitude under a byte of sign.
  DEVICE u32 weights(int slot, int pair, const u32* codebook, int copies) const {
    const u32 selector = 0x5140 + halves[pair] * 0x0202 + pair * 0x2020;
    return permute_bytes(entry(slot, pair, codebook, copies), signs << (7 - slot) & 0x80808080u, selector);
  }
};

// A main loop's copy in shared memory, which suits scattered lookups. As an empty base, it takes no room.
// With 32 COPIES of each entry, each lane has a bank to itself. With one, a warp's lookup takes over three turns.
template <int ENTRIES = CODEBOOK, int COPIES = 1>
struct SharedCodebook {
  alignas(16) u32 entries[ENTRIES * COPIES];

  DEVICE const u32* codebook() const { return entries + threadIdx.x % COPIES; }

  // By all consumers, as is the wait.
  DEVICE void fetch_codebook() {
    constexpr int RUN = smaller(COPIES, 4), PIECES = COPIES / RUN;
    u32 words[ceil_div(ENTRIES * PIECES, THREADS)];
    int count = 0;
    for_each_piece<ENTRIES, PIECES>([&](int entry, int) { words[count++] = CODEBOOK_WORDS[entry]; });
    count = 0;
    for_each_piece<ENTRIES, PIECES>([&](int entry, int piece) {
      Bf16s<2 * RUN> run;
      for (u32& copy : run.pairs) copy = words[count];
      store(entries + entry * COPIES + piece * RUN, run), count++;
    });
  }

  DEVICE void wait_for_codebook() const { sync_consumers(); }
};

template <int COPIES>
struct SharedCodebook<0, COPIES> {
  DEVICE const u32* codebook() const { return nullptr; }
  DEVICE void fetch_codebook() {}
  DEVICE void wait_for_codebook() const {}
};
