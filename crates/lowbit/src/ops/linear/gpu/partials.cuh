// Split-K within a block or a cluster: the accumulators of PARTS ranges of K, for FRAGMENTS matrix instructions each.
// They are added in order, so every run gives the same bits.

#pragma once

#include "arithmetic.cuh"

template <int PARTS, int FRAGMENTS>
struct Partials {
  using Part = Vec<f32, Matrix::ACCS>;
  Part parts[PARTS][FRAGMENTS][WAVE];

  DEV Part& at(int part, int fragment) { return parts[part][fragment][lane_index()]; }
  DEV void put(int part, int fragment, const Accumulator& acc) {
    Part values;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) values[i] = acc[i];
    at(part, fragment) = values;
  }
  DEV Part total(int fragment) {
    Part sum = at(0, fragment);
    UNROLL for (int part = 1; part < PARTS; part++) {
      const Part more = at(part, fragment);
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) sum[i] += more[i];
    }
    return sum;
  }
};
