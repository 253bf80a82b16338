// A block computes ROWS × COLUMNS results, in the way of AccumulatorsOf. Stretches of k pass through a pipeline of
// STAGES tiles of each side. The accumulators then go through the same shared memory a band at a time, so that
// neighbouring threads write neighbours whichever way the output lies.

#pragma once

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"
#include "../../../kernel/strided.cuh"
#include "accumulators.cuh"
#include "tiles.cuh"
#include "windows.cuh"

template <class T, class Out, int ROWS, int COLUMNS, int STAGES, template <class, int, int> class AccumulatorsOf,
          bool A_ALONG, bool B_ALONG, bool WINDOWS, bool WHOLE>
struct TiledGemm {
  using Accumulators = AccumulatorsOf<T, ROWS, COLUMNS>;
  static constexpr int THREADS = Accumulators::THREADS, MIN_BLOCKS = Accumulators::MIN_BLOCKS,
                       BAND = Accumulators::BAND;
  static constexpr int AHEAD = STAGES - 1 - Accumulators::BUSY;
  using C = AccOf<T>;
  using A = typename Accumulators::template TileOf<T, ROWS, A_ALONG>;
  using B = typename Accumulators::template TileOf<T, COLUMNS, B_ALONG>;

  struct Shared {
    union {
      struct {
        A a;
        B b;
      } stages[STAGES];
      alignas(16) C band[BAND][COLUMNS + 4];
    };
    alignas(16) C bias[COLUMNS];
  };

  static DEV void store_band(const GemmArgs& args, const Shared& shared, u64 start, u64 first_row, u64 first_column) {
    constexpr int CHUNKS = COLUMNS / CHUNK;
    ROLLED for (u32 index = thread_index(); index < BAND * CHUNKS; index += THREADS) {
      const u32 row = args.down ? index % BAND : index / CHUNKS;
      const u32 own = (args.down ? index / BAND : index % CHUNKS) * CHUNK;
      const u64 column = first_column + own, columns = args.sides[1].lines;
      if (first_row + row >= args.sides[0].lines || column >= columns) continue;
      auto values = *(const Vec<C, CHUNK>*)&shared.band[row][own];
      const auto bias = *(const Vec<C, CHUNK>*)&shared.bias[own];
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = finish(args, values[e], bias[e]);
      const u64 at = start + Window(args, first_row + row, WINDOWS).out + column * args.out.step;
      Elements<Out, CHUNK>::store(args.out, at, min<u64>(columns - column, CHUNK), values);
    }
  }

  static DEV void run(const GemmArgs& args, Shared& shared) {
    u64 index = block_index();
    const u64 column = take_digit(index, args.grid[0]) * COLUMNS, row = take_digit(index, args.grid[1]) * ROWS;
    const Spot<4> batch(args.batches, index);
    const Loader<T, A, 0, THREADS, WINDOWS, WHOLE> a(args, batch.at[0], row);
    const Loader<T, B, 1, THREADS, WINDOWS, WHOLE> b(args, batch.at[1], column);
    Cursor<A::ITEMS, WINDOWS> cursor;
    cursor.skip(args, thread_index() * A::ITEMS % A::DEPTH);
    const auto fetch = [&] {
      if (cursor.stretch < args.stretches) {
        a.fetch(args, cursor, shared.stages[cursor.stretch % STAGES].a);
        b.fetch(args, cursor, shared.stages[cursor.stretch % STAGES].b);
      }
      commit_copies();
      cursor.stretch++, cursor.skip(args, A::DEPTH);
    };
    ROLLED for (int stage = 0; stage < AHEAD; stage++) fetch();
    if (thread_index() < COLUMNS) {
      shared.bias[thread_index()] =
          bias_of<C>(args, batch.at[3], min(column + thread_index(), args.sides[1].lines - 1));
    }

    Accumulators acc;
    ROLLED for (u32 stretch = 0; stretch < args.stretches; stretch++) {
      await_copies<AHEAD - 1>();
      acc.publish();
      sync_block();
      fetch();
      acc.add(shared.stages[stretch % STAGES].a, shared.stages[stretch % STAGES].b);
    }
    acc.finish();

    UNROLL for (int band = 0; band < ROWS / BAND; band++) {
      sync_block();
      acc.each(band, [&](int i, int j, C sum) { shared.band[i][j] = sum; });
      sync_block();
      store_band(args, shared, batch.at[2], row + BAND * band, column);
    }
  }
};
