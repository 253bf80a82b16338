// What Hopper's two main loops share: rings that producer warps fill, and sums that cross a cluster.

// Slots in shared memory that are filled and read in turn. Both sides count uses; use i takes slot i % SLOTS.
template <int SLOTS>
struct Ring {
  u64 filled[SLOTS], emptied[SLOTS];

  DEV void init(u32 writers, u32 readers) {
    UNROLL for (int i = 0; i < SLOTS; i++) ptx::mbarrier_init(filled + i, writers), ptx::mbarrier_init(emptied + i, readers);
  }
  DEV u64* full(u32 use) { return filled + use % SLOTS; }
  DEV void await_full(u32 use) { ptx::mbarrier_wait_parity(full(use), use / SLOTS & 1); }
  DEV void await_empty(u32 use) {
    if (use >= SLOTS) ptx::mbarrier_wait_parity(emptied + use % SLOTS, ~(use / SLOTS) & 1);
  }
  DEV void release(u32 use) { ptx::mbarrier_arrive(emptied + use % SLOTS); }
  DEV void release_from_wave(u32 use) {
    sync_wave();
    if (lane_index() == 0) release(use);
  }
  // Claims a slot for a bulk copy, and gives the barrier that must count its bytes.
  DEV u64* expect(u32 use, u32 bytes) {
    await_empty(use);
    ptx::mbarrier_arrive_expect_tx(full(use), bytes);
    return full(use);
  }
};

// Copies a run of tiles into a ring. Weights that are read only ONCE should be the first to leave the L2 cache.
template <class F, bool ONCE, int SLOTS, int TILES>
DEV void fetch_tiles(Ring<SLOTS>& ring, u8 (&slots)[SLOTS][TILES][F::BYTES], u32 use, const u8* first, u32 tiles) {
  const u32 bytes = tiles * F::BYTES;
  ptx::cp_async_bulk(slots[use % SLOTS], first, bytes, ring.expect(use, bytes), ptx::createpolicy<ONCE>());
}

// The steps along K of one of a cluster's blocks.
template <int CLUSTER>
struct Share {
  u32 rank, first, steps;

  DEV Share(const LinearArgs& args) : rank(block_index() % CLUSTER), first(rank * args.steps / CLUSTER) {
    steps = (rank + 1) * args.steps / CLUSTER - first;
  }
};

// Gathers the sums of UNITS matrix instructions from TURNS waves in each block. Block u % CLUSTER totals unit u.
template <int CLUSTER, int TURNS, int UNITS>
struct Exchange {
  using Parts = Partials<CLUSTER * TURNS, (UNITS + CLUSTER - 1) / CLUSTER>;
  u64 arrived;

  DEV void init(u32 rank) {
    const u32 pieces = CLUSTER * TURNS * ceil_div<u32>(UNITS - rank, CLUSTER) * WAVE;
    ptx::mbarrier_init(&arrived, CLUSTER == 1 ? pieces : 1);
    if (CLUSTER > 1) ptx::mbarrier_arrive_expect_tx(&arrived, pieces * sizeof(Sums));
  }
  DEV void send(Parts& parts, u32 rank, int turn, int unit, const Sums& sums) {
    auto& place = parts.at(rank * TURNS + turn, unit / CLUSTER);
    if constexpr (CLUSTER == 1) {
      place = {sums[0], sums[1], sums[2], sums[3]};
      ptx::mbarrier_arrive(&arrived);
    } else {
      const u32 owner = unit % CLUSTER;
      ptx::st_async(ptx::mapa(&place, owner), {sums[0], sums[1], sums[2], sums[3]}, ptx::mapa(&arrived, owner));
    }
  }
  // Calls store(unit, sums) for this block's units, which `waves` waves share.
  template <class Store>
  DEV void receive(Parts& parts, u32 rank, int wave, int waves, Store store) {
    ptx::mbarrier_wait_parity(&arrived, 0);
    for (int i = wave; i * CLUSTER + rank < UNITS; i += waves) store(i * CLUSTER + rank, parts.total(i));
  }
};
