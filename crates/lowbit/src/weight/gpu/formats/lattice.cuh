// The lattice formats, in which an index into a codebook stands for a run of eight columns, or for half of one.
//
// A strand looks up one whole run of each span, and `Tile` can deal each run's columns to the row's four strands.
// A run is eight nibbles that select levels, as in table.cuh, or where there are more than eight levels, eight codes.

#pragma once

#include "../strand.cuh"
#include "table.cuh"

// The string is the signs, then the indices, then the scales. A run takes ENTRIES words of the codebook.
template <int ENTRIES, int INDEX_BITS, int SIGNS, int SCALE_GROUP>
struct Lattice : Strand<8 * SIGNS + 8 * ENTRIES * INDEX_BITS + 256 / SCALE_GROUP, 16> {
  static constexpr int GROUP = SCALE_GROUP, CODEBOOK_BYTES = 4 << INDEX_BITS;
  static constexpr int INDICES = 8 * SIGNS, SCALES = INDICES + 8 * ENTRIES * INDEX_BITS;

  DEV u32 entry(Entries codebook, int index) const {
    const int start = INDICES + index * INDEX_BITS;
    return INDEX_BITS == 8 ? codebook.find_byte(this->own, start) : codebook.find(this->own, start, INDEX_BITS);
  }
  // A nibble for each column, whose bit `span % 4` is its sign.
  DEV u32 signs(int span) const {
    const u32 stored = this->own.get(span / 4 * 4 * SIGNS, 4 * SIGNS);
    u32 parity = stored;  // of seven signs; the eighth makes the number of minuses even
    UNROLL for (int shift = 16; shift >= 4; shift /= 2) parity ^= parity << shift;
    return SIGNS == 7 ? stored | (parity & 0xF0000000) : stored;
  }
  // d * (2s + 1)
  DEV f32 odd_scale(int group) const { return this->common.half(0) * (2 * this->own.get(SCALES + 4 * group, 4) + 1); }
};

template <int INDEX_BITS, int SIGNS, int SCALE_GROUP>
struct Iq2 : Lattice<1, INDEX_BITS, SIGNS, SCALE_GROUP> {
  using Table = Levels<8, 25, 43, 0, -8, -25, -43>;

  DEV u32 run(int span, Entries codebook) const {
    return and_or(shift_bit(this->signs(span), span % 4, 2), 0x44444444, this->entry(codebook, span));
  }
  DEV Scale scale(int group) const { return {this->odd_scale(group) * 0.125f}; }
};
using Iq2Xxs = Iq2<8, 7, 32>;
using Iq2Xs = Iq2<9, 7, 16>;
using Iq2S = Iq2<10, 8, 16>;

// An entry is the codes of four positive values, which are ODD integers or else count quarters.
template <int INDEX_BITS, int SIGNS, bool ODD>
struct Iq3 : Lattice<2, INDEX_BITS, SIGNS, 32> {
  // The half that holds this strand's own pair comes first.
  DEV Quad run(int span, Entries codebook) const {
    Quad halves;
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 codes = this->entry(codebook, 2 * span + i), signs = this->signs(span) << 4 * (this->quarter / 2 == i);
      const u32 minuses = spread_signs(signs << (3 - span % 4));
      // Negating is taking each byte from 256, which flips all but the lowest bit of an odd one.
      halves[i] = ODD ? codes ^ (minuses & 0xFEFEFEFE) : select_bits(minuses, 0x01010100 - codes, codes);
    }
    return halves;
  }
  DEV Scale scale(int group) const { return {this->odd_scale(group) * (ODD ? 1 : 0.25f)}; }
};
using Iq3Xxs = Iq3<8, 7, false>;
using Iq3S = Iq3<9, 8, true>;

// A value is -1, 0 or 1, plus or minus an eighth. The levels count eighths.
template <int OWN_BITS, int COMMON_BITS>
struct Iq1 : Strand<OWN_BITS, COMMON_BITS> {
  using Table = Levels<-7, 1, 9, 0, -9, -1, 7>;
  static constexpr int CODEBOOK_BYTES = 2048 * 4;

  DEV u32 entry(Entries codebook, int span, u32 minus) const {
    return codebook.find(this->own, span * OWN_BITS / 8, 11) + minus * 0x44444444;
  }
  static DEV Scale eighths(f32 d, u32 s) { return {d * (2 * (s & 7) + 1) * 0.125f}; }
};

struct Iq1S : Iq1<8 * 11, 32 + 16> {
  DEV u32 run(int span, Entries codebook) const { return entry(codebook, span, common.get(4 * span + 3, 1)); }
  DEV Scale scale(int group) const { return eighths(common.half(32), common.at(8 * quarter) >> 4 * group); }
};

struct Iq1M : Iq1<8 * 12, 16 + 48> {
  static constexpr int GROUP = 16;
  DEV u32 run(int span, Entries codebook) const { return entry(codebook, span, own.get(12 * span + 11, 1)); }
  DEV Scale scale(int group) const { return eighths(common.half(0), common.at(16 + 12 * quarter) >> 3 * group); }
};
