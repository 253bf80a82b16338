// Rounding to a `Grid`, as grid.rs does and explains.

#pragma once

// MXFP4's under the rounded rule, for kernels that have no other.
struct Mxfp4Grid {
  static constexpr f32 largest = 6, least_normal = 1, least_scale = 0, inverse_largest = 1.f / 6;
  static constexpr u32 fraction_bits = 1, carry = 1 << 21;
};

struct Scaling {
  f32 scale, inverse;
  u32 byte = 0;
};

// `peak` is the bits of the span's largest magnitude.
template <class G>
DEV Scaling scaling_of(const G& grid, u32 peak) {
  if (peak >= 0x7F800000) return {NOT_A_NUMBER, 0, 255};
  if (grid.least_scale > 0) {
    const f32 scale = max(bit_cast<f32>(peak) * grid.inverse_largest, grid.least_scale);
    return {scale, 1 / scale};
  }
  const u32 byte = max((peak + grid.carry) >> 23, 2u) - 2;
  return {bit_cast<f32>(max(byte << 23, 1u << 22)), bit_cast<f32>((254 - byte) << 23), byte};
}

struct Level {
  f32 value;
  u32 magnitude, negative;
};

template <class G>
DEV Level nearest(const G& grid, f32 unscaled, Scaling scaling) {
  const f32 value = scaling.inverse == 0 ? 0 : unscaled * scaling.inverse, magnitude = min(abs(value), grid.largest);
  const u32 least = bit_cast<u32>(+grid.least_normal), binade = max(bit_cast<u32>(magnitude) & 0x7F800000, least);
  const u32 shift = 23 - grid.fraction_bits, rounder = binade + (shift << 23), sign = bit_cast<u32>(value) & 0x80000000;
  const f32 sum = magnitude + bit_cast<f32>(rounder);
  return {bit_cast<f32>(bit_cast<u32>(sum - bit_cast<f32>(rounder)) | sign),
          bit_cast<u32>(sum) - rounder + ((binade - least) >> shift), sign >> 31};
}

// What `nearest` stands for, but for the sign of a zero, under a scale that leaves no value a step above `largest`.
template <class G>
DEV f32 rounded(const G& grid, f32 unscaled, Scaling scaling) {
  const f32 value = unscaled * scaling.inverse, rounder = bit_cast<f32>(0x4B400000 - (grid.fraction_bits << 23));
  const f32 binade = larger(bit_cast<f32>(bit_cast<u32>(value) & 0x7F800000), grid.least_normal);
  return fma(binade, -rounder, fma(binade, rounder, value)) * scaling.scale;
}
