// Attention for many rows, with wgmma and TMA, for queries of the type T and heads of up to D. The keys and values are
// both Stored as T, or in one encoded type.
//
// Two warpgroups have 64 rows each, and a third feeds them one work tile after another. A warpgroup takes the softmax
// of one tile's scores while the tile before meets its values. In a head of two slices the two have the same rows and
// scores, and each weighs one slice of the values.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "rows.cuh"
#include "wgmma_feed.cuh"
#include "work.cuh"

template <class T, class Stored, int D>
struct FlashWgmma {
  using Feed = AttentionFeed<T, Stored, D>;
  static constexpr int WAVES = 8, KEYS = Feed::KEYS, THREADS = (WAVES + 4) * WAVE, MIN_BLOCKS = 1;
  static constexpr int CHANNELS = D / Feed::SLICES;
  // Beside the largest tiles, the producer's staging leaves little room.
  static constexpr int SLAB = SAME<Stored, T> || D <= 128 ? 64 : 16;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int REGISTERS = SAME<Stored, T> || D > 128 ? 216 : 208, PRODUCER_REGISTERS = 504 - 2 * REGISTERS;

  using Tile = typename Feed::Tile;
  using Cursors = typename Feed::Cursors;
  using Rows = WaveRows<CHANNELS, KEYS>;
  using Scores = typename Rows::Scores;
  using Weights = Vec<u32, 4>[KEYS / 16];

  struct Shared : Feed::Shared {
    Slab<SLAB> slabs[WAVES];
  };

  // A wave's part of the work tile.
  struct Share {
    int warpgroup_row, row, slice;

    DEV Share(int wave)
        : warpgroup_row(Feed::SLICES == 1 ? wave / 4 * 64 : 0),
          row(warpgroup_row + wave % 4 * 16),
          slice(Feed::SLICES == 1 ? 0 : wave / 4) {}
  };

  // The compiler then knows that all lanes have the same.
  static DEV WorkTile read_uniform(const WorkTile& tile) {
    struct Words {
      u32 items[sizeof(WorkTile) / 4];
    } words = bit_cast<Words>(tile);
    UNROLL for (u32& word : words.items) word = uniform(word);
    return bit_cast<WorkTile>(words);
  }

  template <int TILES>
  static DEV void pin(AccTile (&tiles)[TILES]) {
    UNROLL for (int i = 0; i < 4 * TILES; i++) ptx::pin(tiles[i / 4][i % 4]);
  }

  static DEV void start_scores(Scores& scores, const SwizzledTile<D, Feed::ROWS>& q, int first_row, const Tile& k) {
    u64 queries = ptx::swizzled_tile(q.panels[0][first_row], 0);
    const u64 keys = ptx::swizzled_tile(k.panels, 0);
    // Or the compiler would hold a descriptor for each step in registers.
    if constexpr (D > 128) keep(queries);
    const auto offset = [](const auto& tile, int step) {
      return (step / 4 * sizeof tile.panels[0] + step % 4 * 32) / 16;
    };
    pin(scores);
    ptx::wgmma_fence();
    ptx::wgmma_shared<T, false>(scores, queries, keys);
    UNROLL for (int step = 1; step < D / 16; step++) {
      ptx::wgmma_shared<T, true>(scores, queries + offset(q, step), keys + offset(k, step));
    }
    ptx::wgmma_commit_group();
  }

