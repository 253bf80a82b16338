// A thread adds up one chunk of a token's row, with the loads of BATCH experts in flight.

#include "../../../kernel/strided.cuh"

struct Combine {
  static constexpr int THREADS = 128, BATCH = 4;
  struct Shared {};

  static DEV void run(const CombineArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), chunks = ceil_div<u64>(args.n, CHUNK);
    const u64 token = index / chunks, column = (index - token * chunks) * CHUNK;
    if (token >= args.tokens) return;

    Chunk sums = {};
    for (u64 first = 0; first < args.k; first += BATCH) {
      Fetched fetched[BATCH];
      f32 weights[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const bool present = first + i < args.k;
        fetched[i] = Row(args.outputs, token, first + i).fetch(column, present ? args.n : 0);
        weights[i] = present ? Row(args.weights, token).get(first + i) : 0;
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        const Chunk values = Row(args.outputs).widen(fetched[i]);
        UNROLL for (int e = 0; e < CHUNK; e++) sums[e] = fma(weights[i], values[e], sums[e]);
      }
    }
    Row(args.y, token).store(column, args.n, sums);
  }
};
