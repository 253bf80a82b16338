// The product for many tokens on Hopper, with wgmma.
//
// The weight is wgmma's first operand, the only one that may come from registers: each warp decodes one tile of 16
// rows. The activations are the second, TOKENS wide. A `Core` for their kind X multiplies them. A block has
// WARPGROUPS that multiply, and one more whose two busy threads feed the rings. With CLUSTER = 1 the grid is
// persistent; otherwise each cluster splits the K of one job.
//
// An expert's tokens vary in number, so a routed job with few of them takes narrower products.

#include "../../../kernel/pipeline.cuh"
#include "../../../weight/gpu/decoders.cuh"
#include "arithmetic.cuh"
#include "scheduler.cuh"
#include "tma_pipeline.cuh"
#include "wgmma_feed.cuh"
#include "wgmma_floats.cuh"
#include "wgmma_fp8.cuh"

// How the sums leave. STAGED needs an aligned output of 16 bits.
enum class Exit { DIRECT, STAGED };

template <class F, class X, class Y, template <int, int> class Jobs, int TOKENS, int WARPGROUPS, int CLUSTER_,
          Exit EXIT, int W_STAGES, int X_STAGES>
struct GemmWgmma {
  // A small tile leaves registers over. A short kernel between two products can then start beside the first and end
  // beside the second, whose weights load meanwhile.
  static constexpr bool LEAN = TOKENS * WARPGROUPS <= 128 && WARPGROUPS == 2;
  static constexpr int TILES = 4 * WARPGROUPS, THREADS = (TILES + (LEAN ? 2 : 4)) * WAVE, MIN_BLOCKS = 1,
                       CLUSTER = CLUSTER_;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = TOKENS / 8;
  // Otherwise the producers give up their registers.
  static constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
  static constexpr int REGISTERS = WARPGROUPS == 2 ? 232 : WARPGROUPS == 3 ? 160 : 112;
  // The output is staged in boxes of a warpgroup's 64 rows by 32 or 64 tokens.
  static constexpr int BOX_TOKENS = TOKENS % 64 ? 32 : 64, BOXES = TOKENS > 64 ? 2 : 1;
  using Math = Core<F, X>;
  using Tokens = TokenFeed<TOKENS, X_STAGES>;
  using Job = Jobs<TOKENS, TILES>;
  using Gather = Exchange<CLUSTER, 1, CLUSTER == 1 ? 1 : TILES * GROUPS>;

  struct Shared {
    union {
      struct {
        typename Tokens::Slot x[X_STAGES];
        alignas(1024) u8 boxes[WARPGROUPS][BOXES][EXIT == Exit::STAGED ? BOX_TOKENS : 1][128];
        alignas(16) u8 weights[W_STAGES][TILES][F::BYTES];
      } tiles;
      typename Gather::Parts parts;
    };
    Codebook<F> codebook;
    Gather gather;
    Pipeline<W_STAGES> weight_pipeline;
    Pipeline<X_STAGES> x_pipeline;
  };

  struct Cursors {
    typename Pipeline<W_STAGES>::Cursor w;
    typename Pipeline<X_STAGES>::Cursor x;
  };

  template <class Body>
  static DEV void for_each_job(const LinearArgs& args, Body body) {
    for (u32 i = block_index() / CLUSTER; i < Job::count(args); i += block_count() / CLUSTER) body(Job::at(args, i));
  }

  static DEV void run(const LinearArgs& args, Shared& shared) {
    const int wave = wave_index();
    const Share<CLUSTER> share(args);

    start_next_kernel();
    if (thread_index() == 0) shared.weight_pipeline.init(TILES * WAVE);
    if (thread_index() == WAVE) shared.x_pipeline.init(WARPGROUPS);
    if (thread_index() == 2 * WAVE) shared.gather.init();
    shared.codebook.template fill<THREADS>(args.codebook);
    ptx::fence_mbarrier_init();
    sync_block();
    if (thread_index() == 0) shared.gather.expect(share.rank);

    if (wave >= TILES) {
      if constexpr (!LEAN) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
      if (wave == TILES && lane_index() == 0) feed_weights(args, shared, share);
      if (wave == TILES + 1 && lane_index() == 0) feed_activations(args, shared, share);
      sync_wave();
      if (CLUSTER > 1) ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();
    } else {
      if constexpr (!LEAN) ptx::setmaxnreg_inc<REGISTERS>();
      Cursors cursors;
      // Held over the whole loop, the wave's number would be spilled for the largest routed tile.
      for_each_job(args, [&](Job job) { work(args, shared, share, cursors, job, Job::ROUTED ? wave_index() : wave); });
      if (EXIT == Exit::STAGED) ptx::cp_async_bulk_wait_group_read<0>();
    }
  }

