#include "../../kernel/strided.cuh"
#include "../../kernel/team.cuh"

// The rows of `queries` by `len` scores are aligned at the end: this many of a row's scores are not in its future.
DEV u32 visible(const SoftmaxArgs& args, u64 row, u32 len) {
  return args.queries > 1 ? len - min<u64>(len, args.queries - 1 - row % args.queries) : len;
}

template <int SIZE, class X, class Y>
struct Softmax {
  using Own = Team<SIZE>;
  static constexpr int THREADS = Own::THREADS, HELD = Own::HELD;
  struct Shared {
    typename Own::OfWaves peaks, totals;
  };

  static DEV void run(const SoftmaxArgs& args, Shared& shared) {
    const Own team(args.rows);
    const u32 len = team.len, seen = visible(args, team.row, len), rest = team.column(HELD);
    const Row x = Row(args.x, team.i, team.j).of<X>(), y = Row(args.y, team.i, team.j).of<Y>();
    const auto fetch = [&](u32 column) { return x.fetch(column, column < seen ? len : 0); };
    const auto scores = [&](u32 column, const Fetched& fetched) {
      Chunk values = x.widen(fetched);
      if (column + CHUNK > seen) {
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] = column + e < seen ? values[e] : -INFINITE;
      }
      return values;
    };

    Fetched fetched[HELD];
    UNROLL for (int h = 0; h < HELD; h++) fetched[h] = fetch(team.column(h));
    Chunk held[HELD];
    f32 peak = LOWEST;
    const auto climb = [&](const Chunk& values) {
      UNROLL for (int e = 0; e < CHUNK; e++) peak = larger(peak, values[e]);
    };
    UNROLL for (int h = 0; h < HELD; h++) climb(held[h] = scores(team.column(h), fetched[h]));
    ROLLED for (u32 at = rest; at < seen; at += Own::STRIDE) climb(scores(at, fetch(at)));
    peak = team.reduce(peak, shared.peaks, [](f32 a, f32 b) { return larger(a, b); });

    f32 sum = 0;
    const auto weigh = [&](Chunk values) {
      UNROLL for (int e = 0; e < CHUNK; e++) sum += values[e] = exp2((values[e] - peak) * args.scale);
      return values;
    };
    UNROLL for (int h = 0; h < HELD; h++) held[h] = weigh(held[h]);
    ROLLED for (u32 at = rest; at < seen; at += Own::STRIDE) weigh(scores(at, fetch(at)));
    const f32 total = team.sum(sum, shared.totals), scale = total == 0 ? 0 : 1 / total;

    const auto finish = [&](u32 column, Chunk weights) {
      UNROLL for (int e = 0; e < CHUNK; e++) weights[e] *= scale;
      y.store(column, len, weights);
    };
    UNROLL for (int h = 0; h < HELD; h++) finish(team.column(h), held[h]);
    ROLLED for (u32 at = rest; at < len; at += Own::STRIDE) finish(at, weigh(scores(at, fetch(at))));
  }
};

template <int SIZE>
struct CausalMask {
  static constexpr int THREADS = Team<SIZE>::THREADS;
  struct Shared {};

  static DEV void run(const SoftmaxArgs& args, Shared&) {
    const Team<SIZE> team(args.rows);
    const Row y(args.y, team.i, team.j);
    for (u32 at = visible(args, team.row, team.len) + thread_index() % SIZE; at < team.len; at += SIZE) {
      y.set(at, -INFINITE);
    }
  }
};
