// The GEMM for many tokens, with wgmma and TMA.
//
// The weight is wgmma's first operand, the only one that may come from registers: each warp decodes one tile of 16
// rows. The activations are the second, TOKENS wide. A `Core` for their kind X multiplies them. A block has WARPGROUPS
// consumers, and one producer whose two busy threads feed the pipelines. A cluster of K_PARTS blocks splits the K of
// one work tile. Otherwise the grid is persistent, and a cluster of SHARERS blocks takes neighbouring rows for the same
// tokens, which TMA then reads once for them all.
//
// An expert's tokens vary in number, so a work tile with few of them takes narrower instructions.

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "epilogue.cuh"
#include "scheduler.cuh"
#include "store.cuh"
#include "tma_pipeline.cuh"
#include "wgmma_feed.cuh"
#include "wgmma_floats.cuh"
#include "wgmma_fp8.cuh"
#include "wgmma_int8.cuh"

// How the outputs leave: from registers, or by TMA, which needs an aligned y of 16 bits that holds no gates.
enum class Exit { DIRECT, TMA };

template <class F, class X, class Epilogue, template <int, int> class Scheduler, int TOKENS, int WARPGROUPS,
          int K_PARTS, int SHARERS, Exit EXIT, int W_STAGES, int X_STAGES>
struct GemmWgmma {
  // A small tile leaves registers over. A short kernel between two matmuls can then start beside the first and end
  // beside the second, whose weights load meanwhile.
  static constexpr bool LEAN = TOKENS * WARPGROUPS <= 128 && WARPGROUPS == 2;
  static constexpr int TILES = 4 * WARPGROUPS, THREADS = (TILES + (LEAN ? 2 : 4)) * WAVE, MIN_BLOCKS = 1,
                       CLUSTER = K_PARTS * SHARERS;
  static_assert(K_PARTS == 1 || SHARERS == 1);
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = TOKENS / 8;
  // Otherwise the producers give up their registers.
  static constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
  static constexpr int REGISTERS = WARPGROUPS == 2 ? 232 : WARPGROUPS == 3 ? 160 : 112;
  // TMA stores the output in boxes of a warpgroup's 64 rows by 32 or 64 tokens.
  static constexpr int BOX_TOKENS = TOKENS % 64 ? 32 : 64, BOXES = TOKENS > 64 ? 2 : 1;
  static constexpr bool SCALES_TOKENS = SAME<X, TokenFp8> || SAME<X, HadamardInt8>;
  using Math = Core<F, X>;
  using Tokens = TokenFeed<TOKENS, X_STAGES, SHARERS>;
  using Work = Scheduler<TOKENS, SHARERS * TILES>;
  using Reduce = ClusterReduce<K_PARTS, 1, K_PARTS == 1 ? 1 : TILES * GROUPS>;

  struct Shared {
    union {
      struct {
        typename Tokens::Stage x[X_STAGES];
        alignas(1024) u8 boxes[WARPGROUPS][BOXES][EXIT == Exit::TMA ? BOX_TOKENS : 1][128];
        alignas(1024) u8 weights[W_STAGES][TILES][F::BYTES];
      } tiles;
      typename Reduce::Parts parts;
    };
    Codebook<F> codebook;
    alignas(8) f32 token_scales[WARPGROUPS][SCALES_TOKENS ? 256 : 1];
    Reduce reduce;
    Pipeline<W_STAGES> weight_pipeline;
    Pipeline<X_STAGES> x_pipeline;
  };

  struct Cursors {
    typename Pipeline<W_STAGES>::Cursor w;
    typename Pipeline<X_STAGES>::Cursor x;
  };

  template <class Body>
  static DEV void for_each_work_tile(const LinearArgs& args, Body body) {
    for (u32 i = block_index() / CLUSTER; i < Work::count(args); i += block_count() / CLUSTER) {
      Work work = Work::at(args, i);
      if constexpr (SHARERS > 1) {
        const u32 first = block_index() % SHARERS * TILES;  // the host sees to it that each has some
        work.tile += first, work.tiles = min<u32>(work.tiles - first, TILES);
      }
      body(work);
    }
  }

