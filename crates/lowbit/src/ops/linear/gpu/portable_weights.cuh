// A wave's TILES of the weight in `GemmPortable`, on their way from global memory to the matrix instruction.
//
// If they are DOUBLE_BUFFERED, a step's tiles are loaded while the step before is multiplied. Otherwise each half of a
// step is loaded one chunk ahead, into the registers of the half before: the source loads whole tiles, and the compiler
// drops the loads that a half does not use.

#pragma once

#include "../../../weight/gpu/tile.cuh"
#include "arithmetic.cuh"
#include "scheduler.cuh"

template <class F, class Math, int TILES, int K_SPLIT, bool DOUBLE_BUFFERED>
struct PortableWeights {
  static constexpr int CHUNKS = F::DEPTH / CHUNK_DEPTH<F>;

  const LinearArgs& args;
  Run work_tiles;
  u32 first_tile, k_set;
  Entries codebook;
  Math tiles[TILES];
  Tile<F> next[TILES];

  // The wave takes the block's tiles from `first_tile` on. This starts the first round's loads.
  DEV PortableWeights(const LinearArgs& args, Run work_tiles, u32 first_tile, u32 k_set, Entries codebook)
      : args(args), work_tiles(work_tiles), first_tile(first_tile), k_set(k_set), codebook(codebook) {
    fetch(0);
  }

  DEV u32 step_of(u32 round) const { return round * K_SPLIT + k_set; }
  DEV Tile<F>& arriving(int t) { return DOUBLE_BUFFERED ? next[t] : tiles[t].held(); }

  // Past the weight's edges it repeats the last tile. No memory holds 2³² tiles.
  DEV void fetch(u32 round) {
    const u32 first = min(step_of(round), args.steps - 1) * args.all_row_tiles + work_tiles.first;
    UNROLL for (int t = 0; t < TILES; t++) {
      const u32 index = first + min(first_tile + t, work_tiles.length - 1);
      arriving(t).fetch((const u8*)args.weight + (u64)index * F::BYTES, codebook);
    }
  }

  // It must be called for each chunk of each round in turn.
  DEV void prepare(typename Math::Weights (&prepared)[TILES], u32 round, int chunk) {
    if (chunk == 0) {
      UNROLL for (int t = 0; t < TILES; t++) tiles[t].set(arriving(t), args.gain);
      // Where activations pass through registers, a branch around these loads would make those wait for them.
      if (DOUBLE_BUFFERED && (!HAS_ASYNC_COPIES || step_of(round + 1) < args.steps)) fetch(round + 1);
    }
    UNROLL for (int t = 0; t < TILES; t++) tiles[t].prepare(prepared[t], chunk);
    if (!DOUBLE_BUFFERED && chunk % 2 == 1 && chunk < CHUNKS - 1) fetch(round);
    if (!DOUBLE_BUFFERED && chunk == CHUNKS - 1) fetch(round + 1);
  }
};
