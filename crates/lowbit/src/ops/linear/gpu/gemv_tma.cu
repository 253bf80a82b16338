// The GEMV for at most TOKENS tokens, with TMA. Its time is that of reading the weight.
//
// The tiles of rows are dealt evenly to the blocks, at most ROW_WAVES * TILES each. One warp streams their weights into
// a pipeline by TMA, without waiting for the previous kernel. A block takes at most half an SM, so with PDL that
// pipeline fills while the previous matmul still runs. Another warp feeds the activations. The rest multiply with
// mma.sync, in K_SPLIT sets that take K's steps in turn. CLUSTER blocks split K further, so that each reads less of x.
//
// Activations that it encodes itself must fit in their pipeline all at once. The warps that multiply then bring them,
// as they do the result of a folded norm.

#pragma once

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "gemv_arithmetic.cuh"
#include "gemv_norm.cuh"
#include "int8.cuh"
#include "mxfp4.cuh"
#include "scheduler.cuh"
#include "store.cuh"
#include "tma_pipeline.cuh"

template <class F, class X, class Epilogue, template <int, int> class Scheduler, int TOKENS, int TILES, int ROW_WAVES,
          int K_SPLIT, int CLUSTER_, int W_STAGES, int X_STAGES, int COPIES>
struct GemvTma {
  using As = typename Encoded<X>::As;
  using Math = decltype(arithmetic_for_few<F, As, TOKENS>());
  static constexpr int WAVES = ROW_WAVES * K_SPLIT, THREADS = (WAVES + 2) * WAVE, MIN_BLOCKS = 2, CLUSTER = CLUSTER_;
  static constexpr bool AWAITS_ITSELF = true, SPREADS = true;
  static constexpr bool FEEDS_X = SAME<X, As>, NORMS = SAME<X, Normed<As>>, ENCODES = !FEEDS_X && !NORMS;
  static constexpr int GROUPS = (TOKENS + 7) / 8, CHUNKS = F::DEPTH / 64;
  static constexpr bool IN_16_BITS = SAME<As, f16> || SAME<As, bf16>, ONE_TOKEN = SAME<Math, OneToken<F, As>>;
  // TMA fetches a little too much of each token, which puts neighbouring tokens in different banks.
  static constexpr int STEP_BYTES = CHUNKS * Math::CHUNK_BYTES;
  static constexpr int LINE = STEP_BYTES + (IN_16_BITS && F::CODEBOOK_BYTES > 0 ? 64 : 16);
  static_assert(W_STAGES % K_SPLIT == 0 && X_STAGES % K_SPLIT == 0,
                "a wait on a parity needs one set of waves for each stage");
  // Where registers are short, the loop tests each chunk for the end of K. That keeps the assembler from starting them
  // all at once, and spilling.
  static constexpr bool CROWDED = !IN_16_BITS || ONE_TOKEN || (GROUPS > 1 && F::BYTES > 3 * 1024);
  using Work = Scheduler<TOKENS, ROW_WAVES * TILES>;
  using Reduce = ClusterReduce<CLUSTER, K_SPLIT, ROW_WAVES * TILES * GROUPS>;

  struct alignas(128) Activations {
    u8 lines[TOKENS][LINE];
  };
  struct Buffers {
    union {
      Activations x[X_STAGES];
      NormedRow<As, NORMS> normed;
    };
    alignas(16) u8 weights[W_STAGES][ROW_WAVES * TILES][F::BYTES];
    typename Reduce::Parts parts;
    Codebook<F, COPIES> codebook;
    Reduce reduce;
    Pipeline<W_STAGES> weight_pipeline;
    Pipeline<X_STAGES> x_pipeline;
  };
  union Shared {
    Buffers buffers;
    // With room for a third block, an SM could be given two of the same matmul.
    u8 over_a_third[SHARED_PER_SM / 3];
  };

  static DEV void encode(const LinearArgs& args, Buffers& shared, KRange<CLUSTER> range) {
    using Piece = Vec<u32, 4>;
    constexpr u32 PIECES = STEP_BYTES / sizeof(Piece), TEAM = WAVES * WAVE, BATCH = TOKENS > 16 ? 8 : GROUPS * 2;
    ROLLED for (u32 first = 0; first < range.steps * TOKENS * PIECES; first += BATCH * TEAM) {
      await_previous_kernel();
      Piece pieces[BATCH] = {};
      const auto for_each = [&](auto visit) {
        UNROLL for (u32 i = 0; i < BATCH; i++) {
          const u32 index = first + i * TEAM + thread_index(), line = index / PIECES;
          visit(pieces[i], line / TOKENS, line % TOKENS, index % PIECES * (u32)sizeof(Piece));
        }
      };
      for_each([&](Piece& piece, u32 step, u32 token, u32 byte) {
        byte += (range.first + step) * STEP_BYTES;
        const Piece* source = (const Piece*)((const u8*)args.x + token * args.x_stride + byte);
        if (step < range.steps && token < args.m && byte < args.x_row_bytes) piece = *source;
      });
      for_each([&](Piece& piece, u32 step, u32 token, u32 byte) {
        round_block<typename Encoded<X>::From, 4, 1>([&](int i) -> u32& { return piece[i]; });
        if (step < range.steps) *(Piece*)&shared.x[step].lines[token][byte] = piece;
      });
    }
    ptx::bar_sync(1, TEAM);
  }

  static DEV Work work_of(const LinearArgs& args, u32 block) {
    return Work::dealt(args, block / CLUSTER, block_count() / CLUSTER);
  }

