// The lattice formats, in which an index into a codebook stands for a run of eight columns, or for half of one.
//
// A strand looks up one whole run of each span, as eight nibbles, and `Tile` deals each run's columns to the four
// strands of the row. The nibbles then select levels, as in table.cuh.

// The string is the signs, then the indices, then the scales. Entry is a codebook's entry: u32, or u16 for half a run.
template <class Entry, int INDEX_BITS, int SIGNS, int SCALE_GROUP>
struct Lattice : Strand<8 * SIGNS + 32 / sizeof(Entry) * INDEX_BITS + 256 / SCALE_GROUP, 16> {
  static constexpr int GROUP = SCALE_GROUP, CODEBOOK_BYTES = sizeof(Entry) << INDEX_BITS;
  static constexpr int ENTRIES = 4 / sizeof(Entry), INDICES = 8 * SIGNS, SCALES = INDICES + 8 * ENTRIES * INDEX_BITS;
  // Three magnitudes or eight leave this bit of a nibble for the sign.
  static constexpr int SIGN_BIT = ENTRIES + 1;

  DEV u32 run(int span, const u8* codebook) const {
    u32 nibbles = 0, signs = this->own.get(span / 4 * 4 * SIGNS, 4 * SIGNS);
    UNROLL for (int i = 0; i < ENTRIES; i++) {
      nibbles += ((const Entry*)codebook)[this->own.get(INDICES + (span * ENTRIES + i) * INDEX_BITS, INDEX_BITS)] << 16 * i;
    }
    if (SIGNS == 7) {  // the eighth sign makes the number of minuses even
      u32 parity = signs;
      UNROLL for (int shift = 16; shift >= 4; shift /= 2) parity ^= parity << shift;
      signs |= parity & 0xF0000000;
    }
    return and_or(shift_bit(signs, span % 4, SIGN_BIT), 0x11111111u << SIGN_BIT, nibbles);
  }
  // d * (2s + 1)
  DEV f32 odd_scale(int group) const { return this->common.half(0) * (2 * this->own.get(SCALES + 4 * group, 4) + 1); }
};

template <int INDEX_BITS, int SIGNS, int SCALE_GROUP>
struct Iq2 : Lattice<u32, INDEX_BITS, SIGNS, SCALE_GROUP> {
  using Table = Levels<8, 25, 43, 0, -8, -25, -43>;
  DEV Scale scale(int group) const { return {this->odd_scale(group) * 0.125f}; }
};
using Iq2Xxs = Iq2<8, 7, 32>;
using Iq2Xs = Iq2<9, 7, 16>;
using Iq2S = Iq2<10, 8, 16>;

struct Iq3Xxs : Lattice<u16, 8, 7, 32> {
  using Table = Levels<4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62>;
  DEV Scale scale(int group) const { return {odd_scale(group) * 0.25f}; }
};

struct Iq3S : Lattice<u16, 9, 8, 32> {
  using Table = Levels<1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;
  DEV Scale scale(int group) const { return {odd_scale(group)}; }
};

// A value is -1, 0 or 1, plus or minus an eighth. The levels count eighths.
template <int OWN_BITS, int COMMON_BITS>
struct Iq1 : Strand<OWN_BITS, COMMON_BITS> {
  using Table = Levels<-7, 1, 9, 0, -9, -1, 7>;
  static constexpr int CODEBOOK_BYTES = 2048 * 4;

  DEV u32 entry(const u8* codebook, int span, u32 minus) const {
    return ((const u32*)codebook)[this->own.get(span * OWN_BITS / 8, 11)] + minus * 0x44444444;
  }
  static DEV Scale eighths(f32 d, u32 s) { return {d * (2 * (s & 7) + 1) * 0.125f}; }
};

struct Iq1S : Iq1<8 * 11, 32 + 16> {
  DEV u32 run(int span, const u8* codebook) const { return entry(codebook, span, common.get(4 * span + 3, 1)); }
  DEV Scale scale(int group) const { return eighths(common.half(32), common.at(8 * quarter) >> 4 * group); }
};

struct Iq1M : Iq1<8 * 12, 16 + 48> {
  static constexpr int GROUP = 16;
  DEV u32 run(int span, const u8* codebook) const { return entry(codebook, span, own.get(12 * span + 11, 1)); }
  DEV Scale scale(int group) const { return eighths(common.half(0), common.at(16 + 12 * quarter) >> 3 * group); }
};
