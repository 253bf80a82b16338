// Attention on matrix cores, in the 16-bit type T, for heads of up to D channels. The keys are of the type K and the
// values of V; each is T, or an encoded type that becomes T on its way to shared memory.
//
// A block passes tiles of keys and values through shared memory, in one of the ways of tiles.cuh. A wave holds 16 rows,
// whose scores become the next matmul's operand without leaving its registers. A team is one wave for each slice of the
// head: they all work out the same scores, and each weighs its slice of the values. With many rows, each team has its
// own and takes the whole tile. With FEW_ROWS, as in decoding, the teams have the same rows and share the keys out.
// LEAN keeps to the registers that let four blocks share an SM. ADJUSTED adds the code for a soft cap and a mask.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "rows.cuh"
#include "tiles.cuh"
#include "work.cuh"

template <class T, class K, class V, int D, int TEAMS, int KEYS, bool FEW_ROWS, bool LEAN, bool ADJUSTED,
          template <class, class, class, int, int, int, bool> class Supply>
struct FlashAttention {
  static constexpr int CHANNELS = min(D, SLICE), SLICES = D / CHANNELS, WAVES = TEAMS * SLICES;
  static constexpr int THREADS = WAVES * WAVE, COLUMNS = Matrix::COLUMNS;
  static constexpr int ROWS = FEW_ROWS ? 16 : 16 * TEAMS, WAVE_KEYS = FEW_ROWS ? KEYS / TEAMS : KEYS;
  static constexpr int LINE = PaddedTile<D, KEYS>::PITCH;
  // Beside the accumulators of a larger head, the queries do not fit in registers.
  static constexpr bool HOLDS_QUERIES = !LEAN && D <= 128;
  // The weights enter the matmul times this, or gfx90a would drop those under 2^-14, which f16 holds as subnormals.
  static constexpr f32 LIFT = SAME<T, f16> && ISA == 0x90a ? 0x1p15f : 1;
  // The most tiles of each block that the L2 cache holds all at once.
  static constexpr int MAX_ANNOUNCED = 3;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr int MIN_BLOCKS = LEAN ? 4 : 0;

  using Tiles = Supply<T, K, V, D, KEYS, WAVES, FEW_ROWS>;
  using Rows = WaveRows<CHANNELS, WAVE_KEYS>;
  using Scores = typename Rows::Scores;

  struct Shared {
    PaddedTile<D, ROWS> q;
    union {
      Tiles tiles;
      Slab<FEW_ROWS ? CHANNELS : 64> slabs[WAVES];
    };
    bool spoiled[SLICES][KEYS];
  };

