// Decodes the keys and values that a call's queries see into a copy of the type T, for heads of up to D.
//
// Attention decodes them anew for each block of rows, so with many rows it is faster to read this copy. A block takes
// one split of a head's keys.

#include "../../../../kernel/strided.cuh"
#include "mover.cuh"
#include "work.cuh"

template <class T, class K, class V, int D>
struct DecodeCache {
  static constexpr int THREADS = 256, BATCH = 4;  // loads in flight
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {};

  using Move = Mover<T, D, THREADS>;
  static constexpr int KEYS = BATCH * Move::LINES_PER_PASS;

  template <class Stored>
  static DEV void decode(const Work& work, const Strided& from, const Strided& to, u32 line_mask, i32 first) {
    typename Move::Words lines[BATCH];
    Move::template decode<Stored>(lines, work, from, first, 0);
    UNROLL for (int i = 0; i < BATCH; i++) {
      const i32 key = first + Move::line(i);
      auto* line = (typename Move::Words*)Row(to, work.sequence, work.kv_head, key & line_mask).start;
      if (key < work.end && Move::channel() < work.args.d) line[Move::channel() / CHUNK] = lines[i];
    }
  }

  static DEV void run(const DecodeCacheArgs& args, Shared&) {
    Work work{args.common};
    if (!work.take(work.args.queries * work.args.group, work.args.splits, KEYS)) return;
    work.report_bad_pages(THREADS);
    ROLLED for (i32 first = work.begin; first < work.end; first += KEYS) {
      decode<K>(work, work.args.k, args.k, args.line_mask, first);
      decode<V>(work, work.args.v, args.v, args.line_mask, first);
    }
  }
};
