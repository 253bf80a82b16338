// Takes 64 rows of a head's state through a sequence's chunks, on any matrix cores, in the 16-bit type T.
//
// While the waves work on one chunk in shared memory, the next is on its way to their registers.

#include "wave_state.cuh"

template <class T>
struct DeltaScan {
  static constexpr int THREADS = SCAN_WAVES * WAVE, MIN_BLOCKS = 1, COLUMNS = Matrix::COLUMNS;
  static constexpr bool AWAITS_ITSELF = true;
  using State = WaveState<T>;

  // This thread's share of a chunk's lines, each of so many pieces of 16 bytes.
  template <int PIECES, int LINES = TOKENS>
  struct Share {
    static constexpr int PASSES = ceil_div(LINES * PIECES, THREADS);
    // As `Words`, AMD's compilers would keep these in memory.
    using Piece = u32[4];
    Piece held[PASSES];

    template <class Visit>
    DEV void for_pieces(Visit visit) {
      // Compilers would otherwise work out every address before the main loop, and spill them.
      u32 thread = thread_index();
      settle(thread), keep(thread);
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const u32 index = thread + pass * THREADS;
        if (LINES * PIECES % THREADS == 0 || index < LINES * PIECES) visit(held[pass], index / PIECES, index % PIECES);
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

  struct Shared {
    alignas(16) u8 q[TOKENS][KEY_LINE], k[TOKENS][KEY_LINE], solution[TOKENS][SOLUTION_LINE];
    alignas(16) Values values;
    Factors factors;
    alignas(16) Results results[SCAN_WAVES];
  };

  struct Inputs {
    Share<DK / CHUNK> q, k;
    Share<SOLUTION_COLUMNS / CHUNK> solution;
    Share<SCAN_ROWS / CHUNK> values;
    Share<sizeof(Factors) / 16, 1> factors;

    DEV void fetch(const HeadRows<SCAN_ROWS>& own, u32 first) {
      const DeltaArgs& args = own.args;
      const u32 start = own.sequence.start + first, len = own.sequence.len - first;
      const u64 number = chunk_number(args, own.sequence, first, own.head);
      q.fetch(Row(args.q, start, own.key_head).start, args.q.strides[0], len, args.dk / CHUNK);
      k.fetch(Row(args.k, start, own.key_head).start, args.k.strides[0], len, args.dk / CHUNK);
      const u8* first_value = Row(args.v, start, own.head).start + 2 * own.first_row;
      values.fetch(first_value, args.v.strides[0], len, (args.dv - own.first_row) / CHUNK);
      solution.fetch((const Solution*)args.solutions + number, 2 * SOLUTION_COLUMNS);
      factors.fetch((const Factors*)args.factors + number, 0);
    }
    DEV void stage(Shared& shared) {
      q.stage(shared.q, KEY_LINE);
      k.stage(shared.k, KEY_LINE);
      values.stage(shared.values, VALUE_LINE);
      solution.stage(shared.solution, SOLUTION_LINE);
      factors.stage(&shared.factors, 0);
    }
  };

  // Multiplies the state by the keys and by the queries.
  static DEV void recall(const State& state, typename State::ByToken& recalled, typename State::ByToken& outputs,
                         const Shared& shared) {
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
  static DEV void add_shares(AccTile (&to)[TILES], const typename State::Residuals& residuals, int first,
                             const Shared& shared) {
    UNROLL for (int step = 0; step < State::STEPS; step++) {
      UNROLL for (int t = 0; t < TILES; t += STEP_TILES) {
        const u8* shares = &shared.solution[16 * step][2 * (first + t * COLUMNS)];
        multiply_transposed<T>(to + t, residuals[step], shares, SOLUTION_LINE);
      }
    }
  }

  static DEV void run(const DeltaArgs& args, Shared& shared) {
    const HeadRows<SCAN_ROWS> own(args);
    if (!own.begin(THREADS)) return;
    Inputs inputs = {};
    inputs.fetch(own, 0);
    State state(own, wave_index());
    Results& results = shared.results[state.wave];

    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS) {
      sync_block();
      inputs.stage(shared);
      if (first + TOKENS < own.sequence.len) inputs.fetch(own, first + TOKENS);
      sync_block();

      typename State::ByToken recalled = {}, outputs = {}, weighed;
      typename State::Residuals residuals;
      recall(state, recalled, outputs, shared);
      state.weigh_values(weighed, shared.values, shared.factors);
      State::subtract(residuals, weighed, recalled, shared.factors);
      state.decay(shared.factors);
      add_shares(state.tiles, residuals, 0, shared);

      State::scale(outputs, shared.factors.query);
      state.confine(residuals, outputs, shared.values, shared.factors);
      add_shares(outputs, residuals, DK, shared);
      State::scale(outputs, shared.factors.output);
      for_accumulators(outputs, [&](f32 value, int row, int token) { ((T*)results[token])[row] = from_f32<T>(value); });
      sync_wave();
      state.write(results, first);
    }
    state.store();
  }
};
