// Works out the solutions and factors of one chunk, for the value heads of one key head. T is the inputs' type.
//
// The block brings the unit keys and queries to shared memory and takes their dot products. A wave then takes one value
// head at a time. Unit vectors suit f16 whatever T is. With similar keys most of P T cancels, so for a result in f16
// each of its operands comes with what rounding took from it: its *rest*.

#include "chunk.cuh"

template <class T>
struct DeltaPrepare {
  static constexpr int STEPS = TOKENS / 16, WAVES = STEPS, THREADS = WAVES * WAVE, COLUMNS = Matrix::COLUMNS;
  // As many as its shared memory allows on the largest SM.
  static constexpr int MIN_BLOCKS = WAVE == 32 ? 6 : 2;
  static constexpr int KEY_AND_PRODUCTS_LINE = 2 * (DK + 2 * TOKENS) + 16, INVERSE_LINE = 4 * TOKENS + 16;
  // So many lanes bring one token's key or query.
  static constexpr int TEAM = 8, PIECES = DK / CHUNK / TEAM, PASSES = TOKENS * TEAM / THREADS;
  // In base 2. A stronger decay leaves nothing in 16 bits either, and would cost the sums after it their precision.
  static constexpr f32 LEAST_LOG_DECAY = -40;
  static constexpr bool HAS_RESTS = SAME<T, f16>;

  using Vectors = Words[PASSES][PIECES];
  // A vector's length is taken as the nearest power of two, which divides exactly.
  struct Length {
    f32 squares;

    DEV u32 half_exponent() const { return bit_cast<u32>(squares) >> 24 << 23; }
    DEV f32 inverse() const { return bit_cast<f32>((190 << 23) - half_exponent()); }
    DEV f32 after_norm(const DeltaArgs& args) const {
      const f32 length = bit_cast<f32>((64 << 23) + half_exponent());
      return is_finite(squares) ? length * norm_factor(args, squares) : NOT_A_NUMBER;
    }
  };
  // 16 rows of Tᵀ. It is triangular, so they have no steps before their own.
  struct Inverse {
    Matrix::A rounded[STEPS], rests[STEPS];
  };

  union alignas(16) Room {
    // A line is a column of T, and then its rests, in the order of `load_a`.
    u8 inverse[TOKENS][INVERSE_LINE];
    u8 solution[16][SOLUTION_LINE];
  };
  struct Shared {
    // A line is a unit key, its dot product with each query that sees it, and their rests.
    alignas(16) u8 keys[TOKENS][KEY_AND_PRODUCTS_LINE];
    union {
      alignas(16) u8 queries[TOKENS][KEY_LINE];
      Room rooms[WAVES];
    };
    alignas(16) f32 gram[TOKENS][TOKENS + 4], gains[WAVES][TOKENS], log_decays[WAVES][TOKENS];
    Length key_lengths[TOKENS], query_lengths[TOKENS];
  };

  static DEV u32 line(int pass) { return thread_index() / TEAM + pass * (THREADS / TEAM); }
  static DEV u32 channel(int piece) { return CHUNK * (thread_index() % TEAM + piece * TEAM); }

