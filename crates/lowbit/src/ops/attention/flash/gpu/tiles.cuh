// The two ways in which `FlashAttention` brings its tiles of KEYS keys and values to shared memory.
//
// A block fetches the first of each. From then on it takes a tile, uses it and leaves it, keys and values in turn, and
// the next ones are fetched on the way. Each fetch is one batch of copies.

#pragma once

#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "staging.cuh"
#include "work.cuh"

template <int D, int N>
struct PaddedTile {
  // The padding of a line spreads eight of them over all banks.
  static constexpr int LINES = N, PITCH = 2 * D + 16;
  alignas(16) u8 lines[N][PITCH];
  DEV u8* at(u32 line, u32 channel = 0) { return &lines[line][2 * channel]; }
};

// Keys and values have a tile each, and one loads while the other is used. K and V are T, or encoded in any layout.
template <class T, class K, class V, int D, int KEYS, int WAVES, bool FEW_ROWS>
struct DirectTiles {
  static constexpr int THREADS = WAVES * WAVE;
  // Whether the keys of a tile that are past the block's last become zeros.
  static constexpr bool CLEARS_THE_REST = true;
  using Move = Mover<T, D, THREADS>;
  using Tile = PaddedTile<D, KEYS>;

  Tile k, v;

  template <class Stored>
  static DEV void fetch(Tile& tile, const Work& work, const Strided& from, i32 first) {
    constexpr int BATCH = !FEW_ROWS || D > 128 ? 2 : SAME<Stored, T> ? 4 : 8;
    if (first < work.end) Move::template fetch<Stored, BATCH>(tile, work, from, first);
    commit_copies();
  }

  // Asks the L2 cache for a tile.
  template <class Stored>
  static DEV void announce(const Work& work, const Strided& from, i32 first) {
    constexpr int LANES = THREADS / KEYS;
    const i32 key = first + thread_index() / LANES;
    if (!SAME<Stored, T> || key >= work.end) return;
    const u32 page = work.page_of(key);
    if (page >= work.args.pages) return;
    const u8* row = Row(from, page, work.kv_head, work.line_in_page(key)).start;
    UNROLL for (u32 line = 0; 64 * line < D; line += LANES) {
      const u32 channel = 64 * (line + thread_index() % LANES);
      if (channel < work.args.d) prefetch(row + 2 * channel);
    }
  }

  DEV void fetch_keys(const Work& work, i32 first) { fetch<K>(k, work, work.args.k, first); }
  DEV void fetch_values(const Work& work, i32 first) { fetch<V>(v, work, work.args.v, first); }

  DEV Tile& take_keys(const Work&, i32) {
    await_copies<1>();
    sync_block();
    return k;
  }
  DEV void leave_keys(const Work& work, i32 first, bool announces) {
    sync_block();
    fetch_keys(work, first + KEYS);
    if (announces) announce<K>(work, work.args.k, first + 2 * KEYS);
  }

  template <class Spoiled>
  DEV Tile& take_values(const Work&, i32, bool is_partly_hidden, Spoiled& spoiled) {
    await_copies<1>();
    if (is_partly_hidden) Move::clear_spoiled(v, spoiled);
    sync_block();
    return v;
  }
  DEV void leave_values(const Work& work, i32 first) {
    sync_block();
    fetch_values(work, first + KEYS);
  }
};

// Encoded keys and values each wait in a `Staging`, and are decoded into the one tile when their turn comes.
template <class T, class K, class V, int D, int KEYS, int WAVES, bool FEW_ROWS>
struct StagedTiles {
  static constexpr int WAVE_LINES = KEYS / WAVES;
  static constexpr bool CLEARS_THE_REST = false;
  using Tile = PaddedTile<D, KEYS>;

  Tile tile;
  Staging<K, D, WAVE_LINES> k[WAVES];
  Staging<V, D, WAVE_LINES> v[WAVES];

  static DEV u32 wave() { return thread_index() / WAVE; }

  // With few rows and one slice, a wave reads only the lines that it has decoded itself.
  static DEV void sync_readers() { FEW_ROWS&& D <= SLICE ? sync_wave() : sync_block(); }

  template <class Stored>
  static DEV void fetch(Staging<Stored, D, WAVE_LINES>& staging, const Work& work, const Strided& from, i32 first) {
    UNROLL for (int n = 0; n < Staging<Stored, D, WAVE_LINES>::RUNS && first < work.end; n++) {
      staging.fetch(n, staging.find(work, from, first + wave() * WAVE_LINES, n));
    }
    commit_copies();
  }

  template <class Stored>
  static DEV void announce(const Work& work, const Strided& from, i32 first) {
    using Buffer = Staging<Stored, D, WAVE_LINES>;
    UNROLL for (int n = 0; n < Buffer::RUNS && first < work.end; n++) {
      Buffer::find(work, from, first + wave() * WAVE_LINES, n).announce();
    }
  }

  // Blocks take too many registers to wait in them while the next fetch starts.
  template <class Stored>
  DEV void decode(Staging<Stored, D, WAVE_LINES>& staging, const Work& work, const Strided& from, i32 first) {
    await_copies<1>();
    if constexpr (SAME<Stored, fp8>) {
      const auto held = staging.take();
      fetch(staging, work, from, first + KEYS);
      staging.template decode<T>(held, tile, wave() * WAVE_LINES);
    } else {
      sync_wave();
      staging.template decode<T>(staging, tile, wave() * WAVE_LINES);
      sync_wave();
      fetch(staging, work, from, first + KEYS);
    }
    sync_readers();
  }

  DEV void fetch_keys(const Work& work, i32 first) { fetch(k[wave()], work, work.args.k, first); }
  DEV void fetch_values(const Work& work, i32 first) { fetch(v[wave()], work, work.args.v, first); }

  DEV Tile& take_keys(const Work& work, i32 first) {
    decode(k[wave()], work, work.args.k, first);
    return tile;
  }
  DEV void leave_keys(const Work&, i32, bool) { sync_readers(); }

  template <class Spoiled>
  DEV Tile& take_values(const Work& work, i32 first, bool is_partly_hidden, Spoiled& spoiled) {
    decode(v[wave()], work, work.args.v, first);
    if (is_partly_hidden) {
      sync_block();
      Mover<T, D, WAVES * WAVE>::clear_spoiled(tile, spoiled);
      sync_block();
    }
    return tile;
  }
  // After the last, the results take the tiles' place.
  DEV void leave_values(const Work& work, i32 first) { first + KEYS < work.end ? sync_readers() : sync_block(); }
};
