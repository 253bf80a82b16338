// A tile as operands of the 16-bit type T, multiplied by the gain that `Packed::gain` chose.

#pragma once

#include "tile.cuh"

// This is the general way, through f32.
template <class F, class T>
struct Fragments {
  Tile<F> tile;
  f32 gain;

  DEV void set(const Tile<F>& new_tile, f32 new_gain) { tile = new_tile, gain = new_gain; }
  DEV void get(int span, Matrix::A (&a)[2]) const {
    if constexpr (F::DENSE) {
      convert(span, a);
    } else {
      decode(span, a);
    }
  }
  DEV void convert(int span, Matrix::A (&a)[2]) const {
    Vec<f32, 4> values[2][Matrix::A_PARTS];
    tile.values(span, values);
    UNROLL for (int s = 0; s < 2; s++) {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        const Vec<f32, 4>& w = values[s][p];
        a[s][p] = {pack2<T>(w[0] * gain, w[1] * gain), pack2<T>(w[2] * gain, w[3] * gain)};
      }
    }
  }
  // A code takes one conversion and one FMA. All else is done to its scale.
  DEV void decode(int span, Matrix::A (&a)[2]) const {
    const auto gained = [&](f32 term) { return term == term ? term * gain : NOT_A_NUMBER; };
    Matrix::A codes;
    Scale scales[2][Matrix::A_PARTS];
    tile.codes(span, codes);
    tile.scales(span, scales, [&](Scale scale) { return Scale{gained(scale.factor), gained(scale.offset)}; });
    UNROLL for (int s = 0; s < 2; s++) {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        u32 bytes = codes[p][s] >> s * F::ODD_SHIFT & ((1 << F::BITS) - 1) * 0x01010101u;
        if (F::BITS < 8) conceal(bytes);
        const auto [factor, offset] = scales[s][p];
        const f32 addend = ZERO_CODE<F> ? fma(factor, -F::CENTRE, -offset) : -offset;
        const auto value = [&](int i) { return fma((f32)(u8)(bytes >> 8 * Tile<F>::byte_of(i)), factor, addend); };
        a[s][p] = {pack2_plain<T>(value(0), value(1)), pack2_plain<T>(value(2), value(3))};
        // Where spans share a scale, clang would vectorize across them, and put off their products until the last.
        conceal(a[s][p][0]), conceal(a[s][p][1]);
      }
    }
  }

  // Pair h of the codes of step s, less CENTRE and over UNIT, exactly.
  static constexpr f32 UNIT = 1;
  static DEV u32 centred(u32 codes, int s, int h) {
    const u32 pair = Tile<F>::template pair<0>(codes, s, h) >> s * F::ODD_SHIFT;
    return pack2<T>((f32)(pair & 0xFF) - F::CENTRE, (f32)(pair >> 16) - F::CENTRE);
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
    const f32 unit = ONE_FMA ? gain * 128 * 0x1p126f : gain * UNIT;
    const f32 odd_unit = ONE_FMA ? unit / (1 << F::ODD_SHIFT) : unit;
    UNROLL for (int span = 0; span < OWNED; span++) {
      UNROLL for (int i = 0; i < WORDS * PARTS; i++) {
        const auto [factor, offset] = tile.owned_scale(i % PARTS, span, i / PARTS);
        const f32 second = F::HAS_OFFSET ? value_at_centre<F>(factor, offset) * gain
                                         : tile.owned_scale(i % PARTS, span, 1).factor * odd_unit;
        owned[span][i / PARTS][i % PARTS] = pack2<T>(factor * unit, second);
      }
    }
  }

  template <bool IN_RUNS = false>
  DEV void get(int span, Matrix::A (&a)[2]) const {
    Matrix::A codes;
    tile.template codes<IN_RUNS>(span, codes);
    UNROLL for (int p = 0; p < PARTS; p++) {
      u32 words[WORDS];
      UNROLL for (int w = 0; w < WORDS; w++) words[w] = Matrix::from_quarter(owned[span % OWNED][w], p, span / OWNED);
      // A run lies within one group.
      if (IN_RUNS && F::GROUP == 16) words[0] = permute_bytes(words[0], 0, Tile<F>::upper(p, 2) ? 0x3232 : 0x1010);
      constexpr u32 MINUS_CENTRES = 0x80008000 | F::CENTRE | F::CENTRE << F::ODD_SHIFT << 16;
      const u32 addends = ONE_FMA ? fma2<T>(words[0], MINUS_CENTRES, 0) : 0;
      UNROLL for (int s = 0; s < 2; s++) {
        const u32 word = words[s % WORDS];
        const u32 multiplier = s && !F::HAS_OFFSET ? both_high(word) : both_low(word);
        const u32 addend = F::HAS_OFFSET ? both_high(word) : !ONE_FMA ? 0 : s ? both_high(addends) : both_low(addends);
        UNROLL for (int h = 0; h < 2; h++) {
          const u32 pair = ONE_FMA ? Tile<F>::template pair<0>(codes[p][s], s, h) : centred(codes[p][s], s, h);
          a[s][p][h] = fma2<T>(pair, multiplier, addend);
        }
      }
    }
  }

  // Pair h of the codes of step s, less CENTRE and over UNIT, exactly.
  static constexpr f32 UNIT = BF16 ? 128 : 1;
  static DEV u32 centred(u32 codes, int s, int h) {
    const u32 pair = Tile<F>::template pair<BF16 ? 0 : 0x64>(codes, s, h);
    const int shift = s * F::ODD_SHIFT;
    if constexpr (BF16) {
      return fma2<T>(pair, twice(0x1p126f / (1 << shift)), twice(-F::CENTRE / 128.f));
    } else {
      return fma2<T>(pair, twice(1.f / (1 << shift)), twice(-(1024 >> shift) - F::CENTRE));
    }
  }

  // A normal number that T holds exactly, in both halves. Unlike `pack2`, this folds to a constant.
  static DEV u32 twice(f32 x) {
    const u32 bits = bit_cast<u32>(x);
    return 0x10001 * (BF16 ? bits >> 16 : (bits >> 16 & 0x8000) | ((bits & 0x7FFFFFFF) - 0x38000000) >> 13);
  }
};
