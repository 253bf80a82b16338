// The two rings of Hopper's prefill loop, as a thread sees them.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/strand.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "scheduler.cuh"

// Activations pass in chunks of 128 bytes a token. The tensor copies fill what is outside x with zeros.
template <int TOKENS, int SLOTS>
struct TokenFeed {
  using Cursor = typename Pipeline<SLOTS>::Cursor;
  struct alignas(1024) Slot {
    u8 lines[TOKENS][128];  // swizzled
  };
  Pipeline<SLOTS>& ring;
  Cursor& at;
  Slot* slots;

  // For one thread. Its wait is inside the loop, or the assembler would put it before the arithmetic that finds the
  // job.
  DEV void copy(const LinearArgs& args, u32 token, Run chunks) const {
    for (u32 chunk = chunks.first; chunk < chunks.first + chunks.length; chunk++, at.advance()) {
      u64* filled = ring.claim(at, sizeof(Slot));
      await_previous_kernel();
      ptx::cp_async_bulk_tensor_load(slots + at.slot, args.x_map, 64 * chunk, token, filled);
    }
  }
  // These are for a warpgroup.
  DEV u64 operand(u32 slot) const { return ptx::swizzled_tile(slots, slot * (TOKENS * 128 / 32)); }
  DEV void release(u32 slot) const {
    if (thread_index() % 128 == 0) ring.release(slot);
  }
};

// A warp takes the same `tile` of each slot of weights.
template <class F, int SLOTS, int TILES>
struct TileFeed {
  Pipeline<SLOTS>& ring;
  typename Pipeline<SLOTS>::Cursor& at;
  const u8 (&slots)[SLOTS][TILES][F::BYTES];
  Entries codebook;
  u32 tile;

  DEV void next(Tile<F>& loaded) const {
    ring.await(at);
    loaded.load(slots[at.slot][tile], codebook);
    ring.release_loaded(at.slot);
    at.advance();
  }
};
