// The two pipelines of `GemmWgmma`, as a thread sees them.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/strand.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "arithmetic.cuh"
#include "scheduler.cuh"

// Activations pass in chunks of 128 bytes a token. TMA fills what is outside x with zeros. Where the SHARERS blocks of
// a cluster have the same tokens, each copies its share of a stage to them all, once all have released that stage.
template <int TOKENS_, int STAGES_, int SHARERS>
struct TokenFeed {
  static constexpr int TOKENS = TOKENS_, STAGES = STAGES_;
  using Cursor = typename Pipeline<STAGES>::Cursor;
  struct alignas(1024) Stage {
    u8 lines[TOKENS][128];  // swizzled
  };
  Pipeline<STAGES>& pipeline;
  Cursor& at;
  Stage* stages;
  f32* scales = nullptr;  // a warpgroup's room for its `TokenScales`

  // For one thread. Its wait is inside the loop, or the assembler would put it before the arithmetic that finds the
  // work tile.
  DEV void copy(const LinearArgs& args, u32 token, Run chunks) const {
    for (u32 chunk = chunks.first; chunk < chunks.first + chunks.length; chunk++, at.advance()) {
      u64* filled = pipeline.claim(at, sizeof(Stage));
      await_previous_kernel();
      if constexpr (SHARERS == 1) {
        ptx::cp_async_bulk_tensor_load(stages + at.stage, args.x_map, 64 * chunk, token, filled);
      } else {
        const u32 first = block_index() % SHARERS * (TOKENS / SHARERS);
        ptx::cp_async_bulk_tensor_multicast(stages[at.stage].lines[first], args.x_map, 64 * chunk, token + first,
                                            filled, (1 << SHARERS) - 1);
      }
    }
  }
  // These are for a warpgroup.
  DEV u64 operand(u32 stage) const { return ptx::swizzled_tile(stages, stage * (TOKENS * 128 / 32)); }
  DEV void release(u32 stage) const {
    if constexpr (SHARERS == 1) {
      if (thread_index() % 128 == 0) pipeline.release(stage);
    } else {
      if (thread_index() % 128 < SHARERS)
        ptx::mbarrier_arrive_cluster(ptx::mapa(pipeline.emptied + stage, thread_index() % 128));
    }
  }
};

// The scales that follow the rows of 8-bit activations, for a work tile's tokens. Each lies in a cache line of its own,
// so a warpgroup fetches it only once.
template <int TOKENS>
struct TokenScales {
  static constexpr int EACH = ceil_div(TOKENS, 128);
  f32 own[EACH];

  DEV void fetch(const LinearArgs& args, u32 token) {
    await_previous_kernel();
    UNROLL for (int i = 0; i < EACH; i++) {
      const u8* row = (const u8*)args.x + min(token + 128 * i + thread_index() % 128, args.m - 1) * args.x_stride;
      own[i] = *(const f32*)(row + args.x_row_bytes);
    }
  }
  DEV void apply(Accumulator (&acc)[TOKENS / 8], f32* shared) const {
    const u32 barrier = thread_index() / 128 + 1;
    ptx::bar_sync(barrier, 128);  // the previous work tile's have been read
    UNROLL for (int i = 0; i < EACH; i++) shared[128 * i + thread_index() % 128] = own[i];
    ptx::bar_sync(barrier, 128);
    UNROLL for (int g = 0; g < TOKENS / 8; g++) {
      const auto pair = *(const Vec<f32, 2>*)(shared + 8 * g + Matrix::acc_column(0));
      UNROLL for (int i = 0; i < 4; i++) acc[g][i] *= pair[i % 2];
    }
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
    load(loaded, true);
    pipeline.release_loaded(at.stage);
    at.advance();
  }
  // If no tile `exists`, it loads junk, or the old tile's registers would stay in use.
  DEV void load(Tile<F>& loaded, bool exists) const {
    if (exists) pipeline.await(at);
    loaded.load(stages[at.stage][tile], codebook);
  }
  // For after a wgmma of the loaded codes. That has waited for the loads, so this needs no fence.
  DEV void release() const {
    pipeline.release(at.stage);
    at.advance();
  }
};
