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

  // A feeder's share of some lines, each of so many pieces of 16 bytes.
  template <int PIECES, int LINES = TOKENS>
  struct Share {
    static constexpr int PASSES = ceil_div(LINES * PIECES, FEEDERS);
    // As `Words`, AMD's compilers would keep these in memory.
    using Piece = u32[4];
    Piece held[PASSES];

    template <class Visit>
    DEV void for_pieces(Visit visit) {
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const u32 index = thread_index() % FEEDERS + pass * FEEDERS;
        if (LINES * PIECES % FEEDERS == 0 || index < LINES * PIECES) visit(held[pass], index / PIECES, index % PIECES);
      }
    }
    // Past `lines` and `pieces` it is zeros.
    DEV void fetch(const void* first, u64 stride, u32 lines = LINES, u32 pieces = PIECES) {
      for_pieces([&](Piece& own, u32 line, u32 piece) {
        Words words = {};
        if (line < lines && piece < pieces) words = ((const Words*)((const u8*)first + line * stride))[piece];
        UNROLL for (int i = 0; i < 4; i++) own[i] = words[i];
      });
    }
    DEV void stage(void* first, int stride) {
      for_pieces([&](Piece& own, u32 line, u32 piece) {
        ((Words*)((u8*)first + line * stride))[piece] = {own[0], own[1], own[2], own[3]};
      });
    }
  };

  static DEV void feed(const HeadRows<SCAN_ROWS>& own, Shared& shared) {
    const DeltaArgs& args = own.args;
    const u32 start = own.sequence.start, len = own.sequence.len;
    Share<DK / CHUNK> q = {}, k = {};
    Share<SOLUTION_COLUMNS / CHUNK> solution = {};
    Share<SCAN_ROWS / CHUNK> values = {};
    Share<sizeof(Factors) / 16, 1> factors = {};
    const auto fetch_for_recall = [&](u32 first) {
      if (first >= len) return;
      q.fetch(Row(args.q, start + first, own.key_head).start, args.q.strides[0], len - first, args.dk / CHUNK);
      k.fetch(Row(args.k, start + first, own.key_head).start, args.k.strides[0], len - first, args.dk / CHUNK);
    };
    const auto fetch_for_update = [&](u32 first) {
      if (first >= len) return;
      const u64 number = chunk_number(args, own.sequence, first, own.head);
      const u8* first_value = Row(args.v, start + first, own.head).start + 2 * own.first_row;
      values.fetch(first_value, args.v.strides[0], len - first, (args.dv - own.first_row) / CHUNK);
      solution.fetch((const Solution*)args.solutions + number, 2 * SOLUTION_COLUMNS);
      factors.fetch((const Factors*)args.factors + number, 0);
    };

    fetch_for_recall(0);
    fetch_for_update(0);
    ROLLED for (u32 first = 0;; first += TOKENS) {
      q.stage(shared.q, KEY_LINE);
      k.stage(shared.k, KEY_LINE);
      fetch_for_recall(first + TOKENS);
      sync_block();
      if (first) write_results<FEEDERS>(own, shared.results, first - TOKENS);
      if (first >= len) return;
      values.stage(shared.values, VALUE_LINE);
      solution.stage(shared.solution, SOLUTION_LINE);
      factors.stage(&shared.factors, 0);
      fetch_for_update(first + TOKENS);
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
