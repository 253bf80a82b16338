// Takes 64 rows of a head's state through a sequence's chunks, with wgmma and TMA, in the 16-bit type T.
//
// One warpgroup has the rows, one wave feeds it, and another writes its results. The chunks depend on each other, so
// all that counts is the chain from the state through the residuals to the next state. Whatever is off that chain, such
// as the last chunk's outputs, is done while a matmul runs.

#include "../../../../kernel/pipeline.cuh"
#include "wave_state.cuh"

template <class T>
struct DeltaScanWgmma {
  static constexpr int THREADS = (SCAN_WAVES + 2) * WAVE, MIN_BLOCKS = 1, STAGES = 6;
  using State = WaveState<T>;
  using ByToken = typename State::ByToken;
  using Residuals = typename State::Residuals;
  using Cursor = typename Pipeline<STAGES>::Cursor;
  using Rounded = Matrix::A[DK / 16];

  // 64 columns, swizzled as wgmma wants them.
  using Panel = u8[TOKENS][128];
  struct Stage {
    alignas(1024) Panel keys_and_queries[DK / 64][2], solution[ceil_div(SOLUTION_COLUMNS, 64)];
    // The results take their place.
    Values values;
    Factors factors;
  };
  struct Shared {
    Stage stages[STAGES];
    Pipeline<STAGES> pipeline;
    u64 finished[STAGES];
  };

