// A stretch of k of some lines of a or b in shared memory, and how it gets there.

#pragma once

#include "../../../kernel/elements/elements.cuh"
#include "windows.cuh"

// It lies as its operand does, ALONG k or across it, so that it is copied in chunks of 16 bytes.
template <class T, int LINES, bool IS_ALONG>
struct Tile {
  static constexpr bool ALONG = IS_ALONG;
  static constexpr int ITEMS = 16 / sizeof(T), DEPTH = 4 * ITEMS;
  static constexpr int HEIGHT = ALONG ? LINES : DEPTH, CHUNKS = (ALONG ? DEPTH : LINES) / ITEMS;
  // The padding spreads eight lines over all banks.
  static constexpr int PITCH = 16 * CHUNKS + 16;
  alignas(16) u8 bytes[HEIGHT][PITCH];

  DEV const u8* at(int line, int k) const { return &bytes[ALONG ? line : k][(ALONG ? k : line) * sizeof(T)]; }
  DEV u8* chunk(int row, int index) { return &bytes[row][16 * index]; }
};

// A thread's place in k, which runs over the taps, and in each over the channels padded to whole chunks.
template <int ITEMS, bool WINDOWS>
struct Cursor {
  u32 stretch = 0, channel = 0;
  Tap tap;

  DEV void skip(const GemmArgs& args, u32 count) {
    const u32 padded = max<u32>(ceil_div<u32>(args.channels, ITEMS), 1) * ITEMS;
    for (channel += count; WINDOWS && channel >= padded; channel -= padded) tap.advance(args);
  }
};

// A thread's share of one side's copies. If all chunks are WHOLE and aligned, they are copied asynchronously. Lines
// past the last are never stored, so they may hold anything.
template <class T, class To, int SIDE, int THREADS, bool WINDOWS, bool WHOLE>
struct Loader {
  static constexpr int ITEMS = To::ITEMS, APART = THREADS / To::CHUNKS, SHARE = To::HEIGHT / APART;
  using Chunks = Elements<T, ITEMS>;

  Window windows[To::ALONG ? SHARE : 1];
  int lines_in_chunk;

  static DEV u32 own_chunk() { return thread_index() % To::CHUNKS; }
  static DEV u32 own_line(int i) { return thread_index() / To::CHUNKS + i * APART; }

  DEV Loader(const GemmArgs& args, u64 start, u64 first_line) {
    const Side& side = args.sides[SIDE];
    UNROLL for (int i = 0; i < (To::ALONG ? SHARE : 1); i++) {
      const u64 wanted = first_line + (To::ALONG ? own_line(i) : own_chunk() * ITEMS),
                line = min(wanted, side.lines - 1);
      if constexpr (SIDE == 0) {
        windows[i] = Window(args, line, WINDOWS);
      } else {
        windows[i].start = line * side.line_step;
      }
      windows[i].start += start;
      keep(windows[i].start);
      if constexpr (WINDOWS && SIDE == 0) keep(windows[i].y), keep(windows[i].x);
      lines_in_chunk = wanted < side.lines ? min<u64>(side.lines - wanted, ITEMS) : 0;
    }
  }

  DEV void fetch(const GemmArgs& args, const Cursor<ITEMS, WINDOWS>& cursor, To& tile) const {
    const Side& side = args.sides[SIDE];
    u64 shift = (To::ALONG ? cursor.channel * side.channel_step : 0) + (WINDOWS ? cursor.tap.offset(args, SIDE) : 0);
    keep(shift);
    UNROLL for (int i = 0; i < SHARE; i++) {
      const Window& window = windows[To::ALONG ? i : 0];
      const u32 channel = To::ALONG ? cursor.channel : cursor.stretch * To::DEPTH + own_line(i);
      const u64 at = window.start + shift + (To::ALONG ? 0 : channel * side.channel_step);
      bool exists = channel < args.channels && (To::ALONG || lines_in_chunk > 0);
      if constexpr (WINDOWS) exists &= cursor.tap.exists(args);
      if constexpr (WINDOWS && SIDE == 0) exists &= cursor.tap.is_inside(args, window);
      u8* chunk = tile.chunk(own_line(i), own_chunk());
      if constexpr (WHOLE) {
        copy_async(chunk, (const T*)side.values.data + (exists ? at : 0), exists);
      } else {
        const int len = To::ALONG ? min<u32>(args.channels - channel, ITEMS) : lines_in_chunk;
        *(typename Chunks::Held*)chunk = Chunks::fetch(side.values, exists ? at : 0, exists ? len : 0);
      }
    }
  }
};
