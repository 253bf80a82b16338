// What `GemvTma` and `GemmWgmma` share: a pipeline of weights that TMA fills, and split-K across a cluster.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "arithmetic.cuh"
#include "partials.cuh"
#include "scheduler.cuh"

// The steps along K of one of a cluster's blocks.
template <int CLUSTER>
struct KRange {
  u32 rank, first, steps;

  DEV KRange(const LinearArgs& args) : rank(block_index() % CLUSTER), first(rank * args.steps / CLUSTER) {
    steps = (rank + 1) * args.steps / CLUSTER - first;
  }
};

// Copies a run of tiles into a pipeline, for each step of a range. Weights that are read only ONCE should be the first
// to leave the L2 cache.
template <class F, bool ONCE, int STAGES, int TILES, int CLUSTER>
DEV void stream_tiles(const LinearArgs& args, Pipeline<STAGES>& pipeline, typename Pipeline<STAGES>::Cursor& at,
                      u8 (&stages)[STAGES][TILES][F::BYTES], KRange<CLUSTER> range, u32 first_tile, u32 tiles) {
  const u32 bytes = tiles * F::BYTES;
  for (u32 step = range.first; step < range.first + range.steps; step++, at.advance()) {
    const u8* source = tile_address<F>(args, step, first_tile);
    ptx::cp_async_bulk(stages[at.stage], source, bytes, pipeline.claim(at, bytes), ptx::createpolicy<ONCE>());
  }
}

// Adds up the accumulators of FRAGMENTS matrix instructions, from K_SETS waves in each block of a cluster. Block
// f % CLUSTER totals fragment f.
template <int CLUSTER, int K_SETS, int FRAGMENTS>
struct ClusterReduce {
  using Parts = Partials<CLUSTER * K_SETS, (FRAGMENTS + CLUSTER - 1) / CLUSTER>;
  u64 arrived;

  DEV void init() { ptx::mbarrier_init(&arrived, CLUSTER == 1 ? K_SETS * FRAGMENTS * WAVE : 1); }
  // For one thread, after the block's barrier that follows `init`.
  DEV void expect(u32 rank) {
    const u32 pieces = CLUSTER * K_SETS * ceil_div<u32>(FRAGMENTS - rank, CLUSTER) * WAVE;
    if (CLUSTER > 1) ptx::mbarrier_arrive_expect_tx(&arrived, pieces * sizeof(Accumulator));
  }
  DEV void send(Parts& parts, u32 rank, int k_set, int fragment, const Accumulator& acc) {
    if constexpr (CLUSTER == 1) {
      parts.put(k_set, fragment, acc);
      ptx::mbarrier_arrive(&arrived);
    } else {
      const u32 owner = fragment % CLUSTER;
      const auto* place = &parts.at(rank * K_SETS + k_set, fragment / CLUSTER);
      ptx::st_async(ptx::mapa(place, owner), {acc[0], acc[1], acc[2], acc[3]}, ptx::mapa(&arrived, owner));
    }
  }
  // Totals and stores this block's part of a tile, whose fragments begin at `first`. The tile's waves take turns.
  template <int GROUPS, class Output>
  DEV void finish(const LinearArgs& args, Parts& parts, u32 rank, int k_set, u32 first, const Output& writer) {
    ptx::mbarrier_wait_parity(&arrived, 0);
    const u32 own = (rank + CLUSTER - first % CLUSTER) % CLUSTER + k_set * CLUSTER;
    UNROLL for (int i = 0; i < GROUPS; i += CLUSTER * K_SETS) {
      if (own + i < GROUPS) writer.store(args, parts.total((first + own + i) / CLUSTER), 8 * (own + i));
    }
  }
};
