// How `GemmPortable` gets its activations if they are one token. It has the interface of `PortableFeed`.
//
// A step is so few bytes that each wave loads its own, a piece to a lane, and waits for no other wave. If they are of a
// 16-bit type `Unencoded`, it rounds them to int8 on their way to shared memory, which saves a launch.

#pragma once

#include "../prologue/int8.cuh"
#include "mxfp4.cuh"
#include "scheduler.cuh"

// The kind of activations X is either `As` itself, or that by way of rounding them `From` a type.
template <class X>
struct Int8Encoding {
  using As = X;
  using From = void;
};
template <class T>
struct Int8Encoding<Encoding<T, i8>> {
  using As = i8;
  using From = T;
};

template <class Unencoded, int ROW_WAVES, int K_SPLIT, int DEPTH, int LINE_BYTES>
struct PortableTokenFeed {
  static constexpr bool ENCODES = !SAME<Unencoded, void>;
  static constexpr int LINE = LINE_BYTES, STEP_BYTES = ENCODES ? 2 * DEPTH : LINE, PIECES = STEP_BYTES / 16;
  static_assert(PIECES <= WAVE);
  struct Storage {
    alignas(16) u8 lines[K_SPLIT * ROW_WAVES][LINE];
  };

  const u8* source;  // of this lane's next piece
  i64 bytes_left;    // from there on
  u8* line;
  CopiedBytes held;

  DEV PortableTokenFeed(const LinearArgs& args, Run tokens, Run steps, u32 wave, Storage& storage)
      : line(storage.lines[wave]) {
    const u64 first = (u64)(steps.first + wave / ROW_WAVES) * STEP_BYTES + lane_index() % PIECES * 16;
    source = (const u8*)args.x + tokens.first * args.x_stride + first;
    bytes_left = args.x_row_bytes - first;
    load();
  }
  DEV void begin_slice(int) {
    if constexpr (ENCODES) {
      f32 values[8];
      UNROLL for (int i = 0; i < 8; i++) values[i] = unpack2<Unencoded>(held[i / 2])[i % 2];
      encode_int8(values, ((Int8Chunk*)line)[lane_index() % PIECES / 8], lane_index() < PIECES);
    } else if (lane_index() < PIECES) {
      ((CopiedBytes*)line)[lane_index()] = held;
    }
    sync_wave();
    load();
  }
  DEV void end_slice() { sync_wave(); }
  DEV const u8* lines(u32) const { return line; }
  DEV void idle_round() {}

  DEV void load() {
    held = load_or_zeros(source, bytes_left > 0);
    source += K_SPLIT * STEP_BYTES;
    bytes_left -= K_SPLIT * STEP_BYTES;
  }
};