  static DEV void run(const LinearArgs& args, Shared& shared) {
    const int wave = wave_index();
    const KRange<K_PARTS> range(args);

    start_next_kernel();
    if (thread_index() == 0) shared.weight_pipeline.init(TILES * WAVE);
    if (thread_index() == WAVE) shared.x_pipeline.init(SHARERS * WARPGROUPS);
    if (thread_index() == 2 * WAVE) shared.reduce.init();
    shared.codebook.template fill<THREADS>(args.codebook);
    ptx::fence_mbarrier_init();
    sync_block();
    if (SHARERS > 1) ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();  // every block's barriers exist
    if (thread_index() == 0) shared.reduce.expect(range.rank);

    if (wave >= TILES) {
      if constexpr (!LEAN) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
      if (wave == TILES && lane_index() == 0) feed_weights(args, shared, range);
      if (wave == TILES + 1 && lane_index() == 0) feed_activations(args, shared, range);
      sync_wave();
      if (CLUSTER > 1) ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();
    } else {
      if constexpr (!LEAN) ptx::setmaxnreg_inc<REGISTERS>();
      Cursors cursors;
      // Held over the whole loop, the wave's number would be spilled for the largest routed tile.
      for_each_work_tile(
          args, [&](Work work) { compute(args, shared, range, cursors, work, Work::ROUTED ? wave_index() : wave); });
      if (EXIT == Exit::TMA) ptx::cp_async_bulk_wait_group_read<0>();
      // A block must stay while another may still arrive at its barriers.
      if (SHARERS > 1) ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();
    }
  }

  // One warp's part of a work tile.
  static DEV void compute(const LinearArgs& args, Shared& shared, KRange<K_PARTS> range, Cursors& at, Work work,
                          int wave) {
    Accumulator acc[GROUPS] = {};
    const u32 tile = uniform(min<u32>(wave, work.tiles - 1));  // or it would be worked out again for each step
    const TileFeed<F, W_STAGES, TILES> tiles{shared.weight_pipeline, at.w, shared.tiles.weights,
                                             shared.codebook.entries(), tile};
    const auto multiply = [&](auto& first_acc) {
      const Tokens tokens{shared.x_pipeline, at.x, shared.tiles.x, shared.token_scales[wave / 4]};
      Math::multiply(first_acc, args, tokens, tiles, range.steps, work);
    };
    // Wider work tiles have no registers for a third loop.
    constexpr int NARROW = Work::ROUTED ? GROUPS / 2 : GROUPS, MIDDLE = Work::ROUTED && TOKENS == 64 ? 6 : GROUPS;
    if (NARROW < GROUPS && uniform(work.tokens) <= 8 * NARROW) {
      multiply((Accumulator(&)[NARROW])acc);
    } else if (MIDDLE < GROUPS && uniform(work.tokens) <= 8 * MIDDLE) {
      multiply((Accumulator(&)[MIDDLE])acc);
    } else {
      multiply(acc);
    }
    await_previous_kernel();
    const auto writer = writer_for<Epilogue, TOKENS>(args, work, wave);
    if constexpr (K_PARTS > 1) {
      ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();  // every pipeline is idle, and its memory free
      UNROLL for (int g = 0; g < GROUPS; g++)
          shared.reduce.send(shared.parts, range.rank, 0, wave * GROUPS + g, acc[g]);
      shared.reduce.template finish<GROUPS>(args, shared.parts, range.rank, 0, wave * GROUPS, writer);
    } else if constexpr (EXIT == Exit::TMA) {
      store_by_tma(acc, writer.bias, args, shared, work, wave);
    } else {
      UNROLL for (int g = 0; g < GROUPS; g++) writer.store(args, acc[g], 8 * g);
    }
  }

