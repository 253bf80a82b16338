// The arithmetic of a codebook format and a few tokens of the 16-bit type T.

#pragma once

#include "arithmetic.cuh"

// The format's runs are not dealt to the lanes of a row: each lane reads the activations of its own
// instead.
template <class F, class T>
struct InRuns : Arithmetic<F, T> {
  using Dealt = Arithmetic<F, T>;
  static constexpr bool READS_RUNS = true;

  DEV void prepare(typename Dealt::Weights& w, int chunk) const {
    UNROLL for (int j = 0; j < 2; j++) this->fragments.template get<true>(2 * chunk + j, w.spans[j]);
  }
  static DEV void load(typename Dealt::Tokens& x, Lines lines, int token) {
    const auto [line, quarter] = Matrix::b_place(0);
    UNROLL for (int j = 0; j < 2; j++) {
      const Vec<u32, 4> run = ((const Vec<u32, 4>*)lines[token + line])[4 * j + quarter];
      UNROLL for (int s = 0; s < 2; s++) x.spans[j][s][0] = {run[2 * s], run[2 * s + 1]};
    }
  }
};