  // One warp's part of a job.
  static DEV void work(const LinearArgs& args, Shared& shared, Share<CLUSTER> share, Cursors& at, Job job, int wave) {
    Accumulator sums[GROUPS] = {};
    const u32 tile = uniform(min<u32>(wave, job.tiles - 1));  // or it would be worked out again for each step
    const TileFeed<F, W_STAGES, TILES> tiles{shared.weight_pipeline, at.w, shared.tiles.weights,
                                             shared.codebook.entries(), tile};
    const auto multiply = [&](auto& first_sums) {
      Math::multiply(first_sums, args, Tokens{shared.x_pipeline, at.x, shared.tiles.x}, tiles, share.steps, job.token);
    };
    // Wider jobs have no registers for a third loop.
    constexpr int NARROW = Job::ROUTED ? GROUPS / 2 : GROUPS, MIDDLE = Job::ROUTED && TOKENS == 64 ? 6 : GROUPS;
    if (NARROW < GROUPS && uniform(job.tokens) <= 8 * NARROW) {
      multiply((Accumulator(&)[NARROW])sums);
    } else if (MIDDLE < GROUPS && uniform(job.tokens) <= 8 * MIDDLE) {
      multiply((Accumulator(&)[MIDDLE])sums);
    } else {
      multiply(sums);
    }
    await_previous_kernel();
    const auto writer = job.template writer<Y>(args, wave);
    if constexpr (CLUSTER > 1) {
      ptx::barrier_cluster_arrive(), ptx::barrier_cluster_wait();  // every ring is idle, and its memory free
      UNROLL for (int g = 0; g < GROUPS; g++)
          shared.gather.send(shared.parts, share.rank, 0, wave * GROUPS + g, sums[g]);
      shared.gather.template finish<GROUPS>(args, shared.parts, share.rank, 0, wave * GROUPS, writer);
    } else if constexpr (EXIT == Exit::STAGED) {
      store_staged(sums, writer.bias, args, shared, job, wave);
    } else {
      UNROLL for (int g = 0; g < GROUPS; g++) writer.store(args, sums[g], 8 * g);
    }
  }

  static DEV void feed_weights(const LinearArgs& args, Shared& shared, Share<CLUSTER> share) {
    typename Pipeline<W_STAGES>::Cursor w;
    for_each_job(args, [&](Job job) {
      stream_tiles<F, TOKENS <= 64>(args, shared.weight_pipeline, w, shared.tiles.weights, share, job.tile, job.tiles);
    });
  }

  static DEV void feed_activations(const LinearArgs& args, Shared& shared, Share<CLUSTER> share) {
    typename Pipeline<X_STAGES>::Cursor x;
    ptx::prefetch_tensormap(args.x_map);
    const Tokens tokens{shared.x_pipeline, x, shared.tiles.x};
    const Run chunks = {share.first * Math::CHUNKS, share.steps * Math::CHUNKS};
    for_each_job(args, [&](Job job) { tokens.copy(args, job.token, chunks); });
  }

  // The sums hold y transposed: stmatrix turns them, and the tensor copy clips the edges.
  static DEV void store_staged(Accumulator (&sums)[GROUPS], const f32 (&bias)[2], const LinearArgs& args,
                               Shared& shared, Job job, int wave) {
    const int lane = lane_index(), warpgroup = wave / 4;
    const bool leader = thread_index() % 128 == 0;
    UNROLL for (int b = 0; b < TOKENS / BOX_TOKENS; b++) {
      auto& box = shared.tiles.boxes[warpgroup][b % BOXES];
      // After an odd number of boxes, a job's first is in the place of the last job's last.
      if (leader && b == 0 && TOKENS / BOX_TOKENS % BOXES) ptx::cp_async_bulk_wait_group_read<0>();
      if (leader) ptx::cp_async_bulk_wait_group_read<BOXES - 1>();
      ptx::bar_sync(warpgroup + 1, 128);
      UNROLL for (int token = 0; token < BOX_TOKENS; token += 16) {
        Vec<u32, 4> pairs;
        UNROLL for (int i = 0; i < 4; i++) {
          const f32* two = sums[(b * BOX_TOKENS + token) / 8 + i / 2] + i % 2 * 2;
          pairs[i] = pack2<Y>(fma(two[0], args.inverse_gain, bias[i % 2]), fma(two[1], args.inverse_gain, bias[i % 2]));
        }
        const int swizzled = (wave % 4 * 2 + lane / 8 % 2) ^ lane % 8;
        ptx::stmatrix_x4_trans(&box[token + lane / 16 * 8 + lane % 8][16 * swizzled], pairs);
      }
      ptx::fence_proxy_async();
      ptx::bar_sync(warpgroup + 1, 128);
      if (leader) {
        ptx::cp_async_bulk_tensor_store(args.y_map, 16 * job.tile + 64 * warpgroup, job.token + b * BOX_TOKENS, box);
        ptx::cp_async_bulk_commit_group();
      }
    }
  }
};
