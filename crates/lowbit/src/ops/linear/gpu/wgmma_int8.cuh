// The core of `GemmWgmma` for a requantized weight. Both sides are int8 with one scale along all of K, so the loop is
// wgmma alone, at twice the rate of 16 bits.

#pragma once

#include "../prologue/encoded.cuh"
#include "requantized.cuh"
#include "wgmma_feed.cuh"
#include "wgmma_floats.cuh"

template <>
struct Core<Requantized, HadamardInt8> {
  static constexpr int CHUNKS = 1;

  template <int WIDTH, class Tokens, class Tiles, class Work>
  static DEV void multiply(Accumulator (&acc)[WIDTH], const LinearArgs& args, Tokens x, Tiles tiles, u32 steps,
                           const Work& work) {
    TokenScales<8 * WIDTH> token_scales;
    token_scales.fetch(args, work.token);
    const f32* scales = (const f32*)tile_address<Requantized>(args, args.steps, 0) + 16 * (work.tile + tiles.tile);
    const f32 row_scales[] = {scales[Matrix::a_place(0).line], scales[Matrix::a_place(1).line]};

    const u32 first_tile = wave_index() / 4 * 4;  // of the warpgroup
    u32 dots[WIDTH][4] = {};
    UNROLL for (int i = 0; i < 4 * WIDTH; i++) ptx::pin(dots[i / 4][i % 4]);
    // While one warpgroup waits for its instructions, the other's run.
    ROLLED for (u32 step = 0; step < steps; step++, tiles.at.advance(), x.at.advance()) {
      const u64 weights = ptx::swizzled_tile(tiles.stages[tiles.at.stage][first_tile], 0);
      const u64 tokens = x.operand(x.at.stage);
      tiles.pipeline.await(tiles.at), x.pipeline.await(x.at);
      ptx::wgmma_fence();
      UNROLL for (int span = 0; span < 4; span++) ptx::wgmma_s8(dots, weights + 2 * span, tokens + 2 * span);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<0>();
      tiles.pipeline.release(tiles.at.stage), x.release(x.at.stage);
    }
    UNROLL for (int i = 0; i < 4 * WIDTH; i++) ptx::pin(dots[i / 4][i % 4]);
    UNROLL for (int i = 0; i < 4 * WIDTH; i++) acc[i / 4][i % 4] = (i32)dots[i / 4][i % 4] * row_scales[i / 2 % 2];
    token_scales.apply(acc, x.scales);
  }
};
