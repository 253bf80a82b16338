// Elementary functions of f32 and f64, since device code has no library. Each reduces its argument and sums a Taylor
// series, whose length follows the type.

#pragma once

#include "elements.cuh"

template <class T>
constexpr bool WIDE = SAME<T, f64>;
template <class T>
using BitsOf = Either<WIDE<T>, u64, u32>;
template <class T>
constexpr int FRACTION_BITS = WIDE<T> ? 52 : 23;
template <class T>
constexpr int EXPONENT_BIAS = WIDE<T> ? 1023 : 127;

[[maybe_unused]] constexpr f64 LN_2 = 0.6931471805599453, HALF_PI = 1.5707963267948966, ROOT_2 = 1.4142135623730951,
                               TWO_OVER_ROOT_PI = 1.1283791670955126;

DEV f64 abs(f64 x) { return bit_cast<f64>(bit_cast<u64>(x) << 1 >> 1); }
DEV i64 abs(i64 x) { return x < 0 ? -(u64)x : x; }

// x, negated if `other` has its sign bit set.
template <class T>
DEV T times_sign(T x, T other) {
  return bit_cast<T>(bit_cast<BitsOf<T>>(x) ^ (bit_cast<BitsOf<T>>(other) & ~(~BitsOf<T>(0) >> 1)));
}

DEV f64 round_even(f64 x) { return abs(x) < 0x1p52 ? times_sign(abs(x) + 0x1p52 - 0x1p52, x) : x; }

template <class T>
DEV T floor(T x) {
  const T near = round_even(x);
  return near > x ? near - 1 : near;
}

template <class T>
DEV T power_of_two(int exponent) {
  return bit_cast<T>((BitsOf<T>)(exponent + EXPONENT_BIAS<T>) << FRACTION_BITS<T>);
}

// Series in x whose first coefficient is one.
enum class Series { Expm1, Atanh, Sin, Cos, Erf, ErfOverDensity };
DEV constexpr f64 coefficient(Series series, int index) {
  f64 product = 1;
  for (f64 n = 1; n <= index; n++) {
    switch (series) {
      case Series::Expm1: product /= n + 1; break;
      case Series::Atanh: product = 1 / (2 * n + 1); break;
      case Series::Sin: product /= -2 * n * (2 * n + 1); break;
      case Series::Cos: product /= -2 * n * (2 * n - 1); break;
      case Series::Erf: product *= (1 - 2 * n) / (n * (2 * n + 1)); break;
      case Series::ErfOverDensity: product *= 2 / (2 * n + 1); break;
    }
  }
  return product;
}
template <Series SERIES, int TERMS, int FIRST = 0, class T>
DEV T taylor(T x) {
  constexpr T COEFFICIENT = coefficient(SERIES, FIRST);
  if constexpr (FIRST + 1 == TERMS) {
    return COEFFICIENT;
  } else {
    return fma(taylor<SERIES, TERMS, FIRST + 1>(x), x, COEFFICIENT);
  }
}

// e^x is 2^exponent (1 + excess).
template <class T>
struct Exponential {
  int exponent;
  T excess;

  DEV Exponential(T x) {
    constexpr T LIMIT = WIDE<T> ? 800 : 120, LN_2_REST = (LN_2 - (T)LN_2) + 2.3190468138462996e-17;
    x = min(max(x, -LIMIT), LIMIT);
    const T whole = round_even(x * T(1 / LN_2)), rest = fma(whole, -LN_2_REST, fma(whole, T(-LN_2), x));
    exponent = x == x ? (int)whole : 0;
    excess = rest * taylor<Series::Expm1, WIDE<T> ? 13 : 7>(rest);
  }
};

template <class T>
DEV T exp(T x) {
  const Exponential<T> e(x);
  return (1 + e.excess) * power_of_two<T>(e.exponent >> 1) * power_of_two<T>(e.exponent - (e.exponent >> 1));
}

// e^x - 1, for x up to 64.
template <class T>
DEV T expm1(T x) {
  const Exponential<T> e(max<T>(x, -64));
  const T scale = power_of_two<T>(e.exponent);
  return fma(e.excess, scale, scale - 1);
}

DEV f64 tanh(f64 x) {
  const f64 grown = expm1(min<f64>(2 * abs(x), 64));
  return times_sign(grown / (grown + 2), x);
}

// With x = 2^exponent m and m near one, ln m is 2 atanh((m - 1) / (m + 1)).
template <class T>
DEV T log(T x) {
  using Bits = BitsOf<T>;
  const bool tiny = x < 0x1p-100f;
  const Bits least = bit_cast<Bits>(T(1 / ROOT_2));
  const Bits bits = bit_cast<Bits>(tiny ? x * 0x1p60f : x) + (bit_cast<Bits>(T(1)) - least);
  const int exponent = (int)(bits >> FRACTION_BITS<T>)-EXPONENT_BIAS<T> - (tiny ? 60 : 0);
  const T m = bit_cast<T>((bits & ((Bits(1) << FRACTION_BITS<T>)-1)) + least), s = (m - 1) / (m + 1);
  const T result = fma(T(exponent), T(LN_2), 2 * s * taylor<Series::Atanh, WIDE<T> ? 11 : 5>(s * s));
  return x == 0 ? -INFINITE : x < 0 ? NOT_A_NUMBER : x < INFINITE ? result : x;
}

// An angle as a whole number of quarter turns, and the rest in radians.
template <class T>
struct Angle {
  u32 quarters;
  T rest;
};

