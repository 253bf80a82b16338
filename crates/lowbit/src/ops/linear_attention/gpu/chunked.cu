// A pass on matrix cores, in the 16-bit type T, for heads of up to D.
//
// A wave keeps 16 rows of the state as its sums, and works out those channels of the results, transposed, so that the
// state is an operand without leaving the registers. For each chunk of tokens, the results are the state times the
// queries, plus the chunk's own values times their weights; then the values times the keys join the state.

template <class T, int D>
struct ChunkedPass {
  static constexpr int WAVES = D / 16 + 1, THREADS = WAVES * WAVE, MIN_BLOCKS = 1, TOKENS = 64;
  static constexpr int COLUMNS = Matrix::COLUMNS, PARTS = Matrix::A_PARTS, SUMS = Matrix::SUMS;
  // The padding of a line spreads eight of them over all banks.
  static constexpr int LINE = 2 * D + 16, WEIGHT_LINE = 2 * TOKENS + 16, LINE_CHUNKS = D / CHUNK;

  using Words = Vec<u32, CHUNK / 2>;
  using State = SumTile[D / COLUMNS];
  using Results = SumTile[TOKENS / COLUMNS];

  struct Tiles {
    alignas(16) u8 q[TOKENS][LINE];
    u8 k[TOKENS][LINE], v[TOKENS][LINE];
    // Of each key, for each query.
    u8 weights[TOKENS][WEIGHT_LINE];
  };
  union Shared {
    Tiles tiles;
    f32 results[TOKENS][D + 4];
  };

  // Stages the features of a chunk's queries and keys, and its values. What does not exist becomes zeros.
  static DEV void load(const Segment& segment, u32 first, Tiles& tiles) {
    constexpr int LINES_A_PASS = THREADS / LINE_CHUNKS, PASSES = ceil_div(TOKENS, LINES_A_PASS);
    const PassArgs& args = segment.args;
    const u32 column = thread_index() % LINE_CHUNKS * CHUNK;
    const auto line = [](int pass) { return pass * LINES_A_PASS + thread_index() / LINE_CHUNKS; };
    const auto channels = [&](const Strided& of, int pass, u32 size) {
      return line(pass) < TOKENS ? segment.channels(of, first + line(pass), size) : 0;
    };
    const auto fetch = [&](const Strided& of, int pass, u32 size) {
      const u8* row = segment.token(of, first + line(pass)).start;
      return column < channels(of, pass, size) ? *(const Words*)(row + 2 * column) : Words{};
    };
    const auto features = [&](const Words& words, u32 len) {
      Chunk values;
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = column < len ? feature(unpack2<T>(words[e / 2])[e % 2]) : 0;
      return values;
    };

    Words from_q[PASSES], from_k[PASSES], from_v[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      from_q[pass] = fetch(args.q, pass, args.d), from_k[pass] = fetch(args.k, pass, args.d);
      from_v[pass] = fetch(args.v, pass, args.e);
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      Chunk q = features(from_q[pass], channels(args.q, pass, args.d));
      Chunk k = features(from_k[pass], channels(args.k, pass, args.d));
      // A query's scale cancels in the end, so it is chosen to keep the query and its weights in f16's range.
      f32 peak = 1e-30f;
      UNROLL for (int e = 0; e < CHUNK; e++) peak = larger(peak, q[e]);
      const f32 scale = 0x1p-4f / wave_max<LINE_CHUNKS>(peak);
      // A weight of zero would not keep a NaN or an infinity in v from earlier queries, so it is moved to the key.
      const bool spoiled = wave_max<LINE_CHUNKS, u32>(is_spoiled<T>(from_v[pass]));
      UNROLL for (int e = 0; e < CHUNK; e++) q[e] *= scale, k[e] = spoiled ? NOT_A_NUMBER : k[e];
      if (line(pass) >= TOKENS) continue;
      *(Words*)&tiles.q[line(pass)][2 * column] = pack_chunk<T>(q);
      *(Words*)&tiles.k[line(pass)][2 * column] = pack_chunk<T>(k);
      *(Words*)&tiles.v[line(pass)][2 * column] = spoiled ? Words{} : from_v[pass];
    }
  }

