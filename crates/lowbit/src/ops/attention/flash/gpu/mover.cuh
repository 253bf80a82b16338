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
    // Lines that are eight apart share a swizzle.
    const u32 down = pass * LINES_PER_PASS;
    return (Words*)(tile.at(line(0) + down % 8, channel()) + down / 8 * 8 * Tile::PITCH);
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

  // This thread's chunks in COUNT passes from `pass` on, over the keys from `first` on.
  template <int COUNT>
  struct Lines {
    const Work& work;
    i32 keys[COUNT];
    u32 pages[COUNT];

    DEV Lines(const Work& work, i32 first, int pass) : work(work) {
      UNROLL for (int i = 0; i < COUNT; i++) keys[i] = first + line(pass + i), pages[i] = work.page_of(keys[i]);
    }
    DEV bool exists(int i) const { return channel() < work.args.d && work.exists(pages[i], keys[i]); }
    // For a chunk that does not exist, these name some other.
    DEV CacheRow row(const Strided& from, int i) const { return work.cache_row(from, pages[i], keys[i]); }
    DEV u32 column() const { return channel() < work.args.d ? channel() : 0; }
  };

  // Gives those chunks in the type T, or zeros where they do not exist.
  template <class Stored, int COUNT>
  static DEV void decode(Words (&decoded)[COUNT], const Work& work, const Strided& from, i32 first, int pass) {
    const Lines<COUNT> lines(work, first, pass);
    const auto row = [&](int i) { return lines.row(from, i).template of<Stored>(); };
    Fetched fetched[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) fetched[i] = row(i).fetch(lines.column());
    UNROLL for (int i = 0; i < COUNT; i++) {
      decoded[i] = lines.exists(i) ? pack_chunk<T>(row(i).widen(fetched[i])) : Words{};
    }
  }

  // Starts copies from a cache of the type T, or decodes one of another, with the loads of BATCH lines in flight.
  // Keys that do not exist, and channels past the head's, become zeros.
  template <class Stored, int BATCH, class Tile>
  static DEV void fetch(Tile& tile, const Work& work, const Strided& from, i32 first) {
    constexpr int PASSES = Tile::LINES / LINES_PER_PASS;
    const bool inside = channel() < work.args.d;
    // A tile in one page takes one look at the table. So does the last of a sequence, for which decoding waits.
    const u32 page = work.page_of(first), top = work.line_in_page(first);
    if (SAME<Stored, T> && inside && page < work.args.pages && (top + Tile::LINES - 1) >> work.args.page_bits == 0) {
      const u8* source = Row(from, page, work.kv_head, top + line(0)).start + 2 * channel();
      UNROLL for (int pass = 0; pass < PASSES; pass++, source += LINES_PER_PASS * from.strides[2]) {
        const bool exists = Span{work.begin, work.end}.holds(first + line(pass));
        copy_async(place(tile, pass), exists ? source : (const u8*)from.data, exists);
      }
      return;
    }
    constexpr int COUNT = min(BATCH, PASSES);
    ROLLED for (int pass = 0; pass < PASSES; pass += COUNT) {
      if constexpr (SAME<Stored, T>) {
        const Lines<COUNT> lines(work, first, pass);
        UNROLL for (int i = 0; i < COUNT; i++) {
          copy_async(place(tile, pass + i), lines.row(from, i).start + 2 * lines.column(), lines.exists(i));
        }
      } else {
        Words decoded[COUNT];
        decode<Stored>(decoded, work, from, first, pass);
        UNROLL for (int i = 0; i < COUNT; i++) * place(tile, pass + i) = decoded[i];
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
