// A pass on matrix cores, in the 16-bit type T, for heads of up to D.
//
// A wave keeps 16 rows of the state as its accumulators, and works out those channels of the results, transposed, so
// that the state is an operand without leaving the registers. For each chunk of tokens, the results are the state times
// the queries, plus the chunk's own values times their weights; then the values times the keys join the state.
// Meanwhile the next chunk is on its way to the registers.
//
// The state's last row, the sum of the keys, would take a whole wave. Instead each wave sums 16 of its columns, and the
// threads that stage a query multiply it by that row.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "segment.cuh"

template <class T, int D>
struct ChunkedPass {
  static constexpr int WAVES = D / 16, THREADS = WAVES * WAVE, MIN_BLOCKS = 1, TOKENS = 64;
  static constexpr int COLUMNS = Matrix::COLUMNS, PARTS = Matrix::A_PARTS, ACCS = Matrix::ACCS;
  // The padding of a line spreads eight of them over all banks.
  static constexpr int LINE = 2 * D + 16, WEIGHT_LINE = 2 * TOKENS + 16;
  // A thread always moves the same channels of every few tokens.
  static constexpr int LINE_CHUNKS = D / CHUNK, LINES_A_PASS = THREADS / LINE_CHUNKS, PASSES = TOKENS / LINES_A_PASS;

  using Words = Vec<u32, CHUNK / 2>;
  using State = AccTile[D / COLUMNS];
  // Each of its rows holds the same 16 columns of the sum of the keys.
  using KeySum = AccTile[STEP_TILES];
  using Results = AccTile[TOKENS / COLUMNS];

  struct Inputs {
    Words q[PASSES], k[PASSES], v[PASSES];
  };

  struct Shared {
    union {
      struct {
        alignas(16) u8 q[TOKENS][LINE], k[TOKENS][LINE];
      } features;
      f32 results[TOKENS][D + 4];
    };
    u8 v[TOKENS][LINE];
    // For each query, of each key.
    u8 weights[TOKENS][WEIGHT_LINE];
    f32 key_sum[D];
  };

  // AMD's compilers would work out every address before the main loop, and spill them, if they saw through this.
  static DEV u32 anew(u32 value) { return settle(value), value; }
  static DEV u32 channel() { return anew(thread_index()) % LINE_CHUNKS * CHUNK; }
  static DEV u32 line(int pass) { return anew(thread_index()) / LINE_CHUNKS + pass * LINES_A_PASS; }

  // A query or a key that does not exist is -∞, whose feature is zero.
  static DEV void fetch(Inputs& inputs, const Segment& segment, u32 first) {
    const PassArgs& args = segment.args;
    const auto fetch = [&](Words(&to)[PASSES], const Strided& from, u32 size, u32 absent) {
      const u8* source = segment.token(from, first + line(0)).start + 2 * channel();
      UNROLL for (int pass = 0; pass < PASSES; pass++, source += LINES_A_PASS * from.strides[2]) {
        to[pass] = {absent, absent, absent, absent};
        if (channel() < segment.channels(from, first + line(pass), size)) to[pass] = *(const Words*)source;
      }
    };
    constexpr u32 MINUS_INFINITY = SAME<T, f16> ? 0xFC00FC00 : 0xFF80FF80;
    fetch(inputs.q, args.q, args.d, MINUS_INFINITY);
    fetch(inputs.k, args.k, args.d, MINUS_INFINITY);
    fetch(inputs.v, args.v, args.e, 0);
  }

