// The arithmetic of activations in MXFP4, beside that of their values in bf16, which holds them exactly.

#pragma once

#include "../../../weight/gpu/tile.cuh"
#include "../../quantize/grid.cuh"
#include "../prologue/encoded.cuh"
#include "arithmetic.cuh"

// Both sides go to gfx950's scaled matrix instruction as they are. block_scaled.cuh has NVIDIA's.
template <class F>
struct Arithmetic<F, e2m1> {
  static constexpr int CHUNK_BYTES = sizeof(Mxfp4Chunk);
  static constexpr bool TAKES_WHOLE_TILES = true;
  // A lane's two blocks of a row.
  struct Blocks {
    Vec<u32, 4> codes[2];
    u32 scales;
  };
  using Weights = Blocks;
  using Tokens = Blocks;
  Tile<F> tile;

  DEV Tile<F>& held() { return tile; }
  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }
  DEV void prepare(Weights& w, int) const {
    UNROLL for (int i = 0; i < 8; i++) w.codes[i / 4][i % 4] = tile.strands[0].own.words[i];
    w.scales = tile.strands[0].own.words[8];
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    const auto [line, quarter] = Matrix::b_place(0);
    const Mxfp4Chunk& chunk = *(const Mxfp4Chunk*)lines[token + line];
    x = {{chunk.blocks[2 * quarter], chunk.blocks[2 * quarter + 1]}, ((const u16*)chunk.scales)[quarter]};
  }
  template <class M = Matrix>
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    UNROLL for (int b = 0; b < 2; b++)
        M::multiply_mxfp4(acc, w.codes[b], w.scales >> 8 * b, x.codes[b], x.scales >> 8 * b);
  }
};

// Activations of the 16-bit type T that the main loop encodes itself, which saves a launch. They then meet the weight
// as X does. In `Arithmetic` each wave does so as it loads them.
template <class T, class X>
struct Encoding;

// For a main loop that instead encodes them once, on their way to shared memory.
template <class X>
struct Encoded {
  using As = X;
};
template <class T>
struct Encoded<Encoding<T, bf16>> {
  using As = bf16;
  using From = T;
};

// Magnitudes of either type keep their order as integers.
DEV u32 peak_of_pair(u32 pair) { return max(pair & 0x7FFF, pair >> 16 & 0x7FFF); }

template <class T>
DEV Scaling scaling_of_block(u32 peak) {
  return scaling_of(Mxfp4Grid{}, bit_cast<u32>(to_f32(T{(u16)peak})));
}

template <class T>
DEV u32 rounded_pair(u32 pair, Scaling scaling) {
  if constexpr (SAME<T, bf16> && HAS_FMA2<T>) {
    // A scaled magnitude is below 7, so two bits of its exponent read as 4, 2 or nearly 0. They choose a number whose
    // last bit is worth one step of the grid: 296, 184 or 72.
    const auto both = [](f32 value) { return pack2<bf16>(value, value); };
    const u32 value = fma2<T>(pair, both(scaling.inverse), 0),
              rounder = fma2<T>(value & 0x40804080, 0x42604260, 0x42904290);
    return fma2<T>(fma2<T>(rounder, 0xBF80BF80, fma2<T>(value, 0x3F803F80, rounder)), both(scaling.scale), 0);
  } else {
    const Vec<f32, 2> values = unpack2<T>(pair);
    return pack2<bf16>(rounded(Mxfp4Grid{}, values[0], scaling), rounded(Mxfp4Grid{}, values[1], scaling));
  }
}

// Replaces a block of T with its values in MXFP4, as bf16. It lies in LANES lanes that are APART, and `pair(i)` is each
// of a lane's words. The whole wave takes part.
template <class T, int LANES, int APART, class Pair>
DEV void round_block(Pair pair) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < 16 / LANES; i++) peak = max(peak, peak_of_pair(pair(i)));
  UNROLL for (int lanes = 1; lanes < LANES; lanes *= 2) peak = max(peak, shuffle_xor(peak, lanes * APART));
  const Scaling scaling = scaling_of_block<T>(peak);
  UNROLL for (int i = 0; i < 16 / LANES; i++) pair(i) = rounded_pair<T>(pair(i), scaling);
}

template <class F, class T>
struct Arithmetic<F, Encoding<T, bf16>> : Arithmetic<F, bf16> {
  using Plain = Arithmetic<F, bf16>;

  template <class M = Matrix>
  static DEV void load(typename Plain::Tokens& x, Lines lines, int token) {
    Plain::load(x, lines, token);
    UNROLL for (auto& block : x.spans) {
      round_block<T, 4 / M::B_PARTS, M::B_LANES_APART>([&](int i) -> u32& { return block[i / 2 % 2][i / 4][i % 2]; });
    }
  }
};

template <class F, class T>
struct Arithmetic<F, Encoding<T, e2m1>> : Arithmetic<F, e2m1> {
  static constexpr int CHUNK_BYTES = 256 * sizeof(T);

  template <class M = Matrix>
  static DEV void load(typename Arithmetic<F, e2m1>::Tokens& x, Lines lines, int token) {
    const auto [line, quarter] = Matrix::b_place(0);
    x.scales = 0;
    UNROLL for (int b = 0; b < 2; b++) {
      Vec<u32, 4> pairs[4];
      u32 peak = 0;
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = ((const Vec<u32, 4>*)lines[token + line])[8 * quarter + 4 * b + i];
      UNROLL for (int i = 0; i < 16; i++) peak = max(peak, peak_of_pair(pairs[i / 4][i % 4]));
      const Scaling scaling = scaling_of_block<T>(peak);
      UNROLL for (int q = 0; q < 4; q++) {
        f32 values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = unpack2<T>(pairs[i / 2][q])[i % 2] * scaling.inverse;
        x.codes[b][q] = M::pack_fp4(values);
      }
      x.scales |= scaling.byte << 8 * b;
    }
  }
};
