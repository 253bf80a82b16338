// The core of `GemmWgmma` for int4 weights and activations of e4m3 with a scale for each token, which
// multiplies at twice the rate of 16 bits.
//
// A chunk is a block of 128 columns. Its dot products with each slab of 64 tokens are scaled into the accumulators
// while the next slab's run.
// Other instructions run at half their rate beside a wgmma. So a second scale for each chunk, or rounding another
// format to 8 bits, would cost nearly as much as it gained.

#pragma once

#include "../../../weight/gpu/formats/integer.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"
#include "arithmetic.cuh"
#include "wgmma_feed.cuh"
#include "wgmma_floats.cuh"

template <>
struct Core<Int4, TokenFp8> {
  static constexpr int CHUNKS = 2;

  // A code less its zero point is at most 16, up to which a byte of e4m3 is worth itself / 512.
  struct Block {
    Vec<u32, 4> spans[4];
    f32 factors[2];

    DEV void set(const Tile<Int4>& tile, int block) {
      UNROLL for (int span = 0; span < 4; span++) {
        Matrix::A a;
        tile.codes(4 * block + span, a);
        UNROLL for (int p = 0; p < 2; p++) {
          const auto [factor, zero] = tile.strands[p].header(block);
          const u32 zeros = min(zero, 16u) * 0x01010101;  // a larger one has a factor of zero
          factors[p] = factor * 512;
          UNROLL for (int s = 0; s < 2; s++) {
            const u32 codes = a[p][s] >> s * Int4::ODD_SHIFT & 0x0F0F0F0F;
            a[p][s] = and_or(zeros + 0x7F7F7F7F - codes, 0x80808080, ptx::vabsdiff4(codes, zeros));
          }
        }
        spans[span] = Matrix::registers(a);
      }
      UNROLL for (int i = 0; i < 16; i++) ptx::pin(spans[i / 4][i % 4]);
    }

    DEV void start(Accumulator (&dots)[8], u64 tokens) const {
      ptx::wgmma_fence();
      ptx::wgmma_e4m3<false>(dots, spans[0], tokens);
      UNROLL for (int span = 1; span < 4; span++) ptx::wgmma_e4m3<true>(dots, spans[span], tokens + 2 * span);
      ptx::wgmma_commit_group();
    }

    DEV void add(Accumulator* acc, Accumulator (&dots)[8]) const {
      UNROLL for (int i = 0; i < 32; i++) ptx::pin(dots[i / 4][i % 4]);
      UNROLL for (int i = 0; i < 32; i++) {
        f32& sum = acc[i / 4][i % 4];
        sum = fma(dots[i / 4][i % 4], factors[i / 2 % 2], sum);
        ptx::pin(sum);
      }
    }
  };

  template <int TOKENS, int STAGES, class Tiles>
  static DEV void multiply(Accumulator (&acc)[TOKENS / 8], const LinearArgs& args, TokenFeed<TOKENS, STAGES> x,
                           Tiles tiles, u32 steps, u32 token) {
    constexpr int SLABS = TOKENS / 64;
    ROLLED for (u32 step = 0; step < steps; step++) {
      Tile<Int4> tile;
      tiles.next(tile);
      Accumulator dots[2][8];
      UNROLL for (int index = 0; index < CHUNKS; index++, x.at.advance()) {
        Block block;
        block.set(tile, index);
        x.pipeline.await(x.at);
        block.start(dots[0], x.operand(x.at.stage));
        UNROLL for (int slab = 1; slab < SLABS; slab++) {
          block.start(dots[slab % 2], x.operand(x.at.stage) + slab * 64 * 128 / 16);
          ptx::wgmma_wait_group<1>();
          block.add(acc + 8 * (slab - 1), dots[(slab - 1) % 2]);
        }
        ptx::wgmma_wait_group<0>();
        x.release(x.at.stage);
        block.add(acc + 8 * (SLABS - 1), dots[(SLABS - 1) % 2]);
      }
    }
    await_previous_kernel();
    f32 scales[TOKENS / WAVE];
    UNROLL for (int i = 0; i < TOKENS / WAVE; i++) {
      const u8* row = (const u8*)args.x + min(token + i * WAVE + lane_index(), args.m - 1) * args.x_stride;
      scales[i] = *(const f32*)(row + args.x_row_bytes);
    }
    UNROLL for (int i = 0; i < TOKENS / 4; i++) {
      const f32 scale = shuffle(scales[i / 8], i / 2 % 4 * 8 + Matrix::acc_column(i));
      acc[i / 2][i % 2] *= scale, acc[i / 2][2 + i % 2] *= scale;
    }
  }
};
