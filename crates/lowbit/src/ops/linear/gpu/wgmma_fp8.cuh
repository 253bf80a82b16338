// The core of `GemmWgmma` for weights of int4 or fp8 and activations of e4m3 with a scale for each token, which
// multiplies at twice the rate of 16 bits.
//
// A chunk is a block of 128 columns. Its dot products with each slab of 64 tokens are scaled into the accumulators
// while the next slab's run.
// Other instructions run at half their rate beside a wgmma. So a second scale for each chunk, or rounding another
// format to 8 bits, would cost nearly as much as it gained.

#pragma once

#include "../../../weight/gpu/formats/fp8.cuh"
#include "../../../weight/gpu/formats/integer.cuh"
#include "../../../weight/gpu/tile.cuh"
#include "../prologue/encoded.cuh"
#include "arithmetic.cuh"
#include "wgmma_feed.cuh"
#include "wgmma_floats.cuh"

template <class F>
struct Core<F, TokenFp8> {
  static constexpr int CHUNKS = F::DEPTH / 128;

  struct Block {
    Vec<u32, 4> spans[4];
    f32 factors[2];

    // A chunk's two blocks have one scale, unless one of them is all zeros.
    DEV void set(const Tile<ScaledFp8>& tile, int) {
      UNROLL for (int p = 0; p < 2; p++) {
        const f32 first = tile.strands[p].block_scale(0);
        factors[p] = first != 0 ? first : tile.strands[p].block_scale(1);
      }
      UNROLL for (int span = 0; span < 4; span++) {
        Matrix::A a;
        tile.codes(span, a);
        UNROLL for (int i = 0; i < 4; i++) a[i / 2][i % 2] = permute_bytes(a[i / 2][i % 2], 0, 0x3120);
        spans[span] = Matrix::registers(a);
      }
      UNROLL for (int i = 0; i < 16; i++) ptx::pin(spans[i / 4][i % 4]);
      UNROLL for (int p = 0; p < 2; p++) ptx::pin(factors[p]);
    }

    // A code less its zero point is at most 16, up to which a byte of e4m3 is worth itself / 512.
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

  template <int WIDTH, class Tokens, class Tiles, class Work>
  static DEV void multiply(Accumulator (&acc)[WIDTH], const LinearArgs& args, Tokens x, Tiles tiles, u32 steps,
                           const Work& work) {
    constexpr int SLABS = WIDTH / 8, LAST = SLABS - 1;
    // The widest loop for int4 has no registers to hold these.
    constexpr bool SCALES_FIRST = CHUNKS * SLABS < 8;
    TokenScales<8 * WIDTH> token_scales;
    if (SCALES_FIRST) token_scales.fetch(args, work.token);
    Tile<F> tile;
    tiles.load(tile, steps > 0);
    ROLLED for (u32 step = 0; step < steps; step++) {
      Accumulator dots[2][8];
      UNROLL for (int index = 0; index < CHUNKS; index++, x.at.advance()) {
        Block block;
        block.set(tile, index);
        x.pipeline.await(x.at);
        block.start(dots[0], x.operand(x.at.stage));
        if (index == CHUNKS - 1) tiles.release();
        UNROLL for (int slab = 1; slab < SLABS; slab++) {
          block.start(dots[slab % 2], x.operand(x.at.stage) + slab * 64 * 128 / 16);
          ptx::wgmma_wait_group<1>();
          block.add(acc + 8 * (slab - 1), dots[(slab - 1) % 2]);
        }
        // Beside the last slab, the other's registers are free for the next tile.
        if (index == CHUNKS - 1) tiles.load(tile, step + 1 < steps);
        ptx::wgmma_wait_group<0>();
        x.release(x.at.stage);
        block.add(acc + 8 * LAST, dots[LAST % 2]);
      }
    }
    if (!SCALES_FIRST) token_scales.fetch(args, work.token);
    token_scales.apply(acc, x.scales);
  }
};
