// What both scans share: a wave's 16 rows of the state, and all that it does with them but the matmuls.
//
// The rows are accumulators, and so become an operand without leaving the registers. Everything else is transposed to
// match them: a wave has those 16 channels of the values, the residuals and the outputs, with a column for each token.

#pragma once

#include "chunk.cuh"

constexpr int SCAN_WAVES = 4, SCAN_ROWS = 16 * SCAN_WAVES, VALUE_LINE = 2 * SCAN_ROWS + 16;

// A chunk's values or results, in the channels of a block's rows.
using Values = u8[TOKENS][VALUE_LINE];

// So many threads write the results of the chunk that starts at the sequence's token `first`.
template <int WRITERS>
DEV void write_results(const HeadRows<SCAN_ROWS>& own, const Values& results, u32 first) {
  constexpr int PIECES = SCAN_ROWS / CHUNK, LINES = WRITERS / PIECES;
  const u32 line = thread_index() % WRITERS / PIECES, piece = thread_index() % PIECES;
  const u32 end = own.has(CHUNK * piece) ? own.sequence.len - first : 0;
  u8* to = own.out(first + line).start + 2 * (own.first_row + CHUNK * piece);
  UNROLL for (int pass = 0; pass < TOKENS / LINES; pass++, to += LINES * own.args.out.strides[0]) {
    const Words words = ((const Words*)results[line + pass * LINES])[piece];
    if (line + pass * LINES < end) *(Words*)to = words;
  }
}

// One of a chunk's factors, for the tokens that a lane's accumulators stand for.
struct TokenFactors {
  AccTile tiles[TOKENS / Matrix::COLUMNS];

  DEV TokenFactors(const f32 (&all)[TOKENS]) {
    for_accumulators(tiles, [&](f32& own, int, int token) { own = all[token]; });
  }
};

template <class T>
struct WaveState {
  static constexpr int COLUMNS = Matrix::COLUMNS, STEPS = TOKENS / 16, RUN = Matrix::ACCS / Matrix::A_PARTS;
  // So many of a lane's accumulators lie side by side in memory.
  static constexpr int NEIGHBOURS = Matrix::quarter_column(0, 1) == 1 ? 2 : 1;
  using Piece = Vec<f32, NEIGHBOURS>;
  using ByToken = AccTile[TOKENS / COLUMNS];
  using Residuals = Matrix::A[STEPS];

  const HeadRows<SCAN_ROWS>& own;
  int wave;
  AccTile tiles[DK / COLUMNS];

  DEV WaveState(const HeadRows<SCAN_ROWS>& own, int wave) : own(own), wave(wave), tiles() {
    for_pieces([](f32* held, const Piece* stored) {
      const Piece piece = *stored;
      UNROLL for (int e = 0; e < NEIGHBOURS; e++) held[e] = piece[e];
    });
  }
  DEV void store() {
    for_pieces([](const f32* held, Piece* stored) {
      Piece piece;
      UNROLL for (int e = 0; e < NEIGHBOURS; e++) piece[e] = held[e];
      *stored = piece;
    });
  }

  template <class Visit>
  DEV void for_pieces(Visit visit) {
    // AMD's compilers would otherwise keep every address from the load to the store.
    int first = 16 * wave;
    settle(first);
    UNROLL for (int i = 0; i < Matrix::ACCS; i += NEIGHBOURS) {
      f32* stored = (f32*)own.state(first + acc_row(i)).start + Matrix::acc_column(i);
      const int columns = own.has(first + acc_row(i)) ? own.args.dk - Matrix::acc_column(i) : 0;
      UNROLL for (int t = 0; t < DK / COLUMNS; t++) {
        if (t * COLUMNS < columns) visit(&tiles[t][i], (Piece*)(stored + t * COLUMNS));
      }
    }
  }

  // 16 columns, as an operand.
  DEV void round(Matrix::A& a, int step) const {
    pack_a<T>(a, [&](int t, int i) { return tiles[step * STEP_TILES + t][i]; });
  }

  DEV void decay(f32 factor) {
    for_accumulators(tiles, [&](f32& held, int, int) { held *= factor; });
  }

  static DEV void scale(ByToken& tiles, const TokenFactors& factors) {
    UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) tiles[t][i] *= factors.tiles[t][i];
    }
  }

  // The residuals' first term.
  DEV void weigh_values(ByToken& weighed, const Values& values, const TokenFactors& factors) const {
    UNROLL for (int step = 0; step < STEPS; step++) {
      Matrix::A a;
      load_a_transposed(a, &values[16 * step][32 * wave], VALUE_LINE);
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        UNROLL for (int n = 0; n < 4; n++) {
          weighed[step * STEP_TILES + n / RUN][p * RUN + n % RUN] = unpack2<T>(a[p][n / 2])[n % 2];
        }
      }
    }
    scale(weighed, factors);
  }

  // `recalled` is the state times the keys.
  static DEV void subtract(Residuals& residuals, const ByToken& weighed, const ByToken& recalled,
                           const TokenFactors& factors) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      pack_a<T>(residuals[step], [&](int t, int i) {
        const int tile = step * STEP_TILES + t;
        return fma(-factors.tiles[tile][i], recalled[tile][i], weighed[tile][i]);
      });
    }
  }

  // Zeroes one part's residuals from a token on.
  static DEV void cut(Residuals& residuals, int part, u32 end) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      const auto is_kept = [&](int n) {
        return 16 * step + Matrix::quarter_column(Matrix::a_place(part).quarter, n) < end;
      };
      UNROLL for (int w = 0; w < 2; w++) residuals[step][part][w] &= is_kept(2 * w + 1) ? ~0u
                                                                     : is_kept(2 * w)   ? 0xFFFF
                                                                                        : 0;
    }
  }

  // A share of zero would not keep a residual that is not finite from earlier tokens' outputs. Such a residual has
  // spoiled its whole row of the state by now. This finds its token, and spoils the outputs from there on in its stead.
  DEV void confine(Residuals& residuals, ByToken& outputs, const Values& values, const Factors& factors) const {
    f32 probe = 0;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) probe = fma(tiles[0][p * RUN], 0.f, probe);
    if (__builtin_expect(probe == 0, true)) return;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      const int channel = 16 * wave + Matrix::a_place(p).line;
      int end = 0;
      ROLLED while (end < TOKENS && is_finite(factors.value[end] * to_f32(((const T*)values[end])[channel]))) end++;
      cut(residuals, p, end);
      UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
        UNROLL for (int i = p * RUN; i < (p + 1) * RUN; i++) {
          if (t * COLUMNS + Matrix::acc_column(i) >= end) outputs[t][i] = NOT_A_NUMBER;
        }
      }
    }
  }
};