  static DEV void feed_weights(const LinearArgs& args, Shared& shared, KRange<K_PARTS> range) {
    typename Pipeline<W_STAGES>::Cursor w;
    if (SAME<F, Requantized>) await_previous_kernel();  // which writes them
    for_each_work_tile(args, [&](Work work) {
      stream_tiles<F, TOKENS <= 64>(args, shared.weight_pipeline, w, shared.tiles.weights, range, work.tile,
                                    work.tiles);
    });
  }

  static DEV void feed_activations(const LinearArgs& args, Shared& shared, KRange<K_PARTS> range) {
    typename Pipeline<X_STAGES>::Cursor x;
    ptx::prefetch_tensormap(args.x_map);
    const Tokens tokens{shared.x_pipeline, x, shared.tiles.x};
    const Run chunks = {range.first * Math::CHUNKS, range.steps * Math::CHUNKS};
    for_each_work_tile(args, [&](Work work) { tokens.copy(args, work.token, chunks); });
  }

  // The accumulators hold y transposed: stmatrix transposes them, and TMA clips the edges.
  static DEV void store_by_tma(Accumulator (&acc)[GROUPS], const f32 (&bias)[2], const LinearArgs& args, Shared& shared,
                               Work work, int wave) {
    constexpr bool GATED = Epilogue::GATING == Gating::INTERLEAVED;
    static_assert((GATED || Epilogue::GATING == Gating::NONE) && !Work::ROUTED);
    // Each of a warp's tiles gives a token one or two pieces of 8 outputs, which is a row for stmatrix.
    constexpr int PIECES = GATED ? 1 : 2, LINE = 64 * PIECES, GROUPS_AT_ONCE = 4 / PIECES;
    const int lane = lane_index(), warpgroup = wave / 4;
    const bool leader = thread_index() % 128 == 0;
    UNROLL for (int b = 0; b < TOKENS / BOX_TOKENS; b++) {
      auto& box = shared.tiles.boxes[warpgroup][b % BOXES];
      // After an odd number of boxes, a work tile's first is in the place of the previous one's last.
      if (leader && b == 0 && TOKENS / BOX_TOKENS % BOXES) ptx::cp_async_bulk_wait_group_read<0>();
      if (leader) ptx::cp_async_bulk_wait_group_read<BOXES - 1>();
      ptx::bar_sync(warpgroup + 1, 128);
      UNROLL for (int token = 0; token < BOX_TOKENS; token += 8 * GROUPS_AT_ONCE) {
        Vec<u32, 4> pairs;
        UNROLL for (int i = 0; i < 4; i++) {
          const f32* four = acc[(b * BOX_TOKENS + token) / 8 + i / PIECES];
          const auto value = [&](int p, int e) { return value_of<Epilogue>(args, four[2 * p + e], bias[p]); };
          const auto output = [&](int e) {
            return Epilogue::activate(GATED ? Epilogue::gate(args, value(0, e), value(1, e)) : value(i % 2, e));
          };
          pairs[i] = pack2<typename Epilogue::Output>(output(0), output(1));
        }
        const int line = token + lane / (8 * PIECES) * 8 + lane % 8;
        const int swizzled = (wave % 4 * PIECES + lane / 8 % PIECES) ^ lane % 8 * PIECES / 2;
        ptx::stmatrix_x4_trans((u8*)box + line * LINE + 16 * swizzled, pairs);
      }
      ptx::fence_proxy_async();
      ptx::bar_sync(warpgroup + 1, 128);
      if (leader) {
        const u32 column = 8 * PIECES * (work.tile + 4 * warpgroup);
        ptx::cp_async_bulk_tensor_store(args.y_map, column, work.token + b * BOX_TOKENS, box);
        ptx::cp_async_bulk_commit_group();
      }
    }
  }
};