  // Past the sequence's end it repeats the last token.
  static DEV void fetch(Vectors& to, const DeltaArgs& args, const Strided& from, u32 start, u32 len, u32 key_head) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const u8* row = Row(from, start + min(line(pass), len - 1), key_head).start;
      UNROLL for (int p = 0; p < PIECES; p++) {
        to[pass][p] = Words{};
        if (channel(p) < args.dk) to[pass][p] = *(const Words*)(row + 2 * channel(p));
      }
    }
  }

  // A vector that is not finite becomes zeros.
  static DEV void stage(const Vectors& vectors, const DeltaArgs& args, u8* lines, int stride, Length* lengths) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      Chunk values[PIECES];
      f32 squares = 0;
      UNROLL for (int p = 0; p < PIECES; p++) {
        UNROLL for (int e = 0; e < CHUNK; e++) {
          values[p][e] = unpack2<T>(vectors[pass][p][e / 2])[e % 2];
          squares = fma(values[p][e], values[p][e], squares);
        }
      }
      squares = wave_sum<TEAM>(squares);
      const Length length = {squares};
      UNROLL for (int p = 0; p < PIECES; p++) {
        UNROLL for (int e = 0; e < CHUNK; e++) values[p][e] *= length.inverse();
        Words unit = pack_chunk<f16>(values[p]);
        if (!is_finite(squares)) unit = Words{};
        *(Words*)(lines + line(pass) * stride + 2 * channel(p)) = unit;
      }
      if (channel(0) == 0) lengths[line(pass)] = length;
    }
  }

  // A wave takes 16 keys, with all the keys and all the queries.
  static DEV void take_dot_products(int wave, Shared& shared) {
    AccTile with_keys[TOKENS / COLUMNS] = {}, with_queries[TOKENS / COLUMNS] = {};
    UNROLL for (int step = 0; step < DK / 16; step += 2) {
      Matrix::A a[2];
      UNROLL for (int s = 0; s < 2; s++) load_a(a[s], shared.keys[16 * wave], KEY_AND_PRODUCTS_LINE, step + s);
      UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
        Matrix::B keys[2], queries[2];
        Matrix::load_b(keys, &shared.keys[t * COLUMNS + Matrix::load_column()][32 * step]);
        Matrix::load_b(queries, &shared.queries[t * COLUMNS + Matrix::load_column()][32 * step]);
        UNROLL for (int s = 0; s < 2; s++) {
          Matrix::multiply<f16>(with_keys[t], a[s], keys[s]);
          Matrix::multiply<f16>(with_queries[t], a[s], queries[s]);
        }
      }
    }
    for_accumulators(with_keys, [&](f32 product, int row, int key) { shared.gram[16 * wave + row][key] = product; });
    for_accumulators(with_queries, [&](f32 product, int row, int query) {
      const int key = 16 * wave + row;
      const f32 seen = key <= query ? product : 0;
      f16* place = (f16*)shared.keys[key] + DK + query;
      place[0] = from_f32<f16>(seen);
      if (HAS_RESTS) place[TOKENS] = from_f32<f16>(seen - to_f32(from_f32<f16>(seen)));
    });
  }

  // A lane takes a token. One that is not finite counts for nothing in the solution, so that it spoils no earlier one.
  static DEV void weigh_tokens(const DeltaArgs& args, Gates gates, bool exists, Factors& factors, int wave,
                               Shared& shared) {
    const int token = lane_index() % TOKENS;
    const Length key = shared.key_lengths[token], query = shared.query_lengths[token];
    const f32 key_length = key.after_norm(args);
    f32 value = gates.beta(args) * key_length, gain = value * key_length;
    f32 log_decay = max(LOG2_E * gates.log_decay(args), LEAST_LOG_DECAY);
    if (!exists || !is_finite(gain + log_decay)) gain = log_decay = 0, value = exists ? NOT_A_NUMBER : 0;
    UNROLL for (int distance = 1; distance < TOKENS; distance *= 2) {
      const f32 before = shuffle(log_decay, (lane_index() - distance) & (WAVE - 1));
      log_decay += token >= distance ? before : 0;
    }
    if (lane_index() >= TOKENS) return;
    const f32 decay = exp2(log_decay);
    factors.value[token] = value;
    factors.recall[token] = gain * decay * key.inverse();
    factors.query[token] = decay * query.inverse();
    factors.output[token] = args.scale * query.after_norm(args);
    if (token == TOKENS - 1) factors.decay = decay;
    shared.gains[wave][token] = gain;
    shared.log_decays[wave][token] = log_decay;
  }

  // A lane takes a column of T, by forward substitution.
  static DEV void invert(int wave, Shared& shared) {
    if (lane_index() >= TOKENS) return;
    f32 column[TOKENS];
    UNROLL for (int row = 0; row < TOKENS; row++) {
      f32 sums[2] = {};
      UNROLL for (int first = 0; first < row; first += 4) {
        const auto products = *(const Vec<f32, 4>*)&shared.gram[row][first];
        UNROLL for (int e = 0; e < 4; e++) {
          if (first + e < row) sums[e % 2] = fma(products[e], column[first + e], sums[e % 2]);
        }
      }
      column[row] = fma(-shared.gains[wave][row], sums[0] + sums[1], row == lane_index() ? 1.f : 0.f);
      settle(column[row]);
    }
    Words* line = (Words*)shared.rooms[wave].inverse[lane_index()];
    UNROLL for (int piece = 0; piece < TOKENS / CHUNK; piece++) {
      Words rounded, rests;
      UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        const auto value = [&](int e) {
          return column[piece / 2 * 16 + Matrix::quarter_column(quarter, piece % 2 * 2 + e)];
        };
        rounded[quarter] = pack2<f16>(value(0), value(1));
        const Vec<f32, 2> kept = unpack2<f16>(rounded[quarter]);
        rests[quarter] = pack2<f16>(value(0) - kept[0], value(1) - kept[1]);
      }
      line[piece] = rounded;
      if (HAS_RESTS) line[TOKENS / CHUNK + piece] = rests;
    }
  }

  static DEV void load_inverse(Inverse& inverse, int own_step, const Room& room) {
    UNROLL for (int s = own_step; s < STEPS; s++) {
      load_a(inverse.rounded[s], room.inverse[16 * own_step], INVERSE_LINE, s);
      if (HAS_RESTS) load_a(inverse.rests[s], room.inverse[16 * own_step], INVERSE_LINE, STEPS + s);
    }
  }

  // Rounds 16 columns of the solution into their lines. `value(tile, i)` gives what lies where that accumulator would.
  template <class Value>
  static DEV void stage_columns(Room& room, int first, Value value) {
    UNROLL for (int t = 0; t < STEP_TILES; t++) {
      UNROLL for (int i = 0; i < Matrix::ACCS; i += 2) {
        T* pair = (T*)room.solution[acc_row(i)] + first + t * COLUMNS + Matrix::acc_column(i);
        if constexpr (Matrix::quarter_column(0, 1) == 1) {
          *(u32*)pair = pack2<T>(value(t, i), value(t, i + 1));
        } else {
          pair[0] = from_f32<T>(value(t, i));
          pair[Matrix::quarter_column(0, 1)] = from_f32<T>(value(t, i + 1));
        }
      }
    }
  }

  // Writes the 16 rows of the solution that make up the step OWN.
  template <int OWN>
  static DEV void solve(Solution& solution, const Inverse& inverse, int wave, Shared& shared) {
    Room& room = shared.rooms[wave];
    const f32* log_decays = shared.log_decays[wave];
    const auto multiply = [&](AccTile* to, const Matrix::A(&a)[STEPS], int first) {
      UNROLL for (int s = OWN; s < STEPS; s++) {
        multiply_transposed<f16>(to, a[s], &shared.keys[16 * s][2 * first], KEY_AND_PRODUCTS_LINE);
      }
    };
    f32 since[Matrix::A_PARTS], to_end[Matrix::A_PARTS];
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      since[p] = log_decays[16 * OWN + Matrix::a_place(p).line];
      to_end[p] = exp2(log_decays[TOKENS - 1] - since[p]);
    }
    UNROLL for (int first = 0; first < DK; first += 16) {
      AccTile shares[STEP_TILES] = {};
      multiply(shares, inverse.rounded, first);
      stage_columns(room, first, [&](int t, int i) { return shares[t][i] * to_end[Matrix::acc_part(i)]; });
    }
    UNROLL for (int first = 0; first < TOKENS; first += 16) {
      AccTile shares[STEP_TILES] = {};
      if (first >= 16 * OWN) multiply(shares, inverse.rounded, DK + first);
      if (first >= 16 * OWN && HAS_RESTS) {
        multiply(shares, inverse.rests, DK + first);
        multiply(shares, inverse.rounded, DK + TOKENS + first);
      }
      stage_columns(room, DK + first, [&](int t, int i) {
        const int token = first + t * COLUMNS + Matrix::acc_column(i);
        const f32 decay = exp2(log_decays[token] - since[Matrix::acc_part(i)]);
        return first >= 16 * OWN && token >= 16 * OWN + acc_row(i) ? shares[t][i] * decay : 0;
      });
    }
    sync_wave();
    constexpr int PIECES_PER_ROW = SOLUTION_COLUMNS / CHUNK;
    UNROLL for (int first = 0; first < 16 * PIECES_PER_ROW; first += WAVE) {
      const u32 row = (first + lane_index()) / PIECES_PER_ROW, piece = (first + lane_index()) % PIECES_PER_ROW;
      solution[16 * OWN + row][piece] = ((const Words*)room.solution[row])[piece];
    }
    sync_wave();
  }

  static DEV void run(const DeltaArgs& args, Shared& shared) {
    const u32 chunks = ceil_div<u32>(args.batch.longest, TOKENS), key_head = block_index() % args.key_heads;
    const Sequence sequence(args.batch, block_index() / args.key_heads / chunks);
    // The last chunks come first, so that the scan finds the first ones in the cache.
    const u32 first = (chunks - 1 - block_index() / args.key_heads % chunks) * TOKENS;
    if (first >= sequence.len || sequence.is_padding()) return;
    const u32 start = sequence.start + first, len = sequence.len - first;

    const int wave = wave_index();
    const u32 group = args.heads / args.key_heads, token = lane_index() % TOKENS;
    const auto head_of = [&](u32 member) {
      return args.tiled_heads ? member * args.key_heads + key_head : key_head * group + member;
    };
    const auto gates_of = [&](u32 member) {
      return Gates(args, start + min(token, len - 1), head_of(min(member, group - 1)));
    };
    Vectors keys, queries;
    fetch(keys, args, args.k, start, len, key_head);
    fetch(queries, args, args.q, start, len, key_head);
    Gates gates = gates_of(wave);
    stage(keys, args, shared.keys[0], KEY_AND_PRODUCTS_LINE, shared.key_lengths);
    stage(queries, args, shared.queries[0], KEY_LINE, shared.query_lengths);
    sync_block();
    take_dot_products(wave, shared);
    sync_block();

    ROLLED for (u32 member = wave; member < group; member += WAVES) {
      const u64 number = chunk_number(args, sequence, first, head_of(member));
      weigh_tokens(args, gates, token < len, ((Factors*)args.factors)[number], wave, shared);
      if (member + WAVES < group) gates = gates_of(member + WAVES);
      sync_wave();
      invert(wave, shared);
      sync_wave();
      Inverse inverses[STEPS];
      UNROLL for (int s = 0; s < STEPS; s++) load_inverse(inverses[s], s, shared.rooms[wave]);
      sync_wave();
      static_assert(STEPS == 2);
      solve<0>(((Solution*)args.solutions)[number], inverses[0], wave, shared);
      solve<1>(((Solution*)args.solutions)[number], inverses[1], wave, shared);
    }
  }
};
