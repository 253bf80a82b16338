// Several matmuls in one launch. Each has its own format and arguments, and all have one tiling.

#pragma once

#include "scheduler.cuh"

// Of three main loops the first PARTS have a run of the work tiles each, and a work tile has TILE_BLOCKS blocks.
template <int PARTS, int TILE_BLOCKS, class First, class Second, class Third>
struct Merged : First {
  union Shared {
    typename First::Shared first;
    typename Second::Shared second;
    typename Third::Shared third;
  };

  static DEV void run(const MergedArgs& args, Shared& shared) {
    const u32 index = swizzled_block_index() / TILE_BLOCKS;
    if (index < args.parts[1].first_work_tile) {
      First::run(args.parts[0], shared.first);
    } else if (PARTS == 2 || index < args.parts[2].first_work_tile) {
      Second::run(args.parts[1], shared.second);
    } else if constexpr (PARTS == 3) {
      Third::run(args.parts[2], shared.third);
    }
  }
};

// A block takes its work tile of a gate, and then the same of an up projection. A thread has the same outputs in both.
template <class Gate, class Up>
struct Paired : Gate {
  union Shared {
    typename Gate::Shared gate;
    typename Up::Shared up;
  };

  static DEV void run(const MergedArgs& args, Shared& shared) {
    Gate::run(args.parts[0], shared.gate);
    sync_block();
    if constexpr (requires { Gate::retire(shared.gate); }) Gate::retire(shared.gate);
    Up::run(args.parts[1], shared.up);
  }
};
