// An operand's elements, converted to and from the type that an op computes in, as in host.rs.

#pragma once

#include "../strided.cuh"

struct fp8 {
  u8 bits;
};
// The type of an operand that is not there.
struct Absent;

template <class T>
constexpr bool IS_REAL = SAME<T, f32> || SAME<T, f64>;
template <class T>
constexpr bool IS_NARROW = SAME<T, f16> || SAME<T, bf16> || SAME<T, fp8>;

// One place lower, a code is the f16 of its value over 256.
DEV f32 to_f32(fp8 x) {
  return (x.bits & 0x7F) == 0x7F ? NOT_A_NUMBER : to_f32(f16{(u16)((x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7)}) * 256;
}

// A float becomes an integer by way of the nearest i64 towards zero, and a narrow float by way of f32.
template <class To, class From>
DEV To convert(From x) {
  if constexpr (SAME<To, From>) {
    return x;
  } else if constexpr (IS_NARROW<From>) {
    return convert<To>(to_f32(x));
  } else if constexpr (SAME<To, fp8>) {
    return {fp8_code((f32)x)};
  } else if constexpr (IS_NARROW<To>) {
    return from_f32<To>((f32)x);
  } else if constexpr (IS_REAL<From> && !IS_REAL<To>) {
    return (To)(x >= 0x1p63f ? ~0ull >> 1 : x > -0x1p63f ? (u64)(i64)x : x == x ? 1ull << 63 : 0);
  } else {
    return (To)x;
  }
}

// A scalar that the host passed as the bits of an i64 or an f64.
template <class C>
DEV C scalar(u64 bits) {
  return (C)bit_cast<Either<IS_REAL<C>, f64, i64>>(bits);
}

// `fetch` is apart from `widen` so that a thread can have several loads in flight. A vector has `len` elements, up to
// WIDTH, and what lies past them is neither read nor written.
template <class T, int WIDTH = 1>
struct Elements {
  using Items = Vec<T, WIDTH>;
  // Compilers split an access to a vector of narrow items, but not to one of words.
  using Word = Either<sizeof(Items) >= 4, u32, Either<sizeof(Items) == 2, u16, u8>>;
  using Held = Vec<Word, sizeof(Items) / sizeof(Word)>;

  static DEV Held fetch(const Operand& of, u64 at, int len) {
    const T* first = (const T*)of.data + at;
    if (len == WIDTH && (WIDTH == 1 || of.aligned)) return *(const Held*)first;
    Items items = {};
    if (WIDTH > 1 && len > 0 && of.step == 0) {
      const T only = *first;
      UNROLL for (int e = 0; e < WIDTH; e++) items[e] = only;
    } else if (WIDTH > 1) {
      UNROLL for (int e = 0; e < WIDTH; e++) {
        if (e < len) items[e] = first[e * of.step];
      }
    }
    return bit_cast<Held>(items);
  }

  template <class C>
  static DEV Vec<C, WIDTH> widen(const Operand&, const Held& held) {
    const Items items = bit_cast<Items>(held);
    Vec<C, WIDTH> values;
    UNROLL for (int e = 0; e < WIDTH; e++) values[e] = convert<C>(items[e]);
    return values;
  }

  template <class C>
  static DEV void store(const Operand& to, u64 at, int len, const Vec<C, WIDTH>& values) {
    T* first = (T*)to.data + at;
    Items items;
    UNROLL for (int e = 0; e < WIDTH; e++) items[e] = convert<T>(values[e]);
    if (len == WIDTH && (WIDTH == 1 || to.aligned)) {
      *(Held*)first = bit_cast<Held>(items);
    } else if (WIDTH > 1) {
      UNROLL for (int e = 0; e < WIDTH; e++) {
        if (e < len) first[e * to.step] = items[e];
      }
    }
  }
};

// It reads as ones.
template <int WIDTH>
struct Elements<Absent, WIDTH> {
  struct Held {};
  static DEV Held fetch(const Operand&, u64, int) { return {}; }
  template <class C>
  static DEV Vec<C, WIDTH> widen(const Operand&, Held) {
    Vec<C, WIDTH> ones;
    UNROLL for (int e = 0; e < WIDTH; e++) ones[e] = 1;
    return ones;
  }
  template <class C>
  static DEV void store(const Operand&, u64, int, const Vec<C, WIDTH>&) {}
};

#define LOWBIT_FOR_TYPE(element, ACTION) \
  switch (element) {                     \
    case Row::F32: ACTION(f32);          \
    case Row::F16: ACTION(f16);          \
    case Row::BF16: ACTION(bf16);        \
    case Row::FP8: ACTION(fp8);          \
    case Row::F64: ACTION(f64);          \
    case Row::U8: ACTION(u8);            \
    case Row::U32: ACTION(u32);          \
    case Row::I16: ACTION(i16);          \
    case Row::I32: ACTION(i32);          \
    default: ACTION(i64);                \
  }

// One element of an operand whose type is known only at run time.
template <class C>
DEV C get(const Operand& of, u64 at) {
#define LOWBIT_GET(T) return convert<C>(((const T*)of.data)[at])
  LOWBIT_FOR_TYPE(of.element, LOWBIT_GET)
}
template <class C>
DEV void set(const Operand& to, u64 at, C value) {
#define LOWBIT_SET(T) return (void)(((T*)to.data)[at] = convert<T>(value))
  LOWBIT_FOR_TYPE(to.element, LOWBIT_SET)
}

// It may be absent too.
template <>
struct Elements<Any, 1> {
  struct Held {
    u64 at;
    int len;
  };
  static DEV Held fetch(const Operand&, u64 at, int len) { return {at, len}; }
  template <class C>
  static DEV Vec<C, 1> widen(const Operand& of, Held held) {
    return {of.data && held.len ? get<C>(of, held.at) : 1};
  }
  template <class C>
  static DEV void store(const Operand& to, u64 at, int len, const Vec<C, 1>& values) {
    if (to.data && len) set(to, at, values[0]);
  }
};

// For a thread with one load in flight.
template <class C, class T, int WIDTH>
DEV Vec<C, WIDTH> load(const Operand& of, u64 at, int len) {
  return Elements<T, WIDTH>::template widen<C>(of, Elements<T, WIDTH>::fetch(of, at, len));
}
