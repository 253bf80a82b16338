// The producer of `FlashWgmma`, which finds a block's work tiles and brings their operands. It is one warpgroup.
//
// Queries, keys and values pass through pipelines, so the next work tile's load while this one's results are written.
// Tiles of the type T come by TMA, or by plain asynchronous copies where TMA cannot follow the layout, as when a tile
// spans pages. Those of an encoded type are decoded here. They come from last to first, since the last is partly hidden
// and takes longest to bring.

#pragma once

#include "../../../../kernel/pipeline.cuh"
#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "staging.cuh"
#include "work.cuh"

// Panels of 64 channels, swizzled as wgmma wants them.
template <int D, int N>
struct SwizzledTile {
  static constexpr int LINES = N, PITCH = 128;
  alignas(1024) u8 panels[D / 64][LINES][PITCH];
  DEV u8* at(u32 line, u32 channel) { return &panels[channel / 64][line][16 * (channel / 8 % 8 ^ line % 8)]; }
};

// The `Staging` of each of the producer's four waves. A cache of the type T needs none.
template <class T, class Stored, int D, int KEYS>
struct Stagings {
  Staging<Stored, D, KEYS / 4> of_wave[4];
};
template <class T, int D, int KEYS>
struct Stagings<T, T, D, KEYS> {};

template <class T, class Stored, int D>
struct AttentionFeed {
  static constexpr int WARPGROUP = 4 * WAVE, READERS = 2 * WARPGROUP, STAGES = 2;
  // As in plan.rs. From heads of 256 on, the tiles fill the shared memory.
  static constexpr int SLICES = ceil_div(D, SLICE), ROWS = 128 / SLICES, KEYS = 128 * 128 / max(D, 128);
  using Move = Mover<T, D, WARPGROUP>;
  using Tile = SwizzledTile<D, KEYS>;

  struct Shared {
    SwizzledTile<D, ROWS> q;
    Tile k[STAGES], v[STAGES];
    Stagings<T, Stored, D, KEYS> stagings;
    alignas(4) bool spoiled[STAGES][SLICES][KEYS];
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

  static DEV i32 last_tile(const Work& work) {
    return work.first_tile + (work.end - work.first_tile - 1) / KEYS * KEYS;
  }

