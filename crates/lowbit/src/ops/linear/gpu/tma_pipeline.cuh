// What Hopper's two main loops share: rings that producer warps fill, and sums that cross a cluster.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "arithmetic.cuh"
#include "epilogue.cuh"

// The steps along K of one of a cluster's blocks.
template <int CLUSTER>
struct Share {
  u32 rank, first, steps;

  DEV Share(const LinearArgs& args) : rank(block_index() % CLUSTER), first(rank * args.steps / CLUSTER) {
    steps = (rank + 1) * args.steps / CLUSTER - first;
  }
};

// Copies a run of tiles into a ring, for each step of a share. Weights that are read only ONCE should be the first to
// leave the L2 cache.
template <class F, bool ONCE, int SLOTS, int TILES, int CLUSTER>
DEV void stream_tiles(const LinearArgs& args, Pipeline<SLOTS>& ring, typename Pipeline<SLOTS>::Cursor& at,
                      u8 (&slots)[SLOTS][TILES][F::BYTES], Share<CLUSTER> share, u32 first_tile, u32 tiles) {
  const u32 bytes = tiles * F::BYTES;
  for (u32 step = share.first; step < share.first + share.steps; step++, at.advance()) {
    const u8* source = tile_address<F>(args, step, first_tile);
    ptx::cp_async_bulk(slots[at.slot], source, bytes, ring.claim(at, bytes), ptx::createpolicy<ONCE>());
  }
}

// Gathers the sums of UNITS matrix instructions from TURNS waves in each block. Block u % CLUSTER totals unit u.
template <int CLUSTER, int TURNS, int UNITS>
struct Exchange {
  using Parts = Partials<CLUSTER * TURNS, (UNITS + CLUSTER - 1) / CLUSTER>;
  u64 arrived;

  DEV void init() { ptx::mbarrier_init(&arrived, CLUSTER == 1 ? TURNS * UNITS * WAVE : 1); }
  // For one thread, after the block's barrier that follows `init`.
  DEV void expect(u32 rank) {
    const u32 pieces = CLUSTER * TURNS * ceil_div<u32>(UNITS - rank, CLUSTER) * WAVE;
    if (CLUSTER > 1) ptx::mbarrier_arrive_expect_tx(&arrived, pieces * sizeof(Accumulator));
  }
  DEV void send(Parts& parts, u32 rank, int turn, int unit, const Accumulator& sums) {
    if constexpr (CLUSTER == 1) {
      parts.put(turn, unit, sums);
      ptx::mbarrier_arrive(&arrived);
    } else {
      const u32 owner = unit % CLUSTER;
      const auto* place = &parts.at(rank * TURNS + turn, unit / CLUSTER);
      ptx::st_async(ptx::mapa(place, owner), {sums[0], sums[1], sums[2], sums[3]}, ptx::mapa(&arrived, owner));
    }
  }
  // Totals and stores this block's part of a tile, whose units begin at `first`. The tile's waves take turns.
  template <int GROUPS, class Output>
  DEV void finish(const LinearArgs& args, Parts& parts, u32 rank, int turn, u32 first, const Output& writer) {
    ptx::mbarrier_wait_parity(&arrived, 0);
    const u32 own = (rank + CLUSTER - first % CLUSTER) % CLUSTER + turn * CLUSTER;
    UNROLL for (int i = 0; i < GROUPS; i += CLUSTER * TURNS) {
      if (own + i < GROUPS) writer.store(args, parts.total((first + own + i) / CLUSTER), 8 * (own + i));
    }
  }
};
