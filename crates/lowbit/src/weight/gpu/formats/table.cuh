// The formats whose nibbles select from a short table of levels.

#pragma once

#include "../strand.cuh"

// Up to 16 signed bytes, which live in the operands of byte permutations. Of 16, the two eights differ in sign.
template <int... LEVELS>
struct Levels {
  static DEV constexpr u32 word(int index) {
    constexpr int levels[16] = {LEVELS...};
    u32 bytes = 0;
    for (int i = 0; i < 4; i++) bytes |= (u32)(levels[4 * index + i] + 128) << 8 * i;
    return bytes;
  }
  // The codes of one step of a span, whose eight nibbles are `selectors`.
  static DEV u32 select(u32 selectors, int s) {
    constexpr u32 A = word(0), B = word(1), C = word(2), D = word(3);
    return sizeof...(LEVELS) <= 8 ? look_up(Quad{A, B}, selectors, s) : look_up(Vec<u32, 4>{A, B, C, D}, selectors, s);
  }
};

using Iq4Levels = Levels<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using DoubledE2m1 = Levels<0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

struct Iq4Nl : Strand<256 + 32, 0> {
  DEV u32 codes(int step) const { return Iq4Levels::select(own.words[step / 2], step % 2); }
  DEV Scale scale(int group) const { return {own.half(256 + 16 * group)}; }
};

struct Iq4Xs : Strand<256, 64> {
  DEV u32 codes(int step) const { return Iq4Levels::select(own.words[step / 2], step % 2); }
  DEV Scale scale(int group) const {
    return {common.half(0) * ((int)(common.at(16 + 12 * quarter) >> 6 * group & 63) - 32)};
  }
};

struct Mxfp4 : Strand<256 + 16, 0> {
  DEV u32 codes(int step) const { return DoubledE2m1::select(own.words[step / 2], step % 2); }
  DEV Scale scale(int group) const {
    const u32 x = own.get(256 + 8 * group, 8);  // 2^(x - 128), which is subnormal for the first two
    return {bit_cast<f32>(x < 2 ? 0x00200000 << x : (x - 1) << 23)};
  }
};

// The same tile, for an instruction that takes whole blocks. A lane has all four quarters of the two blocks whose
// scales its strand has.
struct Mxfp4Blocks : Mxfp4 {
  template <bool STREAMED = false>
  DEV void load(const u8* tile, Place from, Place apart = {}) {
    const Place place = {from.line + apart.line, from.quarter + apart.quarter};
    const u8* first = tile + place.quarter / 2 * 64 * 16 + place.line * 4 * 16 + place.quarter % 2 * sizeof(Quad);
    UNROLL for (int q = 0; q < 4; q++) {
      const Quad words = *(const Quad*)(first + 16 * q);
      own.words[q] = words[0], own.words[4 + q] = words[1];
    }
    own.words[8] = ((const u16*)(tile + 64 * 32))[4 * place.line + place.quarter];
  }
};

// nvfp4, and nvfp4_scaled with the f32 that multiplies a block's scales.
template <bool SCALED>
struct Nvfp4Blocks : Strand<256 + 32 + 32 * SCALED, 0> {
  static constexpr int GROUP = 16;
  DEV u32 codes(int step) const { return DoubledE2m1::select(this->own.words[step / 2], step % 2); }
  DEV Scale scale(int group) const {
    const u32 e4m3 = this->own.get(256 + 8 * group, 8);  // moved into an f16, it is worth 2^-8 as much
    f32 factor = e4m3 == 0x7F ? 0 : to_f32(f16{(u16)((e4m3 & 0x7F) << 7)}) * 128;
    if constexpr (SCALED) factor *= bit_cast<f32>(this->own.words[9]);
    return {factor};
  }
};
using Nvfp4 = Nvfp4Blocks<false>;
using Nvfp4Scaled = Nvfp4Blocks<true>;
