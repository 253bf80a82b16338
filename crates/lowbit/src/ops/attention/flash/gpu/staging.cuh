// A wave's buffer for LINES lines of an encoded cache, on their way to a tile of 16-bit values.
//
// Their bytes are copied to it as they lie, asynchronously, so the wave waits for no load while it decodes them. That
// needs heads of exactly D channels, and pages that are contiguous, aligned to 16 bytes and whole multiples of them.

#pragma once

#include "../../../../kernel/strided.cuh"
#include "../../kv_cache.cuh"
#include "work.cuh"

// The bytes of some lines in one page, as far as they exist.
struct Run {
  const u8* start;
  i32 bytes;

  // That of another lane.
  DEV Run of_lane(int lane) const {
    const u64 address = (u64)shuffle<u32>((u64)start >> 32, lane) << 32 | shuffle<u32>((u64)start, lane);
    return {(const u8*)address, shuffle(bytes, lane)};
  }

  // Asks the L2 cache for them.
  DEV void announce() const {
    ROLLED for (i32 at = 128 * lane_index(); at < bytes; at += 128 * WAVE) prefetch(start + at);
  }
};

template <class Stored, int D, int LINES>
struct Staging {
  // What a lane decodes at a time. Two blocks are whole words, where one is not.
  static constexpr int UNIT_CHANNELS = SAME<Stored, fp8> ? CHUNK : 2 * CacheRow::BLOCK;
  static constexpr int LINE_UNITS = D / UNIT_CHANNELS, UNITS = LINES * LINE_UNITS, ROUNDS = ceil_div(UNITS, WAVE);
  struct alignas(SAME<Stored, fp8> ? 8 : 4) Unit {
    u32 words[SAME<Stored, fp8> ? 2 : SAME<Stored, q8_0> ? 17 : 9];
  };
  // So many lines lie in one page. plan.rs sees to it, and aligns the tiles to match.
  static constexpr int RUN_LINES = min(LINES, 16), RUNS = LINES / RUN_LINES;
  static constexpr i32 LINE_BYTES = LINE_UNITS * sizeof(Unit), RUN_BYTES = RUN_LINES * LINE_BYTES;

  // Where a lane's unit lies, so that neither its loads nor its stores meet in a bank.
  struct Spot {
    int round;
    u32 line, unit;

    DEV Spot(u32 lane, int round) : round(round) {
      const u32 number = round * WAVE + lane % min(UNITS, WAVE);
      line = SAME<Stored, fp8> ? number / LINE_UNITS : number / (8 * LINE_UNITS) * 8 + number % 8;
      unit = (SAME<Stored, fp8> ? number : number / 8) % LINE_UNITS;
    }
  };
  // A lane's units, in registers.
  struct Held {
    Unit units[ROUNDS];

    DEV Unit at(Spot spot) const { return units[spot.round]; }
  };

  alignas(16) Unit units[LINES][LINE_UNITS];

  DEV const Unit& at(Spot spot) const { return units[spot.line][spot.unit]; }

  // The nth run of the lines from the key `first` on.
  static DEV Run find(const Work& work, const Strided& from, i32 first, int n) {
    const i32 key = first + n * RUN_LINES;
    const u32 page = work.page_of(key);
    const bool exists = key + RUN_LINES > work.begin && key < work.end && page < work.args.pages;
    return {Row(from, exists ? page : 0, work.kv_head, exists ? work.line_in_page(key) : 0).start,
            exists ? min(work.end - key, RUN_LINES) * LINE_BYTES : 0};
  }

  // Starts the copies of the nth run. The lines of a page that is out of range become zeros, and those outside the work
  // tile anything.
  DEV void fetch(int n, Run run) {
    const i32 own = fresh_thread_index() % WAVE * 16;
    u8* to = (u8*)units[n * RUN_LINES] + own;
    const u8* from = run.start + own;
    UNROLL for (i32 pass = 0; pass < RUN_BYTES; pass += 16 * WAVE) {
      if (own < RUN_BYTES - pass) copy_async(to + pass, from + pass, pass < run.bytes - own);
    }
  }

  // Empties the buffer, once this lane has awaited its copies.
  DEV Held take() const {
    const u32 lane = fresh_thread_index() % WAVE;
    Held held;
    sync_wave();
    UNROLL for (int round = 0; round < ROUNDS; round++) held.units[round] = at(Spot(lane, round));
    sync_wave();
    return held;
  }

  // Writes the tile's lines from `top` on. The source is the buffer, or what was taken from it.
  template <class T, class Source, class Tile>
  static DEV void decode(const Source& source, Tile& tile, u32 top) {
    const u32 lane = fresh_thread_index() % WAVE;
    if (lane >= UNITS) return;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const Spot spot(lane, round);
      const Unit& unit = source.at(spot);
      UNROLL for (int channel = 0; channel < UNIT_CHANNELS; channel += CHUNK) {
        auto* to = (Vec<u32, CHUNK / 2>*)tile.at(top + spot.line, spot.unit * UNIT_CHANNELS + channel);
        if constexpr (SAME<Stored, fp8>) {
          *to = fp8_chunk<T>(unit);
        } else {
          *to = block_chunk<T>(unit, channel);
        }
      }
    }
  }

  template <class T>
  static DEV Vec<u32, CHUNK / 2> fp8_chunk(const Unit& unit) {
    Vec<u32, CHUNK / 2> pairs;
    UNROLL for (int i = 0; i < CHUNK / 2; i++) {
      if constexpr (HAS_WIDEN_FP8) {
        pairs[i] = widen_fp8(unit.words[i / 2] >> i % 2 * 16);
      } else {
        constexpr u32 TIMES_256 = 0x5C005C00;
        pairs[i] = fma2<f16>(fp8_pair_over_256(unit.words[i / 2], i % 2), TIMES_256, 0);
      }
      if constexpr (!SAME<T, f16>) pairs[i] = pack2<T>(unpack2<f16>(pairs[i])[0], unpack2<f16>(pairs[i])[1]);
    }
    return pairs;
  }

  template <class T>
  static DEV Vec<u32, CHUNK / 2> block_chunk(const Unit& unit, int channel) {
    constexpr bool IS_Q8 = SAME<Stored, q8_0>;
    const int block = channel / CacheRow::BLOCK * sizeof(Unit) / 2, column = channel % CacheRow::BLOCK;
    const f32 scale = unpack2<f16>(unit.words[block / 4])[block % 4 / 2];
    // Added to the bits of this number, an integer adds its own value. A dot product picks the byte and adds it, and
    // spares the unit that permutes and packs.
    constexpr f32 BASE = 0x1.8p23f;
    const i32 zero = bit_cast<i32>(BASE) - (IS_Q8 ? 0 : 8);
    Chunk values;
    UNROLL for (int e = 0; e < CHUNK; e++) {
      const int byte = block + 2 + (IS_Q8 ? column : column % 16) + e;
      const u32 word = unit.words[byte / 4], codes = IS_Q8 ? word : word >> column / 16 * 4 & 0x0F0F0F0F;
      values[e] = fma(bit_cast<f32>(dot4(codes, 1u << byte % 4 * 8, zero)), scale, -BASE * scale);
    }
    return pack_chunk<T>(values);
  }
};
