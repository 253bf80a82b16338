// The arithmetic of activations that are codes of 8 bits, in `Int8Chunk`s.

#pragma once

#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"
#include "arithmetic.cuh"

// What the kinds share.
template <class F>
struct ByteArithmetic {
  static constexpr int CHUNK_BYTES = sizeof(Int8Chunk);
  struct Weights {
    Matrix::A codes[2];
    Scale scales[2][2][Matrix::A_PARTS];
  };
  struct Tokens {
    Matrix::B codes[2];
    const Int8Chunk* chunks[Matrix::ACCS];
  };
  Tile<F> tile;

  DEV Tile<F>& held() { return tile; }
  static DEV void load(Tokens& x, Lines lines, int token) {
    Matrix::load_b(x.codes, lines[token + Matrix::load_column()]);
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) x.chunks[i] = (const Int8Chunk*)lines[token + Matrix::acc_column(i)];
  }

  // The codes of step s, with nothing else in their bytes and in the order of the activations'.
  static DEV u32 unsigned_codes(u32 bytes, int s) {
    return F::BITS == 8 ? permute_bytes(bytes, 0, 0x3120) : bytes >> s * F::ODD_SHIFT & CODE_MASK;
  }
  // Adding 128 - CENTRE carries out of no byte, and flipping the top bit takes the 128 off again.
  static DEV u32 less_centre(u32 codes) { return (codes + (128 - F::CENTRE) * 0x01010101) ^ 0x80808080; }
  static constexpr u32 CODE_MASK = ((1 << F::BITS) - 1) * 0x01010101u;
};

// int8 with a scale for each span: exact integer dot products for each group, scaled in f32.
//
// Its time is that of the scaling. A dot product starts from the bits of ORIGIN, so it ends as those of the float
// ORIGIN + dot, and one FMA both converts it and applies the weight's factor. That is exact if ORIGIN * factor is:
// the factor has two bits to spare, and the gain keeps the product finite. A second FMA applies the token's scale.
//
// Codes count from CENTRE. What that is worth meets the sums of the activations, by `StepEnd` if DEFERS_OFFSETS.
template <class F>
struct Arithmetic<F, i8> : ByteArithmetic<F> {
  using Base = ByteArithmetic<F>;
  static constexpr f32 ORIGIN = 0x1.8p23f;
  static constexpr int GROUPS = 32 / F::GROUP;
  static constexpr bool DEFERS_OFFSETS = F::HAS_OFFSET && Matrix::HAS_BF16 && F::GROUP == 32 && F::DEPTH == 256;
  // A code whose top bit is worth CENTRE moves so far up its byte, where flipping that bit is all that it needs.
  static constexpr int LIFT = 2 * F::CENTRE == 1 << F::BITS ? 8 - F::BITS : 0;
  struct Weights : Base::Weights {
    i32 origins[Matrix::ACCS];
  };
  f32 gain;
  // Decoded once, these spare a loop that fetches half a tile at a time the loads of the second half's scales.
  Scale owned[Matrix::A_PARTS][Tile<F>::OWNED_SPANS][GROUPS];
  // If DEFERS_OFFSETS, what CENTRE is worth in each strand's own two spans, in bf16.
  u32 centres[Matrix::A_PARTS];

