// The arithmetic of `GemvTma` for a block format and activations of the 16-bit type T. Its time is that of
// its instructions, and `InRuns` and `OneToken` need fewer than `Arithmetic<F, T>`.

#pragma once

#include "../../../weight/gpu/strand.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "arithmetic.cuh"
#include "in_runs.cuh"

// For narrow codes and one token, which leaves the matrix instruction's eight columns free to hold a tile's eight
// spans. Each span's dot products then arrive in the lane that owns its scale, so no weight is scaled or rounded: a
// code meets the activations as the subnormal that has its bits.
template <class F, class T>
struct OneToken {
  static constexpr int CHUNK_BYTES = 128;
  static constexpr u32 BIAS = SAME<T, bf16> ? 127 : 15, FRACTION_BITS = SAME<T, bf16> ? 7 : 10;
  // The instruction aligns products as if subnormals had no leading zeros, so codes go as high as they can.
  static constexpr int LIFT = (SAME<T, bf16> ? 8 : 10) - F::BITS - F::ODD_SHIFT;
  // They are still so small that the largest activation is brought up to 2^TOP, or as near as one factor can bring it.
  static constexpr u32 TOP = SAME<T, bf16> ? 120 : 15;

  // The token's values under one tile.
  struct Spans {
    Matrix::B steps[2];
    u32 exponent;  // of the largest, as T stores it

    DEV Spans(const u8* line) {
      Matrix::load_b(steps, line + 64 * Matrix::load_column());
      u32 peaks = TOP << FRACTION_BITS;
      UNROLL for (int i = 0; i < 4; i++) peaks = ptx::max_u16x2(peaks, steps[i / 2][0][i % 2] & 0x7FFF7FFF);
      exponent = ptx::redux_max(max(peaks, peaks << 16)) >> (16 + FRACTION_BITS);
    }
    // The operand of a step, which undoes its codes' shift. Lanes that are not `wanted` give zeros.
    DEV Quad get(int s, bool wanted) const {
      const u32 factor = both_low(wanted ? (2 * BIAS + TOP - exponent - s * F::ODD_SHIFT) << FRACTION_BITS : 0);
      return {fma2<T>(steps[s][0][0], factor, 0), fma2<T>(steps[s][0][1], factor, 0)};
    }
  };

  Tile<F> tile;

  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }

  // Each lane adds up its own two spans. Only so many `chunks` of the tile hold any of the weight's columns.
  DEV void accumulate(Accumulator& acc, const Spans& x, int chunks) const {
    const auto twice = [](u32 code, int s) { return (code << (LIFT + s * F::ODD_SHIFT)) * 0x10001; };
    Accumulator dots[2] = {}, centres = {};
    UNROLL for (int span = 0; span < 8; span++) {
      if (span == 4 && chunks <= 2) break;
      Matrix::A codes, a;
      tile.codes(span, codes);
      UNROLL for (int s = 0; s < 2; s++) {
        UNROLL for (int i = 0; i < 4; i++) {
          a[i / 2][i % 2] = shift_bit(codes[i / 2][s], i % 2 * 8, LIFT) & twice((1 << F::BITS) - 1, s);
        }
        Matrix::multiply<T>(dots[span % 2], a, {x.get(s, Matrix::b_place(0).line / 2 == span / 2)});
      }
    }
    // These sums are rounded as those are, so codes of CENTRE leave exactly nothing.
    UNROLL for (int s = 0; s < 2; s++) {
      const u32 pair = twice(F::CENTRE, s);
      Matrix::multiply<T>(centres, {{pair, pair}, {pair, pair}}, {x.get(s, true)});
    }
    UNROLL for (int p = 0; p < 2; p++) {
      f32 total = 0;
      UNROLL for (int span = 0; span < 2; span++) {
        const auto [factor, offset] = tile.owned_scale(p, span, 0);
        total = fma(dots[span][2 * p + span] - centres[span], factor, total);
        if (F::HAS_OFFSET) total = fma(centres[span], fma(offset, -1.f / F::CENTRE, factor), total);
      }
      acc[2 * p] = fma(total, bit_cast<f32>((x.exponent + 127 - BIAS) << 23), acc[2 * p]);
    }
  }

  // Makes them the usual accumulators of the first token.
  static DEV void finish(Accumulator& acc, f32 gain) {
    constexpr f32 UNIT = 1 << (BIAS + FRACTION_BITS - 1 - TOP - LIFT);
    UNROLL for (int p = 0; p < 2; p++) acc[2 * p] = wave_sum<4>(acc[2 * p]) * (UNIT * gain);
  }
};

template <class F, class T, int TOKENS>
DEV auto arithmetic_for_few() {
  constexpr bool IN_16_BITS = SAME<T, f16> || SAME<T, bf16>;
  if constexpr (IN_16_BITS && TOKENS == 1 && F::BITS < 8 && F::GROUP == 32) {
    return OneToken<F, T>();
  } else if constexpr (IN_16_BITS && F::CODEBOOK_BYTES > 0) {
    return InRuns<F, T>();
  } else {
    return Arithmetic<F, T>();
  }
}
