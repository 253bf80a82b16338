// fp8: codes of E4M3, with an f32 scale for each 64.
//
// A code's bits, moved to their places in a 16-bit float, are worth the code's value over a power of two, also if it is
// subnormal. So no GPU needs an instruction for E4M3, and it does not matter which kind of E4M3 a GPU has.

#pragma once

#include "../fragments.cuh"
#include "../strand.cuh"

// That power of two.
template <class T>
constexpr f32 E4M3_SHORTFALL = SAME<T, f16> ? 0x1p8f : 0x1p120f;

// The first (h = 0) or second pair of four codes, as two T that are worth 1 / E4M3_SHORTFALL as much.
template <class T>
DEV u32 place_e4m3(u32 codes, int h) {
  constexpr u32 LIFT = SAME<T, f16> ? 128 : 16;
  const u32 pair = permute_bytes(codes, 0, h ? 0x4342 : 0x4140);
  return pair * LIFT + (pair & 0x00800080) * (256 - LIFT);  // a sign goes on to the top bit
}

// A row has the scales of its two blocks in common. It gives its values as a dense format does.
struct ScaledFp8 : Strand<256, 64> {
  static constexpr bool DENSE = true;
  static constexpr int DEPTH = 128;

  DEV u32 codes(int step) const { return own.words[step]; }
  DEV f32 block_scale(int block) const { return bit_cast<f32>(common.words[block]); }
  DEV Scale scale(int) const { return {quarter < 2 ? block_scale(0) : block_scale(1)}; }
  DEV f32 value(int step, int i) const {
    return unpack2<f16>(place_e4m3<f16>(codes(step), i / 2))[i % 2] * E4M3_SHORTFALL<f16> * block_scale(step / 4);
  }
};

// One scale may cover a whole matrix, so rounding it to bf16 would leave every output off by the same 0.4 % at worst.
// There it is the sum of two terms, and each weight is rounded as if once.
template <class T>
struct Fragments<ScaledFp8, T> {
  static constexpr int PARTS = Matrix::A_PARTS;
  Tile<ScaledFp8> tile;
  f32 gain;

  DEV void set(const Tile<ScaledFp8>& new_tile, f32 new_gain) { tile = new_tile, gain = new_gain; }
  DEV void get(int span, Matrix::A (&a)[2]) const {
    UNROLL for (int p = 0; p < PARTS; p++) {
      const f32 factor = tile.strands[p].block_scale(span / 2) * gain;
      UNROLL for (int i = 0; i < 4; i++) a[i / 2][p][i % 2] =
          times(tile.strands[p].codes(2 * span + i / 2), i % 2, factor);
    }
  }

  // Pair h of four codes, times a factor.
  static DEV u32 times(u32 codes, int h, f32 factor) {
    if constexpr (HAS_FMA2<T>) {
      const f32 multiplier = factor * E4M3_SHORTFALL<T>;
      const u32 terms = pack2<T>(multiplier, multiplier - to_f32(from_f32<T>(multiplier)));
      const u32 pair = place_e4m3<T>(codes, h);
      return fma2<T>(pair, both_low(terms), SAME<T, bf16> ? fma2<T>(pair, both_high(terms), 0) : 0);
    } else {
      settle(codes);  // or AMD's compilers widen a whole tile first
      const Vec<f32, 2> pair = unpack2<f16>(place_e4m3<f16>(codes, h));
      const f32 multiplier = factor * E4M3_SHORTFALL<f16>;
      return pack2<T>(pair[0] * multiplier, pair[1] * multiplier);
    }
  }

  // Pair h of the codes of a step, exactly.
  static constexpr f32 UNIT = 1;
  static DEV u32 centred(u32 codes, int, int h) { return times(codes, h, 1); }
};
