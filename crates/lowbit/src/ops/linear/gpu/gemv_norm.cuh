// An RMSNorm that is folded into `GemvTma`, for one token. Every block normalises the whole row for itself, which for
// a few blocks is quicker than waiting for another launch. The first also writes the norm's results.
//
// It adds and multiplies in the order of `Produced` in produce.cuh, and so gives the same bits.

#pragma once

#include "../../../kernel/strided.cuh"
#include "mxfp4.cuh"

// Activations of the 16-bit type T, which the main loop makes from `LinearArgs::norm`.
template <class T>
struct Normed;
template <class T>
struct Encoded<Normed<T>> {
  using As = T;
};

template <class T, bool IS_USED>
struct NormedRow {};
template <class T>
struct NormedRow<T, true> {
  static constexpr u32 MAX_COLUMNS = 8192, WAVES = 8, STRIDE = WAVES * WAVE * CHUNK;
  // The chunks that a thread keeps in registers. It reads the others twice.
  static constexpr u32 HELD = 2;

  Vec<u32, CHUNK / 2> chunks[MAX_COLUMNS / CHUNK];
  f32 squares[WAVES];

  // For the block's first WAVES waves. The row is filled up with zeros to `padded_len`.
  DEV void fill(const LinearArgs& args, u32 padded_len) {
    const NormArgs& norm = args.norm;
    const u32 len = args.x_row_bytes / sizeof(T), first = thread_index() * CHUNK, rest = first + HELD * STRIDE;
    const auto load = [&](const void* row, u32 column) {
      const auto* halves = (const Vec<f32, 4>*)((const f32*)row + column);
      Vec<Vec<f32, 4>, 2> values = {};
      if (row && column < len) values = {halves[0], halves[1]};
      return bit_cast<Chunk>(values);
    };
    const auto input = [&](u32 column) {
      Chunk x = load(norm.x, column);
      const Chunk residual = load(norm.residual, column);
      UNROLL for (int e = 0; e < CHUNK; e++) x[e] = norm.residual ? x[e] + residual[e] : x[e];
      return x;
    };
    for (u32 column = first; column < len; column += STRIDE) prefetch((const f32*)norm.weight + column);
    if (first < len) prefetch((const f32*)norm.x + first);
    await_previous_kernel();

    Chunk held[HELD], weights[HELD];
    UNROLL for (u32 h = 0; h < HELD; h++) held[h] = input(first + h * STRIDE);
    UNROLL for (u32 h = 0; h < HELD; h++) weights[h] = load(norm.weight, first + h * STRIDE);
    f32 sum = 0;
    const auto add_squares = [&](const Chunk& x) { UNROLL for (int e = 0; e < CHUNK; e++) sum = fma(x[e], x[e], sum); };
    UNROLL for (u32 h = 0; h < HELD; h++) add_squares(held[h]);
    ROLLED for (u32 column = rest; column < len; column += STRIDE) add_squares(input(column));
    sum = wave_sum(sum);
    if (lane_index() == 0) squares[thread_index() / WAVE] = sum;
    ptx::bar_sync(2, WAVES * WAVE);
    const f32 factor = 1 / sqrt(wave_sum<WAVES>(squares[lane_index() % WAVES]) / len + norm.epsilon);

    const auto finish = [&](u32 column, const Chunk& x, const Chunk& weight) {
      Chunk normed;
      UNROLL for (int e = 0; e < CHUNK; e++) normed[e] = column < len ? x[e] * factor * (norm.addend + weight[e]) : 0;
      const auto packed = pack_chunk<T>(normed);
      chunks[column / CHUNK] = packed;
      if (block_index() != 0 || column >= len) return;
      ((Vec<u32, CHUNK / 2>*)args.x)[column / CHUNK] = packed;
      if (!norm.sum) return;
      auto* halves = (Vec<f32, 4>*)((f32*)norm.sum + column);
      halves[0] = {x[0], x[1], x[2], x[3]}, halves[1] = {x[4], x[5], x[6], x[7]};
    };
    UNROLL for (u32 h = 0; h < HELD; h++) finish(first + h * STRIDE, held[h], weights[h]);
    ROLLED for (u32 column = rest; column < padded_len; column += STRIDE) {
      finish(column, input(column), load(norm.weight, column));
    }
  }
};
