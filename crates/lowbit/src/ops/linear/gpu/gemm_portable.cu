// The GEMM for any M on any GPU, of a weight in the format F by activations of the kind X.
//
// A block computes TOKENS tokens by ROW_WAVES * TILES tiles of rows. No two waves need the same weights, so those go
// straight to registers. Activations are shared, and pass through a pipeline of STAGES in slices of up to MAX_CHUNKS.
// With few tokens there are too few rows to fill the GPU, so K_SPLIT sets of waves split K: in each round, each takes
// one step. Blocks split it too if the scheduler is `StreamedTiles`.

#pragma once

#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "block_scaled.cuh"
#include "in_runs.cuh"
#include "int8.cuh"
#include "int8_one_token.cuh"
#include "mxfp4.cuh"
#include "partials.cuh"
#include "portable_feed.cuh"
#include "portable_store.cuh"
#include "portable_token_feed.cuh"
#include "portable_weights.cuh"
#include "scheduler.cuh"
#include "store.cuh"
#include "stream_k.cuh"

// With few tokens a loop's time is that of its decoding, and on NVIDIA's matrix cores two kinds need less.
template <class F, class X, int TOKENS>
DEV auto portable_arithmetic() {
  constexpr bool HAS_MMA = Matrix::COLUMNS == 8;
  if constexpr (HAS_MMA && SAME<X, i8> && TOKENS == 1) {
    return OneInt8Token<F>();
  } else if constexpr (HAS_MMA && (SAME<X, f16> || SAME<X, bf16>) && HAS_FMA2<X> && F::CODEBOOK_BYTES > 0 &&
                       TOKENS <= 32) {
    return InRuns<F, X>();
  } else {
    return Arithmetic<F, X>();
  }
}

// The kinds of activations, other than int8, that take dot products with the weight's codes and scale those by groups.
template <class X>
constexpr bool SCALES_PRODUCTS = false;
template <class T>
constexpr bool SCALES_PRODUCTS<Exact<T>> = true;
template <class T>
constexpr bool SCALES_PRODUCTS<Coarse<T>> = true;

template <class F, class X, class Epilogue, template <int, int> class Scheduler, int TOKENS, int TILES, int ROW_WAVES,
          int K_SPLIT, int MAX_CHUNKS, int STAGES>
struct GemmPortable {
  using Math = decltype(portable_arithmetic<F, typename Int8Encoding<X>::As, TOKENS>());
  using Work = Scheduler<TOKENS, ROW_WAVES * TILES>;
  static constexpr int WAVES = ROW_WAVES * K_SPLIT, THREADS = WAVES * WAVE;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = ceil_div(TOKENS, Matrix::COLUMNS);
  // Whether to test for each group of tokens that it exists: with experts few do, and without matrix cores each is
  // costly.
  static constexpr bool SPARING = Work::ROUTED || !Matrix::HAS_CORES;

