// The arithmetic of one token of int8 on NVIDIA's matrix cores.
//
// That leaves the instruction's eight columns free to hold a tile's spans. Each span's dot products then arrive in the
// lane that owns its scale, so scales pass between no lanes, and a tile is scaled once.

#pragma once

#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"
#include "int8.cuh"

template <class F>
struct OneInt8Token {
  using Many = Arithmetic<F, i8>;
  static constexpr int SPANS = F::DEPTH / 32, OWNED = SPANS / 4, GROUPS = Many::GROUPS, PARTS = Matrix::A_PARTS;
  static constexpr int CHUNK_BYTES = SPANS / 2 * sizeof(Int8Chunk);
  static constexpr bool TAKES_WHOLE_TILES = true, IN_RUNS = F::CODEBOOK_BYTES > 0;
  struct Weights {
    Tile<F> tile;
    Scale scales[OWNED][GROUPS][PARTS];
  };
  struct Tokens {
    // Of the span in this lane's column, in the order of the weight's codes.
    Quad codes;
    const Int8Chunk* chunks;
  };
  Many many;

  DEV Tile<F>& held() { return many.tile; }
  DEV void set(const Tile<F>& tile, f32 gain) { many.tile = tile, many.gain = gain; }
  DEV void prepare(Weights& w, int) const {
    w.tile = many.tile;
    UNROLL for (int i = 0; i < OWNED * GROUPS; i++) {
      UNROLL for (int p = 0; p < PARTS; p++) {
        w.scales[i / GROUPS][i % GROUPS][p] = many.gained(many.tile.owned_scale(p, i / GROUPS, i % GROUPS));
      }
    }
  }

  // A quarter's accumulators are two columns. If it owns one span, both have that.
  static DEV int span_of(int column) { return column * OWNED / 2; }

  static DEV void load(Tokens& x, Lines lines, int) {
    const auto [column, quarter] = Matrix::b_place(0);
    x.chunks = (const Int8Chunk*)lines.first;
    const u32* words = x.chunks[span_of(column) / 2].codes + span_of(column) % 2 * 8;
    if constexpr (IN_RUNS) {
      // A run is half of a step, and so every other byte of it.
      const Vec<u32, 4> step = ((const Vec<u32, 4>*)words)[quarter / 2];
      UNROLL for (int w = 0; w < 2; w++) x.codes[w] =
          permute_bytes(step[2 * w], step[2 * w + 1], quarter % 2 ? 0x7531 : 0x6420);
    } else {
      x.codes = load_quarter((const u8*)words, quarter);
      UNROLL for (int w = 0; w < 2 && F::BITS == 8; w++) x.codes[w] = permute_bytes(x.codes[w], 0, 0x3120);
    }
  }

  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    const auto [column, quarter] = Matrix::b_place(0);
    i32 dots[GROUPS][Matrix::ACCS] = {};
    UNROLL for (int span = 0; span < SPANS; span++) {
      Matrix::A a;
      w.tile.template codes<IN_RUNS>(span, a);
      UNROLL for (Quad& quad : a) {
        UNROLL for (int s = 0; s < 2; s++) quad[s] =
            F::BITS == 8 ? Many::less_centre(quad[s]) : Many::signed_codes(quad[s], s);
      }
      UNROLL for (int g = 0; g < GROUPS; g++) {
        const bool is_own = span_of(column) == span && (GROUPS == 1 || !IN_RUNS || quarter / 2 == g);
        const Matrix::B b = {{is_own ? x.codes[0] : 0, is_own ? x.codes[1] : 0}};
        if constexpr (GROUPS == 2 && !IN_RUNS) {
          Matrix::multiply_i8_half(dots[g], a, b, g);
        } else {
          Matrix::multiply_i8(dots[g], a, b);
        }
      }
    }
    UNROLL for (int p = 0; p < PARTS; p++) {
      f32 total = 0;
      UNROLL for (int i = 0; i < OWNED; i++) {
        const int span = OWNED * quarter + i;
        const Int8Chunk& chunk = x.chunks[span / 2];
        const Scale first = w.scales[i][0][p], last = w.scales[i][GROUPS - 1][p];
        f32 product = dots[0][2 * p + i] * first.factor;
        if (GROUPS == 2) product = fma((f32)dots[GROUPS - 1][2 * p + i], last.factor, product);
        total = fma(product, chunk.scales[span % 2], total);
        if (F::HAS_OFFSET) total = fma(-last.offset, chunk.sums[span % 2], total);
        if (F::HAS_OFFSET && GROUPS == 2)
          total = fma(last.offset - first.offset, chunk.first_step_sums[span % 2], total);
      }
      acc[2 * p] += wave_sum<4>(total);
    }
  }
};
