// Attention for many rows on any matrix cores, where queries, keys and values all have the 16-bit type T, for heads of
// up to D channels.
//
// A wave has ROW_TILES tiles of 16 rows, so that what it loads from shared memory serves as many matmuls. Keys and
// values pass through a pipeline of two stages, with one barrier for each tile.

#include "../../../../kernel/operands.cuh"
#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "rows.cuh"
#include "tiles.cuh"
#include "work.cuh"

template <class T, int D, int WAVES, int ROW_TILES>
struct FlashPrefill {
  static constexpr int THREADS = WAVES * WAVE, WAVE_ROWS = 16 * ROW_TILES, ROWS = WAVES * WAVE_ROWS;
  static constexpr int MIN_BLOCKS = 1, KEYS = 32, STEPS = D / 16, COLUMNS = Matrix::COLUMNS;
  // The steps of the queries that stay in registers. Each lane keeps its share of the others in shared memory.
  static constexpr int HELD_STEPS = min(STEPS, ROW_TILES == 1 ? 8 : 5);
  static constexpr bool AWAITS_ITSELF = true;

  using Tile = PaddedTile<D, KEYS>;
  using Rows = WaveRows<D, KEYS>;
  using Scores = typename Rows::Scores;
  // A step of a, with the first words of all its parts first, as the instruction takes them.
  using Operand = Vec<u32, 2 * Matrix::A_PARTS>;

  struct Shared {
    union {
      Tile stages[2][2];
      Slab<64> slabs[WAVES];
    };
    Operand q[max(1, (STEPS - HELD_STEPS) * ROW_TILES * THREADS)];
    bool spoiled[2][1][KEYS];
  };

  // A lane's share of its wave's queries.
  struct Queries {
    Operand held[HELD_STEPS][ROW_TILES];
    Operand* others;