  static constexpr int TILE_CHUNKS = TILE_CHUNKS_OF<F, Math>;
  static constexpr int CHUNKS = TOKENS == 1 ? TILE_CHUNKS : min(MAX_CHUNKS, TILE_CHUNKS);
  static constexpr bool READS_RUNS = requires { requires Math::READS_RUNS; };
  // With less padding, two stages of whole steps of int8 just fit in a GeForce's 99 KiB.
  static constexpr bool SHARES_PADDING = SAME<X, i8> && HAS_ASYNC_COPIES && TOKENS >= 64;
  using Feed = Either<
      TOKENS == 1,
      PortableTokenFeed<typename Int8Encoding<X>::From, ROW_WAVES, K_SPLIT, F::DEPTH, CHUNKS * Math::CHUNK_BYTES>,
      PortableFeed<THREADS, TOKENS, K_SPLIT, TILE_CHUNKS / CHUNKS, CHUNKS * Math::CHUNK_BYTES, STAGES, READS_RUNS,
                   SHARES_PADDING>>;
  // Each buffer has its own copy of a round's code. Without matrix cores, two copies of a round of more chunks than
  // this, over all tokens, run slower than one, probably because they outgrow the instruction cache.
  static constexpr int MAX_SHORT_ROUND_CHUNKS = 16;
  static constexpr bool HAS_SHORT_ROUNDS = Matrix::HAS_CORES || TOKENS * TILE_CHUNKS <= MAX_SHORT_ROUND_CHUNKS;
  // With few tokens a chunk is too short to hide a load, and there are registers to spare.
  static constexpr int BUFFERS = TOKENS * TILES <= 32 && HAS_SHORT_ROUNDS ? 2 : 1;
  // Whether a pair of tiles wants nearly all of a lane's registers. Whether those suffice depends on the format and the
  // compiler; if they do not, the wave takes the tiles in turn, and loads their successors after both.
  static constexpr bool CROWDED = TILES > 1 && TILES * GROUPS * Matrix::ACCS >= (SAME<X, i8> ? 64 : 128);
  static constexpr bool TILES_TAKE_TURNS = CROWDED && HAS_SPILLED;
  // With few tokens the loop waits for memory, so an SM should hold 16 waves. NVIDIA's assembler would give those up
  // for the registers to fetch all of a tile's scales at once. With many scales or tokens, a test before each chunk
  // stops it.
  static constexpr bool WANTS_WAVES = SAME<X, i8> && HAS_ASYNC_COPIES && TOKENS > 1 && TOKENS <= 16 && !HAS_SPILLED;
  // The same test keeps the assembler from starting a whole step's dot products before it scales any.
  static constexpr bool SPILLS_PRODUCTS = HAS_SPILLED && SCALES_PRODUCTS<X>;
  static constexpr bool TESTS_CHUNKS =
      BUFFERS == 2 && (SPILLS_PRODUCTS || (WANTS_WAVES && (F::GROUP == 16 || TOKENS > 8)));
  static constexpr int MIN_BLOCKS = WANTS_WAVES ? 16 / WAVES : CROWDED;
  using Weights = PortableWeights<F, Math, TILES, K_SPLIT, BUFFERS>;

  using Runs = RunWriter<Epilogue, TILES>;
  static constexpr bool WRITES_RUNS = TOKENS >= 64 && !Work::ROUTED && Runs::CAN_SERVE;

  struct Shared {
    union {
      typename Feed::Storage feed;
      Partials<K_SPLIT, K_SPLIT == 1 ? 1 : ROW_WAVES * GROUPS> partials;
      typename Runs::Staging staging[WRITES_RUNS ? WAVES : 1];
    };
    Codebook<F> codebook;
  };
  using Accumulators = Accumulator[TILES][GROUPS];

  static DEV Lines lines_from(const u8* first) {
    // A group that is wider than the work tile repeats its last token.
    Lines lines = {first, Feed::LINE, TOKENS % Matrix::COLUMNS ? TOKENS - 1 : 0x7FFFFFFF};
    if (SHARES_PADDING) lines.group_stride = CHUNKS * Math::CHUNK_BYTES;
    return lines;
  }

  template <int COUNT>
  static DEV void multiply(Accumulator (&acc)[COUNT][GROUPS], const typename Math::Weights (&weights)[COUNT],
                           const u8* first_line, u32 tokens) {
    if constexpr ((SAME<X, f16> || SAME<X, bf16>) && !READS_RUNS && TOKENS % 16 == 0 && !SPARING) {
      multiply_by_steps<X>(acc, weights, first_line, Feed::LINE);
    } else {
      // In a wide tile, a test now and then also keeps the assembler from starting all the products, and spilling them.
      constexpr int RUN = SPARING || TILES * GROUPS > 16 ? 1 : 4 / TILES;
      multiply_chunk<Math, RUN>(acc, weights, lines_from(first_line), SPARING || GROUPS * TILES > 8 ? tokens : TOKENS);
    }
  }

