// The two pipelines of `GemmWgmma`, as a thread sees them.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/strand.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "scheduler.cuh"

// Activations pass in chunks of 128 bytes a token. TMA fills what is outside x with zeros.
template <int TOKENS, int STAGES>
struct TokenFeed {
  using Cursor = typename Pipeline<STAGES>::Cursor;
  struct alignas(1024) Stage {
    u8 lines[TOKENS][128];  // swizzled
  };
  Pipeline<STAGES>& pipeline;
  Cursor& at;
  Stage* stages;

  // For one thread. Its wait is inside the loop, or the assembler would put it before the arithmetic that finds the
  // work tile.
  DEV void copy(const LinearArgs& args, u32 token, Run chunks) const {
    for (u32 chunk = chunks.first; chunk < chunks.first + chunks.length; chunk++, at.advance()) {
      u64* filled = pipeline.claim(at, sizeof(Stage));
      await_previous_kernel();
      ptx::cp_async_bulk_tensor_load(stages + at.stage, args.x_map, 64 * chunk, token, filled);
    }
  }
  // These are for a warpgroup.
  DEV u64 operand(u32 stage) const { return ptx::swizzled_tile(stages, stage * (TOKENS * 128 / 32)); }
  DEV void release(u32 stage) const {
    if (thread_index() % 128 == 0) pipeline.release(stage);
  }
};

// A warp takes the same `tile` of each stage of weights.
template <class F, int STAGES, int TILES>
struct TileFeed {
  Pipeline<STAGES>& pipeline;
  typename Pipeline<STAGES>::Cursor& at;
  const u8 (&stages)[STAGES][TILES][F::BYTES];
  Entries codebook;
  u32 tile;

  DEV void next(Tile<F>& loaded) const {
    pipeline.await(at);
    loaded.load(stages[at.stage][tile], codebook);
    pipeline.release_loaded(at.stage);
    at.advance();
  }
};
