// The core of `GemmWgmma` for activations of the 16-bit type T. A warp decodes a chunk of its tile while its
// previous wgmma instructions run.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "arithmetic.cuh"
#include "wgmma_feed.cuh"

template <class F, class T>
struct Core {
  static constexpr int CHUNKS = F::DEPTH / 64;  // of activations, under a tile

  // Adds so many `steps` along K to a warp's accumulators for a work tile.
  template <int WIDTH, class Tokens, class Tiles, class Work>
  static DEV void multiply(Accumulator (&acc)[WIDTH], const LinearArgs& args, Tokens x, Tiles tiles, u32 steps,
                           const Work&) {
    // A chunk is multiplied while the next is decoded, unless that one's operands would be in the same registers.
    constexpr bool OVERLAP = CHUNKS > 1;
    // The cursor moves over as many stages at once as the pipeline's depth allows.
    constexpr int STRIDE = min(Tokens::STAGES & -Tokens::STAGES, CHUNKS);
    u32 busy_stage = 0;
    UNROLL for (int i = 0; i < 4 * WIDTH; i++) ptx::pin(acc[i / 4][i % 4]);
    for (u32 step = 0; step < steps; step++) {
      Tile<F> loaded;
      tiles.next(loaded);
      Arithmetic<F, T> math;
      math.set(loaded, args.gain);
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const typename Tokens::Cursor at = {x.at.stage + chunk % STRIDE, x.at.phase};
        typename Arithmetic<F, T>::Weights weights;
        math.prepare(weights, chunk);
        Vec<u32, 4> a[4];
        UNROLL for (int s = 0; s < 4; s++) a[s] = Matrix::registers(weights.spans[s / 2][s % 2]);
        UNROLL for (int i = 0; i < 16; i++) ptx::pin(a[i / 4][i % 4]);
        x.pipeline.await(at);
        ptx::wgmma_fence();
        const u64 tokens = x.operand(at.stage);
        UNROLL for (int s = 0; s < 4; s++) ptx::wgmma<T>(acc, a[s], tokens + 2 * s);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<OVERLAP>();
        if (step || chunk || !OVERLAP) x.release(OVERLAP ? busy_stage : at.stage);
        busy_stage = at.stage;
        if (chunk % STRIDE == STRIDE - 1) x.at.advance(STRIDE);
      }
    }
    ptx::wgmma_wait_group<0>();
    UNROLL for (int i = 0; i < 4 * WIDTH; i++) ptx::pin(acc[i / 4][i % 4]);
    if (OVERLAP && steps) x.release(busy_stage);
  }
};
