// A lane's share of a tile of 16 rows by F::DEPTH columns: one strand for each part of a matrix operand.

#pragma once

#include "strand.cuh"

template <class F>
struct Tile {
  static constexpr int PARTS = Matrix::A_PARTS;
  static constexpr int OWNED_SPANS = F::DEPTH / 128;  // those whose scales one strand decodes
  F strands[PARTS];
  Entries codebook;

  DEV void load(const u8* tile, Entries format_codebook) {
    UNROLL for (int p = 0; p < PARTS; p++) {
      strands[p].load(tile, Matrix::a_place(p));
      strands[p].own.join(), strands[p].common.join();
    }
    codebook = format_codebook;
  }

  // The same from global memory, with nothing that waits for a load. Knowing a lane's bits, compilers would keep an
  // address of 64 bits for each part.
  template <bool STREAMED>
  DEV void fetch(const u8* tile, Entries format_codebook) {
    const Place first = Matrix::a_place(0);
    u32 line = first.line;
    if (PARTS > 1) conceal(line);
    UNROLL for (int p = 0; p < PARTS; p++) {
      const Place own = Matrix::a_place(p);
      strands[p].template load<STREAMED>(tile, {(int)line, first.quarter},
                                         {own.line - first.line, own.quarter - first.quarter});
    }
    codebook = format_codebook;
  }

  // The codes of a span's two steps, as the decoder gives them. IN_RUNS a lattice's strand keeps the eight neighbouring
  // columns that it has looked up, which saves dealing them.
  template <bool IN_RUNS = false>
  DEV void codes(int span, Matrix::A& out) const {
    if constexpr (F::CODEBOOK_BYTES == 0) {
      UNROLL for (int p = 0; p < PARTS; p++) out[p] = {strands[p].codes(2 * span), strands[p].codes(2 * span + 1)};
    } else if constexpr (IN_RUNS) {
      UNROLL for (int p = 0; p < PARTS; p++) out[p] = in_order(strands[p].run(span, codebook), p);
    } else {
      decltype(strands[0].run(span, codebook)) runs[PARTS];
      UNROLL for (int p = 0; p < PARTS; p++) runs[p] = strands[p].run(span, codebook);
      deal(runs, out);
    }
  }

  static DEV Quad in_order(u32 nibbles, int) { return {F::Table::select(nibbles, 0), F::Table::select(nibbles, 1)}; }
  static DEV Quad in_order(Quad halves, int part) {
    return {upper(part, 2) ? halves[1] : halves[0], upper(part, 2) ? halves[0] : halves[1]};
  }

  // Each strand has a run of four pairs and needs a pair of each run: a transposition, in two rounds. Here a pair is
  // two nibbles.
  static DEV void deal(u32 (&runs)[PARTS], Matrix::A& out) {
    UNROLL for (int p = 0; p < PARTS; p++) out[p][0] =
        permute_bytes(runs[p], across(runs, p, 2), upper(p, 2) ? 0x3276 : 0x5410);
    UNROLL for (int p = 0; p < PARTS; p++) runs[p] = out[p][0];
    UNROLL for (int p = 0; p < PARTS; p++) {
      out[p] = in_order(permute_bytes(runs[p], across(runs, p, 1), upper(p, 1) ? 0x3715 : 0x6240), p);
    }
  }
  // Here it is two codes, and the second word of a run is the half that the first round sends away.
  static DEV void deal(Quad (&runs)[PARTS], Matrix::A& out) {
    const auto pairs = [](u32 own, u32 other, bool own_is_second, int index) {
      return permute_bytes(own, other, (own_is_second ? 0x1054 : 0x5410) + index * 0x2222);
    };
    u32 halves[PARTS], kept[PARTS], sent[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) halves[p] = runs[p][1];
    UNROLL for (int p = 0; p < PARTS; p++) {
      const u32 other = across(halves, p, 2);
      kept[p] = pairs(runs[p][0], other, upper(p, 2), upper(p, 1));
      sent[p] = pairs(runs[p][0], other, upper(p, 2), !upper(p, 1));
    }
    UNROLL for (int p = 0; p < PARTS; p++) {
      const u32 other = across(sent, p, 1);
      out[p] = {pairs(kept[p], other, upper(p, 1), 0), pairs(kept[p], other, upper(p, 1), 1)};
    }
  }
  // The word of the strand whose quarter differs from this one's in `bit`, and whether this one's has it.
  static DEV u32 across(const u32 (&words)[PARTS], int part, int bit) {
    return Matrix::from_quarter(words, part, Matrix::a_place(part).quarter ^ bit);
  }
  static DEV bool upper(int part, int bit) { return Matrix::a_place(part).quarter & bit; }

  // Which byte of a step's codes has the ith of a strand's four columns.
  static DEV constexpr int byte_of(int i) { return F::BITS == 8 ? i : i / 2 + i % 2 * 2; }

