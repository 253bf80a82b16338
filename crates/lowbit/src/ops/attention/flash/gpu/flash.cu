// Attention on matrix cores, in the 16-bit type T, for heads of up to D channels. The keys are of the type K and the
// values of V; each is T, or an encoded type that becomes T on its way to shared memory.
//
// A block passes tiles of 16 * TEAMS keys through shared memory. The next tile of K loads while this tile of V is
// used, and the other way round. A wave holds 16 rows, whose scores become the next matmul's operand without leaving
// its registers. A team is one wave for each slice of the head: they all work out the same scores, and each weighs its
// slice of the values. With many rows, each team has its own and takes the whole tile. With FEW_ROWS, as in decoding,
// the teams have the same rows and take 16 keys each. ADJUSTED adds the code for a soft cap and a mask.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "rows.cuh"
#include "work.cuh"

template <class T, class K, class V, int D, int TEAMS, bool FEW_ROWS, bool ADJUSTED>
struct FlashAttention {
  static constexpr int CHANNELS = min(D, SLICE), SLICES = D / CHANNELS, WAVES = TEAMS * SLICES;
  static constexpr int THREADS = WAVES * WAVE, KEYS = 16 * TEAMS, COLUMNS = Matrix::COLUMNS;
  static constexpr int ROWS = FEW_ROWS ? 16 : 16 * TEAMS, WAVE_KEYS = FEW_ROWS ? 16 : KEYS;
  // The padding of a line spreads eight of them over all banks.
  static constexpr int LINE = 2 * D + 16;
  // Beside the accumulators of a larger head, or the wide operands of dot products, the queries do not fit in
  // registers.
  static constexpr bool HOLDS_QUERIES = D <= (COLUMNS < 8 ? 64 : 128);
  // The weights enter the matmul times this, or gfx90a would drop those under 2^-14, which f16 holds as subnormals.
  static constexpr f32 LIFT = SAME<T, f16> && ISA == 0x90a ? 0x1p15f : 1;
  static constexpr bool AWAITS_ITSELF = true;

  using Move = Mover<T, D, THREADS>;
  using Rows = WaveRows<CHANNELS, WAVE_KEYS>;
  using Scores = typename Rows::Scores;

  template <int N>
  struct Tile {
    static constexpr int LINES = N, PITCH = LINE;
    alignas(16) u8 lines[N][LINE];
    DEV u8* at(u32 line, u32 channel = 0) { return &lines[line][2 * channel]; }
  };

  struct Shared {
    Tile<ROWS> q;
    union {
      struct {
        Tile<KEYS> k, v;
      } tiles;
      Slab<FEW_ROWS ? CHANNELS : 64> slabs[WAVES];
    };
    bool spoiled[SLICES][KEYS];
  };

  // Starts one batch of copies.
  template <class Stored>
  static DEV void fetch(Tile<KEYS>& tile, const Work& work, const Strided& from, i32 first) {
    constexpr int BATCH = !FEW_ROWS || D > 128 ? 2 : SAME<Stored, T> ? 4 : 8;
    if (first < work.end) Move::template fetch<Stored, BATCH>(tile, work, from, first);
    commit_copies();
  }

  // While few rows use one tile, the other alone does not keep the memory busy. This asks the cache for another.
  template <class Stored>
  static DEV void announce(const Work& work, const Strided& from, i32 first) {
    constexpr int LANES = THREADS / KEYS;
    const i32 key = first + thread_index() / LANES;
    if (!FEW_ROWS || !SAME<Stored, T> || key >= work.end) return;
    const u32 page = work.page_of(key);
    if (page >= work.args.pages) return;
    const u8* row = Row(from, page, work.kv_head, work.line_in_page(key)).start;
    UNROLL for (u32 line = 0; 64 * line < D; line += LANES) {
      const u32 channel = 64 * (line + thread_index() % LANES);
      if (channel < work.args.d) prefetch(row + 2 * channel);
    }
  }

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
    if (FEW_ROWS && TEAMS == 8 && !args.starts.tensor) {
      work.guess(ROWS, args.splits, KEYS);
      announce<K>(work, args.k, work.begin), announce<V>(work, args.v, work.begin);
    }
    if (!work.take(ROWS, args.splits, KEYS)) return;
    fetch<K>(shared.tiles.k, work, args.k, work.begin);
    Move::fetch_queries(shared.q, work);
    commit_copies();
    fetch<V>(shared.tiles.v, work, args.v, work.begin);
    work.report_bad_pages(THREADS);

    const int wave = wave_index(), team = wave / SLICES, slice = wave % SLICES;
    const int wave_row = FEW_ROWS ? 0 : 16 * team, wave_key = FEW_ROWS ? 16 * team : 0;
    const Span common = work.common_span(ROWS);
    Rows rows(work, wave_row);
    Matrix::A q[D / 16];
    await_copies<1>();
    sync_block();
    if constexpr (HOLDS_QUERIES) {
      UNROLL for (int step = 0; step < D / 16; step++) load_a(q[step], shared.q.at(wave_row), LINE, step);
    }

    for (i32 first = work.begin; first < work.end; first += KEYS) {
      Scores scores = {};
      await_copies<1>();
      sync_block();
      UNROLL for (int step = 0; step < D / 16; step += 2) {
        if constexpr (!HOLDS_QUERIES) {
          UNROLL for (int s = step; s < step + 2; s++) load_a(q[s], shared.q.at(wave_row), LINE, s);
        }
        UNROLL for (int t = 0; t < WAVE_KEYS / COLUMNS; t++) {
          Matrix::B b[2];
          Matrix::load_b(b, shared.tiles.k.at(wave_key + t * COLUMNS + Matrix::load_column(), 16 * step));
          UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(scores[t], q[step + s], b[s]);
        }
      }
      sync_block();
      fetch<K>(shared.tiles.k, work, args.k, first + KEYS);
      announce<K>(work, args.k, first + 2 * KEYS);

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

      await_copies<1>();
      const bool partly_hidden = (ADJUSTED && args.mask.data) || !common.covers(first, min(first + KEYS, work.end));
      if (partly_hidden) Move::clear_spoiled(shared.tiles.v, shared.spoiled);
      sync_block();
      if (partly_hidden) {
        Rows::for_each(scores, [&](f32, int p, int key, int number) {
          if (~hidden >> number & shared.spoiled[slice][wave_key + key]) rows.totals[p] = NOT_A_NUMBER;
        });
      }
      add_values(rows, scores, shared.tiles.v.at(wave_key, slice * CHANNELS));
      sync_block();
      fetch<V>(shared.tiles.v, work, args.v, first + KEYS);
    }
    UNROLL for (AccTile& tile : rows.acc) { UNROLL for (f32& sum : tile) sum *= 1 / LIFT; }
    if constexpr (FEW_ROWS) {
      join(work, rows, wave, shared.slabs);
    } else {
      rows.finish(work, wave_row, slice * CHANNELS, shared.slabs[wave]);
    }
  }
};
