// A lane's share of its wave's 16 rows, as they pass through tiles of KEYS keys.

#pragma once

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "job.cuh"

// Results leave through shared memory in slabs of channels, so as to be stored in whole chunks.
template <int CHANNELS>
struct Slab {
  struct Line {
    alignas(16) f32 sums[CHANNELS];
    f32 peak, total;
  } lines[16];

  DEV Partial partial(int row, int column) const {
    return {*(const Chunk*)&lines[row].sums[column], lines[row].peak, lines[row].total};
  }
};

template <int D, int KEYS>
struct WaveRows {
  static constexpr int COLUMNS = Matrix::COLUMNS, PARTS = Matrix::A_PARTS, SUMS = Matrix::SUMS;
  using Scores = SumTile[KEYS / COLUMNS];

  SumTile sums[D / COLUMNS] = {};
  // A total covers only this lane's columns of the scores.
  f32 peaks[PARTS], totals[PARTS] = {}, shrink[PARTS];
  Span spans[PARTS];

  DEV WaveRows(const Job& job, int first_row) {
    UNROLL for (int p = 0; p < PARTS; p++) peaks[p] = LOWEST, spans[p] = job.span(first_row + Matrix::a_place(p).line);
  }

  // Visits each of this lane's scores, with its row's part, its key in the tile and its own number.
  template <class Visit>
  static DEV void for_each(Scores& scores, Visit visit) {
    UNROLL for (int t = 0; t < KEYS / COLUMNS; t++) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        visit(scores[t][i], Matrix::sum_part(i), t * COLUMNS + Matrix::sum_column(i), t * SUMS + i);
      }
    }
  }

  // Turns scores into weights relative to the rows' new peaks. `rescale` must follow before they are used.
  DEV void soften(Scores& scores) { raise_peaks(scores), weigh(scores, 1); }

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

  // Brings the sums to the new peaks.
  DEV void rescale() {
    UNROLL for (SumTile& tile : sums) { UNROLL for (int i = 0; i < SUMS; i++) tile[i] *= shrink[Matrix::sum_part(i)]; }
  }

  // Writes the channels from `first` on, and with the first of all the peaks and totals.
  template <int CHANNELS>
  DEV void stage(Slab<CHANNELS>& slab, int first) const {
    UNROLL for (int p = 0; p < PARTS && first == 0; p++) {
      const Place place = Matrix::a_place(p);
      const f32 total = across_row(totals, p, [](f32 a, f32 b) { return a + b; });
      if (place.quarter == 0) slab.lines[place.line].peak = peaks[p], slab.lines[place.line].total = total;
    }
    UNROLL for (int column = 0; column < CHANNELS; column += COLUMNS) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        slab.lines[sum_row(i)].sums[column + Matrix::sum_column(i)] = sums[(first + column) / COLUMNS][i];
      }
    }
  }

  // Writes rows that no other wave has. A lane keeps to one of them, so that it finds its place in the output once.
  template <int CHANNELS>
  DEV void finish(const Job& job, int first_row, Slab<CHANNELS>& slab) const {
    constexpr int LANES = WAVE / 16;
    const int line = lane_index() / LANES, row = first_row + line, own_column = lane_index() % LANES * CHUNK;
    const bool whole = job.args.splits == 1 && job.has(row);
    const Row out = job.row_of(job.args.out, row);
    f32 factor = 0;
    UNROLL for (int first = 0; first < D; first += CHANNELS) {
      stage(slab, first);
      sync_wave();
      if (whole && first == 0) factor = job.close(row, slab.lines[line].peak, slab.lines[line].total, own_column == 0);
      ROLLED for (int column = own_column; column < CHANNELS; column += LANES * CHUNK) {
        const Partial partial = slab.partial(line, column);
        if (whole) {
          out.store(first + column, job.args.d, partial.scaled(factor));
        } else {
          job.finish(row, first + column, partial, false);
        }
      }
      sync_wave();
    }
  }
};
