// Reading a tile of a weight: 16 rows by F::DEPTH columns, laid out as tile.rs describes.
//
// A decoder F holds one strand, a quarter of one row, in registers. It knows nothing of waves or matrix instructions,
// and gives only integer codes and scales. `Tile` and `Fragments` turn those into operands for every main loop.
// Columns come in steps of 16 and in spans of two steps.

// A cursor over the sections of a tile.
struct Strand {
  const u8* section;
  Place place;

  template <class T>
  DEV T own() {
    return next<T>(4 * place.line + place.quarter, 64);
  }
  template <class T>
  DEV T common() {
    return next<T>(place.line, 16);
  }
  template <class T>
  DEV T next(int index, int count) {
    const T item = ((const T*)section)[index];
    section += count * sizeof(T);
    return item;
  }
};

template <int COUNT>
struct Words {
  static constexpr int RUN = COUNT < 4 ? COUNT : 4;
  Vec<u32, RUN> runs[COUNT / RUN];

  DEV void load(Strand& strand) {
    UNROLL for (auto& run : runs) run = strand.own<Vec<u32, RUN>>(); }
  DEV u32 operator[](int i) const { return runs[i / RUN][i % RUN]; }
};

// BITS bits of each of a strand's codes.
template <int BITS, int DEPTH = 256>
struct Plane : Words<DEPTH * BITS / 128> {
  // A step's four fields, at bit `to` of each byte, among other steps' bits.
  DEV u32 field(int step, int to) const {
    const int from = step * BITS % 8;
    const u32 word = (*this)[step * BITS / 8];
    return from > to ? word >> (from - to) : word << (to - from);
  }
};

// The low BITS bits of each byte of `low`, under the other bits of `high`.
template <int BITS>
DEV u32 join(u32 low, u32 high) {
  constexpr u32 MASK = ((1u << BITS) - 1) * 0x01010101;
  return (low & MASK) | (high & ~MASK);
}

struct Scale {
  f32 factor, offset = 0;
};

// The defaults of a block format's decoder, which adds:
//   BYTES         the size of a tile
//   CENTRE        a power of two, the middle of the codes' range
//   load(strand)
//   codes(step)   the strand's four unsigned codes, a byte each, for its columns 0, 2, 1 and 3. Bits outside the
//                 codes' range may hold anything: whoever takes the bytes apart has to mask them anyway
//   scale(group)  a scale of the strand's share, which is that quarter of the row's groups
// A value is factor * code - offset if HAS_OFFSET, and otherwise factor * (code - CENTRE).
struct Blocks {
  static constexpr bool DENSE = false, HAS_OFFSET = false;
  static constexpr int DEPTH = 256;
  static constexpr int GROUP = 32;     // the columns under one scale: 16 or 32
  static constexpr int ODD_SHIFT = 0;  // odd steps may leave their codes this many bits up, to save a shift
};

// A lane's share of a tile.
template <class F>
struct Tile {
  static constexpr int PARTS = Matrix::A_PARTS;
  static constexpr int OWNED_SPANS = F::DEPTH / 128;  // those whose scales one strand decodes
  F strands[PARTS];

  DEV void load(const u8* tile) { UNROLL for (int p = 0; p < PARTS; p++) strands[p].load({tile, Matrix::a_place(p)}); }

  // The codes of a span's two steps, as the decoder gives them.
  DEV void codes(int span, Matrix::A& out) const {
    UNROLL for (int p = 0; p < PARTS; p++) out[p] = {strands[p].codes(2 * span), strands[p].codes(2 * span + 1)};
  }

  // The bits of a byte that hold a code of step s.
  static DEV constexpr u32 code_mask(int s) { return (2 * F::CENTRE - 1) << s * F::ODD_SHIFT; }

  // The scale of step s of a span in a strand's own share.
  DEV Scale owned_scale(int part, int span, int s) const {
    return strands[part].scale(F::GROUP == 16 ? 2 * span + s : span);
  }

  // The scales of a span's two steps, from the strand that owns them.
  DEV void scales(int span, Scale (&out)[2][PARTS]) const {
    UNROLL for (int s = 0; s < 32 / F::GROUP; s++) {
      u32 factors[PARTS], offsets[PARTS];
      UNROLL for (int p = 0; p < PARTS; p++) {
        const Scale own = owned_scale(p, span % OWNED_SPANS, s);
        factors[p] = bit_cast<u32>(own.factor), offsets[p] = bit_cast<u32>(own.offset);
      }
      UNROLL for (int p = 0; p < PARTS; p++) {
        out[s][p].factor = bit_cast<f32>(Matrix::from_quarter(factors, p, span / OWNED_SPANS));
        if (F::HAS_OFFSET) out[s][p].offset = bit_cast<f32>(Matrix::from_quarter(offsets, p, span / OWNED_SPANS));
        out[1][p] = out[s][p];
      }
    }
  }

  // The exact values of a span's two steps, in the order of their columns.
  DEV void values(int span, Vec<f32, 4> (&out)[2][PARTS]) const {
    if constexpr (F::DENSE) {
      UNROLL for (int p = 0; p < PARTS; p++) {
        UNROLL for (int s = 0; s < 2; s++) out[s][p] = strands[p].values(2 * span + s);
      }
    } else {
      Matrix::A bytes;
      Scale scale[2][PARTS];
      codes(span, bytes), scales(span, scale);
      UNROLL for (int p = 0; p < PARTS; p++) {
        UNROLL for (int i = 0; i < 8; i++) {
          const int s = i / 4, byte = i / 2 % 2 + i % 2 * 2;
          const f32 code = bytes[p][s] >> s * F::ODD_SHIFT >> 8 * byte & code_mask(0);
          const auto [factor, offset] = scale[s][p];
          out[s][p][i % 4] = F::HAS_OFFSET ? factor * code - offset : factor * (code - F::CENTRE);
        }
      }
    }
  }
};

