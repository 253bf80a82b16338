// RMSNorm and LayerNorm. A team of threads takes a row: part of a wave for a head, or a whole block.
//
// A thread keeps its first HELD chunks in registers, so a row of up to TEAM * HELD chunks is read once. It reads the
// rest of a longer row again in each pass. No other thread touches its chunks, so the output may be the input.

template <int TEAM>
struct Normalize {
  static constexpr int THREADS = 256, HELD = 2, STRIDE = TEAM * CHUNK;
  struct Shared {
    f32 sums[2][THREADS / WAVE];
  };

  static DEV f32 team_sum(f32 value, f32 (&of_waves)[THREADS / WAVE]) {
    if constexpr (TEAM <= WAVE) {
      return wave_sum<TEAM>(value);
    } else {
      static_assert(TEAM == THREADS);
      value = wave_sum(value);
      if (lane_index() == 0) of_waves[thread_index() / WAVE] = value;
      sync_block();
      return wave_sum<THREADS / WAVE>(of_waves[lane_index() % (THREADS / WAVE)]);
    }
  }

  static DEV void run(const NormalizeArgs& args, Shared& shared) {
    const u64 row = (u64)block_index() * (THREADS / TEAM) + thread_index() / TEAM;
    const u64 i = row / args.inner, j = row - i * args.inner;
    // A team past the last row has nothing to touch, but takes part in its wave's shuffles.
    const u32 len = row < args.rows ? args.d : 0, first = thread_index() % TEAM * CHUNK, rest = first + HELD * STRIDE;
    const bool adds = args.residual.data;
    const Row x(args.x, i, j), residual(args.residual, i, j), y(args.y, i, j), weight(args.weight), bias(args.bias);

    Fetched from_x[HELD], from_residual[HELD];
    UNROLL for (int h = 0; h < HELD; h++) {
      from_x[h] = x.fetch(first + h * STRIDE, len);
      from_residual[h] = residual.fetch(first + h * STRIDE, adds ? len : 0);
    }
    const auto add = [&](u32 column, Chunk sums, const Chunk& more) {
      UNROLL for (int e = 0; e < CHUNK; e++) sums[e] += more[e];
      return residual.widen(residual.store(column, len, sums));
    };
    Chunk held[HELD];
    UNROLL for (int h = 0; h < HELD; h++) {
      held[h] = x.widen(from_x[h]);
      if (adds) held[h] = add(first + h * STRIDE, held[h], residual.widen(from_residual[h]));
    }
    for (u32 at = rest; adds && at < len; at += STRIDE) add(at, x.load(at, len), residual.load(at, len));

    const Row source(adds ? args.residual : args.x, i, j);
    const auto mean_of = [&](auto term, f32 (&of_waves)[THREADS / WAVE]) {
      f32 sum = 0;
      const auto take = [&](u32 column, const Chunk& values) {
        UNROLL for (int e = 0; e < CHUNK; e++) sum += column + e < len ? term(values[e]) : 0;
      };
      UNROLL for (int h = 0; h < HELD; h++) take(first + h * STRIDE, held[h]);
      for (u32 at = rest; at < len; at += STRIDE) take(at, source.load(at, len));
      return team_sum(sum, of_waves) / args.d;
    };
    const f32 mean = args.centred ? mean_of([](f32 x) { return x; }, shared.sums[0]) : 0;
    const f32 scale = 1 / sqrt(mean_of([&](f32 x) { return (x - mean) * (x - mean); }, shared.sums[1]) + args.epsilon);

    const auto finish = [&](u32 column, Chunk values) {
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = (values[e] - mean) * scale;
      if (args.weight.data) {
        const Chunk weights = weight.load(column, len);
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= weights[e];
      }
      if (args.bias.data) {
        const Chunk biases = bias.load(column, len);
        UNROLL for (int e = 0; e < CHUNK; e++) values[e] += biases[e];
      }
      y.store(column, len, values);
    };
    UNROLL for (int h = 0; h < HELD; h++) finish(first + h * STRIDE, held[h]);
    for (u32 at = rest; at < len; at += STRIDE) finish(at, source.load(at, len));
  }
};
