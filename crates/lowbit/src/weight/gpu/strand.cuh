// What a format's decoder is made of.
//
// A decoder holds one strand, a quarter of one row of a tile, as the two strings of bits that its rule makes (rule.rs).
// It knows nothing of memory, waves or matrix instructions. Columns come in steps of 16, and in spans of two steps.

#pragma once

// Shifts a word so that bit `from` becomes bit `to`.
DEV u32 shift_bit(u32 word, int from, int to) { return from > to ? word >> (from - to) : word << (to - from); }

// Bits in registers. Every position is a constant once the loops are unrolled, except in `at`.
template <int BITS>
struct BitString {
  u32 words[BITS ? (BITS + 31) / 32 : 1];
  // A last word of three bytes is two loads, and to `join` them is to wait for them. Until then only `word` has both.
  u32 third_byte;

  DEV u32 word(int i) const { return BITS % 32 == 24 && i == BITS / 32 ? words[i] | third_byte << 16 : words[i]; }
  DEV void join() {
    if constexpr (BITS % 32 == 24) words[BITS / 32] = word(BITS / 32), third_byte = 0;
  }

  // Loads string `index + apart` of COUNT, whose pieces lie as tile.rs describes. They may be STREAMED: in global
  // memory, and not wanted again.
  template <int COUNT, bool STREAMED, int DONE = 0>
  DEV void load(const u8* strings, u32 index, int apart) {
    constexpr int LEFT = BITS / 8 - DONE, SIZE = LEFT >= 16 ? 16 : LEFT >= 8 ? 8 : LEFT >= 4 ? 4 : LEFT >= 2 ? 2 : LEFT;
    const u8* piece = strings + SIZE * (u64)index + (COUNT * DONE + SIZE * apart);
    if constexpr (SIZE == 16 && STREAMED) {
      const Vec<u32, 4> loaded = load_streaming_constant((const Vec<u32, 4>*)piece);
      UNROLL for (int i = 0; i < 4; i++) words[DONE / 4 + i] = loaded[i];
    } else if constexpr (SIZE >= 4) {
      const auto loaded = *(const Vec<u32, SIZE / 4>*)piece;
      UNROLL for (int i = 0; i < SIZE / 4; i++) words[DONE / 4 + i] = loaded[i];
    } else if constexpr (SIZE > 0) {
      (DONE % 4 ? third_byte : words[DONE / 4]) = SIZE == 2 ? *(const u16*)piece : *piece;
    }
    if constexpr (SIZE < LEFT) load<COUNT, STREAMED, DONE + SIZE>(strings, index, apart);
  }

  // A field at bit `to` of a word, among other bits.
  DEV u32 moved(int start, int width, int to) const {
    const u64 pair = word(start / 32) | (u64)word((start + width - 1) / 32) << 32;
    return start % 32 + width > 32 ? pair >> (start % 32 - to) : shift_bit(word(start / 32), start % 32, to);
  }
  DEV u32 get(int start, int width) const { return moved(start, width, 0) & ~0u >> (32 - width); }
  DEV f32 half(int start) const { return to_f32(f16{(u16)get(start, 16)}); }
  // The bits from `start` on, in a string of at most 64.
  DEV u32 at(int start) const { return (word(0) | (u64)word((BITS - 1) / 32) << 32) >> start; }
};

// A lane's way to its format's codebook. Entries are words, 1 << `shift` bytes apart, and the lane's copy is `offset`
// on.
struct Entries {
  const u8* first;
  int shift = 2, offset = 0;

  // The entry that a field of a string names.
  template <int BITS>
  DEV u32 find(const BitString<BITS>& string, int start, int width) const {
    return at(and_or(string.moved(start, width, shift), ((1 << width) - 1) << shift, offset));
  }
  // The same for a signed byte. One dot product takes it out and scales it, and spares the unit that shifts and masks.
  template <int BITS>
  DEV u32 find_byte(const BitString<BITS>& string, int start) const {
    return at(dot4(string.word(start / 32), 1 << (shift + start % 32), offset + (128 << shift)));
  }
  DEV u32 at(u32 byte) const { return *(const u32*)(first + byte); }
};

struct Scale {
  f32 factor, offset = 0;
};

// The base of every decoder, with the defaults. The decoder of a block format adds:
//   codes(step)   the strand's four unsigned codes of a step, a byte each; or, with a codebook, `run` and `Table`
//   scale(group)  a scale from the strand's share, which is that quarter of the row's groups
// A value is factor * (code - ZERO_CODE), less the offset if HAS_OFFSET.
template <int OWN_BITS, int COMMON_BITS>
struct Strand {
  static constexpr int BYTES = 64 * OWN_BITS / 8 + 16 * COMMON_BITS / 8;  // of a tile
  static constexpr int DEPTH = 256;                                       // its columns
  static constexpr int GROUP = 32;                                        // the columns under one scale: 16 or 32
  static constexpr int RUN = 0;                                           // or more, whose groups all have the same
  static constexpr int CENTRE = 128;                                      // a power of two, the middle of the codes
  // Codes of 8 bits are in the order of their columns. Narrower ones are in the order 0, 2, 1, 3, among bits that may
  // hold anything, since taking them apart needs a mask anyway. On odd steps they may sit ODD_SHIFT bits up.
  static constexpr int BITS = 8, ODD_SHIFT = 0;
  static constexpr int CODEBOOK_BYTES = 0;
  static constexpr bool DENSE = false, HAS_OFFSET = false;
  // If its offset is a rounded product, `zero_point()` gives the code that is worth zero in the strand's one group.
  static constexpr bool HAS_ZERO_POINT = false;

  BitString<OWN_BITS> own;
  BitString<COMMON_BITS> common;
  int quarter;

  // The strand lies so far `apart` from `place`. Those that differ only by a constant there share their addresses.
  template <bool STREAMED = false>
  DEV void load(const u8* tile, Place place, Place apart = {}) {
    own.template load<64, STREAMED>(tile, 4 * place.line + place.quarter, 4 * apart.line + apart.quarter);
    common.template load<16, false>(tile + 64 * OWN_BITS / 8, place.line, apart.line);
    quarter = place.quarter + apart.quarter;
  }

  // A step's fields of the plane that begins at bit `start`, moved to bit `to` of each byte.
  template <int WIDTH>
  DEV u32 plane(int start, int step, int to) const {
    return shift_bit(own.words[start / 32 + step * WIDTH / 8], step * WIDTH % 8, to);
  }
  // The codes whose low and high bits are the string's first two planes.
  template <int LOW, int HIGH>
  DEV u32 planes(int step) const {
    return select_bits(((1u << LOW) - 1) * 0x01010101, plane<LOW>(0, step, 0), plane<HIGH>(64 * LOW, step, LOW));
  }
  // Two fields, times the two f16 that the row has in common.
  template <int WIDTH>
  DEV Scale scale_and_minimum(int start) const {
    return {common.half(0) * own.get(start, WIDTH), common.half(16) * own.get(start + WIDTH, WIDTH)};
  }
};

// Narrow codes with an offset count from zero. All others count from their middle, and so fit a signed byte.
template <class F>
constexpr int ZERO_CODE = F::HAS_OFFSET && F::BITS < 8 ? 0 : F::CENTRE;

// What a group's code of CENTRE is worth.
template <class F>
DEV f32 value_at_centre(f32 factor, f32 offset) {
  return ZERO_CODE<F> ? -offset : fma(factor, F::CENTRE, -offset);
}