  static DEV void add_values(Rows& rows, const Scores& weights, const u8* values) {
    UNROLL for (int step = 0; step < WAVE_KEYS / 16; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) { return LIFT * weights[step * STEP_TILES + t][i]; });
      UNROLL for (int column = 0; column < CHANNELS; column += 16) {
        multiply_transposed<T>(rows.acc + column / COLUMNS, a, values + 16 * step * LINE + 2 * column, LINE);
      }
    }
  }

  // Writes rows that all the teams have.
  static DEV void join(const Work& work, const Rows& rows, int wave, Slab<CHANNELS> (&slabs)[WAVES]) {
    constexpr u32 CHUNKS = D / CHUNK;
    rows.write_slab(slabs[wave], 0);
    sync_block();
    ROLLED for (u32 index = thread_index(); index < ROWS * CHUNKS && work.has(index / CHUNKS); index += THREADS) {
      const u32 row = index / CHUNKS, column = index % CHUNKS * CHUNK;
      const Partial partial = Partial::of_all<TEAMS>(
          [&](int team) { return slabs[team * SLICES + column / CHANNELS].partial(row, column % CHANNELS); });
      work.finish(row, column, partial, work.args.splits == 1);
    }
  }

  static DEV void run(const AttentionArgs& args, Shared& shared) {
    Work work{args};
    // With PDL the large blocks start while the previous kernel still runs, and the memory is then mostly idle.
    if (FEW_ROWS && WAVES == 8 && !args.starts.tensor) {
      work.guess(ROWS, args.splits, KEYS);
      const i32 end = work.end - work.first_tile <= MAX_ANNOUNCED * KEYS ? work.end : work.first_tile + KEYS;
      ROLLED for (i32 first = work.first_tile; first < end; first += KEYS) {
        Tiles::template announce<K>(work, args.k, first);
        Tiles::template announce<V>(work, args.v, first);
      }
    }
    if (!work.take(ROWS, args.splits, KEYS)) return;
    shared.tiles.fetch_keys(work, work.first_tile);
    Mover<T, D, THREADS>::fetch_queries(shared.q, work);
    commit_copies();
    shared.tiles.fetch_values(work, work.first_tile);
    work.report_bad_pages(THREADS);

    const int wave = wave_index(), team = wave / SLICES, slice = wave % SLICES;
    const int wave_row = FEW_ROWS ? 0 : 16 * team, wave_key = FEW_ROWS ? WAVE_KEYS * team : 0;
    const Span common = work.common_span(ROWS);
    Rows rows(work, wave_row);
    Matrix::A q[D / 16];
    await_copies<1>();
    sync_block();
    if constexpr (HOLDS_QUERIES) {
      UNROLL for (int step = 0; step < D / 16; step++) load_a(q[step], shared.q.at(wave_row), LINE, step);
    }

    for (i32 first = work.first_tile; first < work.end; first += KEYS) {
      Scores scores = {};
      auto& keys = shared.tiles.take_keys(work, first);
      UNROLL for (int step = 0; step < D / 16; step += 2) {
        if constexpr (!HOLDS_QUERIES) {
          UNROLL for (int s = step; s < step + 2; s++) load_a(q[s], shared.q.at(wave_row), LINE, s);
        }
        UNROLL for (int t = 0; t < WAVE_KEYS / COLUMNS; t++) {
          Matrix::B b[2];
          Matrix::load_b(b, keys.at(wave_key + t * COLUMNS + Matrix::load_column(), 16 * step));
          UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(scores[t], q[step + s], b[s]);
        }
      }
      // While few rows use one tile, the other alone does not keep the memory busy, unless an SM has four blocks.
      shared.tiles.leave_keys(work, first, FEW_ROWS && !LEAN);

      u32 hidden = 0;  // a bit for each score
      if (ADJUSTED || !common.covers(first, first + KEYS)) {
        Rows::for_each(scores, [&](f32& score, int p, int key, int number) {
          key += first + wave_key;
          if (!rows.spans[p].holds(key)) {
            score = -INFINITE;
          } else if constexpr (ADJUSTED) {
            score = work.adjusted(score, work.row_of(args.mask, wave_row + Matrix::a_place(p).line), key);
          } else {
            score *= args.scale;
          }
          hidden |= u32(score == -INFINITE) << number;
        });
      } else {
        Rows::for_each(scores, [&](f32& score, int, int, int) { score *= args.scale; });
      }
      rows.softmax(scores);
      rows.rescale();

      const i32 last = Tiles::CLEARS_THE_REST ? min(first + KEYS, work.end) : first + KEYS;
      const bool partly_hidden = (ADJUSTED && args.mask.data) || !common.covers(first, last);
      auto& values = shared.tiles.take_values(work, first, partly_hidden, shared.spoiled);
      if (partly_hidden) {
        Rows::for_each(scores, [&](f32, int p, int key, int number) {
          if (~hidden >> number & shared.spoiled[slice][wave_key + key]) rows.totals[p] = NOT_A_NUMBER;
        });
      }
      add_values(rows, scores, values.at(wave_key, slice * CHANNELS));
      shared.tiles.leave_values(work, first);
    }
    UNROLL for (AccTile& tile : rows.acc) { UNROLL for (f32& sum : tile) sum *= 1 / LIFT; }
    if constexpr (FEW_ROWS) {
      join(work, rows, wave, shared.slabs);
    } else {
      rows.finish(work, wave_row, slice * CHANNELS, shared.slabs[wave]);
    }
  }
};
