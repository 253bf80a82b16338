// Adds the segments' sums to the state, in order. Each is replaced by the state before it, or if the attention is not
// causal, the first is replaced by the state after all.

#include "../../../../kernel/strided.cuh"

struct Scan {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const ScanArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index();
    if (index >= args.count) return;
    const u64 row = index / args.d, head = row / (args.e + 1), column = index % args.d;
    const Row state = Row(args.state, head / args.heads, head % args.heads, row % (args.e + 1)).of<f32>();
    f32 *sums = (f32*)args.sums + index, running = args.state.data ? state.get(column) : 0;
    for (u32 segment = 0; segment < args.segments; segment++) {
      const f32 own = sums[segment * args.count];
      if (args.causal) sums[segment * args.count] = running;
      running += own;
    }
    if (!args.causal) *sums = running;
    if (args.state.data) state.set(column, running);
  }
};
