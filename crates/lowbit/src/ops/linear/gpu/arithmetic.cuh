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

// Some kinds take a whole tile for a chunk.
template <class F, class Math>
constexpr int TILE_CHUNKS_OF = requires { requires Math::TAKES_WHOLE_TILES; } ? 1 : F::DEPTH / 64;

// The tokens' rows in shared memory. Tokens past the last repeat it, and their results are never stored.
struct Lines {
  const u8* first;
  int stride, last;
  int chunks = 1 << 30;  // those that hold any of the weight's columns
  int group_stride = 0;  // unless zero, `stride` holds only among each eight tokens, and those are so far apart

  DEV const u8* operator[](int token) const {
    if (group_stride) return first + token % 8u * stride + token / 8u * group_stride;
    return first + min(token, last) * stride;
  }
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
  template <class M = Matrix>  // so that the branch not taken may name what the tile lacks
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    if constexpr (M::HAS_CORES) {
      UNROLL for (int s = 0; s < 4; s++) Matrix::multiply<X>(acc, w.spans[s / 2][s % 2], x.spans[s / 2][s % 2]);
    } else {
      M::template multiply_steps<X>(acc, w.spans, x.spans);
    }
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
    settle(acc);  // or AMD's compilers hold a whole step's dot products before they scale any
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

// What a kind of arithmetic leaves for the end of a step along K. Most leave nothing.
template <class Math, int GROUPS>
struct StepEnd {
  // The step's `count` chunks from `first` on are at the start of `lines`.
  DEV void gather(Lines lines, int first, int count) {}
  template <int TILES>
  DEV void apply(Accumulator (&acc)[TILES][GROUPS], const Math (&tiles)[TILES]) const {}
};

// Adds the products of a chunk of each tile with the chunk at the start of `lines`. After each RUN of groups it stops
// if it has the `wanted` tokens.
template <class Math, int RUN = 1, int TILES, int GROUPS>
DEV void multiply_chunk(Accumulator (&acc)[TILES][GROUPS], const typename Math::Weights (&weights)[TILES], Lines lines,
                        int wanted = GROUPS * Matrix::COLUMNS) {
  // The widest tiles are tested before each group, and no compiler moves a load above the test.
  constexpr int AHEAD = TILES * GROUPS > 16;
  typename Math::Tokens tokens[GROUPS];
  if (AHEAD) Math::load(tokens[0], lines, 0);
  UNROLL for (int g = 0; g < GROUPS; g++) {
    if (g > 0 && g % RUN == 0 && g * Matrix::COLUMNS >= wanted) break;
    if (g + AHEAD < GROUPS) Math::load(tokens[g + AHEAD], lines, (g + AHEAD) * Matrix::COLUMNS);
    UNROLL for (int t = 0; t < TILES; t++) Math::multiply(acc[t][g], weights[t], tokens[g]);
    if (GROUPS > 1) keep_order();
  }
}

// The same for rounded weights, one step at a time. A compiler takes the steps in that order anyway, as no accumulator
// then waits for its last sum, and would hold the tokens' later steps in registers meanwhile.
template <class X, int TILES, int GROUPS, class Weights>
DEV void multiply_by_steps(Accumulator (&acc)[TILES][GROUPS], const Weights (&weights)[TILES], const u8* lines,
                           int stride) {
  constexpr int AT_ONCE = 16 / Matrix::COLUMNS, STEP_LOADS = GROUPS / AT_ONCE, LOADS = 4 * STEP_LOADS;
  // RDNA's compiler moves no load above a matrix instruction, so eight registers' worth are started ahead.
  constexpr int AHEAD = Matrix::COLUMNS == 16 && WAVE == 32 ? 4 / Matrix::B_PARTS : 0;
  Matrix::B b[LOADS][AT_ONCE];
  const auto load = [&](int i) {
    if (i < LOADS) Matrix::load_b_step(b[i], lines + i % STEP_LOADS * 16 * stride + i / STEP_LOADS * 32, stride);
  };
  UNROLL for (int i = 0; i < AHEAD; i++) load(i);
  UNROLL for (int i = 0; i < LOADS; i++) {
    load(i + AHEAD);
    const int s = i / STEP_LOADS, first = i % STEP_LOADS * AT_ONCE;
    UNROLL for (int g = 0; g < AT_ONCE; g++) {
      UNROLL for (int t = 0; t < TILES; t++)
          Matrix::multiply<X>(acc[t][first + g], weights[t].spans[s / 2][s % 2], b[i][g]);
    }
  }
}

// Adds the products of all the CHUNKS of each tile with the chunks at the start of `lines`.
template <int CHUNKS, class Math, int TILES, int GROUPS>
DEV void accumulate(Accumulator (&acc)[TILES][GROUPS], const Math (&tiles)[TILES], Lines lines) {
  StepEnd<Math, GROUPS> step_end;
  step_end.gather(lines, 0, CHUNKS);
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++, lines.first += Math::CHUNK_BYTES) {
    if (chunk > 0 && chunk >= lines.chunks) break;
    typename Math::Weights weights[TILES];
    UNROLL for (int t = 0; t < TILES; t++) tiles[t].prepare(weights[t], chunk);
    multiply_chunk<Math>(acc, weights, lines);
  }
  step_end.apply(acc, tiles);
}
