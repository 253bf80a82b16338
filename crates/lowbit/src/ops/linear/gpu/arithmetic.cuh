// How a tile of weights meets activations in shared memory, for each kind of activations X.
//
// They meet in chunks of 64 columns, which is CHUNK_BYTES of a token's row. A kind prepares a chunk of weights, loads
// a chunk of Matrix::COLUMNS tokens, and multiplies the two; the main loops share each side among many of the other.

#pragma once

#include "../../../weight/gpu/formats/table.cuh"
#include "../../../weight/gpu/fragments.cuh"
#include "../../../weight/gpu/strand.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"

using Accumulator = f32[Matrix::ACCS];

// The columns of a chunk, which is a whole tile where the instruction takes whole blocks.
template <class F>
constexpr int CHUNK_DEPTH = SAME<F, Mxfp4Blocks> ? 256 : 64;

// The tokens' rows in shared memory. Tokens past the last repeat it, and their results are never stored.
struct Lines {
  const u8* first;
  int stride, last;
  int chunks = 1 << 30;  // those that hold any of the weight's columns

  DEV const u8* operator[](int token) const { return first + min(token, last) * stride; }
};

// f16 or bf16.
template <class F, class X>
struct Arithmetic {
  static constexpr int CHUNK_BYTES = 128;
  struct Weights {
    Matrix::A spans[2][2];
  };
  struct Tokens {
    Matrix::B spans[2][2];
  };
  Fragments<F, X> fragments;

  DEV Tile<F>& held() { return fragments.tile; }
  DEV void set(const Tile<F>& tile, f32 gain) { fragments.set(tile, gain); }
  DEV void prepare(Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) fragments.get(2 * chunk + j, w.spans[j]);
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    UNROLL for (int j = 0; j < 2; j++) Matrix::load_b(x.spans[j], lines[token + Matrix::load_column()] + 64 * j);
  }
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    UNROLL for (int s = 0; s < 4; s++) Matrix::multiply<X>(acc, w.spans[s / 2][s % 2], x.spans[s / 2][s % 2]);
  }
};

// f16 or bf16 again, but no weight is rounded: T holds the codes exactly, and each group's dot products are scaled in
// f32.
template <class T>
struct Exact;
template <class F, class T>
struct Arithmetic<F, Exact<T>> {
  using Rounded = Arithmetic<F, T>;
  using Tokens = typename Rounded::Tokens;
  static constexpr int CHUNK_BYTES = Rounded::CHUNK_BYTES, STEPS = F::GROUP / 16;
  struct Weights {
    Matrix::A codes[2][2];
    Scale scales[2][2][Matrix::A_PARTS];
  };
  Tile<F> tile;

  DEV Tile<F>& held() { return tile; }
  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }
  DEV void prepare(Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) {
      Matrix::A codes;
      tile.codes(2 * chunk + j, codes);
      tile.scales(2 * chunk + j, w.scales[j]);
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        UNROLL for (int i = 0; i < 4; i++) w.codes[j][i / 2][p][i % 2] =
            Fragments<F, T>::centred(codes[p][i / 2], i / 2, i % 2);
      }
    }
  }
  static DEV void load(Tokens& x, Lines lines, int token) { Rounded::load(x, lines, token); }
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    Matrix::A ones;
    UNROLL for (Quad& quad : ones) quad = {pack2<T>(1, 1), pack2<T>(1, 1)};
    UNROLL for (int first = 0; first < 4; first += STEPS) {
      Accumulator dots = {}, totals = {};
      UNROLL for (int s = first; s < first + STEPS; s++) {
        Matrix::multiply<T>(dots, w.codes[s / 2][s % 2], x.spans[s / 2][s % 2]);
        if (F::HAS_OFFSET) Matrix::multiply<T>(totals, ones, x.spans[s / 2][s % 2]);
      }
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        const auto [factor, offset] = w.scales[first / 2][first % 2][Matrix::acc_part(i)];
        acc[i] = fma(dots[i] * Fragments<F, T>::UNIT, factor, acc[i]);
        if (F::HAS_OFFSET) acc[i] = fma(totals[i], value_at_centre<F>(factor, offset), acc[i]);
      }
    }
  }
};

// int8, as `Prepare` writes it: exact integer dot products for each group, scaled in f32.
//
// Its time is that of the scaling. A dot product starts from the bits of ORIGIN, so it ends as those of the float
// ORIGIN + dot, and one FMA both converts it and applies the weight's factor. That is exact if ORIGIN * factor is:
// the factor has two bits to spare, and the gain keeps the product finite.
template <class F>
struct Arithmetic<F, i8> {
  static constexpr int CHUNK_BYTES = sizeof(Int8Chunk), GROUPS = 32 / F::GROUP;
  static constexpr f32 ORIGIN = 0x1.8p23f;
  struct Weights {
    Matrix::A codes[2];
    Scale scales[2][2][Matrix::A_PARTS];
  };
  struct Tokens {
    Matrix::B codes[2];
    const Int8Chunk* chunks[Matrix::ACCS];
  };
  Tile<F> tile;
  f32 gain;

