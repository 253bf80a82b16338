// Takes 64 rows of a head's state through a sequence's chunks, on any matrix cores, in the 16-bit type T.
//
// Four waves have the rows, and four more feed them. The smallest shared memory holds only one chunk, so a chunk takes
// two phases. The feeders bring its solution and values while its keys and queries are multiplied, and the next chunk's
// keys and queries while its solution is. What they will bring next is already on its way to their registers.

#include "wave_state.cuh"

template <class T>
struct DeltaScan {
  static constexpr int FEEDERS = SCAN_WAVES * WAVE, THREADS = 2 * FEEDERS, MIN_BLOCKS = 1, COLUMNS = Matrix::COLUMNS;
  using State = WaveState<T>;
  using ByToken = typename State::ByToken;
  using Residuals = typename State::Residuals;

  struct Shared {
    alignas(16) u8 q[TOKENS][KEY_LINE], k[TOKENS][KEY_LINE], solution[TOKENS][SOLUTION_LINE];
    alignas(16) Values values, results;
    Factors factors;
  };

  // A feeder's share of one operand, of which a chunk has so many lines, each of so many pieces of 16 bytes.
  template <int PIECES, int LINES = TOKENS>
  struct Share {
    static constexpr int LINES_A_PASS = FEEDERS / PIECES, PASSES = ceil_div(LINES, LINES_A_PASS);
    static DEV int line() { return thread_index() % FEEDERS / PIECES; }
    static DEV int piece() { return thread_index() % FEEDERS % PIECES; }
    static DEV bool takes_part() { return LINES_A_PASS <= LINES || line() < LINES; }

    const u8* next;
    u64 line_bytes, chunk_bytes;
    int tokens_left;
    // As `Words`, AMD's compilers would keep these in memory.
    u32 held[PASSES][4];

    // Past `tokens` and `pieces` it is zeros.
    DEV Share(const void* first, u64 line_bytes, u64 chunk_bytes, u32 tokens, u32 pieces = PIECES)
        : next((const u8*)first + line() * line_bytes + 16 * piece()),
          line_bytes(line_bytes),
          chunk_bytes(chunk_bytes),
          tokens_left(takes_part() && piece() < pieces ? (int)tokens - line() : 0) {
      fetch();
    }
    DEV Share(const Strided& operand, const u8* first, u32 tokens, u32 channels)
        : Share(first, operand.strides[0], TOKENS * operand.strides[0], tokens, channels / CHUNK) {}

