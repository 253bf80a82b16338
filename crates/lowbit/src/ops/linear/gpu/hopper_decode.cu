// The product for at most TOKENS tokens on Hopper, where the time is that of reading the weight.
//
// The tiles of rows are dealt evenly to the blocks, at most ROW_WAVES * TILES each. One warp streams their weights into
// a ring by bulk copies, without waiting for the previous kernel; a block takes at most half a multiprocessor, so that
// ring fills while the previous product still runs. Another warp feeds the activations. The rest multiply with
// mma.sync, in K_SPLIT sets that take turns along K. CLUSTER blocks split K further, so that each reads less of x.

template <class F, class X, int TOKENS, int TILES, int ROW_WAVES, int K_SPLIT, int CLUSTER_, int W_SLOTS, int X_SLOTS>
struct HopperDecode {
  using Math = Arithmetic<F, X>;
  static constexpr int WAVES = ROW_WAVES * K_SPLIT, THREADS = (WAVES + 2) * WAVE, MIN_BLOCKS = 2, CLUSTER = CLUSTER_;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int GROUPS = (TOKENS + 7) / 8, CHUNKS = F::DEPTH / 64;
  // The extra 16 bytes put neighbouring tokens in different banks.
  static constexpr int STEP_BYTES = CHUNKS * Math::CHUNK_BYTES, LINE = STEP_BYTES + 16;
  static_assert(W_SLOTS % K_SPLIT == 0 && X_SLOTS % K_SPLIT == 0, "a wait on a parity needs one set of waves a slot");
  using Gather = Exchange<CLUSTER, K_SPLIT, ROW_WAVES * TILES * GROUPS>;

  struct Shared {
    alignas(16) u8 weights[W_SLOTS][ROW_WAVES * TILES][F::BYTES];
    alignas(16) u8 x[X_SLOTS][TOKENS][LINE];
    typename Gather::Parts parts;
    Gather gather;
    Ring<W_SLOTS> weight_ring;
    Ring<X_SLOTS> x_ring;
  };

  static DEV void run(const LinearArgs& args, Shared& shared) {
    const int wave = wave_index();
    const Share<CLUSTER> share(args);
    const u32 cluster = block_index() / CLUSTER, clusters = block_count() / CLUSTER;
    const u32 each = args.row_tiles / clusters, extra = args.row_tiles % clusters;
    const u32 first_tile = cluster * each + min(cluster, extra), tiles = each + (cluster < extra);

    start_next_kernel();
    if (thread_index() == 0) shared.weight_ring.init(1, ROW_WAVES);
    if (thread_index() == WAVE) shared.x_ring.init(WAVE, ROW_WAVES);
    if (thread_index() == 2 * WAVE) shared.gather.init(share.rank);
    ptx::fence_mbarrier_init();
    sync_block();
    if (CLUSTER > 1) ptx::barrier_cluster_arrive();

    Sums sums[TILES][GROUPS] = {};
    const int row_wave = wave % ROW_WAVES, turn = wave / ROW_WAVES;
    if (wave == WAVES) {
      for (u32 i = 0; i < share.steps && lane_index() == 0; i++) {
        fetch_tiles<F, true>(shared.weight_ring, shared.weights, i, tile_address<F>(args, share.first + i, first_tile),
                             tiles);
      }
    } else if (wave == WAVES + 1) {
      feed_activations(args, shared, share);
    } else {
      for (u32 i = turn; i < share.steps; i += K_SPLIT) {
        Tile<F> loaded[TILES];
        shared.weight_ring.await_full(i);
    // A wave with no tile of its own repeats the last, so that it reads nothing unwritten.
    UNROLL for (int t = 0; t < TILES; t++) loaded[t].load(shared.weights[i % W_SLOTS][min<u32>(row_wave * TILES + t, tiles - 1)]);
        shared.weight_ring.release_from_wave(i);
        Math math[TILES];
        UNROLL for (int t = 0; t < TILES; t++) math[t].set(loaded[t], args.gain);
        shared.x_ring.await_full(i);
        accumulate(sums, math, 0, CHUNKS, {shared.x[i % X_SLOTS][0], LINE, TOKENS == 1 ? 0 : (int)args.m - 1});
        shared.x_ring.release_from_wave(i);
      }
    }
    sync_wave();
    if (CLUSTER > 1) ptx::barrier_cluster_wait();  // every block's barriers exist
    if (wave >= WAVES) return;

    UNROLL for (int i = 0; i < TILES * GROUPS; i++) {
      shared.gather.send(shared.parts, share.rank, turn, row_wave * TILES * GROUPS + i, sums[i / GROUPS][i % GROUPS]);
    }
    await_previous_kernel();
    shared.gather.receive(shared.parts, share.rank, wave, WAVES, [&](u32 unit, Vec<f32, 4> total) {
      if (unit / GROUPS < tiles) store_sums(args, total, first_tile + unit / GROUPS, unit % GROUPS * 8);
    });
  }

  static DEV void feed_activations(const LinearArgs& args, Shared& shared, Share<CLUSTER> share) {
    constexpr int PIECES = STEP_BYTES / 16;
    await_previous_kernel();
    for (u32 i = 0; i < share.steps; i++) {
      shared.x_ring.await_empty(i);
      UNROLL for (int round = 0; round < ceil_div(TOKENS * PIECES, WAVE); round++) {
        const u32 piece = round * WAVE + lane_index(), token = piece / PIECES, byte = piece % PIECES * 16;
        const u64 offset = (u64)(share.first + i) * STEP_BYTES + byte;
        if (token < args.m) copy_activations(&shared.x[i % X_SLOTS][token][byte], args, token, offset);
      }
      ptx::cp_async_mbarrier_arrive_noinc(shared.x_ring.full(i));
    }
    commit_copies();
    await_copies<0>();
  }
};
