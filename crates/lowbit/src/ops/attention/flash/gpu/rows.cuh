// A lane's share of its wave's 16 rows of D channels, as they pass through tiles of KEYS keys.

#pragma once

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "work.cuh"

// Results leave through shared memory in slabs of channels, so as to be stored in whole chunks.
template <int CHANNELS>
struct Slab {
  struct Line {
    alignas(16) f32 acc[CHANNELS];
    f32 peak, total;
  } lines[16];

  DEV Partial partial(int row, int column) const {
    return {*(const Chunk*)&lines[row].acc[column], lines[row].peak, lines[row].total};
  }
};

template <int D, int KEYS>
struct WaveRows {
  static constexpr int COLUMNS = Matrix::COLUMNS, PARTS = Matrix::A_PARTS, ACCS = Matrix::ACCS;
  using Scores = AccTile[KEYS / COLUMNS];

  AccTile acc[D / COLUMNS] = {};
  // A total covers only this lane's columns of the scores.
  f32 peaks[PARTS], totals[PARTS] = {}, shrink[PARTS];
  Span spans[PARTS];

  // This leaves the spans unset.
  DEV WaveRows() { UNROLL for (f32& peak : peaks) peak = LOWEST; }
  DEV WaveRows(const Work& work, int first_row) : WaveRows() {
    UNROLL for (int p = 0; p < PARTS; p++) spans[p] = work.span(first_row + Matrix::a_place(p).line);
  }

  // Visits each of this lane's scores, with its row's part, its key in the tile and its own number.
  template <class Visit>
  static DEV void for_each(Scores& scores, Visit visit) {
    UNROLL for (int t = 0; t < KEYS / COLUMNS; t++) {
      UNROLL for (int i = 0; i < ACCS; i++) {
        visit(scores[t][i], Matrix::acc_part(i), t * COLUMNS + Matrix::acc_column(i), t * ACCS + i);
      }
    }
  }

  // Turns scores into weights relative to the rows' new peaks. `rescale` must follow before they are used.
  DEV void softmax(Scores& scores) { raise_peaks(scores), weigh(scores, 1); }

  // Whether this lane's dot products, times the scale, are at most 8 above the peaks so far. Those can then stay, which
  // spares a third of the instructions. Under a huge peak the product's last bit would be worth too much.
  DEV bool can_keep_peaks(Scores& products, f32 scale) const {
    // Floats above zero compare as integers do, and on Hopper three of those take one instruction.
    i32 most[PARTS][2] = {};
    for_each(products, [&](f32 product, int p, int, int number) {
      i32& own = most[p][number / ACCS % 2];
      own = max(own, bit_cast<i32>(product));
    });
    bool keeps = scale > 0;
    UNROLL for (int p = 0; p < PARTS; p++) {
      keeps &= (fma(bit_cast<f32>(max(most[p][0], most[p][1])), scale, -8.f) <= peaks[p]) & (peaks[p] < 0x1p16f);
    }
    return keeps;
  }

  DEV void raise_peaks(Scores& scores) {
    f32 own[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) own[p] = peaks[p];
    for_each(scores, [&](f32 score, int p, int, int) { own[p] = larger(own[p], score); });
    UNROLL for (int p = 0; p < PARTS; p++) {
      const f32 peak = across_row(own, p, [](f32 a, f32 b) { return larger(a, b); });
      shrink[p] = exp2(peaks[p] - peak);
      peaks[p] = peak;
      totals[p] *= shrink[p];
    }
  }

  // The same, times a scale, under the peaks as they are.
  DEV void weigh(Scores& scores, f32 scale) {
    for_each(scores, [&](f32& score, int p, int, int) { totals[p] += score = exp2(fma(score, scale, -peaks[p])); });
  }

  // Brings the accumulators to the new peaks.
  DEV void rescale() {
    UNROLL for (AccTile& tile : acc) { UNROLL for (int i = 0; i < ACCS; i++) tile[i] *= shrink[Matrix::acc_part(i)]; }
  }

  // Writes the channels from `first` on, and with the first of all the peaks and totals. It may leave out those
  // past the first `rows` rows.
  template <int CHANNELS>
  DEV void write_slab(Slab<CHANNELS>& slab, int first, int rows = 16) const {
    UNROLL for (int p = 0; p < PARTS && first == 0; p++) {
      const Place place = Matrix::a_place(p);
      const f32 total = across_row(totals, p, [](f32 a, f32 b) { return a + b; });
      if (place.quarter == 0) slab.lines[place.line].peak = peaks[p], slab.lines[place.line].total = total;
    }
    UNROLL for (int column = 0; column < CHANNELS; column += COLUMNS) {
      UNROLL for (int i = 0; i < ACCS; i++) {
        if (rows != 16 && acc_row(i) >= rows) continue;
        slab.lines[acc_row(i)].acc[column + Matrix::acc_column(i)] = acc[(first + column) / COLUMNS][i];
      }
    }
  }

  // Writes rows that no other wave has. A lane keeps to one of them, so that it finds its place in the output once.
  template <int CHANNELS>
  DEV void finish(const Work& work, int first_row, int first_channel, Slab<CHANNELS>& slab) const {
    constexpr int LANES = WAVE / 16;
    const int line = lane_index() / LANES, row = first_row + line, own_column = lane_index() % LANES * CHUNK;
    const bool whole = work.args.splits == 1 && work.has(row);
    const Row out = work.row_of(work.args.out, row);
    f32 factor = 0;
    UNROLL for (int first = 0; first < D; first += CHANNELS) {
      write_slab(slab, first);
      sync_wave();
      if (whole && first == 0) {
        factor = work.close(row, slab.lines[line].peak, slab.lines[line].total, first_channel + own_column == 0);
      }
      ROLLED for (int column = own_column; column < CHANNELS; column += LANES * CHUNK) {
        const Partial partial = slab.partial(line, column);
        if (whole) {
          out.store(first_channel + first + column, work.args.d, partial.scaled(factor));
        } else {
          work.finish(row, first_channel + first + column, partial, false);
        }
      }
      sync_wave();
    }
  }
};
