// The arithmetic of NVIDIA's block-scaled mma: activations in MXFP4 by a weight in MXFP4 or NVFP4, with no decoding.
//
// The instruction takes 64 columns, and quarter i of a row owns the scales of the ith 64 of a tile.

#pragma once

#include "../../../weight/gpu/formats/table.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"
#include "arithmetic.cuh"

template <class F>
struct BlockScaled {
  static constexpr int CHUNK_BYTES = sizeof(Mxfp4Chunk), PARTS = Matrix::A_PARTS;
  static constexpr bool TAKES_WHOLE_TILES = true;
  struct Weights {
    Matrix::A codes[4];
    u32 scales[4][PARTS];
    f32 multipliers[4][PARTS];  // for NVFP4
  };
  struct Tokens {
    Matrix::B codes[4];
    u32 scales[4];
    f32 multipliers[4][Matrix::ACCS];
  };
  Tile<F> tile;

  DEV Tile<F>& held() { return tile; }
  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }

  // Word `index` of the string of the strand in `quarter` of a part's row.
  DEV u32 word_of(int part, int quarter, int index) const {
    u32 words[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) words[p] = tile.strands[p].own.words[index];
    return Matrix::from_quarter(words, part, quarter);
  }
  static DEV u32 token_scales(Lines lines, int token, int i) {
    return ((const u16*)((const Mxfp4Chunk*)lines[token])->scales)[i];
  }

  DEV void prepare(Weights& w, int) const {
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int p = 0; p < PARTS; p++) {
        w.codes[i][p] = {tile.strands[p].own.words[2 * i], tile.strands[p].own.words[2 * i + 1]};
        w.scales[i][p] = word_of(p, i, 8);
      }
    }
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    UNROLL for (int half = 0; half < 2; half++) {
      Matrix::load_b((Matrix::B(&)[2])x.codes[2 * half], lines[token + Matrix::load_column()] + 64 * half);
    }
    UNROLL for (int i = 0; i < 4; i++) x.scales[i] = token_scales(lines, token + Matrix::b_place(0).line, i);
  }
};

template <>
struct Arithmetic<Mxfp4, e2m1> : BlockScaled<Mxfp4> {
  template <class M = Matrix>
  static DEV void multiply(Accumulator& acc, const Weights& w, const Tokens& x) {
    UNROLL for (int i = 0; i < 4; i++) M::multiply_mxfp4(acc, w.codes[i], w.scales[i], x.codes[i], x.scales[i]);
  }
};

// Both sides' scales must be of one type. So a token's two powers of two become E4M3, with the larger at 2^TOP, and the
// rest of that one multiplies the dot product. A scale under 2^-17 of its neighbour's becomes zero.
template <bool SCALED>
struct Arithmetic<Nvfp4Blocks<SCALED>, e2m1> : BlockScaled<Nvfp4Blocks<SCALED>> {
  using Base = BlockScaled<Nvfp4Blocks<SCALED>>;
  static constexpr u32 TOP = 8;

  // Each half of a word is a step, which has a scale of its own. This gives a word eight codes of one step.
  static DEV void regroup(Quad& quad) {
    UNROLL for (int w = 0; w < 2; w++) {
      quad[w] = permute_bytes(quad[w], shuffle_xor(quad[w], 2), lane_index() & 2 ? 0x3276 : 0x5410);
    }
  }
  static DEV u32 larger_scale(u32 pair) { return max(pair & 0xFF, pair >> 8); }
  // 2^(TOP - below) in E4M3.
  static DEV u32 power(u32 below) { return below < 15 ? (15 - below) << 3 : 4 >> min(below - 15, 3u); }

  DEV void prepare(typename Base::Weights& w, int chunk) const {
    Base::prepare(w, chunk);
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int p = 0; p < Base::PARTS; p++) {
        regroup(w.codes[i][p]);
        // The format reads E4M3's NaN as zero.
        const u32 scales = w.scales[i][p] & 0x7F7F7F7F;
        w.scales[i][p] = scales & ~spread_signs(scales + 0x01010101);
        w.multipliers[i][p] = 1.f / (1 << TOP);
        if constexpr (SCALED) w.multipliers[i][p] *= bit_cast<f32>(this->word_of(p, i, 9));
      }
    }
  }
  static DEV void load(typename Base::Tokens& x, Lines lines, int token) {
    Base::load(x, lines, token);
    UNROLL for (int i = 0; i < 4; i++) {
      regroup(x.codes[i][0]);
      const u32 pair = x.scales[i], top = larger_scale(pair);
      x.scales[i] = (power(top - (pair & 0xFF)) | power(top - (pair >> 8)) << 16) * 0x101;
      // A scale that is a NaN becomes an infinity, over codes of zero.
      UNROLL for (int a = 0; a < Matrix::ACCS; a++) {
        x.multipliers[i][a] =
            bit_cast<f32>(larger_scale(Base::token_scales(lines, token + Matrix::acc_column(a), i)) << 23);
      }
    }
  }
  template <class M = Matrix>
  static DEV void multiply(Accumulator& acc, const typename Base::Weights& w, const typename Base::Tokens& x) {
    UNROLL for (int i = 0; i < 4; i++) {
      Accumulator dots = {};
      M::multiply_nvfp4(dots, w.codes[i], w.scales[i], x.codes[i], x.scales[i]);
      UNROLL for (int a = 0; a < Matrix::ACCS; a++) {
        acc[a] = fma(dots[a] * w.multipliers[i][Matrix::acc_part(a)], x.multipliers[i][a], acc[a]);
      }
    }
  }
};
