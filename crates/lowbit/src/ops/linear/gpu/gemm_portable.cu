// The GEMM for any M on any GPU, of a weight in the format F by activations of the kind X.
//
// A block computes TOKENS tokens by ROW_WAVES * TILES tiles of rows. No two waves need the same weights, so those go
// straight to registers. Activations are shared, and pass through a pipeline of STAGES in slices of up to MAX_CHUNKS.
// With few tokens there are too few rows to fill the GPU, so K_SPLIT sets of waves split K: in each round, each takes
// one step.

#pragma once

#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "mxfp4.cuh"
#include "partials.cuh"
#include "portable_feed.cuh"
#include "portable_weights.cuh"
#include "scheduler.cuh"
#include "store.cuh"

template <class F, class X, class Epilogue, template <int, int> class Scheduler, int TOKENS, int TILES, int ROW_WAVES,
          int K_SPLIT, int MAX_CHUNKS, int STAGES>
struct GemmPortable {
  using Math = Arithmetic<F, X>;
  using Work = Scheduler<TOKENS, ROW_WAVES * TILES>;
  static constexpr int WAVES = ROW_WAVES * K_SPLIT, THREADS = WAVES * WAVE;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = ceil_div(TOKENS, Matrix::COLUMNS);
  // Whether to test for each group of tokens that it exists: with experts few do, and without matrix cores each is
  // costly.
  static constexpr bool SPARING = Work::ROUTED || Matrix::COLUMNS < 8;

  static constexpr int TILE_CHUNKS = F::DEPTH / CHUNK_DEPTH<F>, CHUNKS = min(MAX_CHUNKS, TILE_CHUNKS);
  static constexpr int SLICES = TILE_CHUNKS / CHUNKS;
  using Feed = PortableFeed<THREADS, TOKENS, K_SPLIT, SLICES, CHUNKS * Math::CHUNK_BYTES, STAGES>;
  // With few tokens a chunk is too short to hide a load, and there are registers to spare.
  using Weights = PortableWeights<F, Math, TILES, K_SPLIT, TOKENS * TILES <= 32>;

  struct Shared {
    union {
      typename Feed::Stage stages[STAGES];
      Partials<K_SPLIT, K_SPLIT == 1 ? 1 : ROW_WAVES * GROUPS> partials;
    };
    Codebook<F> codebook;
  };
  using Accumulators = Accumulator[TILES][GROUPS];

  static DEV void multiply(Accumulators& acc, const typename Math::Weights (&weights)[TILES], const u8* first_line,
                           u32 tokens) {
    if constexpr ((SAME<X, f16> || SAME<X, bf16>) && TOKENS % 16 == 0 && !SPARING) {
      multiply_by_steps<X>(acc, weights, first_line, Feed::LINE);
    } else {
      // A group that is wider than the work tile repeats its last token.
      constexpr int LAST = TOKENS % Matrix::COLUMNS ? TOKENS - 1 : 0x7FFFFFFF;
      // In a wide tile, a test now and then also keeps the assembler from starting all the products, and spilling them.
      multiply_chunk<Math, SPARING ? 1 : 4>(acc, weights, {first_line, Feed::LINE, LAST},
                                            SPARING || TOKENS > 64 ? tokens : TOKENS);
    }
  }

  static DEV void main_loop(Accumulators& acc, const LinearArgs& args, const Work& work, u32 wave, Shared& shared) {
    const u32 k_set = K_SPLIT == 1 ? 0 : wave / ROW_WAVES, rounds = (args.steps + K_SPLIT - 1 - k_set) / K_SPLIT;
    Weights weights(args, {work.tile, work.tiles}, wave % ROW_WAVES * TILES, k_set, shared.codebook.entries());
    if (!Work::ROUTED) await_previous_kernel();
    Feed feed(args, {work.token, work.tokens}, shared.stages);

    ROLLED for (u32 round = 0; round < rounds; round++) {
      UNROLL for (int chunk = 0; chunk < TILE_CHUNKS; chunk++) {
        if (chunk % CHUNKS == 0) feed.begin_slice(round, chunk / CHUNKS);
        // After the barrier, so that no wave waits for another's weights.
        typename Math::Weights prepared[TILES];
        weights.prepare(prepared, round, chunk);
        issue_loads();
        multiply(acc, prepared, feed.lines(k_set) + chunk % CHUNKS * Math::CHUNK_BYTES, work.tokens);
        if (chunk % CHUNKS == CHUNKS - 1) feed.end_slice();
      }
    }
    // A set that has no step in the last round still feeds the others.
    if (K_SPLIT > 1 && rounds * K_SPLIT < args.steps) {
      ROLLED for (int slice = 0; slice < SLICES; slice++) feed.begin_slice(rounds, slice), feed.end_slice();
    }
    await_copies<0>();
  }

  static DEV void store(const Accumulators& acc, const LinearArgs& args, const Work& work, int wave, Shared& shared) {
    const int row_wave = wave % ROW_WAVES, k_set = wave / ROW_WAVES;
    UNROLL for (int t = 0; t < TILES; t++) {
      const auto writer = writer_for<Epilogue, TOKENS>(args, work, row_wave * TILES + t);
      if constexpr (K_SPLIT > 1) {
        sync_shared();
        UNROLL for (int g = 0; g < GROUPS; g++) shared.partials.put(k_set, row_wave * GROUPS + g, acc[t][g]);
        sync_shared();
      }
      UNROLL for (int g = 0; g < GROUPS; g++) {
        if constexpr (K_SPLIT == 1) {
          writer.store(args, acc[t][g], g * Matrix::COLUMNS);
        } else if (g % K_SPLIT == k_set) {
          writer.store(args, shared.partials.total(row_wave * GROUPS + g), g * Matrix::COLUMNS);
        }
      }
    }
  }

  static DEV void run(const LinearArgs& args, Shared& shared) {
    start_next_kernel();
    shared.codebook.template fill<THREADS>(args.codebook);
    if (Work::ROUTED && block_index() >= Work::count(args)) return;
    const Work work = Work::at(args, Work::ROUTED ? block_index() : swizzled_block_index());
    if (work.tokens == 0) return;
    const int wave = wave_index();
    Accumulators acc = {};
    if (args.steps) {
      main_loop(acc, args, work, wave, shared);
    } else {
      await_previous_kernel();
    }
    store(acc, args, work, wave, shared);
  }
};
