// How a wave of `GemmPortable` writes many tokens' outputs for its TILES of the weight.
//
// A lane's accumulators are single values of several tokens. They pass through shared memory, a matrix instruction's
// tokens at a time, and leave as runs of 16 bytes. What does not suit that takes the writers of store.cuh.

#pragma once

#include "scheduler.cuh"
#include "store.cuh"

template <class Epilogue, int TILES>
struct RunWriter {
  using Y = typename Epilogue::Output;
  using Piece = Vec<u32, 4>;
  static constexpr bool CAN_SERVE = Epilogue::GATING == Gating::NONE || Epilogue::GATING == Gating::INTERLEAVED;
  static constexpr int GATED = Epilogue::GATING == Gating::INTERLEAVED, TILE_OUTPUTS = 16 >> GATED;
  static constexpr int PIECES = TILES * TILE_OUTPUTS * sizeof(Y) / sizeof(Piece);
  struct Staging {
    // The extra piece puts neighbouring tokens in different banks.
    Piece lines[Matrix::COLUMNS][PIECES + 1];
  };

  Y* first_output;
  u32 tokens;
  f32 bias[TILES][Matrix::A_PARTS];

  static DEV bool suits(const LinearArgs& args, u32 tile) {
    const bool is_aligned = ((u64)args.y | args.y_strides[0] * sizeof(Y)) % sizeof(Piece) == 0;
    return is_aligned && args.y_strides[1] == 1 && tile + TILES <= args.n / 16;
  }
  DEV RunWriter(const LinearArgs& args, u32 tile, Run own_tokens) : tokens(own_tokens.length) {
    first_output = (Y*)args.y + own_tokens.first * args.y_strides[0] + tile * TILE_OUTPUTS;
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        bias[t][p] = Epilogue::bias(args, 16 * (tile + t) + Matrix::a_place(p).line);
      }
    }
  }

  // Takes one tile's accumulators.
  DEV void stage(const LinearArgs& args, Staging& staging, int t, const Accumulator& acc) const {
    Accumulator values;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) values[i] =
        value_of<Epilogue>(args, acc[i], bias[t][Matrix::acc_part(i)]);
    if (GATED) apply_gates<Epilogue>(args, values);
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
      const u32 line = Matrix::a_place(Matrix::acc_part(i)).line;
      Y* outputs = (Y*)staging.lines[Matrix::acc_column(i)] + t * TILE_OUTPUTS;
      if (line < TILE_OUTPUTS) outputs[line] = from_f32<Y>(Epilogue::activate(values[i]));
    }
  }
  // Writes those of all the tiles, which are for the tokens from `first` on.
  DEV void flush(const LinearArgs& args, const Staging& staging, u32 first) const {
    sync_wave();
    UNROLL for (int done = 0; done < Matrix::COLUMNS * PIECES; done += WAVE) {
      const u32 column = (done + lane_index()) / PIECES, piece = lane_index() % PIECES;
      Piece* outputs = (Piece*)(first_output + (first + column) * args.y_strides[0]);
      if (column < Matrix::COLUMNS && first + column < tokens) outputs[piece] = staging.lines[column][piece];
    }
    sync_wave();
  }
};
