#include "../../../../kernel/strided.cuh"
#include "work.cuh"

// Joins the splits of one row. Each of a run of LANES has some of the splits of one chunk.
template <int MAX_HEAD_SIZE>
struct Merge {
  static constexpr int LANES = 8, THREADS = MAX_HEAD_SIZE / CHUNK * LANES, AHEAD = 4;  // loads in flight
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {};

  static DEV void run(const AttentionArgs& args, Shared&) {
    start_next_kernel();
    const u32 lane = thread_index() % LANES, column = thread_index() / LANES * CHUNK;
    Work work{args};
    const bool has_work = work.find(1, 1, 1, block_index(), false), is_inside = column < args.d;
    const Partial* splits = has_work ? &work.partial_of(0, is_inside ? column : 0, 0) : nullptr;
    const Row out = has_work ? work.row_of(args.out, 0) : Row(args.out);
    await_previous_kernel();
    if (!has_work || wave_index() * WAVE / LANES * CHUNK >= args.d) return;

    Partial own;
    ROLLED for (u32 first = lane; first < args.splits; first += AHEAD * LANES) {
      Partial loaded[AHEAD + 1];
      UNROLL for (int i = 0; i < AHEAD; i++) {
        if (first + i * LANES < args.splits) loaded[i] = splits[first + i * LANES];
      }
      loaded[AHEAD] = own;
      own = Partial::of_all<AHEAD + 1>([&](int i) { return loaded[i]; });
    }
    const Partial all = own.of_lanes<LANES>();
    if (lane == 0 && is_inside) out.store(column, args.d, all.scaled(work.close(0, all.peak, all.total, column == 0)));
  }
};
