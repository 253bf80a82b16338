// Each format's decoder: what one strand holds of a tile. tile.cuh gives the interface, and formats.rs the packing.

template <class T>
struct Dense {
  using Value = T;
  static constexpr bool DENSE = true;
  static constexpr int DEPTH = 64, BYTES = 16 * DEPTH * sizeof(T);
  Words<DEPTH * sizeof(T) / 16> words;

  DEV void load(Strand strand) { words.load(strand); }
  DEV Quad quad(int step) const { return {words[2 * step], words[2 * step + 1]}; }
  DEV Vec<f32, 4> values(int step) const {
    if constexpr (SAME<T, f32>) {
      return bit_cast<Vec<f32, 4>>(
          Vec<u32, 4>{words[4 * step], words[4 * step + 1], words[4 * step + 2], words[4 * step + 3]});
    } else {
      const Vec<f32, 2> low = unpack2<T>(words[2 * step]), high = unpack2<T>(words[2 * step + 1]);
      return {low[0], low[1], high[0], high[1]};
    }
  }
};

struct Q4_0 : Blocks {
  static constexpr int BYTES = 2304, CENTRE = 8, ODD_SHIFT = 4;
  Plane<4> nibbles;
  u32 d;

  DEV void load(Strand strand) { nibbles.load(strand), d = strand.own<u32>(); }
  DEV u32 codes(int step) const { return nibbles[step / 2]; }
  DEV Scale scale(int group) const { return {unpack2<f16>(d)[group]}; }
};

struct Q5_0 : Blocks {
  static constexpr int BYTES = 2816, CENTRE = 16;
  Plane<4> low;
  Plane<1> high;
  u32 d;

  DEV void load(Strand strand) { low.load(strand), high.load(strand), d = strand.own<u32>(); }
  DEV u32 codes(int step) const { return join<4>(low.field(step, 0), high.field(step, 4)); }
  DEV Scale scale(int group) const { return {unpack2<f16>(d)[group]}; }
};

struct Q8_0 : Blocks {
  static constexpr int DEPTH = 128, BYTES = 2176, CENTRE = 128;
  Plane<8, DEPTH> bytes;
  f16 d;

  DEV void load(Strand strand) { bytes.load(strand), d = strand.own<f16>(); }
  DEV u32 codes(int step) const { return bytes.field(step, 0) ^ 0x80808080; }
  DEV Scale scale(int) const { return {to_f32(d)}; }
};

// The 6-bit scales and minimums of the K formats.
struct KScales {
  u32 fields, factors;

  DEV void load(Strand& strand) {
    fields = strand.own<u16>();
    fields |= strand.own<u8>() << 16;
    factors = strand.common<u32>();
  }
  DEV Scale scale(int group) const {
    const Vec<f32, 2> d = unpack2<f16>(factors);
    return {d[0] * (fields >> 12 * group & 63), d[1] * (fields >> (12 * group + 6) & 63)};
  }
};

struct Q4K : Blocks {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BYTES = 2304, CENTRE = 8, ODD_SHIFT = 4;
  Plane<4> nibbles;
  KScales scales;

  DEV void load(Strand strand) { nibbles.load(strand), scales.load(strand); }
  DEV u32 codes(int step) const { return nibbles[step / 2]; }
  DEV Scale scale(int group) const { return scales.scale(group); }
};

struct Q6K : Blocks {
  static constexpr int BYTES = 3360, GROUP = 16, CENTRE = 32;
  Plane<4> low;
  Plane<2> high;
  u32 scales;
  f16 d;

  DEV void load(Strand strand) {
    low.load(strand), high.load(strand), scales = strand.own<u32>(), d = strand.common<f16>();
  }
  DEV u32 codes(int step) const { return join<4>(low.field(step, 0), high.field(step, 4)); }
  DEV Scale scale(int group) const { return {to_f32(d) * (i8)(scales >> 8 * group)}; }
};