// For finite x from 2^-40 on. Only 192 bits of 1 / 2π matter to the fraction of a turn: those before them make whole
// turns of x's integer significand.
DEV Angle<f64> far_angle(f64 x) {
  // 96 zeros, and then the bits of 1 / 2π.
  const char* const turn =
      "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x28\xBE\x60\xDB\x93\x91\x05\x4A\x7F\x09\xD5\xF4\x7D\x4D\x37"
      "\x70\x36\xD8\xA5\x66\x4F\x10\xE4\x10\x7F\x94\x58\xEA\xF7\xAE\xF1\x58\x6D\xC9\x1B\x8E\x90\x93\x74\xB8\x01\x92"
      "\x4B\xBA\x82\x74\x64\x87\x3F\x87\x7A\xC7\x2C\x4A\x69\xCF\xBA\x20\x8D\x7D\x4B\xAE\xD1\x21\x3A\x67\x1C\x09\xAD"
      "\x17\xDF\x90\x4E\x64\x75\x8E\x60\xD4\xCE\x7D\x27\x21\x17\xE2\xEF\x7E\x4A\x0E\xC7\xFE\x25\xFF\xF7\x81\x66\x03"
      "\xFB\xCB\xC4\x62\xD6\x82\x9B\x47\xDB\x4D\x9F\xB3\xC9\xF2\xC2\x6D\xD3\xD1\x8F\xD9\xA7\x97\xFA\x8B\x5D\x49\xEE"
      "\xB1\xFA\xF9\x7C\x5E\xCF\x41\xCE\x7D\xE2\x94\xA4\xBA\x9A\xFE\xD7\xEC\x47\xE3\x57\x42\x15\x80\xCC\x11";
  const u64 significand = bit_cast<u64>(x) << 12 >> 12 | 1ull << 52;
  const u32 start = (bit_cast<u64>(x) >> 52) - 1075 + 96;
  u64 high = 0, low = 0, carry = 0;
  ROLLED for (int byte = 23; byte >= 0; byte--) {
    const u8* pair = (const u8*)turn + start / 8 + byte;
    carry += significand * (u8)((pair[0] << 8 | pair[1]) >> (8 - start % 8));
    low = low >> 8 | high << 56, high = high >> 8 | carry << 56, carry >>= 8;
  }
  const f64 rest = (f64)(i64)(high << 2 | low >> 62) * 0x1p-64 + (f64)(low << 2 >> 11) * 0x1p-117;
  return {(u32)((high + (1ull << 61)) >> 62), rest * HALF_PI};
}

// The sine of x, which is not negative, plus some quarter turns.
template <class T>
DEV T shifted_sine(T x, u32 quarters) {
  constexpr f64 PAST_F64 = 6.123233995736766e-17;
  constexpr T FIRST = HALF_PI, SECOND = (HALF_PI - FIRST) + PAST_F64;
  constexpr T THIRD = WIDE<T> ? -1.4973849048591698e-33 : (HALF_PI - FIRST - SECOND) + PAST_F64;
  T rest = NOT_A_NUMBER;
  if (x < 0x1p16f) {
    const T whole = round_even(x * T(1 / HALF_PI));
    rest = fma(whole, -THIRD, fma(whole, -SECOND, fma(whole, -FIRST, x))), quarters += (u32)whole;
  } else if (x < INFINITE) {
    const Angle<f64> angle = far_angle(x);
    rest = angle.rest, quarters += angle.quarters;
  }
  const T square = rest * rest, sine = rest * taylor<Series::Sin, WIDE<T> ? 9 : 5>(square);
  const T value = quarters & 1 ? taylor<Series::Cos, WIDE<T> ? 10 : 6>(square) : sine;
  return quarters & 2 ? -value : value;
}

// The normal distribution's tail beyond |x|, by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
DEV f32 normal_tail(f32 x) {
  const f32 t = 1 / (1 + 0.2316419f * abs(x)), density = 0.39894228f * exp2(-0.5f * LOG2_E * x * x);
  const f32 series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  return density * t * series;
}

template <class T>
DEV T erf(T x) {
  if constexpr (WIDE<T>) {
    const T value = TWO_OVER_ROOT_PI * abs(x) * exp(-x * x) * taylor<Series::ErfOverDensity, 100>(x * x);
    return times_sign(abs(x) >= 6 ? 1 : min<T>(value, 1), x);
  } else {
    const T near = T(TWO_OVER_ROOT_PI) * x * taylor<Series::Erf, 8>(x * x);
    return abs(x) < 0.75f ? near : times_sign(1 - 2 * normal_tail(x * T(ROOT_2)), x);
  }
}

template <class T>
DEV T whole_power(T base, u64 exponent) {
  T product = 1;
  ROLLED for (; exponent; exponent /= 2, base *= base) product *= exponent % 2 ? base : 1;
  return product;
}

// As in C. An f32 takes this way too, since the logarithm's error grows with the result's exponent.
DEV f64 pow(f64 x, f64 y) {
  const bool whole = round_even(y) == y, odd = whole && round_even(y / 2) != y / 2;
  // Small whole powers come out exact where they can.
  if (whole && y >= 0 && y <= 64) return whole_power(x, (u32)y);
  if (x < 0 && x > -INFINITE && !whole) return NOT_A_NUMBER;
  const f64 magnitude = abs(x) == 1 ? 1 : exp(y * log(abs(x)));
  return odd ? times_sign(magnitude, x) : magnitude;
}
DEV f32 pow(f32 x, f32 y) { return pow((f64)x, (f64)y); }
DEV i64 pow(i64 x, i64 y) { return y >= 0 ? whole_power<u64>(x, y) : x == 1 || x == -1 ? (y % 2 ? x : 1) : 0; }