  // TMA gives zeros for channels that an operand lacks, but past a sequence's end it gives the next one's tokens.
  static DEV void feed(const DeltaWgmmaArgs& args, const HeadRows<SCAN_ROWS>& own, Shared& shared) {
    Cursor at;
    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      const u32 token = own.sequence.start + first, number = chunk_number(args.common, own.sequence, first, own.head);
      u64* filled = shared.pipeline.claim(at, OFFSET_OF(Stage, factors) + sizeof(Factors));
      UNROLL for (u32 panel = 0; panel < DK / 64; panel++) {
        const Vec<u32, 4> corner = {64 * panel, token, own.key_head, 0};
        ptx::cp_async_bulk_tensor_load(stage.keys_and_queries[panel][0], args.k_map, corner, filled);
        ptx::cp_async_bulk_tensor_load(stage.keys_and_queries[panel][1], args.q_map, corner, filled);
      }
      ptx::cp_async_bulk_tensor_load(stage.values, args.v_map, {own.first_row, token, own.head, 0}, filled);
      UNROLL for (u32 panel = 0; 64 * panel < SOLUTION_COLUMNS; panel++) {
        ptx::cp_async_bulk_tensor_load(stage.solution[panel], args.solution_map, {64 * panel, 0, number, 0}, filled);
      }
      const Factors* factors = (const Factors*)args.common.factors + number;
      ptx::cp_async_bulk(&stage.factors, factors, sizeof(Factors), filled, ptx::createpolicy<false>());
    }
  }

  template <int TILES>
  static DEV void pin(AccTile (&tiles)[TILES]) {
    UNROLL for (int i = 0; i < 4 * TILES; i++) ptx::pin(tiles[i / 4][i % 4]);
  }
  template <int STEPS>
  static DEV void pin(Matrix::A (&steps)[STEPS]) {
    UNROLL for (int i = 0; i < 4 * STEPS; i++) ptx::pin(steps[i / 4][i / 2 % 2][i % 2]);
  }

  // Starts to multiply the state by the keys and by the queries.
  static DEV void start_recall(ByToken (&to)[2], Rounded& state, const Stage& stage) {
    auto& both = (AccTile(&)[2 * TOKENS / 8]) to;
    const u64 tile = ptx::swizzled_tile(stage.keys_and_queries, 0);
    pin(both), pin(state);
    ptx::wgmma_fence();
    UNROLL for (int step = 0; step < DK / 16; step++) {
      const u64 offset = step / 4 * sizeof stage.keys_and_queries[0] + step % 4 * 32;
      ptx::wgmma<T>(both, Matrix::registers(state[step]), tile + offset / 16);
    }
    ptx::wgmma_commit_group();
  }

  // Starts to add the residuals' shares in the solution's columns from this panel on.
  template <int TILES>
  static DEV void start_shares(AccTile (&to)[TILES], Residuals& residuals, const Panel& first) {
    pin(to), pin(residuals);
    ptx::wgmma_fence();
    UNROLL for (int step = 0; step < State::STEPS; step++) {
      ptx::wgmma_transposed<T>(to, Matrix::registers(residuals[step]), ptx::transposed_tile(first, sizeof first, step));
    }
    ptx::wgmma_commit_group();
  }

  // Hands a stage to the writer.
  static DEV void finish(ByToken& outputs, const TokenFactors& factors, int wave, u32 stage, Shared& shared) {
    const int lane = lane_index();
    State::scale(outputs, factors);
    UNROLL for (int step = 0; step < State::STEPS; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) { return outputs[2 * step + t][i]; });
      u8* line = shared.stages[stage].values[16 * step + lane / 16 * 8 + lane % 8];
      ptx::stmatrix_x4_trans(line + 32 * wave + lane / 8 % 2 * 16, Matrix::registers(a));
    }
    ptx::mbarrier_arrive(shared.finished + stage);
  }

  static DEV void scan(const HeadRows<SCAN_ROWS>& own, int wave, Shared& shared) {
    State state(own, wave);
    // These are of the last chunk, whose outputs have yet to get the residuals' shares.
    ByToken outputs = {};
    Residuals residuals = {};
    u32 last = 0;

    // Without this, the assembler would not let the loop touch the state while any wgmma runs.
    pin(state.tiles);
    ptx::wgmma_wait_group<0>();

    Cursor at;
    shared.pipeline.await(at);
    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS) {
      const Stage& stage = shared.stages[at.stage];
      const f32 decay = stage.factors.decay;
      const TokenFactors recall_factors(stage.factors.recall), query_factors(stage.factors.query);
      const TokenFactors output_factors(shared.stages[last].factors.output);
      ByToken weighed, products[2] = {};
      Rounded rounded;
      start_shares(outputs, residuals, shared.stages[last].solution[DK / 64]);
      UNROLL for (int step = 0; step < DK / 16; step++) state.round(rounded[step], step);
      start_recall(products, rounded, stage);
      state.decay(decay);
      state.weigh_values(weighed, stage.values, stage.factors.value);

      ptx::wgmma_wait_group<0>();
      pin(products[0]), pin(products[1]), pin(rounded), pin(outputs), pin(residuals);
      State::subtract(residuals, weighed, products[0], recall_factors);
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) State::cut(residuals, p, own.sequence.len - first);
      start_shares(state.tiles, residuals, stage.solution[0]);
      if (first) finish(outputs, output_factors, wave, last, shared);
      UNROLL for (int i = 0; i < TOKENS / 2; i++) outputs[i / 4][i % 4] = products[1][i / 4][i % 4];
      State::scale(outputs, query_factors);
      last = at.stage;
      at.advance();
      if (first + TOKENS < own.sequence.len) shared.pipeline.await(at);

      ptx::wgmma_wait_group<0>();
      pin(state.tiles), pin(residuals);
      state.confine(residuals, outputs, stage.values, stage.factors);
    }
    start_shares(outputs, residuals, shared.stages[last].solution[DK / 64]);
    ptx::wgmma_wait_group<0>();
    pin(outputs), pin(residuals);
    finish(outputs, shared.stages[last].factors.output, wave, last, shared);
    state.store();
  }

  static DEV void write(const HeadRows<SCAN_ROWS>& own, Shared& shared) {
    Cursor at;
    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS, at.advance()) {
      ptx::mbarrier_wait_parity(shared.finished + at.stage, at.phase);
      write_results<WAVE>(own, shared.stages[at.stage].values, first);
      // The stores needed what was loaded from the stage. A fence here would wait for the stores too.
      shared.pipeline.release(at.stage);
    }
  }

  static DEV void run(const DeltaWgmmaArgs& args, Shared& shared) {
    HeadRows<SCAN_ROWS> own(args.common);
    if (!own.begin(THREADS)) return;
    if (thread_index() == 0) {
      shared.pipeline.init(WAVE);
      UNROLL for (u64& barrier : shared.finished) ptx::mbarrier_init(&barrier, SCAN_WAVES * WAVE);
    }
    ptx::fence_mbarrier_init();
    sync_block();
    const int wave = wave_index();
    if (wave < SCAN_WAVES) {
      scan(own, wave, shared);
    } else if (wave > SCAN_WAVES) {
      write(own, shared);
    } else if (ptx::elect()) {
      feed(args, own, shared);
    }
  }
};
