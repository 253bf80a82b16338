// A wave's TILES of the weight in `GemmPortable`, on their way from global memory to the matrix instruction.
//
// With two BUFFERS, rounds take them in turn, and one is loaded while the other is multiplied. With one, each
// half of a step is loaded one chunk ahead, into the registers of the half before: the source loads whole tiles, and
// the compiler drops the loads that a half does not use.

#pragma once

#include "../../../weight/gpu/tile.cuh"
#include "arithmetic.cuh"
#include "int8.cuh"
#include "scheduler.cuh"

template <class F, class Math, int TILES, int K_SPLIT, int BUFFERS>
struct PortableWeights {
  static constexpr int CHUNKS = TILE_CHUNKS_OF<F, Math>;
  static constexpr bool KEEPS_ORIGINS = SAME<Math, Arithmetic<F, i8>> && HAS_ASYNC_COPIES && BUFFERS == 1;

  const LinearArgs& args;
  Entries codebook;
  u32 indices[TILES];  // of the tiles that were last fetched; no memory holds 2³² of them
  Math buffers[BUFFERS][TILES];

  // The wave takes the block's tiles from `first_tile` on, and past the last repeats that. This starts the loads of
  // its first step.
  DEV PortableWeights(const LinearArgs& args, Run work_tiles, u32 first_tile, u32 step, Entries codebook)
      : args(args), codebook(codebook) {
    UNROLL for (int t = 0; t < TILES; t++) {
      indices[t] = step * args.all_row_tiles + work_tiles.first + min(first_tile + t, work_tiles.length - 1);
    }
    fetch(0, false);
  }

  DEV void fetch(int buffer, bool moves_on) {
    UNROLL for (int t = 0; t < TILES; t++) {
      indices[t] += moves_on ? K_SPLIT * args.all_row_tiles : 0;
      buffers[buffer][t].held().template fetch<BUFFERS == 2>((const u8*)args.weight + (u64)indices[t] * F::BYTES,
                                                             codebook);
    }
  }

  // For each chunk of each round in turn, every tile is prepared and then all are refilled.
  template <int COUNT>
  DEV void prepare(typename Math::Weights (&prepared)[COUNT], int first, int buffer, int chunk) {
    UNROLL for (int t = 0; t < COUNT; t++) {
      Math& tile = buffers[buffer][first + t];
      if (chunk == 0) tile.set(tile.held(), args.gain);
      tile.prepare(prepared[t], chunk);
      if constexpr (KEEPS_ORIGINS) tile.keep_origins(prepared[t]);
    }
  }
  DEV void refill(int buffer, int chunk, bool has_next_round) {
    if constexpr (BUFFERS == 2) {
      // A wait for this buffer is one for all loads so far, so the other's start only now. Where activations pass
      // through registers, a branch around them would make those wait too.
      if (chunk == 0 && (has_next_round || !HAS_ASYNC_COPIES)) fetch(1 - buffer, has_next_round);
    } else if (chunk % 2 == 1 || chunk == CHUNKS - 1) {
      fetch(0, chunk == CHUNKS - 1 && has_next_round);
    }
  }
};