// A tile as operands of the 16-bit type T, multiplied by the gain that `Packed::gain` chose.
//
// This is the general way, through f32.
template <class F, class T>
struct Fragments {
  Tile<F> tile;
  f32 gain;

  DEV void set(const Tile<F>& new_tile, f32 new_gain) { tile = new_tile, gain = new_gain; }
  DEV void get(int span, Matrix::A (&a)[2]) const {
    Vec<f32, 4> values[2][Matrix::A_PARTS];
    tile.values(span, values);
    UNROLL for (int s = 0; s < 2; s++) {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        const Vec<f32, 4>& w = values[s][p];
        a[s][p] = {pack2<T>(w[0] * gain, w[1] * gain), pack2<T>(w[2] * gain, w[3] * gain)};
      }
    }
  }
};

// A dense weight of the operands' type is its own operand, and its gain is 1.
template <class F, class T>
  requires SAME<typename F::Value, T>
struct Fragments<F, T> {
  Tile<F> tile;

  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }
  DEV void get(int span, Matrix::A (&a)[2]) const {
    UNROLL for (int s = 0; s < 2; s++) {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) a[s][p] = tile.strands[p].quad(2 * span + s);
    }
  }
};

// Codes become operands two at a time, with no conversion: a bf16 whose bits are c < 256 is worth c * 2^-133, and an
// f16 whose bits are 0x6400 | c is worth 1024 + c.
//
// CENTRE is taken off exactly before anything is rounded, since rounding a scale against codes that are all positive
// would double the error. That takes an FMA of its own, except in bf16 with no offset: there
// c * m - CENTRE * m is a single FMA whose addend is exact.
template <class F, class T>
  requires(!F::DENSE && HAS_FMA2<T>)
struct Fragments<F, T> {
  static constexpr int PARTS = Matrix::A_PARTS, OWNED = Tile<F>::OWNED_SPANS;
  static constexpr bool BF16 = SAME<T, bf16>, ONE_FMA = BF16 && !F::HAS_OFFSET;
  // A span's scales are words of (multiplier, addend) for each group, or with no offset one word of two multipliers.
  static constexpr int WORDS = F::HAS_OFFSET ? 32 / F::GROUP : 1;
  Tile<F> tile;
  u32 owned[OWNED][WORDS][PARTS];

  DEV void set(const Tile<F>& new_tile, f32 gain) {
    tile = new_tile;
    // The inverse of what a code of 1 is worth when it meets its multiplier.
    const f32 unit = ONE_FMA ? gain * 128 * 0x1p126f : BF16 ? gain * 128 : gain;
    const f32 odd_unit = ONE_FMA ? unit / (1 << F::ODD_SHIFT) : unit;
    UNROLL for (int span = 0; span < OWNED; span++) {
      UNROLL for (int i = 0; i < WORDS * PARTS; i++) {
        const auto [factor, offset] = tile.owned_scale(i % PARTS, span, i / PARTS);
        const f32 second = F::HAS_OFFSET ? fma(factor, F::CENTRE, -offset) * gain
                                         : tile.owned_scale(i % PARTS, span, 1).factor * odd_unit;
        owned[span][i / PARTS][i % PARTS] = pack2<T>(factor * unit, second);
      }
    }
  }

  DEV void get(int span, Matrix::A (&a)[2]) const {
    Matrix::A codes;
    tile.codes(span, codes);
    UNROLL for (int p = 0; p < PARTS; p++) {
      u32 words[WORDS];
      UNROLL for (int w = 0; w < WORDS; w++) words[w] = Matrix::from_quarter(owned[span % OWNED][w], p, span / OWNED);
      constexpr u32 MINUS_CENTRES = 0x80008000 | F::CENTRE | F::CENTRE << F::ODD_SHIFT << 16;
      const u32 addends = ONE_FMA ? fma2<T>(words[0], MINUS_CENTRES, 0) : 0;
      UNROLL for (int s = 0; s < 2; s++) {
        const u32 word = words[s % WORDS];
        const u32 multiplier = s && !F::HAS_OFFSET ? both_high(word) : both_low(word);
        const u32 addend = F::HAS_OFFSET ? both_high(word) : !ONE_FMA ? 0 : s ? both_high(addends) : both_low(addends);
        UNROLL for (int h = 0; h < 2; h++) {
          const u32 bytes = codes[p][s] >> 8 * h, mask = Tile<F>::code_mask(s) * 0x10001;
          a[s][p][h] = fma2<T>(ONE_FMA ? bytes & mask : centred(bytes, mask, s * F::ODD_SHIFT), multiplier, addend);
        }
      }
    }
  }

  // code - CENTRE, exactly; in bf16, over 128.
  static DEV u32 centred(u32 bytes, u32 mask, int shift) {
    if constexpr (BF16) {
      return fma2<T>(bytes & mask, twice(0x1p126f / (1 << shift)), twice(-F::CENTRE / 128.f));
    } else {
      return fma2<T>(and_or(bytes, mask, 0x64006400), twice(1.f / (1 << shift)), twice(-(1024 >> shift) - F::CENTRE));
    }
  }

  // A normal number that T holds exactly, in both halves. Unlike `pack2`, this folds to a constant.
  static DEV u32 twice(f32 x) {
    const u32 bits = bit_cast<u32>(x);
    return 0x10001 * (BF16 ? bits >> 16 : (bits >> 16 & 0x8000) | ((bits & 0x7FFFFFFF) - 0x38000000) >> 13);
  }
};