  // The first (h = 0) or second pair of the codes of step s, as the low bytes of two halves whose high bytes are HIGH.
  template <u32 HIGH>
  static DEV u32 pair(u32 codes, int s, int h) {
    if (F::BITS == 8) return permute_bytes(codes, HIGH, h ? 0x4342 : 0x4140);
    const u32 mask = ((1 << F::BITS) - 1 << s * F::ODD_SHIFT) * 0x00010001;
    return HIGH ? and_or(codes >> 8 * h, mask, HIGH * 0x01000100) : codes >> 8 * h & mask;
  }

  // The scale of step s of a span in a strand's own share.
  DEV Scale owned_scale(int part, int span, int s) const {
    return strands[part].scale(F::GROUP == 16 ? 2 * span + s : span);
  }

  // The scales of a span's two steps, from the strand that owns them. That strand may first `adjust` them.
  DEV void scales(int span, Scale (&out)[2][PARTS]) const {
    scales(span, out, [](Scale scale) { return scale; });
  }
  template <class Adjust>
  DEV void scales(int span, Scale (&out)[2][PARTS], Adjust adjust) const {
    share_scales(span, out, [&](int part, int own_span, int s) { return adjust(owned_scale(part, own_span, s)); });
  }
  // The same for scales that have been decoded already. `owned` takes the place of `owned_scale`.
  template <class Owned>
  static DEV void share_scales(int span, Scale (&out)[2][PARTS], Owned owned) {
    UNROLL for (int s = 0; s < 32 / F::GROUP; s++) {
      u32 factors[PARTS], offsets[PARTS];
      UNROLL for (int p = 0; p < PARTS; p++) {
        const Scale own = owned(p, span % OWNED_SPANS, s);
        factors[p] = bit_cast<u32>(own.factor), offsets[p] = bit_cast<u32>(own.offset);
      }
      UNROLL for (int p = 0; p < PARTS; p++) {
        out[s][p].factor = bit_cast<f32>(Matrix::from_quarter(factors, p, span / OWNED_SPANS));
        if (F::HAS_OFFSET) out[s][p].offset = bit_cast<f32>(Matrix::from_quarter(offsets, p, span / OWNED_SPANS));
        out[1][p] = out[s][p];
      }
    }
  }

  // The code that a span's values count from.
  DEV f32 zero_code(int part, int span) const {
    if constexpr (F::HAS_ZERO_POINT) {
      u32 points[PARTS];
      UNROLL for (int p = 0; p < PARTS; p++) points[p] = strands[p].zero_point();
      return Matrix::from_quarter(points, part, span);
    } else {
      return ZERO_CODE<F>;
    }
  }

  // The exact values of a span's two steps, in the order of their columns.
  DEV void values(int span, Vec<f32, 4> (&out)[2][PARTS]) const {
    if constexpr (F::DENSE) {
      UNROLL for (int p = 0; p < PARTS; p++) {
        UNROLL for (int i = 0; i < 8; i++) out[i / 4][p][i % 4] = strands[p].value(2 * span + i / 4, i % 4);
      }
    } else {
      Matrix::A bytes;
      Scale scale[2][PARTS];
      codes(span, bytes), scales(span, scale);
      UNROLL for (int p = 0; p < PARTS; p++) {
        const f32 zero = zero_code(p, span);
        UNROLL for (int i = 0; i < 8; i++) {
          const int s = i / 4, byte = byte_of(i % 4);
          const f32 code = bytes[p][s] >> s * F::ODD_SHIFT >> 8 * byte & (1 << F::BITS) - 1;
          const auto [factor, offset] = scale[s][p];
          const f32 steps = code - zero;
          out[s][p][i % 4] = F::HAS_OFFSET && !F::HAS_ZERO_POINT ? factor * steps - offset : factor * steps;
        }
      }
    }
  }
};

// The format's codebook in shared memory, if it has one. It is ready after the block's next barrier.
//
// Lanes that look up random words meet in a bank three or four at a time. With 16 COPIES of each word, two at most do.
template <class F, int COPIES = 1>
struct Codebook {
  static constexpr int WORDS = F::CODEBOOK_BYTES / 4 * COPIES;
  static_assert(COPIES == 1 || COPIES == 16);
  alignas(16) u32 words[WORDS ? WORDS : 1];

  template <int THREADS>
  DEV void fill(const void* codebook) {
    UNROLL for (int first = 0; first < WORDS; first += 4 * THREADS) {
      const int at = first + 4 * thread_index();
      if (at >= WORDS) break;
      Vec<u32, 4> piece;
      UNROLL for (int i = 0; i < 4; i++) piece[i] = ((const u32*)codebook)[(u32)(at + i) / COPIES];
      *(Vec<u32, 4>*)(words + at) = piece;
    }
  }
  DEV Entries entries() const { return {(const u8*)words, COPIES == 1 ? 2 : 6, 4 * (lane_index() % COPIES)}; }
};
