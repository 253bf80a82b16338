// The side of Hopper's attention that finds a block's jobs and brings their operands. It is one warpgroup.
//
// Queries, and tiles of 128 keys and values, pass through rings, so the next job's load while this one's results are
// written. Tiles come by tensor copies, or by plain asynchronous ones where those cannot follow the layout, as with a
// page table. They come from last to first, since the last is partly hidden and takes longest to bring.

#pragma once

#include "../../../../kernel/pipeline.cuh"
#include "../../../../kernel/strided.cuh"
#include "job.cuh"
#include "mover.cuh"

template <class T, int D>
struct AttentionFeed {
  static constexpr int WARPGROUP = 4 * WAVE, READERS = 2 * WARPGROUP, ROWS = 128, KEYS = 128, SLOTS = 2;
  using Move = Mover<T, D, WARPGROUP>;

  // Panels of 64 channels, swizzled as wgmma wants them.
  struct Tile {
    static constexpr int LINES = KEYS, PITCH = 128;
    alignas(1024) u8 panels[D / 64][LINES][PITCH];
    DEV u8* at(u32 line, u32 channel) { return &panels[channel / 64][line][16 * (channel / 8 % 8 ^ line % 8)]; }
  };
  static_assert(ROWS == KEYS && Move::LINES_A_PASS % 8 == 0, "a thread's lines share a swizzle");

  struct Shared {
    Tile q, k[SLOTS], v[SLOTS];
    alignas(4) bool spoiled[SLOTS][KEYS];
    Task task;  // comes with q, and has no queries after the last
    Pipeline<1> q_ring;
    Pipeline<SLOTS> k_ring, v_ring;
    u64 landed;  // for values that are to be scanned

    DEV void init() {
      q_ring.init(READERS, WARPGROUP + 1), k_ring.init(READERS, WARPGROUP), v_ring.init(READERS, WARPGROUP);
      ptx::mbarrier_init(&landed, WARPGROUP);
    }
  };
  struct Cursors {
    Pipeline<1>::Cursor q, landed;
    Pipeline<SLOTS>::Cursor k, v;
  };

  static DEV i32 last_tile(const Job& job) { return job.begin + (job.end - job.begin - 1) / KEYS * KEYS; }

  static DEV void run(const FlashWgmmaArgs& args, Shared& shared) {
    Job job{args.common};
    Cursors at;
    u32 round = 0;
    while (advance(args, job, round)) feed(args, job, shared, at);
    job.queries = 0;
    feed_queries(job, shared, at);
    commit_copies(), await_copies<0>();
  }

  // Moves on to the block's next job, if it has one. Jobs grow shorter, so rounds of them are dealt to and fro.
  static DEV bool advance(const FlashWgmmaArgs& args, Job& job, u32& round) {
    while (true) {
      const u32 number = round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
      if (number >= args.jobs) return false;
      round++;
      if (job.take(ROWS, args.common.splits, KEYS, number)) return true;
    }
  }

  // Starts a tile's copies, and arrives at `landed` for when they end. The `map` may be null.
  static DEV void fetch(Tile& tile, const Job& job, const Strided& from, const TensorMap* map, i32 first, u64* landed) {
    if (!map) {
      Move::template fetch<T, 4>(tile, job, from, first);
    } else if (thread_index() % WARPGROUP == 0) {
      ptx::mbarrier_expect_tx(landed, sizeof(Tile));
      UNROLL for (u32 panel = 0; panel < D / 64; panel++) {
        ptx::cp_async_bulk_tensor_load(tile.panels[panel], *map, {64 * panel, (u32)first, job.kv_head, job.sequence},
                                       landed);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(landed);
  }

  static DEV void feed_keys(const FlashWgmmaArgs& args, const Job& job, Shared& shared, Cursors& at, i32 first) {
    fetch(shared.k[at.k.slot], job, job.args.k, args.has_maps ? &args.k_map : nullptr, first,
          shared.k_ring.claim(at.k));
    at.k.advance();
  }

  static DEV void feed_values(const FlashWgmmaArgs& args, const Job& job, Shared& shared, Cursors& at, i32 first,
                              bool is_whole) {
    u64* filled = shared.v_ring.claim(at.v);
    fetch(shared.v[at.v.slot], job, job.args.v, args.has_maps ? &args.v_map : nullptr, first,
          is_whole ? filled : &shared.landed);
    if (!is_whole) {
      ptx::mbarrier_wait_parity(&shared.landed, at.landed.lap);
      at.landed.advance();
      Move::clear_spoiled(shared.v[at.v.slot], shared.spoiled[at.v.slot]);
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive(filled);
    }
    at.v.advance();
  }

  // The keys run one tile ahead of the values.
  static DEV void feed(const FlashWgmmaArgs& args, const Job& job, Shared& shared, Cursors& at) {
    if (job.begin >= job.end) return feed_queries(job, shared, at);
    const Span common = job.common_span(ROWS);
    ROLLED for (i32 first = last_tile(job) + KEYS; first >= job.begin; first -= KEYS) {
      if (first > job.begin) feed_keys(args, job, shared, at, first - KEYS);
      if (first < job.end) {
        feed_values(args, job, shared, at, first, common.covers(first, first + KEYS));
      } else {
        feed_queries(job, shared, at);
      }
    }
  }

  // Two lanes bring a row.
  static DEV void feed_queries(const Job& job, Shared& shared, Cursors& at) {
    u64* filled = shared.q_ring.claim(at.q);
    ROLLED for (u32 line = thread_index() % WARPGROUP / 2; line < ROWS && job.queries; line += WARPGROUP / 2) {
      const u8* row = job.row_of(job.args.q, line).start;
      UNROLL for (u32 first = 0; first < D; first += 2 * CHUNK) {
        const u32 channel = first + lane_index() % 2 * CHUNK;
        copy_async(shared.q.at(line, channel), row + (channel < job.args.d ? 2 * channel : 0), channel < job.args.d);
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(filled);
    if (thread_index() % WARPGROUP == 0) shared.task = job, ptx::mbarrier_arrive(filled);
    at.q.advance();
  }
};