    DEV void fetch() {
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        Words words = {};
        if (pass * LINES_A_PASS < tokens_left) words = *(const Words*)(next + pass * LINES_A_PASS * line_bytes);
        UNROLL for (int i = 0; i < 4; i++) held[pass][i] = words[i];
      }
      next += chunk_bytes;
      tokens_left -= TOKENS;
    }
    DEV void stage(void* first, int stride) const {
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        Words* to = (Words*)((u8*)first + (line() + pass * LINES_A_PASS) * stride) + piece();
        if (takes_part()) *to = {held[pass][0], held[pass][1], held[pass][2], held[pass][3]};
      }
    }
  };

  static DEV void feed(const HeadRows<SCAN_ROWS>& own, Shared& shared) {
    const DeltaArgs& args = own.args;
    const u32 start = own.sequence.start, len = own.sequence.len, padded_len = ceil_div<u32>(len, TOKENS) * TOKENS;
    Share<DK / CHUNK> q(args.q, Row(args.q, start, own.key_head).start, len, args.dk);
    Share<DK / CHUNK> k(args.k, Row(args.k, start, own.key_head).start, len, args.dk);
    const u8* first_value = Row(args.v, start, own.head).start + 2 * own.first_row;
    Share<SCAN_ROWS / CHUNK> values(args.v, first_value, len, args.dv - own.first_row);

    const u64 number = chunk_number(args, own.sequence, 0, own.head), apart = args.heads * sizeof(Solution);
    const Words* solution = ((const Solution*)args.solutions)[number][0];
    Share<DK / CHUNK> state_shares(solution, 2 * SOLUTION_COLUMNS, apart, padded_len);
    Share<TOKENS / CHUNK> output_shares(solution + DK / CHUNK, 2 * SOLUTION_COLUMNS, apart, padded_len);
    Share<sizeof(Factors) / 16, 1> factors((const Factors*)args.factors + number, 0, args.heads * sizeof(Factors), len);

    ROLLED for (u32 first = 0;; first += TOKENS) {
      q.stage(shared.q, KEY_LINE);
      k.stage(shared.k, KEY_LINE);
      q.fetch(), k.fetch();
      sync_block();
      if (first) write_results<FEEDERS>(own, shared.results, first - TOKENS);
      if (first >= len) return;
      values.stage(shared.values, VALUE_LINE);
      state_shares.stage(shared.solution, SOLUTION_LINE);
      output_shares.stage(&shared.solution[0][2 * DK], SOLUTION_LINE);
      factors.stage(&shared.factors, 0);
      values.fetch(), state_shares.fetch(), output_shares.fetch(), factors.fetch();
      sync_block();
    }
  }

  // Multiplies the state by the keys and by the queries.
  static DEV void recall(const State& state, ByToken& recalled, ByToken& outputs, const Shared& shared) {
    UNROLL for (int step = 0; step < DK / 16; step += 2) {
      Matrix::A a[2];
      UNROLL for (int s = 0; s < 2; s++) state.round(a[s], step + s);
      UNROLL for (int t = 0; t < TOKENS / COLUMNS; t++) {
        Matrix::B keys[2], queries[2];
        load_b_for_acc(keys, &shared.k[t * COLUMNS][32 * step], KEY_LINE);
        UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(recalled[t], a[s], keys[s]);
        load_b_for_acc(queries, &shared.q[t * COLUMNS][32 * step], KEY_LINE);
        UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(outputs[t], a[s], queries[s]);
      }
    }
  }

  // Adds the residuals' shares in the solution's columns from `first` on.
  template <int TILES>
  static DEV void add_shares(AccTile (&to)[TILES], const Residuals& residuals, int first, const Shared& shared) {
    UNROLL for (int step = 0; step < State::STEPS; step++) {
      UNROLL for (int t = 0; t < TILES; t += STEP_TILES) {
        const u8* shares = &shared.solution[16 * step][2 * (first + t * COLUMNS)];
        multiply_transposed<T>(to + t, residuals[step], shares, SOLUTION_LINE);
      }
    }
  }

  static DEV void scan(const HeadRows<SCAN_ROWS>& own, int wave, Shared& shared) {
    State state(own, wave);
    const Factors& factors = shared.factors;
    sync_block();
    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS) {
      ByToken recalled = {}, outputs = {}, weighed;
      recall(state, recalled, outputs, shared);
      sync_block();

      Residuals residuals;
      state.weigh_values(weighed, shared.values, factors.value);
      State::subtract(residuals, weighed, recalled, factors.recall);
      state.decay(factors.decay);
      add_shares(state.tiles, residuals, 0, shared);
      State::scale(outputs, factors.query);
      state.confine(residuals, outputs, shared.values, factors);
      add_shares(outputs, residuals, DK, shared);
      State::scale(outputs, factors.output);
      for_accumulators(outputs, [&](f32 value, int row, int token) {
        ((T*)shared.results[token])[16 * wave + row] = from_f32<T>(value);
      });
      sync_block();
    }
    state.store();
  }

  static DEV void run(const DeltaArgs& args, Shared& shared) {
    HeadRows<SCAN_ROWS> own(args);
    if (!own.begin(THREADS)) return;
    const int wave = wave_index();
    wave < SCAN_WAVES ? scan(own, wave, shared) : feed(own, shared);
  }
};
