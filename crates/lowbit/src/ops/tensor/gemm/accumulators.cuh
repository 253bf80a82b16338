// Two ways for four waves to hold and add to a block's accumulators. `each` visits those in one band of BAND rows.

#pragma once

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/operands.cuh"
#include "tiles.cuh"
#include "windows.cuh"

struct FourWaves {
  static constexpr int THREADS = 4 * WAVE, MIN_BLOCKS = 2, BAND = 32;
  // The stretches that `add` may still be reading when it returns.
  static constexpr int BUSY = 0;
  template <class T, int LINES, bool ALONG>
  using TileOf = Tile<T, LINES, ALONG>;

  // Before the barrier that follows a thread's copies, and after the last `add`.
  static DEV void publish() {}
  DEV void finish() {}
};

// On matrix cores. A wave has half the columns, and half the rows of each band.
template <class T, int ROWS, int COLUMNS>
struct MatrixAccumulators : FourWaves {
  static constexpr int BANDS = ROWS / BAND, SLICES = COLUMNS / 2 / 16;
  // Whether a step's quarters stand for the same values in both of the ways that b is loaded.
  static constexpr bool ONE_ORDER = Matrix::quarter_column(1, 0) == 2 && Matrix::quarter_column(0, 2) == 8;

  AccTile acc[BANDS][SLICES][STEP_TILES] = {};
  const int row = wave_index() / 2 * 16, column = wave_index() % 2 * COLUMNS / 2;

  // One step of 16 lines of a, in the order in which b is loaded.
  template <bool B_ALONG, class A>
  static DEV void load(Matrix::A& a, const A& tile, int line, int step) {
    if constexpr (A::ALONG && (B_ALONG || ONE_ORDER)) {
      load_a(a, tile.at(line, 0), A::PITCH, step);
    } else if constexpr (!A::ALONG && (!B_ALONG || ONE_ORDER)) {
      load_a_transposed(a, tile.at(line, 16 * step), A::PITCH);
    } else {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        const Place place = Matrix::a_place(p);
        const auto value = [&](int n) -> u32 {
          const int k = B_ALONG ? n / 2 * 8 + 2 * place.quarter + n % 2 : Matrix::quarter_column(place.quarter, n);
          return *(const u16*)tile.at(line + place.line, 16 * step + k);
        };
        a[p] = {value(0) | value(1) << 16, value(2) | value(3) << 16};
      }
    }
  }

  template <class A, class B>
  DEV void add(const A& a_tile, const B& b_tile) {
    Matrix::A a[2][BANDS];
    UNROLL for (int step = 0; step < 2; step++) {
      UNROLL for (int band = 0; band < BANDS; band++) load<B::ALONG>(a[step][band], a_tile, BAND * band + row, step);
    }
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const int first = column + 16 * slice;
      Matrix::B along[STEP_TILES][2], across[2][STEP_TILES];
      UNROLL for (int i = 0; i < (B::ALONG ? STEP_TILES : 2); i++) {
        if constexpr (B::ALONG) {
          Matrix::load_b(along[i], b_tile.at(first + i * Matrix::COLUMNS + Matrix::load_column(), 0));
        } else {
          Matrix::load_b_transposed(across[i], b_tile.at(first, 16 * i), B::PITCH);
        }
      }
      UNROLL for (int step = 0; step < 2; step++) {
        UNROLL for (int t = 0; t < STEP_TILES; t++) {
          UNROLL for (int band = 0; band < BANDS; band++) {
            Matrix::multiply<T>(acc[band][slice][t], a[step][band], B::ALONG ? along[t][step] : across[step][t]);
          }
        }
      }
    }
  }

  template <class Visit>
  DEV void each(int band, Visit visit) const {
    UNROLL for (int t = 0; t < SLICES * STEP_TILES; t++) {
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        const int own = t * Matrix::COLUMNS + Matrix::acc_column(i);
        visit(row + acc_row(i), column + own, acc[band][t / STEP_TILES][t % STEP_TILES][i]);
      }
    }
  }
};

// With scalar arithmetic. A thread has every eighth column, and every APART-th row.
template <class T, int ROWS, int COLUMNS>
struct ScalarAccumulators : FourWaves {
  using C = AccOf<T>;
  static constexpr int APART = 4 * WAVE / 8, RUN = 16 / sizeof(C);

  C acc[ROWS / APART][COLUMNS / 8] = {};
  const int row = thread_index() / 8, column = thread_index() % 8;

  template <class Of>
  static DEV Vec<C, RUN> load(const Of& tile, int line, int k) {
    Vec<T, RUN> items;
    if constexpr (Of::ALONG) {
      items = *(const Vec<T, RUN>*)tile.at(line, k);
    } else {
      UNROLL for (int e = 0; e < RUN; e++) items[e] = *(const T*)tile.at(line, k + e);
    }
    Vec<C, RUN> values;
    UNROLL for (int e = 0; e < RUN; e++) values[e] = convert<C>(items[e]);
    return values;
  }

  template <class A, class B>
  DEV void add(const A& a_tile, const B& b_tile) {
    ROLLED for (int k = 0; k < A::DEPTH; k += RUN) {
      Vec<C, RUN> a[ROWS / APART];
      UNROLL for (int i = 0; i < ROWS / APART; i++) a[i] = load(a_tile, row + APART * i, k);
      UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
        const Vec<C, RUN> b = load(b_tile, column + 8 * j, k);
        UNROLL for (int i = 0; i < ROWS / APART; i++) {
          UNROLL for (int e = 0; e < RUN; e++) acc[i][j] = fma(a[i][e], b[e], acc[i][j]);
        }
      }
    }
  }

  template <class Visit>
  DEV void each(int band, Visit visit) const {
    UNROLL for (int i = 0; i < BAND / APART; i++) {
      UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
        visit(row + APART * i, column + 8 * j, acc[band * BAND / APART + i][j]);
      }
    }
  }
};
