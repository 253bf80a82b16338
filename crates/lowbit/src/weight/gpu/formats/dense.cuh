// The dense formats, whose strands hold their values in order.

#pragma once

#include "../strand.cuh"

template <class T>
struct Dense : Strand<16 * 8 * sizeof(T), 0> {
  using Value = T;
  static constexpr bool DENSE = true;
  static constexpr int DEPTH = 64;

  DEV Quad quad(int step) const { return {this->own.words[2 * step], this->own.words[2 * step + 1]}; }
  DEV f32 value(int step, int i) const {
    const u32 bits = this->own.get((4 * step + i) * 8 * sizeof(T), 8 * sizeof(T));
    if constexpr (SAME<T, f32>) {
      return bit_cast<f32>(bits);
    } else {
      return to_f32(T{(u16)bits});
    }
  }
};