  static DEV void run_round(Accumulators& acc, Weights& weights, int buffer, Feed& feed, u32 k_set, u32 tokens,
                            bool has_next) {
    constexpr int AT_ONCE = TILES_TAKE_TURNS ? 1 : TILES;
    // With one stage, every round reads the same addresses. In f32 they are many, and hiprtc would hold them all.
    if (STAGES == 1 && SAME<X, f32>) settle(k_set);
    StepEnd<Math, GROUPS> step_end;
    UNROLL for (int chunk = 0; chunk < TILE_CHUNKS; chunk++) {
      if (chunk % CHUNKS == 0) feed.begin_slice(chunk / CHUNKS);
      UNROLL for (int first = 0; first < TILES; first += AT_ONCE) {
        if (TESTS_CHUNKS && chunk > 0 && chunk * Math::CHUNK_BYTES >= weights.args.x_row_bytes) continue;
        // After the barrier, so that no wave waits for another's weights.
        typename Math::Weights prepared[AT_ONCE];
        weights.prepare(prepared, first, buffer, chunk);
        if (!TILES_TAKE_TURNS) weights.refill(buffer, chunk, has_next);
        issue_loads();
        const u8* first_line = feed.lines(k_set) + chunk % CHUNKS * Math::CHUNK_BYTES;
        multiply((Accumulator(&)[AT_ONCE][GROUPS])acc[first], prepared, first_line, tokens);
      }
      if (TILES_TAKE_TURNS) weights.refill(buffer, chunk, has_next);
      if (chunk % CHUNKS == CHUNKS - 1) {
        step_end.gather(lines_from(feed.lines(k_set)), chunk + 1 - CHUNKS, CHUNKS);
        feed.end_slice();
      }
    }
    step_end.apply(acc, weights.buffers[buffer]);
  }

  static DEV void main_loop(Accumulators& acc, const LinearArgs& args, const Work& work, Run steps, u32 wave,
                            Shared& shared) {
    const u32 k_set = K_SPLIT == 1 ? 0 : wave / ROW_WAVES, rounds = (steps.length + K_SPLIT - 1 - k_set) / K_SPLIT;
    const u32 first_step = steps.first + min(k_set, steps.length - 1);
    Weights weights(args, {work.tile, work.tiles}, wave % ROW_WAVES * TILES, first_step, shared.codebook.entries());
    if (!Work::ROUTED) await_previous_kernel();
    Feed feed(args, {work.token, work.tokens}, steps, wave, shared.feed);
    if (TOKENS == 1 && F::CODEBOOK_BYTES > 0) sync_shared();

    ROLLED for (i32 left = rounds; left > 0; left -= BUFFERS) {
      run_round(acc, weights, 0, feed, k_set, work.tokens, left > 1);
      if (BUFFERS == 1) continue;
      if (left == 1) break;
      run_round(acc, weights, BUFFERS - 1, feed, k_set, work.tokens, left > 2);
    }
    if (K_SPLIT > 1 && rounds * K_SPLIT < steps.length) feed.idle_round();
    await_copies<0>();
  }

  // The sets of waves take the groups of tokens in turn. Each is left with the totals of its own, tile by tile.
  static constexpr int OWNED = ceil_div(GROUPS, K_SPLIT);
  using Totals = Accumulator[TILES * OWNED];