  // The waves share out the squares of 16 keys by 16 queries that are not wholly in the future.
  static DEV void weigh(int wave, Tiles& tiles) {
    constexpr int SIDE = TOKENS / 16;
    ROLLED for (int square = wave; square < SIDE * (SIDE + 1) / 2; square += WAVES) {
      int keys = square, queries = 0;
      while (keys > queries) keys -= ++queries;
      SumTile sums[STEP_TILES] = {};
      UNROLL for (int step = 0; step < D / 16; step += 2) {
        Matrix::A a[2];
        UNROLL for (int s = 0; s < 2; s++) load_a(a[s], tiles.k[16 * keys], LINE, step + s);
        UNROLL for (int t = 0; t < STEP_TILES; t++) {
          Matrix::B b[2];
          Matrix::load_b(b, &tiles.q[16 * queries + t * COLUMNS + Matrix::load_column()][32 * step]);
          UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(sums[t], a[s], b[s]);
        }
      }
      UNROLL for (int t = 0; t < STEP_TILES; t++) {
        UNROLL for (int i = 0; i < SUMS; i++) {
          const int key = 16 * keys + sum_row(i), query = 16 * queries + t * COLUMNS + Matrix::sum_column(i);
          ((T*)tiles.weights[key])[query] = from_f32<T>(key <= query ? sums[t][i] : 0);
        }
      }
    }
  }

  // The results from the tokens before the chunk. The state outgrows f16, so there each row is scaled by its peak.
  static DEV void recall(Results& results, const State& state, const Tiles& tiles) {
    f32 own[PARTS] = {}, peaks[PARTS], scales[PARTS];
    UNROLL for (const SumTile& tile : state) {
      UNROLL for (int i = 0; i < SUMS; i++) own[Matrix::sum_part(i)] = larger(own[Matrix::sum_part(i)], abs(tile[i]));
    }
    UNROLL for (int p = 0; p < PARTS; p++) {
      peaks[p] = SAME<T, f16> ? max(1e-30f, across_row(own, p, [](f32 a, f32 b) { return max(a, b); })) : 1;
      scales[p] = 1 / peaks[p];
    }
    UNROLL for (int step = 0; step < D / 16; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) { return state[step * STEP_TILES + t][i] * scales[Matrix::sum_part(i)]; });
      UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
        Matrix::B b;
        load_b_for_sums(b, &tiles.q[t * COLUMNS][32 * step], LINE);
        Matrix::multiply<T>(results[t], a, b);
      }
    }
    UNROLL for (SumTile& tile : results) {
      UNROLL for (int i = 0; i < SUMS; i++) tile[i] *= peaks[Matrix::sum_part(i)];
    }
  }

  static DEV void add_values(Results& results, State& state, const Segment& segment, int wave, const Tiles& tiles) {
    UNROLL for (int step = 0; step < TOKENS / 16; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) {
        const u32 channel = 16 * wave + sum_row(i);
        const T value = ((const T*)tiles.v[16 * step + t * COLUMNS + Matrix::sum_column(i)])[channel % D];
        return channel < segment.args.e ? to_f32(value) : 1;
      });
      if (segment.answers()) {
        UNROLL for (int slice = step; slice < TOKENS / 16; slice++) {
          multiply_transposed<T>(results + slice * STEP_TILES, a, &tiles.weights[16 * step][32 * slice], WEIGHT_LINE);
        }
      }
      UNROLL for (int slice = 0; slice < D / 16; slice++) {
        multiply_transposed<T>(state + slice * STEP_TILES, a, &tiles.k[16 * step][32 * slice], LINE);
      }
    }
  }

  // Visits each of a lane's sums, with its channel of the values and its column.
  template <int TILES, class Visit>
  static DEV void for_sums(SumTile (&sums)[TILES], int wave, Visit visit) {
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        visit(sums[t][i], 16 * wave + sum_row(i), t * COLUMNS + Matrix::sum_column(i));
      }
    }
  }

  static DEV void run(const PassArgs& args, Shared& shared) {
    const Segment segment(args);
    const int wave = wave_index();
    State state;
    for_sums(state, wave, [&](f32& value, u32 row, u32 column) { segment.load_state(value, row, column); });

    for (u32 first = segment.begin; first < segment.end; first += TOKENS) {
      load(segment, first, shared.tiles);
      sync_block();
      Results results = {};
      if (segment.answers()) {
        if (segment.adds()) weigh(wave, shared.tiles);
        recall(results, state, shared.tiles);
        sync_block();
      }
      if (segment.adds()) {
        add_values(results, state, segment, wave, shared.tiles);
        sync_block();
      }
      if (segment.answers()) {
        for_sums(results, wave, [&](f32 value, u32 channel, u32 token) {
          if (channel <= args.e) shared.results[token][channel] = value;
        });
        sync_block();
        segment.write<THREADS>(shared.results, first);
        sync_block();
      }
    }
    for_sums(state, wave, [&](f32 value, u32 row, u32 column) { segment.store_state(value, row, column); });
  }
};
