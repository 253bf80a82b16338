// RMSNorm and LayerNorm. X is the type of x and of the second operand, Y of y, and W of the weight and the bias. It
// ADDS x to the second, or that GATES the result. With neither it needs fewer registers, and more blocks fit on an SM.

#include "../../kernel/strided.cuh"
#include "../../kernel/team.cuh"

template <int SIZE, class X, class Y, class W, bool ADDS, bool GATES>
struct Normalize {
  using Own = Team<SIZE>;
  static constexpr int THREADS = Own::THREADS, HELD = Own::HELD;
  static constexpr bool AWAITS_ITSELF = true;
  // So many blocks may start before the previous kernel has ended. The weights are far away by then, in a decode step.
  static constexpr u32 EARLY_BLOCKS = 128;
  struct Shared {
    typename Own::OfWaves means, variances;
  };

  static DEV void run(const NormalizeArgs& args, Shared& shared) {
    start_next_kernel();
    const Own team(args.rows);
    const u32 len = team.len, rest = team.column(HELD);
    const Row x = Row(args.x, team.i, team.j).of<X>(), second = Row(args.second, team.i, team.j).of<X>();
    const Row y = Row(args.y, team.i, team.j).of<Y>(), weight = Row(args.weight).of<W>(), bias = Row(args.bias).of<W>();
    const auto fetch_weights = [&](u32 column) { return weight.fetch(column, args.weight.data ? len : 0); };
    UNROLL for (int h = 0; h < HELD; h++) {
      const u32 early_len = block_index() < EARLY_BLOCKS ? len : 0;
      x.announce(team.column(h), early_len), y.announce(team.column(h), early_len);
      second.announce(team.column(h), ADDS || GATES ? early_len : 0);
      weight.announce(team.column(h), args.weight.data ? early_len : 0);
    }
    await_previous_kernel();

    Fetched from_x[HELD], from_second[HELD], weights[HELD];
    UNROLL for (int h = 0; h < HELD; h++) {
      from_x[h] = x.fetch(team.column(h), len);
      from_second[h] = second.fetch(team.column(h), ADDS || GATES ? len : 0);
      weights[h] = fetch_weights(team.column(h));
    }
    const auto add = [&](u32 column, Chunk sums, const Chunk& more) {
      UNROLL for (int e = 0; e < CHUNK; e++) sums[e] += more[e];
      return second.widen(second.store(column, len, sums));
    };
    Chunk held[HELD];
    UNROLL for (int h = 0; h < HELD; h++) {
      held[h] = x.widen(from_x[h]);
      if (ADDS) held[h] = add(team.column(h), held[h], second.widen(from_second[h]));
    }
    ROLLED for (u32 at = rest; ADDS && at < len; at += Own::STRIDE) add(at, x.load(at, len), second.load(at, len));

    const Row source = ADDS ? second : x;
    const auto mean_of = [&](auto term, typename Own::OfWaves& of_waves) {
      f32 sum = 0;
      const auto take = [&](u32 column, const Chunk& values) {
        UNROLL for (int e = 0; e < CHUNK; e++) sum += x.holds(column, e, len) ? term(values[e]) : 0;
      };
      UNROLL for (int h = 0; h < HELD; h++) take(team.column(h), held[h]);
      ROLLED for (u32 at = rest; at < len; at += Own::STRIDE) take(at, source.load(at, len));
      return team.sum(sum, of_waves) / args.rows.len;
    };
    const f32 mean = args.centred ? mean_of([](f32 x) { return x; }, shared.means) : 0;
    const f32 variance = mean_of([&](f32 x) { return (x - mean) * (x - mean); }, shared.variances);
    const f32 scale = 1 / sqrt(variance + args.epsilon);

    const auto finish = [&](u32 column, Chunk values, const Fetched& weights, const Fetched& gates) {
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = (values[e] - mean) * scale;
      if (args.weight.data) {
        const Chunk factors = weight.widen(weights);
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= factors[e];
      }
      if (args.bias.data) {
        const Chunk biases = bias.load(column, len);
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] += biases[e];
      }
      if (GATES) {
        const Chunk gate = second.widen(gates);
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= times_sigmoid(args.sigmoid_gate ? 1 : gate[e], gate[e]);
      }
      y.store(column, len, values);
    };
    UNROLL for (int h = 0; h < HELD; h++) finish(team.column(h), held[h], weights[h], from_second[h]);
    ROLLED for (u32 at = rest; at < len; at += Own::STRIDE) {
      finish(at, source.load(at, len), fetch_weights(at), second.fetch(at, GATES ? len : 0));
    }
  }
};
