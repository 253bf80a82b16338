// Stream-K, for work tiles that would leave some SMs idle at the end, or all along.
//
// The first `args.whole_tiles` blocks take a work tile each. The rounds of all the other tiles are laid end to end, and
// each further block takes `args.share` of them. So a tile may have several parts, and a block a part of several tiles.
//
// No block waits for another. Each wave leaves its accumulators in `args.partials` and counts itself in
// `args.counters`. The last to arrive adds the parts in their order, so every run gives the same bits, and sets the
// counter back to zero.

#pragma once

#include "arithmetic.cuh"
#include "scheduler.cuh"

template <int TOKENS, int TILES>
struct StreamedTiles : DenseTiles<TOKENS, TILES> {
  static constexpr bool STREAMED = true;

  static DEV StreamedTiles at(const LinearArgs& args, u32 index) {
    return {DenseTiles<TOKENS, TILES>::at(args, index)};
  }
};

// A block's part of one work tile, which has `tile_rounds` in all.
struct StreamPart {
  u32 work_tile;
  Run rounds;
  u32 index, count;  // among the tile's parts
  u32 first_slot;    // in `args.partials`, where each of them has one
  bool is_last_of_block;
  bool is_late;  // the first of its tile, begun after its block's part of another

  // The block has done so many rounds of its share.
  static DEV StreamPart after(const LinearArgs& args, u32 tile_rounds, u32 all_tiles, u32 done) {
    if (block_index() < args.whole_tiles) {
      return {swizzled(block_index(), args.whole_tiles), {0, tile_rounds}, 0, 1, 0, true, false};
    }
    const u32 block = block_index() - args.whole_tiles, start = block * args.share + done;
    const u32 tile = start / tile_rounds, tile_start = tile * tile_rounds;
    const u32 length = min(args.share - done, tile_start + tile_rounds - start);
    const u32 first_block = tile_start / args.share, last_block = (tile_start + tile_rounds - 1) / args.share;
    const bool is_last = done + length == args.share || args.whole_tiles + tile + 1 == all_tiles;
    return {args.whole_tiles + tile,
            {start - tile_start, length},
            block - first_block,
            last_block - first_block + 1,
            first_block + tile,
            is_last,
            done > 0};
  }

  // Tells whether this wave is the last of its tile's, and if so leaves it the totals. A block has WAVES, each of
  // which has the same COUNT accumulators of a matrix instruction in every part.
  template <int WAVES, int COUNT>
  DEV bool join(const LinearArgs& args, u32 wave, Accumulator (&acc)[COUNT]) const {
    using Piece = Vec<f32, Matrix::ACCS>;
    if (count == 1) return true;
    u32* counter = (u32*)args.counters + (work_tile - args.whole_tiles) * WAVES + wave;
    const auto pieces = [&](u32 part) {
      return (Piece*)args.partials + (u64)((first_slot + part) * WAVES + wave) * (COUNT * WAVE) + lane_index();
    };
    const auto have_others_arrived = [&](u32 add) {
      sync_wave();
      const u32 arrived = uniform(lane_index() == 0 ? atomic_add_in_order(counter, add) : 0);
      sync_wave();
      return arrived == count - 1;
    };

    // Such a part is often the last to arrive, and then need write nothing.
    if (!is_late || !have_others_arrived(0)) {
      UNROLL for (int i = 0; i < COUNT; i++) {
        Piece piece;
        UNROLL for (int j = 0; j < Matrix::ACCS; j++) piece[j] = acc[i][j];
        pieces(index)[i * WAVE] = piece;
      }
      if (!have_others_arrived(1)) return false;
    }
    if (lane_index() == 0) *counter = 0;

    if (index > 0) {
      UNROLL for (int i = 0; i < COUNT * Matrix::ACCS; i++) acc[i / Matrix::ACCS][i % Matrix::ACCS] = -0.f;
    }
    // Where there are registers for them, several parts are on their way at once.
    constexpr int AT_ONCE = max(1, min(4, 64 / (COUNT * Matrix::ACCS)));
    ROLLED for (u32 first = index == 0; first < count; first += AT_ONCE) {
      UNROLL for (int n = 0; n < AT_ONCE; n++) {
        UNROLL for (int i = 0; i < COUNT; i++) {
          const Piece piece = pieces(min(first + n, count - 1))[i * WAVE];
          UNROLL for (int j = 0; j < Matrix::ACCS; j++) acc[i][j] += n == 0 || first + n < count ? piece[j] : -0.f;
        }
      }
    }
    return true;
  }
};
