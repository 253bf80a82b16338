// The producer of `FlashWgmma`, which finds a block's work tiles and brings their operands. It is one warpgroup.
//
// Queries, and tiles of 128 keys and values, pass through pipelines, so the next work tile's load while this one's
// results are written. Tiles come by TMA, or by plain asynchronous copies where TMA cannot follow the layout, as when
// a tile can span pages. They come from last to first, since the last is partly hidden and takes longest to bring.

#pragma once

#include "../../../../kernel/pipeline.cuh"
#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "work.cuh"

template <class T, int D>
struct AttentionFeed {
  static constexpr int WARPGROUP = 4 * WAVE, READERS = 2 * WARPGROUP, ROWS = 128, KEYS = 128, STAGES = 2;
  using Move = Mover<T, D, WARPGROUP>;

  // Panels of 64 channels, swizzled as wgmma wants them.
  struct Tile {
    static constexpr int LINES = KEYS, PITCH = 128;
    alignas(1024) u8 panels[D / 64][LINES][PITCH];
    DEV u8* at(u32 line, u32 channel) { return &panels[channel / 64][line][16 * (channel / 8 % 8 ^ line % 8)]; }
  };
  static_assert(ROWS == KEYS && Move::LINES_PER_PASS % 8 == 0, "a thread's lines share a swizzle");

  struct Shared {
    Tile q, k[STAGES], v[STAGES];
    alignas(4) bool spoiled[STAGES][1][KEYS];
    WorkTile tile;  // comes with q, and has no queries after the last
    Pipeline<1> q_pipeline;
    Pipeline<STAGES> k_pipeline, v_pipeline;
    u64 landed;  // for values that are to be scanned

    DEV void init() {
      q_pipeline.init(READERS, WARPGROUP + 1), k_pipeline.init(READERS, WARPGROUP), v_pipeline.init(READERS, WARPGROUP);
      ptx::mbarrier_init(&landed, WARPGROUP);
    }
  };
  struct Cursors {
    Pipeline<1>::Cursor q, landed;
    Pipeline<STAGES>::Cursor k, v;
  };

  static DEV i32 last_tile(const Work& work) { return work.begin + (work.end - work.begin - 1) / KEYS * KEYS; }

  static DEV void run(const FlashWgmmaArgs& args, Shared& shared) {
    Work work{args.common};
    Cursors at;
    u32 round = 0;
    while (advance(args, work, round)) feed(args, work, shared, at);
    work.queries = 0;
    feed_queries(work, shared, at);
    commit_copies(), await_copies<0>();
  }

  // Moves on to the block's next work tile, if it has one. Work tiles grow shorter, so rounds of them are dealt to and
  // fro.
  static DEV bool advance(const FlashWgmmaArgs& args, Work& work, u32& round) {
    while (true) {
      const u32 number = round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
      if (number >= args.work_tiles) return false;
      round++;
      if (work.take(ROWS, args.common.splits, KEYS, number)) return true;
    }
  }

  // Starts a tile's copies, and arrives at `landed` for when they end. The `map` may be null.
  static DEV void fetch(Tile& tile, const Work& work, const Strided& from, const TensorMap* map, i32 first,
                        u64* landed) {
    if (!map) {
      Move::template fetch<T, 4>(tile, work, from, first);
    } else if (thread_index() % WARPGROUP == 0) {
      ptx::mbarrier_expect_tx(landed, sizeof(Tile));
      // TMA gives zeros for a page that is out of range.
      const u32 page = min(work.page_of(first), work.args.pages), line = work.line_in_page(first);
      UNROLL for (u32 panel = 0; panel < D / 64; panel++) {
        ptx::cp_async_bulk_tensor_load(tile.panels[panel], *map, {64 * panel, line, work.kv_head, page}, landed);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(landed);
  }

  static DEV void feed_keys(const FlashWgmmaArgs& args, const Work& work, Shared& shared, Cursors& at, i32 first) {
    fetch(shared.k[at.k.stage], work, work.args.k, args.has_maps ? &args.k_map : nullptr, first,
          shared.k_pipeline.claim(at.k));
    at.k.advance();
  }

  static DEV void feed_values(const FlashWgmmaArgs& args, const Work& work, Shared& shared, Cursors& at, i32 first,
                              bool is_whole) {
    u64* filled = shared.v_pipeline.claim(at.v);
    fetch(shared.v[at.v.stage], work, work.args.v, args.has_maps ? &args.v_map : nullptr, first,
          is_whole ? filled : &shared.landed);
    if (!is_whole) {
      ptx::mbarrier_wait_parity(&shared.landed, at.landed.phase);
      at.landed.advance();
      Move::clear_spoiled(shared.v[at.v.stage], shared.spoiled[at.v.stage]);
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive(filled);
    }
    at.v.advance();
  }

  // The keys run one tile ahead of the values.
  static DEV void feed(const FlashWgmmaArgs& args, const Work& work, Shared& shared, Cursors& at) {
    if (work.begin >= work.end) return feed_queries(work, shared, at);
    const Span common = work.common_span(ROWS);
    ROLLED for (i32 first = last_tile(work) + KEYS; first >= work.begin; first -= KEYS) {
      if (first > work.begin) feed_keys(args, work, shared, at, first - KEYS);
      if (first < work.end) {
        feed_values(args, work, shared, at, first, common.covers(first, first + KEYS));
      } else {
        feed_queries(work, shared, at);
      }
    }
  }

  // Two lanes bring a row.
  static DEV void feed_queries(const Work& work, Shared& shared, Cursors& at) {
    u64* filled = shared.q_pipeline.claim(at.q);
    ROLLED for (u32 line = thread_index() % WARPGROUP / 2; line < ROWS && work.queries; line += WARPGROUP / 2) {
      const u8* row = work.row_of(work.args.q, line).start;
      UNROLL for (u32 first = 0; first < D; first += 2 * CHUNK) {
        const u32 channel = first + lane_index() % 2 * CHUNK;
        copy_async(shared.q.at(line, channel), row + (channel < work.args.d ? 2 * channel : 0), channel < work.args.d);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(filled);
    if (thread_index() % WARPGROUP == 0) shared.tile = work, ptx::mbarrier_arrive(filled);
    at.q.advance();
  }
};