  DEV Tile<F>& held() { return tile; }
  DEV void set(const Tile<F>& new_tile, f32 new_gain) { tile = new_tile, gain = new_gain; }
  DEV void prepare(Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) {
      tile.codes(2 * chunk + j, w.codes[j]);
      tile.scales(2 * chunk + j, w.scales[j], [&](Scale scale) {
        return Scale{bit_cast<f32>(bit_cast<u32>(scale.factor * gain) & ~3), scale.offset * gain};
      });
      UNROLL for (Quad& quad : w.codes[j]) quad = {to_signed(quad[0]), to_signed(quad[1] >> F::ODD_SHIFT)};
    }
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    Matrix::load_b(x.codes, lines[token + Matrix::load_column()]);
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) x.chunks[i] = (const Int8Chunk*)lines[token + Matrix::acc_column(i)];
  }
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    UNROLL for (int j = 0; j < 2; j++) {
      UNROLL for (int g = 0; g < GROUPS; g++) {
        // The instruction is 32 deep, so a group of 16 is multiplied with the other half cleared.
        Matrix::A a;
        UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
          a[p] = w.codes[j][p];
          if (GROUPS == 2) a[p][1 - g] = 0;
        }
        i32 dots[Matrix::ACCS];
        UNROLL for (i32& dot : dots) dot = bit_cast<i32>(ORIGIN);
        Matrix::multiply_i8(dots, a, x.codes[j]);
        UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
          const Scale scale = w.scales[j][g][Matrix::acc_part(i)];
          const Int8Span span = x.chunks[i]->spans[j];
          acc[i] = fma(fma(bit_cast<f32>(dots[i]), scale.factor, scale.factor * -ORIGIN), span.scale, acc[i]);
          if (F::HAS_OFFSET) acc[i] = fma(-scale.offset, GROUPS == 2 ? span.step_sums[g] : span.sum, acc[i]);
        }
      }
    }
    UNROLL for (f32& sum : acc) settle(sum);
  }
  // Adding 128 - CENTRE carries out of no byte, and flipping the top bit takes the 128 off again.
  static DEV u32 to_signed(u32 bytes) {
    const u32 codes = F::BITS == 8 ? permute_bytes(bytes, 0, 0x3120) : bytes & ((1 << F::BITS) - 1) * 0x01010101u;
    return ZERO_CODE<F> ? (codes + (128 - F::CENTRE) * 0x01010101) ^ 0x80808080 : codes;
  }
};

// i8 or e4m3, as `Prologue` writes them, with one scale for a whole chunk. If the weight has one too, the chunk's dot
// products are scaled once. The zero point meets only the sum of the activations. For e4m3 no code is further than 16
// from CENTRE.
template <class T>
struct Coarse;
template <class F, class T>
struct Arithmetic<F, Coarse<T>> : Arithmetic<F, i8> {
  using Fine = Arithmetic<F, i8>;
  static constexpr int SPANS = F::RUN >= 64 ? 2 : 1;
  static_assert(F::GROUP == 32);

  DEV void prepare(typename Fine::Weights& w, int chunk) const {
    Fine::prepare(w, chunk);
    if constexpr (SAME<T, e4m3> && (F::BITS > 4 || !F::HAS_OFFSET)) {
      UNROLL for (int i = 0; i < 2 * Matrix::A_PARTS; i++) {
        Quad& quad = w.codes[i % 2][i / 2];
        Scale& scale = w.scales[i % 2][0][i / 2];
        quad = {sign_and_magnitude(quad[0]), sign_and_magnitude(quad[1])};
        if (F::HAS_OFFSET) scale.offset = fma(scale.factor, -F::CENTRE, scale.offset);
      }
    }
  }
  static DEV u32 sign_and_magnitude(u32 codes) {
    const u32 centred = F::HAS_OFFSET ? (codes + (128 - F::CENTRE) * 0x01010101) ^ 0x80808080 : codes;
    const u32 negative = spread_signs(centred);
    return (centred ^ (negative & 0x7F7F7F7F)) + (negative & 0x01010101);
  }

