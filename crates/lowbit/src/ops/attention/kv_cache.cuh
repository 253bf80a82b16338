// Rows of keys and values, which may also be in the types that only caches have. tensor/codec.rs defines those.

#pragma once

#include "../../kernel/strided.cuh"

struct fp8;
struct q8_0;
struct q4_0;

// The two codes of fp8 in one half of a word, as f16s of their values over 256: so they are, one place lower.
DEV u32 fp8_pair_over_256(u32 word, int half) {
  const u32 codes = permute_bytes(word, 0, half ? 0x3424 : 0x1404), magnitudes = codes & 0x7F007F00;
  // Only a NaN's seven bits carry when one is added.
  const u32 nans = (magnitudes + 0x01000100) & 0x80008000;
  return (codes & 0x80008000) | (magnitudes | nans) >> 1;
}

struct CacheRow : Row {
  static constexpr int BLOCK = 32;

  DEV CacheRow(const Strided& of, u64 i, u64 j, u64 k) : Row(of, i, j, k) {}

  DEV bool encoded() const { return type >= FP8; }

  // This row, with the promise that it is of the type T.
  template <class T>
  DEV CacheRow of() const {
    CacheRow row = *this;
    row.type = SAME<T, fp8> ? FP8 : SAME<T, q8_0> ? Q8_0 : SAME<T, q4_0> ? Q4_0 : Row::of<T>().type;
    return row;
  }

  // A block is its scale and then its codes, and is aligned to two bytes.
  DEV u16* block(u32 index) const { return (u16*)start + index * step * (type == Q8_0 ? 17 : 9); }

  // A chunk that is inside the row. If it is encoded, that is two words with a code in each byte, and the scale.
  DEV Fetched fetch(u32 column) const {
    if (!encoded()) return Row::fetch(column, column + CHUNK);
    Fetched words = {};
    if (type == FP8 && aligned) {
      const auto codes = *(const Vec<u32, 2>*)(start + column);
      words[0] = codes[0], words[1] = codes[1];
    } else if (type == FP8) {
      UNROLL for (int e = 0; e < CHUNK; e++) words[e / 4] |= (u32)start[(column + e) * step] << e % 4 * 8;
    } else {
      const u16 *scale = block(column / BLOCK), *codes = scale + 1 + column % (type == Q8_0 ? 32 : 16) / 2;
      UNROLL for (int w = 0; w < 2; w++) {
        const u32 bytes = codes[2 * w] | (u32)codes[2 * w + 1] << 16;
        words[w] = type == Q8_0 ? bytes ^ 0x80808080 : bytes >> column % BLOCK / 16 * 4 & 0x0F0F0F0F;
      }
      words[2] = *scale;
    }
    return words;
  }

  DEV Chunk widen(const Fetched& words) const {
    if (!encoded()) return Row::widen(words);
    Chunk values;
    if (type == FP8) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        values[e] = unpack2<f16>(fp8_pair_over_256(words[e / 4], e % 4 / 2))[e % 2] * 256;
      }
    } else {
      // A byte in the lowest bits of 2^23 adds its own value.
      const f32 zero = 0x1p23f + (type == Q8_0 ? 128 : 8), scale = to_f32(f16{(u16)words[2]});
      UNROLL for (int e = 0; e < CHUNK; e++) {
        values[e] = (bit_cast<f32>(permute_bytes(words[e / 4], 0x4B000000, 0x7440 | e % 4)) - zero) * scale;
      }
    }
    return values;
  }

  // The lanes of a wave encode a whole row from shared memory.
  DEV void encode(const f32* values, u32 len) const {
    if (type == FP8) {
      for (u32 i = lane_index(); i < len; i += WAVE) start[i * step] = fp8_code(values[i]);
    } else {
      for (u32 i = lane_index(); i < len / BLOCK; i += WAVE) encode_block(values + i * BLOCK, block(i));
    }
  }

  DEV void encode_block(const f32* values, u16* to) const {
    f32 peak = 0;
    UNROLL for (int e = 0; e < BLOCK; e++) {
      if (abs(values[e]) > abs(peak) || values[e] != values[e]) peak = values[e];
    }
    const f16 scale = from_f32<f16>(type == Q8_0 ? abs(peak) / 127 : peak / -8);
    const bool finite = abs(to_f32(scale)) < INFINITE, usable = finite && to_f32(scale) != 0;
    const f32 inverse = 1 / to_f32(scale), most = type == Q8_0 ? 127 : 7;
    const auto code = [&](int e) {
      return usable ? (i32)min(max(round_even(values[e] * inverse), -most - 1), most) : 0;
    };
    const auto byte = [&](int e) -> u8 { return type == Q8_0 ? code(e) : (code(e) + 8) | (code(e + 16) + 8) << 4; };
    to[0] = finite ? scale.bits : 0x7E00;
    const int bytes = type == Q8_0 ? BLOCK : BLOCK / 2;
    _Pragma("unroll 4") for (int e = 0; e < bytes; e += 2) to[1 + e / 2] = byte(e) | byte(e + 1) << 8;
  }
};
