// The tile schedulers, which say what each block computes. A work tile is a block of the output: `tokens` rows of x
// from `token` on, by `tiles` of the weight's tiles from `tile` on. They are at most TOKENS and TILES.
//
// A scheduler is the type of its work tiles. `at` gives one of `count`, and `dealt` one of an even split among blocks.

#pragma once

#include "routes.cuh"

struct Run {
  u32 first, length;
};

// Where one of the weight's tiles lies, at a step along K.
template <class F>
DEV const u8* tile_address(const LinearArgs& args, u32 step, u32 tile) {
  return (const u8*)args.weight + ((u64)step * args.all_row_tiles + tile) * F::BYTES;
}

// One of `parts` even shares of a matrix's tiles.
DEV Run even_share(const LinearArgs& args, u32 part, u32 parts) {
  const u32 each = args.row_tiles / parts, extra = args.row_tiles % parts;
  return {part * each + min(part, extra), each + (part < extra)};
}

// Chiplets take blocks in turn. Of the first `count` blocks, this gives each chiplet a run of the work tiles, since
// neighbours share weights and tokens.
DEV u32 swizzled(u32 block, u32 count) {
  if constexpr (CHIPLETS == 1) return block;
  const u32 chiplet = block % CHIPLETS;
  return chiplet * (count / CHIPLETS) + min(chiplet, count % CHIPLETS) + block / CHIPLETS;
}
DEV u32 swizzled_block_index() { return swizzled(block_index(), block_count()); }

// Every token meets the one weight.
template <int TOKENS, int TILES>
struct DenseTiles {
  static constexpr bool ROUTED = false, STREAMED = false;
  u32 token, tokens, tile, tiles;

  static DEV u32 count(const LinearArgs& args) {
    return ceil_div<u32>(args.m, TOKENS) * ceil_div<u32>(args.row_tiles, TILES);
  }
  // It goes through all rows for a band of tokens at a time, which keeps that band's activations in the L2 cache.
  static DEV DenseTiles at(const LinearArgs& args, u32 index) {
    // The divisions below would delay a short kernel's first loads.
    if (args.m <= TOKENS) return {0, args.m, index * TILES, min<u32>(TILES, args.row_tiles - index * TILES)};
    constexpr u32 BAND_TOKENS = 2048, BAND = BAND_TOKENS / TOKENS;
    const u32 band_count = BAND * ceil_div<u32>(args.row_tiles, TILES), first = index / band_count * BAND;
    const u32 height = min(BAND, ceil_div<u32>(args.m, TOKENS) - first), i = index % band_count;
    const u32 token = (first + i % height) * TOKENS, tile = i / height * TILES;
    return {token, min<u32>(TOKENS, args.m - token), tile, min<u32>(TILES, args.row_tiles - tile)};
  }
  // Each of the `count` has all the tokens.
  static DEV DenseTiles dealt(const LinearArgs& args, u32 index, u32 count) {
    const Run tiles = even_share(args, index, count);
    return {0, args.m, tiles.first, tiles.length};
  }
};

// The same for one of several matmuls that share a launch, each with a run of its indices.
template <int TOKENS, int TILES>
struct PartTiles : DenseTiles<TOKENS, TILES> {
  using Alone = DenseTiles<TOKENS, TILES>;

  static DEV PartTiles at(const LinearArgs& args, u32 index) { return {Alone::at(args, index - args.first_work_tile)}; }
  static DEV PartTiles dealt(const LinearArgs& args, u32 index, u32) {
    return {Alone::dealt(args, index - args.first_work_tile, args.work_tiles)};
  }
};

// Each token meets its experts. With TOKENS = 1 a work tile has one route, or no tokens if its expert does not exist.
// Otherwise it has a segment, and x is the copy that `Group` sorted.
//
// The previous kernel decides the work, so asking for any awaits it, after the arithmetic that can be done before.
template <int TOKENS, int TILES>
struct ExpertTiles {
  static constexpr bool ROUTED = true, STREAMED = false;
  u32 token, tokens, tile, tiles;
  u32 own_tile;  // `tile`, counted within its expert
  u32 route;     // with TOKENS = 1

  static DEV u32 count(const LinearArgs& args) {
    return (TOKENS == 1 ? args.m : segments(args).count) * ceil_div<u32>(args.row_tiles, TILES);
  }
  static DEV ExpertTiles at(const LinearArgs& args, u32 index) {
    const u32 across = ceil_div<u32>(args.row_tiles, TILES), first = index % across * TILES;
    return of(args, index / across, {first, min<u32>(TILES, args.row_tiles - first)});
  }
  static DEV ExpertTiles dealt(const LinearArgs& args, u32 index, u32 count) {
    const u32 across = count / args.m;
    return of(args, index / across, even_share(args, index % across, across));
  }
  static DEV ExpertTiles of(const LinearArgs& args, u32 index, Run tiles) {
    Segment segment;
    if constexpr (TOKENS == 1) {
      const u32 *id = id_of(args, index), row = index / args.fan_out;
      await_previous_kernel();
      const u32 expert = *id;
      segment = {expert, row, is_known(args, expert)};
    } else {
      segment = segments(args).at(index);
    }
    return {segment.first, segment.tokens, segment.expert * args.row_tiles + tiles.first,
            tiles.length,  tiles.first,    index};
  }
  static DEV const Segments& segments(const LinearArgs& args) {
    await_previous_kernel();
    return *(const Segments*)args.segments;
  }
};