  static DEV Chunk features(const Words& words) {
    Chunk values;
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] = feature(unpack2<T>(words[e / 2])[e % 2]);
    return values;
  }

  // Also gives this thread's share of each query's total weight, over the tokens before the chunk.
  static DEV void stage_queries(const Inputs& inputs, f32 (&totals)[PASSES], Shared& shared) {
    const Chunk key_sum = *(const Chunk*)&shared.key_sum[channel()];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      Chunk q = features(inputs.q[pass]);
      if constexpr (SAME<T, f16>) {
        // A query's scale cancels in the end, so it is chosen to keep the query and its weights in range.
        f32 peak = 0;
        UNROLL for (int e = 0; e < CHUNK; e++) peak = larger(peak, q[e]);
        const f32 scale = 0x1p-4f * normalizer(wave_max<LINE_CHUNKS>(peak));
        UNROLL for (int e = 0; e < CHUNK; e++) q[e] *= scale;
      }
      totals[pass] = 0;
      UNROLL for (int e = 0; e < CHUNK; e++) totals[pass] = fma(q[e], key_sum[e], totals[pass]);
      *(Words*)&shared.features.q[line(pass)][2 * channel()] = pack_chunk<T>(q);
    }
  }

  // A weight of zero would not keep a NaN or an infinity in v from earlier queries, so it is moved to the key.
  static DEV void stage_keys_and_values(const Inputs& inputs, Shared& shared) {
    u32 spoiled = 0;  // a bit for each pass
    UNROLL for (int pass = 0; pass < PASSES; pass++) spoiled |= is_spoiled<T>(inputs.v[pass]) << pass;
    spoiled = wave_reduce<LINE_CHUNKS>(spoiled, [](u32 a, u32 b) { return a | b; });
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      Chunk k = features(inputs.k[pass]);
      Words v = inputs.v[pass];
      if (spoiled >> pass & 1) k[0] = NOT_A_NUMBER, v = Words{};
      *(Words*)&shared.features.k[line(pass)][2 * channel()] = pack_chunk<T>(k);
      *(Words*)&shared.v[line(pass)][2 * channel()] = v;
    }
  }

  // The power of two that brings a peak to between 1/2 and 1, or as near as it can.
  static DEV f32 normalizer(f32 peak) {
    return bit_cast<f32>(0x7E800000 - min(bit_cast<u32>(peak) & 0x7F800000, 0x7E000000u));
  }

  // The waves share out the squares of 16 queries by 16 keys that are not wholly in the future.
  static DEV void weigh(int wave, Shared& shared) {
    constexpr int SIDE = TOKENS / 16;
    ROLLED for (int square = wave; square < SIDE * (SIDE + 1) / 2; square += WAVES) {
      int keys = square, queries = 0;
      while (keys > queries) keys -= ++queries;
      AccTile sums[STEP_TILES] = {};
      UNROLL for (int step = 0; step < D / 16; step += 2) {
        Matrix::A a[2];
        UNROLL for (int s = 0; s < 2; s++) load_a(a[s], shared.features.q[16 * queries], LINE, step + s);
        UNROLL for (int t = 0; t < STEP_TILES; t++) {
          Matrix::B b[2];
          Matrix::load_b(b, &shared.features.k[16 * keys + t * COLUMNS + Matrix::load_column()][32 * step]);
          UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(sums[t], a[s], b[s]);
        }
      }
      for_sums(sums, 16 * queries, 16 * keys, [&](f32 weight, u32 query, u32 key) {
        ((T*)shared.weights[query])[key] = from_f32<T>(key <= query ? weight : 0);
      });
    }
  }

  // The results from the tokens before the chunk. The state outgrows f16, so there each row is scaled by its peak.
  static DEV void recall(Results& results, const State& state, const Shared& shared) {
    f32 peaks[PARTS] = {}, scales[PARTS];
    UNROLL for (const AccTile& tile : state) {
      UNROLL for (int i = 0; i < ACCS; i++) peaks[Matrix::acc_part(i)] =
          larger(peaks[Matrix::acc_part(i)], abs(tile[i]));
    }
    UNROLL for (int p = 0; p < PARTS; p++) {
      scales[p] = SAME<T, f16> ? normalizer(across_row(peaks, p, [](f32 a, f32 b) { return larger(a, b); })) : 1;
    }
    const auto* queries = shared.features.q + anew(0);
    UNROLL for (int step = 0; step < D / 16; step += 2) {
      Matrix::A a[2];
      UNROLL for (int s = 0; s < 2; s++) {
        pack_a<T>(a[s],
                  [&](int t, int i) { return state[(step + s) * STEP_TILES + t][i] * scales[Matrix::acc_part(i)]; });
      }
      UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
        Matrix::B b[2];
        load_b_for_acc(b, &queries[t * COLUMNS][32 * step], LINE);
        UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(results[t], a[s], b[s]);
      }
    }
    UNROLL for (int p = 0; p < PARTS; p++) scales[p] = 1 / scales[p];
    UNROLL for (AccTile& tile : results) {
      UNROLL for (int i = 0; i < ACCS; i++) tile[i] *= scales[Matrix::acc_part(i)];
    }
  }

  static DEV void remember(State& state, KeySum& key_sum, int wave, const Shared& shared) {
    const auto* keys = shared.features.k + anew(0);
    UNROLL for (int step = 0; step < TOKENS / 16; step++) {
      Matrix::A values, ones;
      load_a_transposed(values, &shared.v[16 * step][32 * wave], LINE);
      pack_a<T>(ones, [](int, int) { return 1; });
      UNROLL for (int slice = 0; slice < D / 16; slice++) {
        multiply_transposed<T>(state + slice * STEP_TILES, values, &keys[16 * step][32 * slice], LINE);
      }
      multiply_transposed<T>(key_sum, ones, &keys[16 * step][32 * wave], LINE);
    }
  }

  // The results from the chunk's own tokens.
  static DEV void add_values(Results& results, int wave, const Shared& shared) {
    UNROLL for (int step = 0; step < TOKENS / 16; step += 2) {
      Matrix::A values[2];
      UNROLL for (int s = 0; s < 2; s++) load_a_transposed(values[s], &shared.v[16 * (step + s)][32 * wave], LINE);
      UNROLL for (int t = step * STEP_TILES; t < TOKENS / COLUMNS; t++) {
        Matrix::B b[2];
        load_b_for_acc(b, &shared.weights[t * COLUMNS][32 * step], WEIGHT_LINE);
        UNROLL for (int s = 0; s < 2; s++) {
          if (step + s <= t / STEP_TILES) Matrix::multiply<T>(results[t], values[s], b[s]);
        }
      }
    }
  }

  // Completes the queries' total weights with the chunk's own, and writes their results.
  static DEV void write(const Segment& segment, u32 first, const f32 (&totals)[PASSES], const Shared& shared) {
    constexpr int KEYS = TOKENS / LINE_CHUNKS;
    const u32 first_key = thread_index() % LINE_CHUNKS * KEYS;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      f32 total = totals[pass];
      if (segment.adds() && first_key <= line(pass)) {
        const auto weights = *(const Vec<T, KEYS>*)&shared.weights[line(pass)][2 * first_key];
        UNROLL for (int key = 0; key < KEYS; key++) total += to_f32(weights[key]);
      }
      segment.write(first + line(pass), channel(), shared.results[line(pass)], wave_sum<LINE_CHUNKS>(total));
    }
  }

  // Visits each of a lane's accumulators, with its row and its column.
  template <int TILES, class Visit>
  static DEV void for_sums(AccTile (&sums)[TILES], u32 first_row, u32 first_column, Visit visit) {
    first_row = anew(first_row), first_column = anew(first_column);
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int i = 0; i < ACCS; i++) {
        visit(sums[t][i], first_row + acc_row(i), first_column + t * COLUMNS + Matrix::acc_column(i));
      }
    }
  }

  static DEV void run(const PassArgs& args, Shared& shared) {
    const Segment segment(args);
    const int wave = wave_index();
    Inputs inputs;
    fetch(inputs, segment, segment.begin);
    State state;
    KeySum key_sum;
    const StateRows from = segment.state(args.from);
    for_sums(state, 16 * wave, 0,
             [&](f32& value, u32 row, u32 column) { value = from.load(row, column, row < args.e); });
    for_sums(key_sum, 0, 16 * wave, [&](f32& value, u32, u32 column) { value = from.load(args.e, column); });
    const auto share_key_sum = [&] {
      for_sums(key_sum, 0, 16 * wave, [&](f32 value, u32 row, u32 column) {
        if (row == 0) shared.key_sum[column] = value;
      });
    };
    share_key_sum();

    for (u32 first = segment.begin; first < segment.end; first += TOKENS) {
      f32 totals[PASSES];
      sync_block();
      if (segment.answers()) stage_queries(inputs, totals, shared);
      if (segment.adds()) stage_keys_and_values(inputs, shared);
      fetch(inputs, segment, first + TOKENS);
      sync_block();

      Results results = {};
      if (segment.answers() && segment.adds()) weigh(wave, shared);
      if (segment.answers()) recall(results, state, shared);
      if (segment.adds()) remember(state, key_sum, wave, shared);
      if (!segment.answers()) continue;
      share_key_sum();
      sync_block();

      if (segment.adds()) add_values(results, wave, shared);
      for_sums(results, 16 * wave, 0,
               [&](f32 value, u32 channel, u32 token) { shared.results[token][channel] = value; });
      sync_block();
      write(segment, first, totals, shared);
    }
    const StateRows to = segment.state(args.to);
    for_sums(state, 16 * wave, 0, [&](f32 value, u32 row, u32 column) { to.store(row, column, value, row < args.e); });
    for_sums(key_sum, 0, 16 * wave, [&](f32 value, u32 row, u32 column) { to.store(args.e, column, value, row == 0); });
  }
};
