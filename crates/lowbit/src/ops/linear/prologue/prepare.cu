// Passes that put activations in the form that the main loops copy: aligned rows, filled up with zeros.

#include "encoded.cuh"
#include "int8.cuh"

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
    const u64 index = (u64)block_index() * THREADS + thread_index(), token = index / args.row_threads;
    if (token >= args.m) return;
    Vec<X, 4> values;
    UNROLL for (int i = 0; i < 4; i++) values[i] =
        from_f32<X>(activation<T>(args, token, index % args.row_threads * 4 + i));
    ((Vec<X, 4>*)args.out)[index] = values;
  }
};

// Encodes T to int8. A thread takes eight values.
template <class T>
struct Prepare<T, i8> {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const PrepareArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), token = index / args.row_threads;
    const u32 first = (index - token * args.row_threads) * 8;
    f32 values[8] = {};
    if (token < args.m && args.is_aligned && first + 8 <= args.k) {
      const Vec<T, 8> loaded = *(const Vec<T, 8>*)((const T*)args.x + token * args.strides[0] + first);
      UNROLL for (int i = 0; i < 8; i++) values[i] = to_f32(loaded[i]);
    } else if (token < args.m) {
      UNROLL for (int i = 0; i < 8; i++) values[i] = activation<T>(args, token, first + i);
    }
    encode_int8(values, ((Int8Chunk*)args.out)[token < args.m ? index / 8 : 0], token < args.m);
  }
};
