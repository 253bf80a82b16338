// Attention in f32 arithmetic, on any types and strides. A team of lanes spans a row, with one chunk of each slice to
// a lane; a block's teams take keys in turn, and join their results at the end. A key that has been loaded serves ROWS
// rows.

#include "../../../../kernel/strided.cuh"
#include "../../kv_cache.cuh"
#include "work.cuh"

template <int ROWS, int SLICES>
struct ScalarAttention {
  static constexpr int THREADS = 256;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {
    Partial partials[THREADS];
  };

  // Leaves the block's result with its first team.
  static DEV void join(Partial& partial, u32 lanes, Shared& shared) {
    for (u32 half = THREADS / 2; half >= lanes; half /= 2) {
      if (thread_index() >= half && thread_index() < 2 * half) shared.partials[thread_index()] = partial;
      sync_block();
      if (thread_index() < half) partial.absorb(shared.partials[thread_index() + half]);
    }
    sync_block();
  }

  static DEV void run(const AttentionArgs& args, Shared& shared) {
    const u32 lanes = args.team_lanes, team = thread_index() / lanes, column = thread_index() % lanes * CHUNK;
    Work work{args};
    if (!work.take(ROWS, args.splits, THREADS / lanes)) return;
    work.report_bad_pages(THREADS);

    Chunk q[ROWS][SLICES];
    Span spans[ROWS];
    // Of an array with two dimensions, NVRTC would initialise only the first row.
    Partial partials[ROWS * SLICES];
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int s = 0; s < SLICES; s++) q[row][s] = work.row_of(args.q, row).load(column + s * SLICE, args.d);
      spans[row] = work.span(row);
    }
    for (i32 first = work.begin; first < work.end; first += THREADS / lanes) {
      // A team past the last key, or a lane past the last channel, takes part in its wave's shuffles with zeros.
      const i32 key = first + team;
      const u32 page = work.page_of(key);
      Chunk k[SLICES] = {}, v[SLICES] = {};
      UNROLL for (int s = 0; s < SLICES; s++) {
        if (!work.exists(page, key) || column + s * SLICE >= args.d) continue;
        const CacheRow k_row = work.cache_row(args.k, page, key), v_row = work.cache_row(args.v, page, key);
        const Fetched from_k = k_row.fetch(column + s * SLICE), from_v = v_row.fetch(column + s * SLICE);
        k[s] = k_row.widen(from_k), v[s] = v_row.widen(from_v);
      }
      UNROLL for (int row = 0; row < ROWS; row++) {
        f32 score = 0;
        UNROLL for (int s = 0; s < SLICES; s++) {
          UNROLL for (int e = 0; e < CHUNK; e++) score = fma(q[row][s][e], k[s][e], score);
        }
        for (u32 mask = lanes / 2; mask > 0; mask /= 2) score += shuffle_xor(score, mask);
        score = spans[row].holds(key) ? work.adjusted(score, work.row_of(args.mask, row), key) : -INFINITE;
        if (score == -INFINITE) continue;
        UNROLL for (int s = 0; s < SLICES; s++) partials[row * SLICES + s].absorb({v[s], score, 1});
      }
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int s = 0; s < SLICES; s++) {
        join(partials[row * SLICES + s], lanes, shared);
        if (team == 0) work.finish(row, column + s * SLICE, partials[row * SLICES + s], args.splits == 1);
      }
    }
  }
};
