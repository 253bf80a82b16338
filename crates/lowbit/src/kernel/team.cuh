// A team of SIZE threads takes a row: part of a wave for a short one, or a whole block.
//
// A thread keeps its first HELD chunks in registers, so a row of up to SIZE * HELD chunks is read once. It reads the
// rest of a longer row again in each pass. No other thread touches its chunks, so the output may be the input.

#pragma once

#include "strided.cuh"

template <int SIZE>
struct Team {
  static constexpr int THREADS = 256, HELD = 2, STRIDE = SIZE * CHUNK;
  using OfWaves = f32[THREADS / WAVE];

  u64 row, i, j;
  // A team past the last row has a length of zero: it touches nothing, but takes part in its wave's shuffles.
  u32 len;

  DEV Team(const TeamRows& rows) : row((u64)block_index() * (THREADS / SIZE) + thread_index() / SIZE) {
    i = row < rows.inner ? 0 : row / rows.inner, j = row - i * rows.inner;
    len = row < rows.count ? rows.len : 0;
  }

  // Where this thread's chunk with this number starts.
  static DEV u32 column(int chunk) { return thread_index() % SIZE * CHUNK + chunk * STRIDE; }

  // Each call needs shared memory of its own.
  template <class Combine>
  static DEV f32 reduce(f32 value, OfWaves& of_waves, Combine combine) {
    if constexpr (SIZE <= WAVE) {
      return wave_reduce<SIZE>(value, combine);
    } else {
      static_assert(SIZE == THREADS);
      value = wave_reduce(value, combine);
      if (lane_index() == 0) of_waves[thread_index() / WAVE] = value;
      sync_block();
      return wave_reduce<THREADS / WAVE>(of_waves[lane_index() % (THREADS / WAVE)], combine);
    }
  }
  static DEV f32 sum(f32 value, OfWaves& of_waves) {
    return reduce(value, of_waves, [](f32 a, f32 b) { return a + b; });
  }
};