  DEV void set(const Tile<F>& new_tile, f32 new_gain) {
    this->tile = new_tile;
    gain = new_gain;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      UNROLL for (int i = 0; i < Tile<F>::OWNED_SPANS * GROUPS; i++) {
        owned[p][i / GROUPS][i % GROUPS] = gained(new_tile.owned_scale(p, i / GROUPS, i % GROUPS));
      }
      if constexpr (DEFERS_OFFSETS) centres[p] = pack2<bf16>(-owned[p][0][0].offset, -owned[p][1][0].offset);
    }
  }
  // The scale of `signed_codes`.
  DEV Scale gained(Scale scale) const {
    const f32 factor = bit_cast<f32>(bit_cast<u32>(scale.factor * (gain / (1 << LIFT))) & ~3);
    return {factor, -value_at_centre<F>(scale.factor, scale.offset) * gain};
  }
  static DEV u32 signed_codes(u32 bytes, int s) {
    if (F::CENTRE == 128) return Base::unsigned_codes(Base::less_centre(bytes), s);
    if (LIFT == 0) return Base::less_centre(Base::unsigned_codes(bytes, s));
    return and_xor(shift_bit(bytes, s * F::ODD_SHIFT, LIFT), Base::CODE_MASK << LIFT, 0x80808080);
  }

  DEV void prepare(Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) {
      this->tile.codes(2 * chunk + j, w.codes[j]);
      Tile<F>::share_scales(2 * chunk + j, w.scales[j], [&](int p, int span, int g) { return owned[p][span][g]; });
      UNROLL for (Quad& quad : w.codes[j]) quad = {signed_codes(quad[0], 0), signed_codes(quad[1], 1)};
    }
    UNROLL for (i32& origin : w.origins) origin = bit_cast<i32>(ORIGIN);
  }
  // For weights that meet many tokens. NVIDIA's assembler would write the origins anew for each matrix instruction, if
  // it knew that they are constant, equal or the same in all lanes. It does not know that the gain is positive.
  DEV void keep_origins(Weights& w) const {
    const u32 zero = lane_index() & bit_cast<i32>(gain) >> 31;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) w.origins[i] += zero << i;
  }

  static DEV void multiply(Accumulator& acc, const Weights& w, const typename Base::Tokens& x) {
    Vec<f32, 2> token_scales[Matrix::ACCS];
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) token_scales[i] = x.chunks[i]->scales;
    UNROLL for (int j = 0; j < 2; j++) {
      // Two groups of 16 share the second FMA. The first of them is then rounded, to about the second's factor.
      Accumulator products;
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        const auto factor = [&](int g) { return w.scales[j][g][Matrix::acc_part(i)].factor; };
        products[i] = (GROUPS == 2 ? factor(0) + factor(1) : factor(0)) * -ORIGIN;
      }
      UNROLL for (int g = 0; g < GROUPS; g++) {
        i32 dots[Matrix::ACCS];
        UNROLL for (int i = 0; i < Matrix::ACCS; i++) dots[i] = w.origins[i];
        if constexpr (GROUPS == 2) {
          Matrix::multiply_i8_half(dots, w.codes[j], x.codes[j], g);
        } else {
          Matrix::multiply_i8(dots, w.codes[j], x.codes[j]);
        }
        UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
          products[i] = fma(bit_cast<f32>(dots[i]), w.scales[j][g][Matrix::acc_part(i)].factor, products[i]);
        }
      }
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) acc[i] = fma(products[i], token_scales[i][j], acc[i]);
      if constexpr (F::HAS_OFFSET && !DEFERS_OFFSETS) {
        UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
          const auto offset = [&](int g) { return w.scales[j][g][Matrix::acc_part(i)].offset; };
          acc[i] = fma(-offset(1), x.chunks[i]->sums[j], acc[i]);
          if (GROUPS == 2) acc[i] = fma(offset(1) - offset(0), x.chunks[i]->first_step_sums[j], acc[i]);
          if (GROUPS == 2) settle(acc[i]);  // or AMD's compilers load all the sums first
        }
      }
    }
    UNROLL for (f32& sum : acc) settle(sum);
  }
};

// A step's eight offsets meet its eight sums in one matrix instruction. Quarter q owns the scales of chunk q, so it
// takes that chunk's sums.
template <class F, int GROUPS>
  requires Arithmetic<F, i8>::DEFERS_OFFSETS
struct StepEnd<Arithmetic<F, i8>, GROUPS> {
  Matrix::B sums[GROUPS] = {};

