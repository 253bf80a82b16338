// Rows of floats whose type and strides are known only at run time.
//
// These kernels wait for memory, so a branch that all threads take alike costs nothing, and one compiled kernel serves
// every mix of types. A kernel that cannot spare the registers names the types with `Row::of`. Fetching is apart from
// widening so that a thread can have several loads in flight.

#pragma once

// Stands for the peak of no scores. It is finite, so that a difference of peaks is never NaN.
[[maybe_unused]] constexpr f32 LOWEST = -3.40282347e38f;

constexpr int CHUNK = 8;
using Chunk = Vec<f32, CHUNK>;
// A chunk as it lies in memory. 16-bit values fill the first half.
using Fetched = Vec<u32, CHUNK>;

template <class T>
DEV Vec<u32, CHUNK / 2> pack_chunk(const Chunk& values) {
  Vec<u32, CHUNK / 2> words;
  UNROLL for (int i = 0; i < CHUNK / 2; i++) words[i] = pack2<T>(values[2 * i], values[2 * i + 1]);
  return words;
}

// As in tensor/codec.rs.
DEV u8 fp8_code(f32 value) {
  if (!(abs(value) < INFINITE)) return 0x7F;
  const f32 magnitude = min(abs(value), 448.f);
  const u32 bits = bit_cast<u32>(magnitude), normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (bit_cast<u32>(value) >> 24 & 0x80) | (magnitude < 0x1p-6f ? (u32)round_even(magnitude * 512) : normal);
}

// The type of a row that may have any.
struct Any;

struct Row {
  // The methods here serve the first three.
  enum Type { F32, F16, BF16, U32, U8, FP8, Q8_0, Q4_0, F64, I16, I32, I64 };

  u8* start;
  u64 step;
  Type type;
  bool aligned;
  // Whether every chunk is aligned, and lies inside the row or outside it.
  bool whole = false;

  // A template, because only kernels whose arguments have a `Strided` know that type. It must not take a `Row`.
  template <class Strided, class = decltype(Strided::strides)>
  DEV Row(const Strided& of, u64 i = 0, u64 j = 0, u64 k = 0)
      : start((u8*)of.data), step(of.step), type((Type)of.element), aligned(of.aligned) {
    start += i * of.strides[0] + j * of.strides[1] + k * of.strides[2];
  }

  // This row, with the promise that it is whole and of the type T.
  template <class T>
  DEV Row of() const {
    Row row = *this;
    if constexpr (!SAME<T, Any>) row.type = SAME<T, f32> ? F32 : SAME<T, f16> ? F16 : BF16, row.whole = true;
    return row;
  }

  // Whether element `e` of the chunk at `column` is inside a row of `len`.
  DEV bool holds(u32 column, int e, u32 len) const { return (whole ? column : column + e) < len; }
  DEV bool moves_at_once(u64 column, u64 len) const { return whole ? column < len : aligned && column + CHUNK <= len; }

  // Asks for a value to be brought near, which is allowed before the previous kernel has ended. It has the address
  // worked out by then, too.
  DEV void announce(u64 column, u64 len) const {
    if (column < len) prefetch(start + column * (whole ? 1 : step) * (type == F32 ? 4 : 2));
  }

  DEV f32 get(u64 column) const {
    const u32 bits = type == F32 ? ((const u32*)start)[column * step] : ((const u16*)start)[column * step];
    return type == F16 ? to_f32(f16{(u16)bits}) : bit_cast<f32>(type == F32 ? bits : bits << 16);
  }

  DEV void set(u64 column, f32 value) const {
    if (type == F32) {
      ((f32*)start)[column * step] = value;
    } else {
      ((u16*)start)[column * step] = type == F16 ? from_f32<f16>(value).bits : from_f32<bf16>(value).bits;
    }
  }

  // The chunk at `column`, a multiple of CHUNK, of a row of `len`. Past the row's end it is zeros.
  DEV Fetched fetch(u64 column, u64 len) const {
    Fetched words = {};
    if (moves_at_once(column, len)) {
      const auto* lines = (const Vec<u32, 4>*)(start + column * (type == F32 ? 4 : 2));
      const Vec<u32, 4> low = lines[0], high = type == F32 ? lines[1] : Vec<u32, 4>{};
      UNROLL for (int i = 0; i < 4; i++) words[i] = low[i], words[4 + i] = high[i];
    } else if (!whole && column < len) {
      const int count = min<u64>(len - column, CHUNK);
      UNROLL for (int i = 0; i < CHUNK; i++) {
        if (i < count && type == F32) words[i] = ((const u32*)start)[(column + i) * step];
        if (i < count && type != F32) words[i / 2] |= (u32)((const u16*)start)[(column + i) * step] << i % 2 * 16;
      }
    }
    return words;
  }

  DEV Chunk widen(const Fetched& words) const {
    Chunk values;
    if (type == F32) {
      UNROLL for (int i = 0; i < CHUNK; i++) values[i] = bit_cast<f32>(words[i]);
    } else if (type == F16) {
      UNROLL for (int i = 0; i < CHUNK; i++) values[i] = unpack2<f16>(words[i / 2])[i % 2];
    } else {
      UNROLL for (int i = 0; i < CHUNK; i++) values[i] = unpack2<bf16>(words[i / 2])[i % 2];
    }
    return values;
  }

  DEV Chunk load(u64 column, u64 len) const { return widen(fetch(column, len)); }

  // Writes what of a chunk is inside the row, and gives it as rounded.
  DEV Fetched store(u64 column, u64 len, const Chunk& values) const {
    Fetched words = bit_cast<Fetched>(values);
    if (type != F32) {
      const auto pairs = type == F16 ? pack_chunk<f16>(values) : pack_chunk<bf16>(values);
      UNROLL for (int i = 0; i < 4; i++) words[i] = pairs[i];
    }
    if (moves_at_once(column, len)) {
      auto* lines = (Vec<u32, 4>*)(start + column * (type == F32 ? 4 : 2));
      lines[0] = {words[0], words[1], words[2], words[3]};
      if (type == F32) lines[1] = {words[4], words[5], words[6], words[7]};
    } else if (!whole && column < len) {
      const int count = min<u64>(len - column, CHUNK);
      UNROLL for (int i = 0; i < CHUNK; i++) {
        if (i < count && type == F32) ((u32*)start)[(column + i) * step] = words[i];
        if (i < count && type != F32) ((u16*)start)[(column + i) * step] = words[i / 2] >> i % 2 * 16;
      }
    }
    return words;
  }
};
