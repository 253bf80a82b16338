// The formats whose codes are plain integers.

#pragma once

#include "../strand.cuh"

struct Q4_0 : Strand<256 + 32, 0> {
  static constexpr int BITS = 4, CENTRE = 8, ODD_SHIFT = 4;
  DEV u32 codes(int step) const { return own.words[step / 2]; }
  DEV Scale scale(int group) const { return {own.half(256 + 16 * group)}; }
};

struct Q4_1 : Strand<256 + 64, 0> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BITS = 4, CENTRE = 8, ODD_SHIFT = 4;
  DEV u32 codes(int step) const { return own.words[step / 2]; }
  DEV Scale scale(int group) const { return {own.half(256 + 32 * group), -own.half(272 + 32 * group)}; }
};

struct Q5_0 : Strand<256 + 64 + 32, 0> {
  static constexpr int BITS = 5, CENTRE = 16;
  DEV u32 codes(int step) const { return planes<4, 1>(step); }
  DEV Scale scale(int group) const { return {own.half(320 + 16 * group)}; }
};

struct Q5_1 : Strand<256 + 64 + 64, 0> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BITS = 5, CENTRE = 16;
  DEV u32 codes(int step) const { return planes<4, 1>(step); }
  DEV Scale scale(int group) const { return {own.half(320 + 32 * group), -own.half(336 + 32 * group)}; }
};

// q8_0, and q8_1 with the sum that follows its scale.
template <int HEADER>
struct Q8 : Strand<256 + HEADER, 0> {
  static constexpr int DEPTH = 128;
  DEV u32 codes(int step) const { return this->own.words[step] ^ 0x80808080; }
  DEV Scale scale(int) const { return {this->own.half(256)}; }
};

// int4 and int5. A row has the scales and zero points of its two blocks in common.
template <int BITS_>
struct ZeroPoint : Strand<64 * BITS_, 48> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BITS = BITS_, CENTRE = 1 << (BITS - 1), ODD_SHIFT = BITS == 4 ? 4 : 0, RUN = 128;
  DEV u32 codes(int step) const { return BITS == 4 ? this->own.words[step / 2] : this->template planes<4, 1>(step); }
  struct Header {
    f32 factor;
    u32 zero;
  };
  DEV Header header(int block) const {
    const u32 bits = this->common.at(24 * block);
    return {to_f32(f16{(u16)bits}), (u8)(bits >> 16)};
  }
  DEV Scale scale(int) const {
    const auto [factor, zero] = header(this->quarter / 2);
    return {factor, factor * (u8)zero};
  }
};
using Int4 = ZeroPoint<4>;
using Int5 = ZeroPoint<5>;

struct Int8 : Strand<256 + 32 + 8, 0> {
  static constexpr bool HAS_OFFSET = true, HAS_ZERO_POINT = true;
  static constexpr int DEPTH = 128;
  DEV u32 codes(int step) const { return own.words[step]; }
  DEV u32 zero_point() const { return own.get(288, 8); }
  DEV Scale scale(int) const {
    const f32 factor = bit_cast<f32>(own.words[8]);
    return {factor, factor * ((int)zero_point() - CENTRE)};
  }
};

// A bit is a code of 1 or 3.
struct Q1_0 : Strand<64, 32> {
  static constexpr int BITS = 2, CENTRE = 2;
  DEV u32 codes(int step) const { return plane<1>(0, step, 1) | 0x01010101; }
  DEV Scale scale(int) const { return {to_f32(f16{(u16)common.at(quarter / 2 * 16)})}; }
};

struct Q2_0 : Strand<128 + 16, 0> {
  static constexpr int BITS = 2, CENTRE = 1, ODD_SHIFT = 2;
  DEV u32 codes(int step) const { return plane<2>(0, step, step % 2 * ODD_SHIFT); }
  DEV Scale scale(int) const { return {own.half(128)}; }
};

struct Tq2_0 : Strand<128, 16> {
  static constexpr int BITS = 2, CENTRE = 1, ODD_SHIFT = 2;
  DEV u32 codes(int step) const { return plane<2>(0, step, step % 2 * ODD_SHIFT); }
  DEV Scale scale(int) const { return {common.half(0)}; }
};

// A byte holds five base-3 digits as a fraction of 256, so multiplying by 3 carries the next one out of it.
struct Tq1_0 : Strand<96, 48> {
  static constexpr int CENTRE = 1;

  // Digit n of the low byte of each half, in the high byte.
  static DEV u32 digits(u32 bytes, int n) {
    const u32 power = (n & 1 ? 3 : 1) * (n & 2 ? 9 : 1) * (n & 4 ? 81 : 1);
    return ((bytes & 0x00FF00FF) * power & 0x00FF00FF) * 3;
  }
  DEV u32 codes(int step) const {
    if (step == 15) {  // four bytes serve the whole row
      const u32 bytes = permute_bytes(common.words[0], 0, quarter % 2 ? 0x4342 : 0x4140) * (quarter / 2 ? 3 : 1);
      return permute_bytes(digits(bytes, 0), digits(bytes, 2), 0x7531);
    }
    const u32 bytes = own.words[step < 10 ? step % 2 : 2], n = step < 10 ? step / 2 : step - 10;
    return permute_bytes(digits(bytes, n), digits(bytes >> 8, n), 0x7531);
  }
  DEV Scale scale(int) const { return {common.half(32)}; }
};

struct Q2K : Strand<128 + 32, 32> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int GROUP = 16, BITS = 2, CENTRE = 2, ODD_SHIFT = 2;
  DEV u32 codes(int step) const { return plane<2>(0, step, step % 2 * ODD_SHIFT); }
  DEV Scale scale(int group) const { return scale_and_minimum<4>(128 + 8 * group); }
};

struct Q3K : Strand<128 + 64 + 24, 16> {
  static constexpr int GROUP = 16, BITS = 3, CENTRE = 4;
  DEV u32 codes(int step) const { return planes<2, 1>(step); }
  DEV Scale scale(int group) const { return {common.half(0) * ((int)own.get(192 + 6 * group, 6) - 32)}; }
};

struct Q4K : Strand<256 + 24, 32> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BITS = 4, CENTRE = 8, ODD_SHIFT = 4;
  DEV u32 codes(int step) const { return own.words[step / 2]; }
  DEV Scale scale(int group) const { return scale_and_minimum<6>(256 + 12 * group); }
};

struct Q5K : Strand<256 + 64 + 24, 32> {
  static constexpr bool HAS_OFFSET = true;
  static constexpr int BITS = 5, CENTRE = 16;
  DEV u32 codes(int step) const { return planes<4, 1>(step); }
  DEV Scale scale(int group) const { return scale_and_minimum<6>(320 + 12 * group); }
};

struct Q6K : Strand<256 + 128 + 32, 16> {
  static constexpr int GROUP = 16, BITS = 6, CENTRE = 32;
  DEV u32 codes(int step) const { return planes<4, 2>(step); }
  DEV Scale scale(int group) const { return {common.half(0) * (i8)own.get(384 + 8 * group, 8)}; }
};
