// Passes that put activations in the form that the main loops copy: aligned rows, filled up with zeros.

#include "encoded.cuh"

template <class T>
DEV f32 activation(const PrepareArgs& args, u64 token, u32 column) {
  return column < args.k ? to_f32(((const T*)args.x)[token * args.strides[0] + column * args.strides[1]]) : 0;
}

// Copies T to X. A thread writes four values.
template <class T, class X>
struct Prepare {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const PrepareArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), token = index / args.quads;
    if (token >= args.m) return;
    Vec<X, 4> values;
    UNROLL for (int i = 0; i < 4; i++) values[i] = from_f32<X>(activation<T>(args, token, index % args.quads * 4 + i));
    ((Vec<X, 4>*)args.out)[index] = values;
  }
};

// Encodes T to int8. A thread writes one word, so eight lanes share a span.
template <class T>
struct Prepare<T, i8> {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const PrepareArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), token = index / args.quads;
    const u32 word = index % args.quads, first = word / 4 * 16 + word % 4 * 2;
    f32 values[4];
    u32 peak = 0;  // compared as bits, a NaN is the largest
    UNROLL for (int i = 0; i < 4; i++) {
      values[i] = activation<T>(args, min<u64>(token, args.m - 1), first + i / 2 + i % 2 * 8);
      peak = max(peak, bit_cast<u32>(abs(values[i])));
    }
    const f32 largest = bit_cast<f32>(wave_max<8>(peak)), scale = largest < INFINITE ? largest / 127 : NOT_A_NUMBER;
    u32 codes = 0;
    i32 sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const i32 code = scale > 0 ? max(-127.f, min(round_even(values[i] / scale), 127.f)) : 0;
      codes |= (u32)(u8)code << 8 * i;
      sum += code;
    }
    const i32 own_step = wave_sum<4>(sum), other_step = shuffle_xor(own_step, 4);
    if (token >= args.m) return;
    Int8Chunk& chunk = ((Int8Chunk*)args.out)[index / 16];
    chunk.codes[word % 16] = codes;
    if (word % 8 == 0) {
      chunk.spans[word / 8 % 2] = {scale, scale * (own_step + other_step), {scale * own_step, scale * other_step}};
    }
  }
};