  DEV void gather(Lines lines, int first, int count) {
    UNROLL for (int p = 0; p < Matrix::B_PARTS; p++) {
      const auto [line, quarter] = Matrix::b_place(p);
      // A quarter of a later chunk reads the last that there is, until it finds its own.
      const int chunk = max(0, min(quarter - first, count - 1));
      UNROLL for (int g = 0; g < GROUPS; g++) {
        const Int8Chunk* chunks = (const Int8Chunk*)lines[g * Matrix::COLUMNS + line];
        if (quarter >= first) sums[g][p][0] = bit_cast<u32>(chunks[chunk].rounded_sums);
      }
    }
  }
  template <int TILES>
  DEV void apply(Accumulator (&acc)[TILES][GROUPS], const Arithmetic<F, i8> (&tiles)[TILES]) const {
    UNROLL for (int t = 0; t < TILES; t++) {
      Matrix::A centres;
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) centres[p] = {tiles[t].centres[p], 0};
      UNROLL for (int g = 0; g < GROUPS; g++) Matrix::multiply<bf16>(acc[t][g], centres, sums[g]);
    }
  }
};

// i8 or e4m3, as `Prologue` writes them, with one scale for a whole chunk. If the weight has one too, the chunk's dot
// products are scaled once. The zero point meets only the sum of the activations. For e4m3 no code is further than 16
// from CENTRE.
template <class T>
struct Coarse;
template <class F, class T>
struct Arithmetic<F, Coarse<T>> : ByteArithmetic<F> {
  using Base = ByteArithmetic<F>;
  static constexpr int SPANS = F::RUN >= 64 ? 2 : 1;
  // Up to 16, a code with no sign is its own e4m3.
  static constexpr bool HAS_SIGNS = !F::HAS_OFFSET || (SAME<T, e4m3> && F::BITS > 4);
  static_assert(F::GROUP == 32);

  DEV void set(const Tile<F>& new_tile, f32) { this->tile = new_tile; }
  DEV void prepare(typename Base::Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) {
      this->tile.codes(2 * chunk + j, w.codes[j]);
      this->tile.scales(2 * chunk + j, w.scales[j], [](Scale scale) {
        return HAS_SIGNS ? Scale{scale.factor, -value_at_centre<F>(scale.factor, scale.offset)} : scale;
      });
      UNROLL for (Quad& quad : w.codes[j]) quad = {operand(quad[0], 0), operand(quad[1], 1)};
    }
  }
  static DEV u32 operand(u32 bytes, int s) {
    const u32 codes = Base::unsigned_codes(bytes, s);
    if (!HAS_SIGNS) return codes;
    const u32 centred = Base::less_centre(codes), negative = spread_signs(centred);
    return SAME<T, i8> ? centred : (centred ^ (negative & 0x7F7F7F7F)) + (negative & 0x01010101);
  }

  template <class M = Matrix>
  static DEV void multiply(Accumulator& acc, const typename Base::Weights& w, const typename Base::Tokens& x) {
    UNROLL for (int first = 0; first < 2; first += SPANS) {
      i32 integers[Matrix::ACCS] = {};
      Accumulator floats = {};
      UNROLL for (int j = first; j < first + SPANS; j++) {
        if constexpr (SAME<T, i8>) M::multiply_i8(integers, w.codes[j], x.codes[j]);
        if constexpr (SAME<T, e4m3>) M::multiply_fp8(floats, w.codes[j], x.codes[j]);
      }
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        const auto [factor, offset] = w.scales[first][0][Matrix::acc_part(i)];
        const Int8Chunk& chunk = *x.chunks[i];
        acc[i] = fma((SAME<T, i8> ? integers[i] : floats[i]) * chunk.scales[first], factor, acc[i]);
        if (F::HAS_OFFSET)
          acc[i] = fma(-offset, SPANS == 2 ? chunk.sums[0] + chunk.sums[1] : chunk.sums[first], acc[i]);
      }
    }
    UNROLL for (f32& sum : acc) settle(sum);
  }
};