    DEV Queries(const Work& work, int first_row, Shared& shared) : others(shared.q + thread_index()) {
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        Operand steps[STEPS];
        UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
          const Place place = Matrix::a_place(p);
          const u32* words =
              (const u32*)work.row_of(work.args.q, first_row + 16 * r + place.line).start + place.quarter;
          UNROLL for (int half = 0; half < 2 * STEPS; half++) {
            steps[half / 2][half % 2 * Matrix::A_PARTS + p] = CHUNK * half < work.args.d ? words[4 * half] : 0;
          }
        }
        UNROLL for (int step = 0; step < STEPS; step++) at(step, r) = steps[step];
      }
    }
    DEV Operand& at(int step, int r) {
      return step < HELD_STEPS ? held[step][r] : others[((step - HELD_STEPS) * ROW_TILES + r) * THREADS];
    }
  };

  // A thread's share of the copies of one tile of keys and values after another. Without asynchronous copies they wait
  // in registers.
  struct Feed {
    // Eight threads take a line, in panels of 128 bytes.
    static constexpr int LINES_PER_PASS = THREADS / 8, PASSES = KEYS / LINES_PER_PASS, PANELS = D / 64;
    static_assert(PASSES > 0);

    // The key that it has copied last, where that and its value are, and how many from the first of the block's exist:
    // all, or none if the page is out of range.
    i32 key;
    const u8* sources[2];
    u32 existing;
    CopiedBytes held[PASSES][2][PANELS];

    static DEV u32 line(int pass) { return thread_index() / 8 + pass * LINES_PER_PASS; }
    static DEV u32 channel(int panel) { return thread_index() % 8 * CHUNK + 64 * panel; }
    static DEV const Strided& cache(const Work& work, int i) { return i == 0 ? work.args.k : work.args.v; }

    DEV Feed(const Work& work) : key(work.first_tile + line(-1)) {}

    DEV void advance(const Work& work, bool is_first) {
      key += LINES_PER_PASS;
      UNROLL for (int i = 0; i < 2 && !is_first; i++) sources[i] += LINES_PER_PASS * cache(work, i).strides[2];
      if (!is_first && __builtin_expect(work.line_in_page(key) >= LINES_PER_PASS, true)) return;
      const u32 page = work.page_of(key);
      existing = page < work.args.pages ? work.end - work.begin : 0;
      UNROLL for (int i = 0; i < 2; i++) {
        sources[i] = Row(cache(work, i), page, work.kv_head, work.line_in_page(key)).start + 2 * channel(0);
      }
    }

    // Keys that do not exist, and channels past the head's, become zeros.
    DEV void start(Tile (&stage)[2], const Work& work, bool is_first) {
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        advance(work, is_first && pass == 0);
        UNROLL for (int n = 0; n < 2 * PANELS; n++) {
          const int i = n / PANELS, panel = n % PANELS;
          const bool exists = (u32(key - work.begin) < existing) & (channel(panel) < work.args.d);
          if constexpr (HAS_ASYNC_COPIES) {
            copy_async(place(stage, pass, i, panel), sources[i] + 128 * panel, exists);
          } else {
            held[pass][i][panel] = load_or_zeros(sources[i] + 128 * panel, exists);
          }
        }
      }
      commit_copies();
      issue_loads();
    }

    static DEV u8* place(Tile (&stage)[2], int pass, int i, int panel) {
      return stage[0].at(line(0), channel(0)) + i * sizeof(Tile) + pass * LINES_PER_PASS * Tile::PITCH + 128 * panel;
    }

    DEV void finish(Tile (&stage)[2]) const {
      await_copies<0>();
      UNROLL for (int n = 0; n < PASSES * 2 * PANELS && !HAS_ASYNC_COPIES; n++) {
        const int pass = n / (2 * PANELS), i = n / PANELS % 2, panel = n % PANELS;
        *(CopiedBytes*)place(stage, pass, i, panel) = held[pass][i][panel];
      }
    }
  };

  static DEV void multiply_keys(Scores (&products)[ROW_TILES], Queries& q, Tile& keys) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      Matrix::A a[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        const Operand words = q.at(step, r);
        UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) a[r][p] = {words[p], words[Matrix::A_PARTS + p]};
      }
      UNROLL for (int t = 0; t < KEYS / COLUMNS; t += STEP_TILES) {
        Matrix::B b[STEP_TILES];
        Matrix::load_b_step(b, keys.at(t * COLUMNS, 16 * step), Tile::PITCH);
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
          UNROLL for (int i = 0; i < STEP_TILES; i++) Matrix::multiply<T>(products[r][t + i], a[r], b[i]);
        }
      }
    }
  }

  // Hides the scores outside their rows' spans. A row that sees a spoiled value becomes NaN.
  static DEV void hide(Scores& scores, Rows& rows, const Work& work, int first_row, i32 first,
                       const bool (&spoiled)[KEYS]) {
    Span spans[Rows::PARTS];
    UNROLL for (int p = 0; p < Rows::PARTS; p++) spans[p] = work.span(first_row + Matrix::a_place(p).line);
    Rows::for_each(scores, [&](f32& score, int p, int key, int) {
      const bool is_seen = spans[p].holds(first + key);
      score = is_seen ? score : -INFINITE;
      rows.totals[p] = (is_seen & spoiled[key]) ? NOT_A_NUMBER : rows.totals[p];
    });
  }

  static DEV void add_values(Rows (&rows)[ROW_TILES], const Scores (&weights)[ROW_TILES], Tile& values) {
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      Matrix::A a[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        pack_a<T>(a[r], [&](int t, int i) { return weights[r][step * STEP_TILES + t][i]; });
      }
      UNROLL for (int t = 0; t < D / COLUMNS; t += STEP_TILES) {
        Matrix::B b[STEP_TILES];
        Matrix::load_b_transposed(b, values.at(16 * step, t * COLUMNS), Tile::PITCH);
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
          UNROLL for (int i = 0; i < STEP_TILES; i++) Matrix::multiply<T>(rows[r].acc[t + i], a[r], b[i]);
        }
      }
    }
  }

  static DEV void run(const AttentionArgs& args, Shared& shared) {
    Work work{args};
    if (!work.take(ROWS, args.splits, KEYS)) return;
    const int wave = wave_index();
    const Span common = work.common_span(ROWS);
    Feed feed(work);
    const i32 end = work.begin < work.end ? work.end : work.first_tile;
    if (work.first_tile < end) feed.start(shared.stages[0], work, true);
    work.report_bad_pages(THREADS);
    Queries q(work, wave * WAVE_ROWS, shared);
    Rows rows[ROW_TILES];

    u32 stage = 0;
    ROLLED for (i32 first = work.first_tile; first < end; first += KEYS, stage ^= 1) {
      auto& [keys, values] = shared.stages[stage];
      const bool is_whole = common.covers(first, first + KEYS);
      feed.finish(shared.stages[stage]);
      sync_shared();
      if (!is_whole) {
        Mover<T, D, THREADS>::clear_spoiled(values, shared.spoiled[stage]);
        sync_shared();
      }
      feed.start(shared.stages[stage ^ 1], work, false);

      Scores scores[ROW_TILES] = {};
      multiply_keys(scores, q, keys);
      bool keeps = is_whole;
      UNROLL for (int r = 0; r < ROW_TILES; r++) keeps &= rows[r].can_keep_peaks(scores[r], args.scale);
      const bool rises = any_lane(!keeps);
      if (rises) {
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
          Rows::for_each(scores[r], [&](f32& score, int, int, int) { score *= args.scale; });
          if (!is_whole) {
            const int first_row = fresh_thread_index() / WAVE * WAVE_ROWS + 16 * r;
            hide(scores[r], rows[r], work, first_row, first, shared.spoiled[stage][0]);
          }
          rows[r].raise_peaks(scores[r]);
          rows[r].rescale();
        }
      }
      UNROLL for (int r = 0; r < ROW_TILES; r++) rows[r].weigh(scores[r], rises ? 1 : args.scale);
      add_values(rows, scores, values);
    }
    await_copies<0>();
    sync_block();
    UNROLL for (int r = 0; r < ROW_TILES; r++) rows[r].finish(work, wave * WAVE_ROWS + 16 * r, 0, shared.slabs[wave]);
  }
};
