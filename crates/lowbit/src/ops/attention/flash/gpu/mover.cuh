// Brings queries, keys and values to shared memory, in the 16-bit type T. A tile has LINES that are PITCH apart, and
// says where a channel of a line is. Each of THREADS threads always moves the same chunk of every few lines.

#pragma once

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "work.cuh"

template <class T, int D, int THREADS>
struct Mover {
  static constexpr int LINE_CHUNKS = D / CHUNK, LINES_PER_PASS = THREADS / LINE_CHUNKS, SLICES = ceil_div(D, SLICE);
  using Words = Vec<u32, CHUNK / 2>;

  static DEV u32 channel() { return thread_index() % LINE_CHUNKS * CHUNK; }
  static DEV u32 line(int pass) { return thread_index() % THREADS / LINE_CHUNKS + pass * LINES_PER_PASS; }
  template <class Tile>
  static DEV Words* place(Tile& tile, int pass) {
    return (Words*)(tile.at(line(0), channel()) + pass * LINES_PER_PASS * Tile::PITCH);
  }

  // Starts copies of queries that are aligned and of the type T, and converts others at once.
  template <class Tile>
  static DEV void fetch_queries(Tile& tile, const Work& work) {
    const bool inside = channel() < work.args.d;
    ROLLED for (int pass = 0; line(pass) < Tile::LINES; pass++) {
      const Row q = work.row_of(work.args.q, line(pass));
      if (q.aligned && q.type == q.of<T>().type) {
        copy_async(place(tile, pass), q.start + (inside ? 2 * channel() : 0), inside);
      } else {
        *place(tile, pass) = pack_chunk<T>(q.load(channel(), work.args.d));
      }
    }
  }

  // Starts copies from a cache of the type T, or decodes one of another, with the loads of BATCH lines in flight.
  // Keys that do not exist, and channels past the head's, become zeros.
  template <class Stored, int BATCH, class Tile>
  static DEV void fetch(Tile& tile, const Work& work, const Strided& from, i32 first) {
    constexpr int PASSES = Tile::LINES / LINES_PER_PASS;
    const bool inside = channel() < work.args.d;
    // A whole tile in one page needs no checks.
    const u32 page = work.page_of(first), top = work.line_in_page(first);
    const bool is_whole =
        work.exists(page, first + Tile::LINES - 1) && (top + Tile::LINES - 1) >> work.args.page_bits == 0;
    if (SAME<Stored, T> && inside && is_whole) {
      const u8* source = Row(from, page, work.kv_head, top + line(0)).start + 2 * channel();
      UNROLL for (int pass = 0; pass < PASSES; pass++, source += LINES_PER_PASS * from.strides[2]) {
        copy_async(place(tile, pass), source);
      }
      return;
    }
    constexpr int COUNT = min(BATCH, PASSES);
    const u32 column = inside ? channel() : 0;
    ROLLED for (int pass = 0; pass < PASSES; pass += COUNT) {
      const auto key = [&](int i) -> i32 { return first + line(pass + i); };
      u32 pages[COUNT];
      UNROLL for (int i = 0; i < COUNT; i++) pages[i] = work.page_of(key(i));
      const auto row = [&](int i) { return work.cache_row(from, pages[i], key(i)).template of<Stored>(); };
      const auto valid = [&](int i) { return inside && work.exists(pages[i], key(i)); };
      if constexpr (SAME<Stored, T>) {
        UNROLL for (int i = 0; i < COUNT; i++) copy_async(place(tile, pass + i), row(i).start + 2 * column, valid(i));
      } else {
        Fetched fetched[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) fetched[i] = row(i).fetch(column);
        UNROLL for (int i = 0; i < COUNT; i++) {
          *place(tile, pass + i) = valid(i) ? pack_chunk<T>(row(i).widen(fetched[i])) : Words{};
        }
      }
    }
  }

  // A weight of zero would not keep a NaN or an infinity in V from the rows that its key is hidden from. So where a
  // tile is partly hidden, such values are cleared and their keys marked in each slice, by the threads that moved
  // them.
  template <class Tile>
  static DEV void clear_spoiled(Tile& tile, bool (&spoiled)[SLICES][Tile::LINES]) {
    constexpr int PASSES = Tile::LINES / LINES_PER_PASS, SLICE_CHUNKS = LINE_CHUNKS / SLICES;
    static_assert(PASSES <= 32);
    u32 passes = 0;
    _Pragma("unroll 4") for (int pass = 0; pass < PASSES; pass++) passes |= is_spoiled<T>(Words(*place(tile, pass)))
                                                                            << pass;
    ROLLED for (int pass = 0; pass < PASSES && passes; pass++) {
      if (passes >> pass & 1) *place(tile, pass) = Words{};
    }
    passes = wave_reduce<SLICE_CHUNKS>(passes, [](u32 a, u32 b) { return a | b; });
    ROLLED for (int pass = channel() % SLICE / CHUNK; pass < PASSES; pass += SLICE_CHUNKS) {
      spoiled[channel() / SLICE][line(pass)] = passes >> pass & 1;
    }
  }
};