  static DEV void run(const FlashWgmmaArgs& args, Shared& shared) {
    Work work{args.common};
    Cursors at;
    u32 round = 0;
    while (advance(args, work, round)) {
      if (work.begin >= work.end) {
        feed_queries(work, shared, at);
      } else if constexpr (SAME<Stored, T>) {
        feed(args, work, shared, at);
      } else {
        feed_decoded(work, shared, at);
      }
    }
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

  // Starts a tile's copies, and arrives at `landed` for when they end. The `map` may be null, and `page` is for it.
  static DEV void fetch(Tile& tile, const Work& work, const Strided& from, const TensorMap* map, u32 page, i32 first,
                        u64* landed) {
    if (!map) {
      Move::template fetch<T, D <= 128 ? 4 : 2>(tile, work, from, first);
    } else if (thread_index() % WARPGROUP == 0) {
      ptx::mbarrier_expect_tx(landed, sizeof(Tile));
      // TMA gives zeros for a page that is out of range.
      const u32 known = min(page, work.args.pages), line = work.line_in_page(first);
      UNROLL for (u32 panel = 0; panel < D / 64; panel++) {
        ptx::cp_async_bulk_tensor_load(tile.panels[panel], *map, {64 * panel, line, work.kv_head, known}, landed);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(landed);
  }

  // The page is looked up before the wait for a stage.
  static DEV void feed_keys(const FlashWgmmaArgs& args, const Work& work, Shared& shared, Cursors& at, i32 first) {
    const u32 page = work.page_of(first);
    u64* filled = shared.k_pipeline.claim(at.k);
    fetch(shared.k[at.k.stage], work, work.args.k, args.has_maps ? &args.k_map : nullptr, page, first, filled);
    at.k.advance();
  }

  static DEV void feed_values(const FlashWgmmaArgs& args, const Work& work, Shared& shared, Cursors& at, i32 first,
                              bool is_whole) {
    const u32 page = work.page_of(first);
    u64* filled = shared.v_pipeline.claim(at.v);
    fetch(shared.v[at.v.stage], work, work.args.v, args.has_maps ? &args.v_map : nullptr, page, first,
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
    const Span common = work.common_span(ROWS);
    ROLLED for (i32 first = last_tile(work) + KEYS; first >= work.first_tile; first -= KEYS) {
      if (first > work.first_tile) feed_keys(args, work, shared, at, first - KEYS);
      if (first < work.end) {
        feed_values(args, work, shared, at, first, common.covers(first, first + KEYS));
      } else {
        feed_queries(work, shared, at);
      }
    }
  }

  // The same for an encoded cache. Each step decodes one tile, of keys or of values, while the next one's bytes arrive.
  static DEV void feed_decoded(const Work& work, Shared& shared, Cursors& at) {
    constexpr u32 PRODUCER_BARRIER = 1;
    const u32 wave = thread_index() % WARPGROUP / WAVE, top = wave * (KEYS / 4);
    using Buffer = Staging<Stored, D, KEYS / 4>;
    Buffer& staging = shared.stagings.of_wave[wave];
    const Span common = work.common_span(ROWS);
    const i32 last = last_tile(work), last_step = (last - work.first_tile) / KEYS * 2 + 1;
    const auto has_keys = [&](i32 step) { return step == 0 || (step % 2 && step < last_step); };
    const auto first_key = [&](i32 step) { return last - (has_keys(step) ? step + 1 : step - 1) / 2 * KEYS; };
    // Each lane finds one run of one of the next steps, which takes no longer than to find them for one step.
    constexpr int RUNS = Buffer::RUNS, STEPS_FOUND = WAVE / RUNS / 2;
    Run found;
    const auto fetch = [&](i32 step) {
      if (step % STEPS_FOUND == 0) {
        const i32 own = min(step + lane_index() / RUNS, last_step);
        found =
            Buffer::find(work, has_keys(own) ? work.args.k : work.args.v, first_key(own) + top, lane_index() % RUNS);
      }
      const int lane = step % STEPS_FOUND * RUNS;
      UNROLL for (int n = 0; n < RUNS && step <= last_step; n++) staging.fetch(n, found.of_lane(lane + n));
      commit_copies();
    };

    fetch(0);
    ROLLED for (i32 step = 0; step <= last_step; step++) {
      await_copies<0>();
      const auto held = staging.take();
      fetch(step + 1);
      const bool is_keys = has_keys(step);
      const auto cursor = is_keys ? at.k : at.v;
      Tile& tile = (is_keys ? shared.k : shared.v)[cursor.stage];
      u64* filled = (is_keys ? shared.k_pipeline : shared.v_pipeline).claim(cursor);
      staging.template decode<T>(held, tile, top);
      if (!is_keys && !common.covers(first_key(step), first_key(step) + KEYS)) {
        ptx::bar_sync(PRODUCER_BARRIER, WARPGROUP);
        Move::clear_spoiled(tile, shared.spoiled[cursor.stage]);
      }
      ptx::mbarrier_arrive(filled);
      is_keys ? at.k.advance() : at.v.advance();
      if (step == 0) feed_queries(work, shared, at);
    }
  }

  // Two lanes bring a row.
  static DEV void feed_queries(const Work& work, Shared& shared, Cursors& at) {
    u64* filled = shared.q_pipeline.claim(at.q);
    const u32 thread = fresh_thread_index() % WARPGROUP;
    ROLLED for (u32 line = thread / 2; line < ROWS && work.queries; line += WARPGROUP / 2) {
      const u8* row = work.row_of(work.args.q, line).start;
      _Pragma("unroll 8") for (u32 first = 0; first < D; first += 2 * CHUNK) {
        const u32 channel = first + thread % 2 * CHUNK;
        copy_async(shared.q.at(line, channel), row + (channel < work.args.d ? 2 * channel : 0), channel < work.args.d);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(filled);
    if (thread == 0) shared.tile = work, ptx::mbarrier_arrive(filled);
    at.q.advance();
  }
};
