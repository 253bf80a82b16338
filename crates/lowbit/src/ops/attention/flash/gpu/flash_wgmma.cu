// Attention for many rows, with wgmma and TMA, for queries, keys and values of the type T and heads of up to D.
//
// Two warpgroups have 64 rows each, and a third feeds them one work tile after another. A warpgroup takes the softmax
// of one tile's scores while the tile before meets its values.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "rows.cuh"
#include "wgmma_feed.cuh"
#include "work.cuh"

template <class T, int D>
struct FlashWgmma {
  using Feed = AttentionFeed<T, D>;
  static constexpr int WAVES = 8, KEYS = Feed::KEYS, THREADS = (WAVES + 4) * WAVE, MIN_BLOCKS = 1;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int PRODUCER_REGISTERS = 72, REGISTERS = 216;

  using Tile = typename Feed::Tile;
  using Cursors = typename Feed::Cursors;
  using Rows = WaveRows<D, KEYS>;
  using Scores = typename Rows::Scores;
  using Weights = Vec<u32, 4>[KEYS / 16];

  struct Shared : Feed::Shared {
    Slab<64> slabs[WAVES];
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

  static DEV void start_scores(Scores& scores, const Tile& q, int warpgroup, const Tile& k) {
    const auto step_of = [](const Tile& tile, int line, int step) {
      return ptx::swizzled_tile(tile.panels[0][line], 0) + (step / 4 * sizeof tile.panels[0] + step % 4 * 32) / 16;
    };
    pin(scores);
    ptx::wgmma_fence();
    ptx::wgmma_shared<T, false>(scores, step_of(q, 64 * warpgroup, 0), step_of(k, 0, 0));
    UNROLL for (int step = 1; step < D / 16; step++) {
      ptx::wgmma_shared<T, true>(scores, step_of(q, 64 * warpgroup, step), step_of(k, 0, step));
    }
    ptx::wgmma_commit_group();
  }

  static DEV void start_values(Rows& rows, const Weights& weights, const Tile& v) {
    pin(rows.acc);
    ptx::wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      ptx::wgmma_transposed<T>(rows.acc, weights[step], ptx::transposed_tile(v.panels, sizeof v.panels[0], step));
    }
    ptx::wgmma_commit_group();
  }

  // Whether this lane's dot products, times the scale, are at most 8 above the peaks so far. Those can then stay, which
  // spares a third of the instructions. Under a huge peak the product's last bit would be worth too much.
  static DEV bool keep_peaks(const Rows& rows, Scores& products, f32 scale) {
    i32 most[2][2] = {};  // floats above zero compare as integers do, and three of those take one instruction
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      const auto bits = [&](int e) { return bit_cast<i32>(products[i / 2][i % 2 * 2 + e]); };
      most[i % 2][i / 2 % 2] = max(max(most[i % 2][i / 2 % 2], bits(0)), bits(1));
    }
    const auto keeps = [&](int p) {
      return fma(bit_cast<f32>(max(most[p][0], most[p][1])), scale, -8.f) <= rows.peaks[p] & rows.peaks[p] < 0x1p16f;
    };
    return keeps(0) & keeps(1) & scale > 0;
  }

  static DEV void attend(Rows& rows, const Work& work, int warpgroup, Shared& shared, Cursors& at) {
    const Span common = work.common_span(Feed::ROWS);
    Scores scores = {};
    Weights weights;
    bool rises;
    auto &k = at.k, &v = at.v;

    const auto softmax = [&](i32 first) {
      pin(scores);
      shared.k_pipeline.release(k.stage);
      k.advance();
      if (first == work.begin) shared.q_pipeline.release(0);
      const bool is_whole = common.covers(first, first + KEYS);
      rises = !is_whole || ptx::vote_any(!keep_peaks(rows, scores, work.args.scale));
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
      const auto& spoiled = shared.spoiled[v.stage][0];
      if (!common.covers(first, first + KEYS) && wave_max(((const u32*)spoiled)[lane_index()])) {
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
    start_scores(scores, shared.q, warpgroup, shared.k[k.stage]);
    ptx::wgmma_wait_group<0>();
    softmax(first);
    pack();
    for (first -= KEYS; first >= work.begin; first -= KEYS) {
      shared.k_pipeline.await(k);
      shared.v_pipeline.await(v);
      ptx::fence_proxy_async();
      start_scores(scores, shared.q, warpgroup, shared.k[k.stage]);
      start_values(rows, weights, shared.v[v.stage]);
      ptx::wgmma_wait_group<1>();
      softmax(first);
      finish_values(first + KEYS);
      if (rises) rows.rescale();
      pack();
    }
    shared.v_pipeline.await(v);
    ptx::fence_proxy_async();
    start_values(rows, weights, shared.v[v.stage]);
    finish_values(first + KEYS);
  }

  // Writes whole results of the type T. They pass through the slab, so that neighbouring lanes store one row.
  static DEV void store(const Rows& rows, const Work& work, int first_row, Slab<64>& slab) {
    constexpr u32 CHUNKS = D / CHUNK;
    static_assert(sizeof slab.lines[0].acc >= 2 * D);
    const u32 lane = lane_index(), own_row = first_row + lane % 16;
    const u64 place = work.has(own_row) ? (u64)work.row_of(work.args.out, own_row).start : 0;
    f32 factors[2];
    UNROLL for (int p = 0; p < 2; p++) {
      const u32 row = first_row + Matrix::a_place(p).line;
      factors[p] = work.close(row, rows.peaks[p], wave_sum<4>(rows.totals[p]), work.has(row) && lane % 4 == 0);
    }
    UNROLL for (int step = 0; step < D / 16; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) { return rows.acc[2 * step + t][i] * factors[i / 2]; });
      ptx::stmatrix_x4(&slab.lines[lane % 16].acc[8 * step + lane / 16 * 4], Matrix::registers(a));
    }
    sync_wave();
    UNROLL for (u32 first = 0; first < 16; first += WAVE / CHUNKS) {
      const u32 line = first + lane / CHUNKS, chunk = lane % CHUNKS;
      auto* row = (Vec<u32, 4>*)((u64)shuffle<u32>(place >> 32, line) << 32 | shuffle<u32>(place, line));
      if (row && chunk * CHUNK < work.args.d) row[chunk] = ((const Vec<u32, 4>*)slab.lines[line].acc)[chunk];
    }
    sync_wave();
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
    await_previous_kernel();
    for (Cursors at;; at.q.advance()) {
      shared.q_pipeline.await(at.q);
      const Work work{args.common, read_uniform(shared.tile)};
      if (!work.queries) return;
      work.report_bad_pages(WAVES * WAVE);
      Rows rows(work, 16 * wave);
      work.begin < work.end ? attend(rows, work, wave / 4, shared, at) : shared.q_pipeline.release(0);
      const Row out(args.common.out);
      if (args.common.splits == 1 && out.aligned && out.type == out.of<T>().type) {
        store(rows, work, 16 * wave, shared.slabs[wave]);
      } else {
        rows.finish(work, 16 * wave, 0, shared.slabs[wave]);
      }
    }
  }
};