  static DEV void start_values(Rows& rows, const Weights& weights, const Tile& v, int slice) {
    const auto* panels = v.panels + slice * CHANNELS / 64;
    pin(rows.acc);
    ptx::wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      ptx::wgmma_transposed<T>(rows.acc, weights[step], ptx::transposed_tile(panels, sizeof v.panels[0], step));
    }
    ptx::wgmma_commit_group();
  }

  static DEV void attend(Rows& rows, const Work& work, Share share, Shared& shared, Cursors& at, bool has_maps) {
    const Span common = work.common_span(Feed::ROWS);
    Scores scores = {};
    Weights weights;
    bool rises;
    auto &k = at.k, &v = at.v;

    const auto softmax = [&](i32 first) {
      pin(scores);
      shared.k_pipeline.release(k.stage);
      k.advance();
      if (first == work.first_tile) shared.q_pipeline.release(0);
      const bool is_whole = common.covers(first, first + KEYS);
      rises = !is_whole || any_lane(!rows.can_keep_peaks(scores, work.args.scale));
      if (rises) {
        Rows::for_each(scores, [&](f32& score, int, int, int) { score *= work.args.scale; });
        if (!is_whole) {
          Rows::for_each(scores, [&](f32& score, int p, int key, int) {
            score = rows.spans[p].holds(first + key) ? score : -INFINITE;
          });
        }
        rows.raise_peaks(scores);
      }
      rows.weigh(scores, rises ? 1 : work.args.scale);
      pin(scores);
    };
    const auto pack = [&] {
      UNROLL for (int step = 0; step < KEYS / 16; step++) {
        Matrix::A a;
        pack_a<T>(a, [&](int t, int i) { return scores[2 * step + t][i]; });
        weights[step] = Matrix::registers(a);
        UNROLL for (int i = 0; i < 4; i++) ptx::pin(weights[step][i]);
      }
    };
    const auto finish_values = [&](i32 first) {
      // This branch also keeps the assembler from moving the wait above the exponentials.
      const auto& spoiled = shared.spoiled[v.stage][share.slice];
      if (!common.covers(first, first + KEYS) && wave_max(((const u32*)spoiled)[lane_index() % (KEYS / 4)])) {
        ROLLED for (int key = 0; key < KEYS; key++) {
          UNROLL for (int p = 0; p < Rows::PARTS; p++) {
            if (spoiled[key] && rows.spans[p].holds(first + key)) rows.totals[p] = NOT_A_NUMBER;
          }
        }
      }
      ptx::wgmma_wait_group<0>();
      pin(rows.acc);
      UNROLL for (int i = 0; i < KEYS / 4; i++) ptx::pin(weights[i / 4][i % 4]);
      shared.v_pipeline.release(v.stage);
      v.advance();
    };

    i32 first = Feed::last_tile(work);
    shared.k_pipeline.await(k);
    ptx::fence_proxy_async();
    start_scores(scores, shared.q, share.warpgroup_row, shared.k[k.stage]);
    ptx::wgmma_wait_group<0>();
    softmax(first);
    pack();
    for (first -= KEYS; first >= work.first_tile; first -= KEYS) {
      shared.k_pipeline.await(k);
      shared.v_pipeline.await(v);
      // Only what TMA has written needs no fence.
      if (!has_maps) ptx::fence_proxy_async();
      start_scores(scores, shared.q, share.warpgroup_row, shared.k[k.stage]);
      start_values(rows, weights, shared.v[v.stage], share.slice);
      ptx::wgmma_wait_group<1>();
      softmax(first);
      finish_values(first + KEYS);
      if (rises) rows.rescale();
      pack();
    }
    shared.v_pipeline.await(v);
    ptx::fence_proxy_async();
    start_values(rows, weights, shared.v[v.stage], share.slice);
    finish_values(first + KEYS);
  }

  // Writes whole results of the type T. They pass through the slab, so that neighbouring lanes store one row.
  static DEV void store(const Rows& rows, const Work& work, Share share, Slab<SLAB>& slab) {
    constexpr u32 WIDTH = min(CHANNELS, 2 * SLAB), CHUNKS = WIDTH / CHUNK;
    const u32 lane = fresh_thread_index() % WAVE, own_row = share.row + lane % 16;
    const u64 place = work.has(own_row) ? (u64)work.row_of(work.args.out, own_row).start : 0;
    f32 factors[2];
    UNROLL for (int p = 0; p < 2; p++) {
      const u32 row = share.row + Matrix::a_place(p).line;
      const bool writes_log_sum_exp = work.has(row) && lane % 4 == 0 && share.slice == 0;
      factors[p] = work.close(row, rows.peaks[p], wave_sum<4>(rows.totals[p]), writes_log_sum_exp);
    }
    UNROLL for (u32 column = 0; column < CHANNELS; column += WIDTH) {
      UNROLL for (int step = 0; step < WIDTH / 16; step++) {
        Matrix::A a;
        pack_a<T>(a, [&](int t, int i) { return rows.acc[column / 8 + 2 * step + t][i] * factors[i / 2]; });
        ptx::stmatrix_x4(&slab.lines[lane % 16].acc[8 * step + lane / 16 * 4], Matrix::registers(a));
      }
      sync_wave();
      UNROLL for (u32 first = 0; first < 16; first += WAVE / CHUNKS) {
        const u32 line = first + lane / CHUNKS, chunk = lane % CHUNKS;
        const u32 channel = share.slice * CHANNELS + column + chunk * CHUNK;
        auto* row = (Vec<u32, 4>*)((u64)shuffle<u32>(place >> 32, line) << 32 | shuffle<u32>(place, line));
        if (row && channel < work.args.d) row[channel / CHUNK] = ((const Vec<u32, 4>*)slab.lines[line].acc)[chunk];
      }
      sync_wave();
    }
  }

  static DEV void run(const FlashWgmmaArgs& args, Shared& shared) {
    if (thread_index() == 0) shared.init();
    ptx::fence_mbarrier_init();
    sync_block();

    const int wave = wave_index();
    if (wave >= WAVES) {
      ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
      return Feed::run(args, shared);
    }
    ptx::setmaxnreg_inc<REGISTERS>();
    const Share share(wave);
    await_previous_kernel();
    for (Cursors at;; at.q.advance()) {
      shared.q_pipeline.await(at.q);
      const Work work{args.common, read_uniform(shared.tile)};
      if (!work.queries) return;
      work.report_bad_pages(WAVES * WAVE);
      Rows rows(work, share.row);
      work.begin < work.end ? attend(rows, work, share, shared, at, args.has_maps) : shared.q_pipeline.release(0);
      const Row out(args.common.out);
      if (args.common.splits == 1 && out.aligned && out.type == out.of<T>().type) {
        store(rows, work, share, shared.slabs[wave]);
      } else {
        rows.finish(work, share.row, share.slice * CHANNELS, shared.slabs[wave]);
      }
    }
  }
};