  static DEV void add_sets(Totals& totals, const Accumulators& acc, int wave, Shared& shared) {
    const int first = wave % ROW_WAVES * GROUPS, k_set = wave / ROW_WAVES;
    const auto keep = [](Accumulator& total, const auto& values) {
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) total[i] = values[i];
    };
    UNROLL for (int t = 0; t < TILES; t++) {
      if constexpr (K_SPLIT == 1) {
        UNROLL for (int g = 0; g < GROUPS; g++) keep(totals[t * OWNED + g], acc[t][g]);
      } else {
        sync_shared();
        UNROLL for (int g = 0; g < GROUPS; g++) shared.partials.put(k_set, first + g, acc[t][g]);
        sync_shared();
        UNROLL for (int i = 0; i < OWNED; i++) {
          if (has_group(wave, i)) keep(totals[t * OWNED + i], shared.partials.total(first + group_of(wave, i)));
        }
      }
    }
    if (WRITES_RUNS) sync_shared();
  }
  static DEV int group_of(int wave, int i) { return K_SPLIT == 1 ? i : i * K_SPLIT + wave / ROW_WAVES; }
  static DEV bool has_group(int wave, int i) { return GROUPS % K_SPLIT == 0 || group_of(wave, i) < GROUPS; }

  static DEV void store(const Totals& totals, const LinearArgs& args, const Work& work, int wave, Shared& shared) {
    const int first_tile = wave % ROW_WAVES * TILES;
    if (WRITES_RUNS && Runs::suits(args, work.tile + first_tile)) {
      const Runs writer(args, work.tile + first_tile, {work.token, work.tokens});
      UNROLL for (int i = 0; i < OWNED; i++) {
        if (!has_group(wave, i)) break;
        UNROLL for (int t = 0; t < TILES; t++) writer.stage(args, shared.staging[wave], t, totals[t * OWNED + i]);
        writer.flush(args, shared.staging[wave], group_of(wave, i) * Matrix::COLUMNS);
      }
      return;
    }
    UNROLL for (int t = 0; t < TILES; t++) {
      const auto writer = writer_for<Epilogue, TOKENS>(args, work, first_tile + t);
      UNROLL for (int i = 0; i < OWNED; i++) {
        if (has_group(wave, i)) writer.store(args, totals[t * OWNED + i], group_of(wave, i) * Matrix::COLUMNS);
      }
    }
  }

  static DEV void run_whole(const LinearArgs& args, Shared& shared) {
    if (Work::ROUTED && block_index() >= Work::count(args)) return;
    const Work work = Work::at(args, Work::ROUTED ? block_index() : swizzled_block_index());
    if (work.tokens == 0) return;
    const int wave = wave_index();
    Accumulators acc = {};
    if (args.steps) {
      main_loop(acc, args, work, {0, args.steps}, wave, shared);
    } else {
      await_previous_kernel();
    }
    Totals totals = {};
    add_sets(totals, acc, wave, shared);
    store(totals, args, work, wave, shared);
  }

  static DEV void run_parts(const LinearArgs& args, Shared& shared) {
    const u32 tile_rounds = ceil_div<u32>(args.steps, K_SPLIT);
    ROLLED for (u32 done = 0;;) {
      const auto find_part = [&] { return StreamPart::after(args, tile_rounds, Work::count(args), done); };
      StreamPart part = find_part();
      const u32 first = part.rounds.first * K_SPLIT;
      Accumulators acc = {};
      const Run steps = {first, min(part.rounds.length * K_SPLIT, args.steps - first)};
      main_loop(acc, args, Work::at(args, part.work_tile), steps, wave_index(), shared);
      // Finding these again spares the loop their registers.
      const int wave = wave_index();
      keep(done);
      part = find_part();
      Totals totals = {};
      add_sets(totals, acc, wave, shared);
      if (has_group(wave, 0) && part.join<WAVES>(args, wave, totals)) {
        store(totals, args, Work::at(args, part.work_tile), wave, shared);
      }
      if (part.is_last_of_block) return;
      done += part.rounds.length;
      sync_shared();
    }
  }

  static DEV void run(const LinearArgs& args, Shared& shared) {
    start_next_kernel();
    shared.codebook.template fill<THREADS>(args.codebook);
    if constexpr (Work::STREAMED) {
      run_parts(args, shared);
    } else {
      run_whole(args, shared);
    }
  }
};