  static DEV void run(const LinearArgs& args, Shared& padded) {
    Buffers& shared = padded.buffers;
    const int wave = wave_index();
    const KRange<CLUSTER> range(args);

    start_next_kernel();
    if (thread_index() == 0) shared.weight_pipeline.init(ROW_WAVES * WAVE);
    if (thread_index() == WAVE) shared.x_pipeline.init(ROW_WAVES * WAVE);
    if (thread_index() == 2 * WAVE) shared.reduce.init();
    if (thread_index() == WAVE && FEEDS_X) ptx::prefetch_tensormap(args.x_map);
    shared.codebook.template fill<THREADS>(args.codebook);
    ptx::fence_mbarrier_init();
    sync_block();
    if (thread_index() == 0) shared.reduce.expect(range.rank);
    Work work = work_of(args, block_index());
    if (Work::ROUTED && work.tokens == 0) return;
    if (CLUSTER > 1) ptx::barrier_cluster_arrive();

    Accumulator acc[TILES][GROUPS] = {};
    const u32 own_tile = wave % ROW_WAVES * TILES, k_set = wave / ROW_WAVES;
    typename Pipeline<W_STAGES>::Cursor w;
    typename Pipeline<X_STAGES>::Cursor x;
    if (wave < WAVES) {
      if constexpr (ENCODES) encode(args, shared, range);
      if constexpr (NORMS) {
        if (wave < shared.normed.WAVES) shared.normed.fill(args, args.steps * F::DEPTH);
        ptx::bar_sync(1, WAVES * WAVE);
      }
      w.stage = x.stage = k_set;
      for (u32 step = k_set; step < range.steps; step += K_SPLIT, w.advance(K_SPLIT), x.advance(K_SPLIT)) {
        Tile<F> loaded[TILES];
        shared.weight_pipeline.await(w);
        // A wave with no tile of its own repeats the last, so that it reads nothing unwritten.
        UNROLL for (int t = 0; t < TILES; t++) loaded[t].load(
            shared.weights[w.stage][min(own_tile + t, work.tiles - 1)], shared.codebook.entries());
        shared.weight_pipeline.release_loaded(w.stage);
        Math math[TILES];
        UNROLL for (int t = 0; t < TILES; t++) math[t].set(loaded[t], args.gain);
        if (FEEDS_X) shared.x_pipeline.await(x);
        Lines lines{shared.x[x.stage].lines[0], LINE, TOKENS == 1 ? 0 : (int)work.tokens - 1};
        if constexpr (NORMS) lines.first = (const u8*)shared.normed.chunks + (range.first + step) * STEP_BYTES;
        if (CROWDED) lines.chunks = ceil_div<u64>(args.x_row_bytes, Math::CHUNK_BYTES) - (range.first + step) * CHUNKS;
        if constexpr (ONE_TOKEN) {
          const typename Math::Spans spans(lines.first);
          UNROLL for (int t = 0; t < TILES; t++) math[t].accumulate(acc[t][0], spans, lines.chunks);
        } else {
          accumulate<CHUNKS>(acc, math, lines);
        }
        if (FEEDS_X) shared.x_pipeline.release_loaded(x.stage);
      }
      if constexpr (ONE_TOKEN) {
        UNROLL for (int t = 0; t < TILES; t++) Math::finish(acc[t][0], args.gain);
      }
    } else if (wave == WAVES && lane_index() == 0) {
      stream_tiles<F, true>(args, shared.weight_pipeline, w, shared.weights, range, work.tile, work.tiles);
    } else if (FEEDS_X && lane_index() == 0) {
      for (u32 step = range.first; step < range.first + range.steps; step++, x.advance()) {
        u64* barrier = shared.x_pipeline.claim(x, work.tokens * LINE);
        await_previous_kernel();  // before the loop, it would hold up the arithmetic for the first copy
        ptx::cp_async_bulk_tensor_load(shared.x + x.stage, args.x_map, step * (STEP_BYTES / 8), work.token, barrier);
      }
    }
    sync_wave();
    if (CLUSTER > 1) ptx::barrier_cluster_wait();  // every block's barriers exist
    if (wave >= WAVES) return;

    UNROLL for (int i = 0; i < TILES * GROUPS; i++) {
      shared.reduce.send(shared.parts, range.rank, k_set, own_tile * GROUPS + i, acc[i / GROUPS][i % GROUPS]);
    }
    if constexpr (HAS_SPILLED && ONE_TOKEN && !Work::ROUTED) {
      // Finding it again spares the loop its registers.
      u32 block = block_index();
      keep(block);
      work = work_of(args, block);
    }
    await_previous_kernel();
    UNROLL for (int t = 0; t < TILES; t++) {
      if (own_tile + t >= work.tiles) break;
      const auto writer = writer_for<Epilogue, TOKENS>(args, work, own_tile + t);
      shared.reduce.template finish<GROUPS>(args, shared.parts, range.rank, (k_set + t) % K_SPLIT,
                                            (own_tile + t) * GROUPS, writer);
    }
  }

  // Frees the shared memory for another loop. The whole block calls it, after a barrier that follows `run`.
  static DEV void retire(Shared& padded) {
    Buffers& shared = padded.buffers;
    if (thread_index() == 0) {
      shared.weight_pipeline.retire(), shared.x_pipeline.retire();
      ptx::mbarrier_inval(&shared.reduce.arrived);
    }
    ptx::fence_proxy_async();
    sync_block();
  }
};
