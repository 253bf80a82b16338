// A thread adds up one chunk of a token's row, with the loads of BATCH experts in flight. X is the type of the experts'
// outputs and Y of the result. Where those are known, the weights are f32.

#include "../../../kernel/strided.cuh"

template <class X, class Y>
struct Combine {
  static constexpr int THREADS = 64, BATCH = SAME<X, Any> ? 4 : 8;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {};

  static DEV void run(const CombineArgs& args, Shared&) {
    start_next_kernel();
    const u64 index = (u64)block_index() * THREADS + thread_index(), chunks = ceil_div<u64>(args.n, CHUNK);
    const u64 token = index / chunks, column = (index - token * chunks) * CHUNK;
    const u64 len = token < args.tokens ? args.n : 0;
    const auto output = [&](u64 expert) { return Row(args.outputs, token, expert).of<X>(); };
    const Row weights = SAME<X, Any> ? Row(args.weights, token) : Row(args.weights, token).of<f32>();
    const Row y = Row(args.y, token).of<Y>();
    weights.announce(0, len ? args.k : 0);
    await_previous_kernel();
    if (len == 0) return;

    Chunk sums = {};
    ROLLED for (u64 first = 0; first < args.k; first += BATCH) {
      Fetched fetched[BATCH];
      f32 factors[BATCH];
      // Past the last expert it loads that one again, so that no load is behind a branch.
      UNROLL for (int i = 0; i < BATCH; i++) {
        fetched[i] = output(min(first + i, args.k - 1)).fetch(column, len);
        factors[i] = weights.get(min(first + i, args.k - 1));
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        const Chunk values = output(0).widen(fetched[i]);
        UNROLL for (int e = 0; e < CHUNK; e++) sums[e] =
            first + i < args.k ? fma(factors[i], values[e], sums[e]) : sums[e];
      }
    }
    y.store(column, len, sums);
  }
};
