// The GEMM for any M on any GPU, of a weight in the format F by activations of the kind X.
//
// A block computes TOKENS tokens by ROW_WAVES * TILES tiles of rows. No two waves need the same weights, so those go
// straight to registers, one tile ahead. Activations are shared, and are double-buffered in shared memory. With few
// tokens there are too few rows to fill the GPU, so K_SPLIT sets of waves split K, taking its steps in turn.

#pragma once

#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "mxfp4.cuh"
#include "partials.cuh"
#include "scheduler.cuh"
#include "store.cuh"

template <class F, class X, class Epilogue, template <int, int> class Scheduler, int TOKENS, int TILES, int ROW_WAVES,
          int K_SPLIT>
struct GemmPortable {
  using Math = Arithmetic<F, X>;
  using Work = Scheduler<TOKENS, ROW_WAVES * TILES>;
  static constexpr int WAVES = ROW_WAVES * K_SPLIT, THREADS = WAVES * WAVE;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = (TOKENS + Matrix::COLUMNS - 1) / Matrix::COLUMNS;
  // Whether to test for each group of tokens that it exists: with experts few do, and without matrix cores each is
  // costly.
  static constexpr bool SPARING = Work::ROUTED || Matrix::COLUMNS < 8;

  // A buffer holds a slice of a tile's depth: as many chunks as keep the pair within 40 KiB.
  static constexpr int MAX_BUFFER_BYTES = 18 * 1024;
  static constexpr int FIT = MAX_BUFFER_BYTES / (K_SPLIT * TOKENS * Math::CHUNK_BYTES),
                       TILE_CHUNKS = F::DEPTH / CHUNK_DEPTH<F>;
  static constexpr int CHUNKS = FIT >= TILE_CHUNKS ? TILE_CHUNKS : FIT >= 2 ? 2 : 1, SLICES = TILE_CHUNKS / CHUNKS;
  // The extra 16 bytes put neighbouring tokens in different banks.
  static constexpr int SLICE_BYTES = CHUNKS * Math::CHUNK_BYTES, LINE = SLICE_BYTES + 16;
  static constexpr int FRAGMENTS = ROW_WAVES * TILES * GROUPS;

  struct Shared {
    union {
      alignas(16) u8 x[2][K_SPLIT][TOKENS][LINE];
      Partials<K_SPLIT, K_SPLIT == 1 ? 1 : FRAGMENTS> partials;
    };
    Codebook<F> codebook;
  };

  static DEV void run(const LinearArgs& args, Shared& shared) {
    start_next_kernel();
    shared.codebook.template fill<THREADS>(args.codebook);
    if (Work::ROUTED && block_index() >= Work::count(args)) return;
    const Work work = Work::at(args, Work::ROUTED ? block_index() : swizzled_block_index());
    if (work.tokens == 0) return;
    const int wave = wave_index(), row_wave = wave % ROW_WAVES, k_set = wave / ROW_WAVES, tokens = work.tokens;
    const u32 first_tile = row_wave * TILES, rounds = ceil_div<u32>(args.steps, K_SPLIT);

    Tile<F> next[TILES];
    const auto fetch_weights = [&](u32 round) {
      const u32 step = min(round * K_SPLIT + k_set, args.steps - 1);
      UNROLL for (int t = 0; t < TILES; t++) {
        next[t].load(tile_address<F>(args, step, work.tile + min(first_tile + t, work.tiles - 1)),
                     shared.codebook.entries());
      }
    };
    // A thread keeps to one piece of 16 bytes, and goes down the tokens.
    const auto fetch_activations = [&](u32 slice) {
      constexpr u32 PIECES = SLICE_BYTES / 16, ACROSS = min<u32>(K_SPLIT * PIECES, THREADS), DOWN = THREADS / ACROSS;
      const u32 top = thread_index() / ACROSS;
      ROLLED for (u32 piece = thread_index() % ACROSS; piece < K_SPLIT * PIECES && top < DOWN; piece += ACROSS) {
        const u32 whose = piece / PIECES, byte = piece % PIECES * 16;
        const u64 offset = (u64)((slice / SLICES * K_SPLIT + whose) * SLICES + slice % SLICES) * SLICE_BYTES + byte;
        const bool inside = offset < args.x_row_bytes;
        const u8* source = (const u8*)args.x + (work.token + top) * args.x_stride + (inside ? offset : 0);
        UNROLL for (u32 token = top, i = 0; i < TOKENS; i += DOWN, token += DOWN, source += DOWN * args.x_stride) {
          if (token < tokens) copy_async(&shared.x[slice % 2][whose][token][byte], source, inside);
        }
      }
      commit_copies();
    };

    if (rounds) fetch_weights(0);
    if (!Work::ROUTED) await_previous_kernel();
    if (rounds) fetch_activations(0);

    Accumulator acc[TILES][GROUPS] = {};
    for (u32 round = 0; round < rounds; round++) {
      Math tiles[TILES];
      UNROLL for (int s = 0; s < SLICES; s++) {
        const u32 slice = round * SLICES + s;
        await_copies<0>();
        sync_block();
        if (slice + 1 < rounds * SLICES) fetch_activations(slice + 1);
        if (s == 0) {  // after the barrier, so that no wave waits for another's weights
          UNROLL for (int t = 0; t < TILES; t++) tiles[t].set(next[t], args.gain);
          if (round + 1 < rounds) fetch_weights(round + 1);
        }
        if (round * K_SPLIT + k_set < args.steps) {
          accumulate<SPARING>(acc, tiles, s * CHUNKS, CHUNKS, {shared.x[slice % 2][k_set][0], LINE, tokens - 1});
        }
      }
    }

    const int first_fragment = row_wave * TILES * GROUPS;
    if constexpr (K_SPLIT > 1) {
      sync_block();
      UNROLL for (int i = 0; i < TILES * GROUPS; i++)
          shared.partials.put(k_set, first_fragment + i, acc[i / GROUPS][i % GROUPS]);
      sync_block();
    }
    UNROLL for (int t = 0; t < TILES; t++) {
      const auto writer = writer_for<Epilogue, TOKENS>(args, work, first_tile + t);
      UNROLL for (int g = 0; g < GROUPS; g++) {
        const u32 token = g * Matrix::COLUMNS, i = t * GROUPS + g;
        if constexpr (K_SPLIT == 1) {
          writer.store(args, acc[t][g], token);
        } else if (i % K_SPLIT == k_set) {
          writer.store(args, shared.partials.total(first_fragment + i), token);
        }
      }
    }
  }
};
