// Operands of the matrix instruction that attention and the dense GEMM make.

#pragma once

#include "strided.cuh"

// The tiles of accumulators that span one step of depth.
constexpr int STEP_TILES = 16 / Matrix::COLUMNS;
using AccTile = f32[Matrix::ACCS];

// The row, of its wave's 16, that a lane's accumulator lies in.
DEV int acc_row(int i) { return Matrix::a_place(Matrix::acc_part(i)).line; }

// One step of a, in the order of `Matrix::load_b`, from 16 lines in shared memory that are `stride` bytes apart.
DEV void load_a(Matrix::A& a, const u8* lines, int stride, int step) {
  UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
    const Place place = Matrix::a_place(p);
    const u32* words = (const u32*)(lines + place.line * stride) + 8 * step + place.quarter;
    a[p] = {words[0], words[4]};
  }
}

// One step of a, in the order of `Matrix::load_b_transposed`. `value(tile, i)` gives what lies where accumulator i of
// that tile would.
template <class T, class Value>
DEV void pack_a(Matrix::A& a, Value value) {
  constexpr int RUN = Matrix::ACCS / Matrix::A_PARTS;  // a part's accumulators in a tile are neighbours
  UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
    const auto nth = [&](int n) { return value(n / RUN, p * RUN + n % RUN); };
    a[p] = {pack2<T>(nth(0), nth(1)), pack2<T>(nth(2), nth(3))};
  }
}

// One step of a, in the order of `pack_a`, from 16-bit values in shared memory that lie with their rows side by side.
DEV void load_a_transposed(Matrix::A& a, const u8* rows, int stride) {
  Matrix::B b[STEP_TILES];
  // Where a's parts are the lines of so many tiles of b, the same instruction loads them.
  if constexpr (Matrix::A_PARTS == STEP_TILES) Matrix::load_b_transposed(b, rows, stride);
  UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
    if constexpr (Matrix::A_PARTS == STEP_TILES) {
      a[p] = b[p][0];
    } else {
      const Place place = Matrix::a_place(p);
      const int first = Matrix::quarter_column(place.quarter, 0), apart = Matrix::quarter_column(0, 1);
      a[p] = load_down(rows + first * stride, apart * stride, place.line);
    }
  }
}

// Two steps of b, in the order of `pack_a`, from lines of 16-bit values in shared memory that are `stride` bytes apart.
DEV void load_b_for_acc(Matrix::B (&b)[2], const u8* lines, int stride) {
  constexpr bool PAIRED = Matrix::quarter_column(0, 1) == 1, AS_LOADED = PAIRED && Matrix::quarter_column(0, 2) == 8;
  if constexpr (AS_LOADED) {
    Matrix::load_b(b, lines + Matrix::load_column() * stride);
  } else {
    UNROLL for (int p = 0; p < Matrix::B_PARTS; p++) {
      const Place place = Matrix::b_place(p);
      const u16* line = (const u16*)(lines + place.line * stride);
      const auto word = [&](int step, int n) -> u32 {
        const u16* at = line + 16 * step + Matrix::quarter_column(place.quarter, n);
        return PAIRED ? *(const u32*)at : *at | at[Matrix::quarter_column(0, 1)] << 16;
      };
      UNROLL for (int s = 0; s < 2; s++) b[s][p] = {word(s, 0), word(s, 2)};
    }
  }
}

// Adds to 16 columns of accumulators one step of the product of a with a b that lies transposed in shared memory.
template <class T>
DEV void multiply_transposed(AccTile* acc, const Matrix::A& a, const u8* rows, int stride) {
  Matrix::B b[STEP_TILES];
  Matrix::load_b_transposed(b, rows, stride);
  UNROLL for (int t = 0; t < STEP_TILES; t++) Matrix::multiply<T>(acc[t], a, b[t]);
}

// Combines what the holders of the four quarters of a part's row have.
template <class Combine>
DEV f32 across_row(const f32 (&values)[Matrix::A_PARTS], int part, Combine combine) {
  u32 words[Matrix::A_PARTS];
  UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) words[p] = bit_cast<u32>(values[p]);
  const auto of = [&](int quarter) { return bit_cast<f32>(Matrix::from_quarter(words, part, quarter)); };
  const f32 quarters[] = {of(0), of(1), of(2), of(3)};
  return combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3]));
}

// Whether a chunk of the type T holds a NaN or an infinity: only the largest exponent carries into the sign.
template <class T>
DEV bool is_spoiled(const Vec<u32, CHUNK / 2>& words) {
  constexpr u32 EXPONENT = SAME<T, f16> ? 0x7C00 : 0x7F80;
  u32 carries = 0;
  UNROLL for (int i = 0; i < CHUNK / 2; i++) carries |= (words[i] & EXPONENT * 0x10001) + (0x8000 - EXPONENT) * 0x10001;
  return carries & 0x80008000;
}
