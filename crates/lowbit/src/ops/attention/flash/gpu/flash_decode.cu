// Attention of one query for each sequence, with TMA, for heads of up to D channels and up to 16 query heads for each
// KV head. Queries, keys and values all have the 16-bit type T.
//
// A short cache takes as long as the chain of loads that wait for each other. So a block finds its keys while the
// previous kernel still runs (PDL), and afterwards asks for them at once, beside the length and the page that confirm
// them. A cluster of SPLITS blocks takes a KV head, whose tiles of keys are dealt to all its waves in turn. Each wave
// copies its own, and waits for no other until their results are joined, which needs no other launch.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "cluster_merge.cuh"
#include "rows.cuh"
#include "tiles.cuh"
#include "work.cuh"

template <class T, int D, int WAVES, int SPLITS>
struct FlashDecode {
  static constexpr int THREADS = WAVES * WAVE, CLUSTER = SPLITS, MIN_BLOCKS = 2;
  static constexpr int ROWS = 16, KEYS = 16, CHUNKS = D / CHUNK;
  // The keys from one of a wave's tiles to its next.
  static constexpr i32 STRIDE = SPLITS * WAVES * KEYS;
  static constexpr bool AWAITS_ITSELF = true;

  using Tile = PaddedTile<D, KEYS>;
  using Rows = WaveRows<D, KEYS>;
  // A tile's coordinates in a tensor map, which gives zeros for a page that is out of range and for the lines' padding.
  using Coordinates = Vec<u32, 4>;
  enum Operand { K, V };

  struct Shared {
    union alignas(128) {
      Tile tiles[2];
      Slab<D> slab;
    } waves[WAVES];
    PaddedTile<D, ROWS> q;
    ClusterMerge<SPLITS, ROWS * CHUNKS> merge;
    u64 landed[WAVES][2];
  };

  // A wave's way through its tiles.
  struct Walk {
    i32 first;
    // The lanes look up the pages of as many tiles at once, and this one's is with the lane `turn`.
    u32 pages, turn = 0;

    DEV Walk(const Work& work, i32 first) : first(first) {
      const i32 key = first + lane_index() * STRIDE;
      pages = key < work.end ? work.page_of(key) : 0;
    }
    DEV u32 page() const { return shuffle(pages, turn); }
    DEV void advance(const Work& work) {
      first += STRIDE;
      if (++turn == WAVE) *this = Walk(work, first);
    }
    DEV Coordinates tile(const Work& work) const {
      return {0, work.line_in_page(first), work.kv_head, min(page(), work.args.pages)};
    }
  };

  // A wave's tiles of keys and of values. One loads while the other is used.
  struct Feed {
    const FlashDecodeArgs& args;
    Tile (&tiles)[2];
    u64 (&landed)[2];
    u32 phase = 0;

    DEV void fetch(Operand which, Coordinates at) {
      if (!ptx::elect()) return;
      ptx::mbarrier_arrive_expect_tx(landed + which, sizeof(Tile));
      const TensorMap& map = which == K ? args.k_map : args.v_map;
      // Keys are read once, and would push out of the L2 cache what is read again.
      ptx::cp_async_bulk_tensor_load(tiles + which, map, at, landed + which, ptx::createpolicy<true>());
    }
    DEV Tile& take(Operand which) {
      ptx::mbarrier_wait_parity(landed + which, phase);
      if (which == V) phase ^= 1;
      return tiles[which];
    }
    // For a tile that the wave has used.
    DEV void refill(Operand which, Coordinates at) {
      ptx::fence_proxy_async();
      sync_wave();
      fetch(which, at);
    }
  };

  // A source of the queries, and of anything that the cache does not hold yet. This one only copies them. It is made
  // before the previous kernel has ended.
  struct StoredQueries {
    const AttentionArgs& args;
    PaddedTile<D, ROWS>& q;
    const u32 row = thread_index() / CHUNKS, channel = thread_index() % CHUNKS * CHUNK;
    u64 address;

    DEV StoredQueries(const Work& work, int, PaddedTile<D, ROWS>& q) : args(work.args), q(q) {
      address = (u64)Row(args.q, work.sequence, work.kv_head * args.group + row).start + 2 * channel;
      keep(address);
    }
    DEV void fetch() const {
      UNROLL for (u32 top = 0; top < ROWS && top + row < ROWS; top += THREADS / CHUNKS) {
        const bool exists = top + row < args.group && channel < args.d;
        copy_async(q.at(top + row, channel), (const u8*)address + top * args.q.strides[1], exists);
      }
      commit_copies();
    }
    // The block's barrier follows.
    DEV void finish(const Work&) const { await_copies<0>(); }
    DEV void mend(Tile&, int, Coordinates) const {}
  };

  // Gives the work tile a length, of which one that is out of range leaves it no keys.
  static DEV Walk start(Work& work, int wave, u64 len) {
    work.key_len = work.end = len < work.args.key_len.limit ? len : 0;
    work.begin = max(0, work.end - 1 - work.args.before);
    return Walk(work, (work.begin & -KEYS) + (wave * SPLITS + work.split) * KEYS);
  }

  // A weight of zero would not keep a NaN from the result, and the lines outside the keys may hold anything.
  static DEV void clear_outside(Tile& values, Span keys, i32 first) {
    UNROLL for (int top = 0; top < KEYS; top += WAVE / CHUNKS) {
      const int line = top + lane_index() / CHUNKS;
      if (!keys.holds(first + line)) *(Vec<u32, 4>*)values.at(line, lane_index() % CHUNKS * CHUNK) = {};
    }
    sync_wave();
  }

