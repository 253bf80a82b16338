// The end of a `Prologue`: each lane rounds four neighbouring values, and writes them as a main loop takes them.

#pragma once

#include "../../quantize/grid.cuh"
#include "encoded.cuh"
#include "rotate.cuh"

// The values that share a scale when they are rounded, if they are. A block has 32, and so has MXFP4's.
enum class Scales { NONE, MXFP4, BLOCK, GROUP, TOKEN };

// To is a float type, or with i8, e4m3 or e2m1 chunks of codes with their scales, or TokenFp8.
template <class To, Scales SCALES>
struct Store {
  static DEV auto grid_of(const PrologueArgs& args) {
    if constexpr (SCALES == Scales::MXFP4) {
      return Mxfp4Grid();
    } else {
      return args.grid;
    }
  }

  // The whole wave takes part. `peak` is the bits of the largest magnitude among those that share their scale.
  template <class M = Matrix>
  static DEV void four(f32 (&values)[4], u32 peak, const PrologueArgs& args, u8* out, u32 token, u32 column) {
    u8* row = out + token * args.out_stride;
    const auto grid = grid_of(args);
    const Scaling scaling = scaling_of(grid, peak);
    if constexpr (SAME<To, TokenFp8>) {
      UNROLL for (f32& value : values) value *= scaling.inverse;
      const u32 word = in_order(M::pack_fp8({values[0], values[1], values[2], values[3]}));
      if (token < args.m && column < args.k) ((u32*)row)[column / 4] = word;
      if (token < args.m && column == 0) *(f32*)(row + args.k) = scaling.scale;
    } else if constexpr (SAME<To, i8> || SAME<To, e4m3>) {
      const bool is_inside = token < args.m && column / 64 < ceil_div(args.k, 64u);
      store_codes(values, scaling, grid, is_inside ? (Int8Chunk*)row + column / 64 : nullptr);
    } else if constexpr (SAME<To, e2m1>) {
      if (token < args.m && column / 256 < ceil_div(args.k, 256u)) {
        store_mxfp4(values, scaling, ((Mxfp4Chunk*)row)[column / 256], column % 256);
      }
    } else {
      if constexpr (SCALES != Scales::NONE) {
        UNROLL for (f32& value : values) value = rounded(grid, value, scaling);
      }
      if (token >= args.m || column >= args.k) return;
      if constexpr (SAME<To, f32>) {
        ((Four*)row)[column / 4] = {values[0], values[1], values[2], values[3]};
      } else {
        ((Quad*)row)[column / 4] = {pack2<To>(values[0], values[1]), pack2<To>(values[2], values[3])};
      }
    }
  }

  template <class M = Matrix>
  static DEV void store_mxfp4(const f32 (&values)[4], Scaling scaling, Mxfp4Chunk& chunk, u32 column) {
    f32 scaled[8] = {};
    UNROLL for (int i = 0; i < 4; i++) scaled[i] = values[i] * scaling.inverse;
    const u32 codes = M::pack_fp4(scaled), pair = column % 32 / 2;
    u8* first = (u8*)&chunk.blocks[column / 32] + pair % 4 * 4 + pair / 4;
    first[0] = codes, first[4] = codes >> 8;
    if (pair == 0) chunk.scales[column / 32] = scaling.byte;
  }

  // Makes a word of a lane's four codes into the one that an `Int8Chunk` has at its place.
  static DEV u32 in_order(u32 codes) {
    const int lane = lane_index(), source = lane / 4 * 4 + lane % 4 / 2;
    return permute_bytes(shuffle(codes, source), shuffle(codes, source + 2), lane % 2 ? 0x7362 : 0x5140);
  }

  static DEV void store_codes(const f32 (&values)[4], Scaling scaling, const Grid& grid, Int8Chunk* chunk) {
    u32 codes = 0;
    f32 sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const auto [value, magnitude, negative] = nearest(grid, values[i], scaling);
      // Zero has no sign, since FNUZ would read that as a NaN.
      const u32 code = SAME<To, i8> ? (negative ? -magnitude : magnitude) : magnitude | (magnitude ? negative << 7 : 0);
      codes |= (code & 0xFF) << 8 * i;
      sum += value;
    }
    const u32 lane = lane_index(), word = in_order(codes);
    const f32 own = wave_sum<4>(sum), other = shuffle_xor(own, 4), scale = scaling.scale;
    if (!chunk) return;
    chunk->codes[lane % 16] = word;
    const f32 unit = SAME<To, i8> ? 1 : E4M3_UNIT;
    if (lane % 8 == 0) chunk->set_span(lane / 8 % 2, scale * unit, scale * (own + other), scale * own);
  }
};