  template <class M = Matrix>
  static DEV void multiply(Accumulator& acc, const typename Fine::Weights& w, const typename Fine::Tokens& x) {
    UNROLL for (int first = 0; first < 2; first += SPANS) {
      i32 integers[Matrix::ACCS] = {};
      Accumulator floats = {};
      UNROLL for (int j = first; j < first + SPANS; j++) {
        if constexpr (SAME<T, i8>) M::multiply_i8(integers, w.codes[j], x.codes[j]);
        if constexpr (SAME<T, e4m3>) M::multiply_fp8(floats, w.codes[j], x.codes[j]);
      }
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        const auto [factor, offset] = w.scales[first][0][Matrix::acc_part(i)];
        const Int8Span* spans = x.chunks[i]->spans + first;
        acc[i] = fma((SAME<T, i8> ? integers[i] : floats[i]) * spans[0].scale, factor, acc[i]);
        if (F::HAS_OFFSET) acc[i] = fma(-offset, SPANS == 2 ? spans[0].sum + spans[1].sum : spans[0].sum, acc[i]);
      }
    }
    UNROLL for (f32& sum : acc) settle(sum);
  }
};

// f32, without the matrix instruction. Each lane gathers its rows' weights whole and keeps the usual accumulators.
template <class F>
struct Arithmetic<F, f32> {
  static constexpr int CHUNK_BYTES = 256, PARTS = Matrix::A_PARTS;
  struct Weights {
    Vec<f32, 4> spans[2][2][PARTS];
  };
  struct Tokens {
    const Vec<f32, 2>* pairs[Matrix::ACCS];
  };
  Tile<F> tile;

  DEV Tile<F>& held() { return tile; }
  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }
  DEV void prepare(Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) tile.values(2 * chunk + j, w.spans[j]);
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) x.pairs[i] = (const Vec<f32, 2>*)lines[token + Matrix::acc_column(i)];
  }
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    Accumulator chunk = {};
    UNROLL for (int column = 0; column < 64; column++) {
      u32 own[PARTS];
      f32 weights[PARTS];
      const int step = column / 16, index = column % 2 + column / 8 % 2 * 2;
      UNROLL for (int p = 0; p < PARTS; p++) own[p] = bit_cast<u32>(w.spans[step / 2][step % 2][p][index]);
      UNROLL for (int p = 0; p < PARTS; p++) weights[p] = bit_cast<f32>(Matrix::from_quarter(own, p, column / 2 % 4));
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        chunk[i] = fma(weights[Matrix::acc_part(i)], x.pairs[i][column / 2][column % 2], chunk[i]);
        if (column % 16 == 15) settle(chunk[i]);  // or AMD's compilers gather all weights first
      }
    }
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) acc[i] += chunk[i];
  }
};

// Adds the products of a chunk of each tile with the chunk at the start of `lines`. After each RUN of groups it stops
// if it has the `wanted` tokens.
template <class Math, int RUN = 1, int TILES, int GROUPS>
DEV void multiply_chunk(Accumulator (&acc)[TILES][GROUPS], const typename Math::Weights (&weights)[TILES], Lines lines,
                        int wanted = GROUPS * Matrix::COLUMNS) {
  UNROLL for (int g = 0; g < GROUPS; g++) {
    if (g > 0 && g % RUN == 0 && g * Matrix::COLUMNS >= wanted) break;
    typename Math::Tokens tokens;
    Math::load(tokens, lines, g * Matrix::COLUMNS);
    UNROLL for (int t = 0; t < TILES; t++) Math::multiply(acc[t][g], weights[t], tokens);
    if (GROUPS > 1) keep_order();
  }
}

// The same for rounded weights, one step at a time. A compiler takes the steps in that order anyway, as no accumulator
// then waits for its last sum, and would hold the tokens' later steps in registers meanwhile.
template <class X, int TILES, int GROUPS, class Weights>
DEV void multiply_by_steps(Accumulator (&acc)[TILES][GROUPS], const Weights (&weights)[TILES], const u8* lines,
                           int stride) {
  constexpr int AT_ONCE = 16 / Matrix::COLUMNS;
  UNROLL for (int s = 0; s < 4; s++) {
    UNROLL for (int first = 0; first < GROUPS; first += AT_ONCE) {
      Matrix::B b[AT_ONCE];
      Matrix::load_b_step(b, lines + first * Matrix::COLUMNS * stride + 32 * s, stride);
      UNROLL for (int g = 0; g < AT_ONCE; g++) {
        UNROLL for (int t = 0; t < TILES; t++)
            Matrix::multiply<X>(acc[t][first + g], weights[t].spans[s / 2][s % 2], b[g]);
      }
    }
  }
}

// Adds the products of `count` chunks of each tile, from `first` on, with the chunks at the start of `lines`.
template <class Math, int TILES, int GROUPS>
DEV void accumulate(Accumulator (&acc)[TILES][GROUPS], const Math (&tiles)[TILES], int first, int count, Lines lines) {
  UNROLL for (int chunk = first; chunk < first + count; chunk++, lines.first += Math::CHUNK_BYTES) {
    if (chunk > first && chunk - first >= lines.chunks) break;
    typename Math::Weights weights[TILES];
    UNROLL for (int t = 0; t < TILES; t++) tiles[t].prepare(weights[t], chunk);
    multiply_chunk<Math>(acc, weights, lines);
  }
}