  // Takes the rows through a wave's tiles, the first of which is on its way.
  template <class Source>
  static DEV void attend(Rows& rows, const Work& work, Walk walk, PaddedTile<D, ROWS>& q, Feed& feed,
                         const Source& source) {
    const Span span = {work.begin, work.end};
    Coordinates next = walk.tile(work);
    while (walk.first < work.end) {
      const i32 first = walk.first;
      const Coordinates own = next;
      if (own[3] == work.args.pages) work.report_bad_page();
      walk.advance(work);
      next = walk.tile(work);

      typename Rows::Scores scores = {};
      Tile& keys = feed.take(K);
      source.mend(keys, K, own);
      UNROLL for (int step = 0; step < D / 16; step++) {
        // The parts of a are the lines of two tiles of b, which one instruction loads.
        Matrix::B lines[STEP_TILES], b[STEP_TILES];
        Matrix::load_b_step(lines, q.at(0, 16 * step), Tile::PITCH);
        const Matrix::A a = {lines[0][0], lines[1][0]};
        Matrix::load_b_step(b, keys.at(0, 16 * step), Tile::PITCH);
        UNROLL for (int t = 0; t < STEP_TILES; t++) Matrix::multiply<T>(scores[t], a, b[t]);
      }
      if (walk.first < work.end) feed.refill(K, next);

      Rows::for_each(scores, [&](f32& score, int, int key, int) {
        score = span.holds(first + key) ? score * work.args.scale : -INFINITE;
      });
      rows.softmax(scores);
      rows.rescale();
      Matrix::A weights;
      pack_a<T>(weights, [&](int t, int i) { return scores[t][i]; });

      Tile& values = feed.take(V);
      source.mend(values, V, own);
      if (!span.covers(first, first + KEYS)) clear_outside(values, span, first);
      UNROLL for (int column = 0; column < D; column += 16) {
        multiply_transposed<T>(rows.acc + column / Matrix::COLUMNS, weights, values.at(0, column), Tile::PITCH);
      }
      if (walk.first < work.end) feed.refill(V, next);
    }
    sync_wave();
  }

  // Joins the results of the block's waves, and then those of the cluster's blocks. The chunks of all rows are counted
  // together.
  static DEV void join(const Work& work, Shared& shared) {
    const auto store = [&](u32 chunk, const Partial& partial) {
      const u32 row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK;
      const Row out(work.args.out, work.sequence, work.kv_head * work.args.group + row);
      out.store(column, work.args.d, partial.scaled(work.close(row, partial.peak, partial.total, column == 0)));
    };
    const u32 chunks = work.args.group * CHUNKS;
    ROLLED for (u32 chunk = thread_index(); chunk < chunks; chunk += THREADS) {
      const u32 row = chunk / CHUNKS, column = chunk % CHUNKS * CHUNK;
      const Partial partial =
          Partial::of_all<WAVES>([&](int wave) { return shared.waves[wave].slab.partial(row, column); });
      if constexpr (SPLITS > 1) {
        shared.merge.send(work.split, chunk, partial);
      } else {
        store(chunk, partial);
      }
    }
    if constexpr (SPLITS > 1) shared.merge.template receive<THREADS>(work.split, chunks, store);
  }

  // The source is made of these `parts`.
  template <class Source, class... Parts>
  static DEV void decode(const FlashDecodeArgs& with_maps, Shared& shared, Parts&... parts) {
    start_next_kernel();
    const AttentionArgs& args = with_maps.common;
    Work work{args};
    work.locate(ROWS, SPLITS, block_index());
    work.queries = 1;
    const int wave = wave_index();
    Feed feed{with_maps, shared.waves[wave].tiles, shared.landed[wave]};
    if (lane_index() < 2) ptx::mbarrier_init(feed.landed + lane_index(), 1);
    if (thread_index() == 0) {
      ptx::prefetch_tensormap(with_maps.k_map);
      ptx::prefetch_tensormap(with_maps.v_map);
      if constexpr (SPLITS > 1) shared.merge.init(work.split, args.group * CHUNKS);
    }
    ptx::fence_mbarrier_init();
    sync_wave();
    if constexpr (SPLITS > 1) ptx::barrier_cluster_arrive();

    // Until the previous kernel has ended, the length and the pages are guesses.
    const auto read_len = [&] { return peek_position(args.key_len, work.sequence, args.adds_queries); };
    u64 len = read_len();
    Walk walk = start(work, wave, len);
    Coordinates tile = walk.tile(work);
    Source source(work, wave, parts...);
    if constexpr (SPLITS > 1) ptx::barrier_cluster_wait();
    await_previous_kernel();

    const auto fetch_first_tiles = [&] {
      if (walk.first < work.end) feed.fetch(K, tile), feed.fetch(V, tile);
    };
    fetch_first_tiles();
    const u64 guessed_len = len;
    const u32 guessed_page = walk.page();
    len = read_len();
    walk = Walk(work, walk.first);
    source.fetch();
    if ((len != guessed_len) | (walk.page() != guessed_page)) {
      if (walk.first < work.end) feed.take(K), feed.take(V);
      walk = start(work, wave, len);
      tile = walk.tile(work);
      fetch_first_tiles();
    }
    source.finish(work);
    sync_block();
    if (len >= args.key_len.limit) return report(args.key_len);

    Rows rows;
    attend(rows, work, walk, shared.q, feed, source);
    rows.write_slab(shared.waves[wave].slab, 0, args.group);
    sync_block();
    join(work, shared);
  }

  static DEV void run(const FlashDecodeArgs& args, Shared& shared) { decode<StoredQueries>(args, shared, shared.q); }
};
