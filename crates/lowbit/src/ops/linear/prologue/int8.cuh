// Rounding activations to int8, with eight neighbouring values in each lane. `Prologue` gives the same bits.

#pragma once

#include "../../quantize/grid.cuh"
#include "encoded.cuh"

// `Grid::of(Activations::Int8)`, as far as its scales go.
struct Int8Grid {
  static constexpr f32 inverse_largest = 1.f / 127, least_scale = 0x1p-126f;
  static constexpr u32 carry = 0;
};

// Each run of eight lanes has the values of one chunk, which they write if it `is_wanted`. The whole wave takes part.
DEV void encode_int8(const f32 (&values)[8], Int8Chunk& chunk, bool is_wanted) {
  u32 peak = 0;  // compared as bits, a NaN is the largest
  UNROLL for (f32 value : values) peak = max(peak, bit_cast<u32>(abs(value)));
  const Scaling scaling = scaling_of(Int8Grid{}, wave_max<4>(peak));

  // The sum's low byte is the code. The limit only keeps a compiler from fusing the product into it.
  const auto code = [&](int i) { return bit_cast<u32>(larger(values[i] * scaling.inverse, -127) + 0x1.8p23f); };
  const auto pair = [&](int i) { return permute_bytes(code(i), code(i + 1), 0x40); };
  const u32 low = permute_bytes(pair(0), pair(2), 0x5410), high = permute_bytes(pair(4), pair(6), 0x5410);

  // Two lanes have a step. The first writes two quarters from both their low words, and the second from the high ones.
  const u32 lane = lane_index() % 8, other = shuffle_xor(lane % 2 ? low : high, 1);
  const u32 first = lane % 2 ? other : low, second = lane % 2 ? high : other;
  const i32 own_step = wave_sum<2>(dot4(low, 0x01010101, dot4(high, 0x01010101, 0)));
  const i32 span = own_step + shuffle_xor(own_step, 2);
  if (!is_wanted) return;
  ((Quad*)chunk.codes)[lane] = {permute_bytes(first, second, 0x5140), permute_bytes(first, second, 0x7362)};
  if (lane % 4 == 0) chunk.set_span(lane / 4, scaling.scale, scaling.scale * span, scaling.scale * own_step);
}
