#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"
#include "windows.cuh"

// A thread for each result, for matmuls with few columns and a short k. Neighbouring threads write neighbours.
template <class T, class Out>
struct DirectGemm {
  // Left to itself, NVRTC would spill to fit more blocks.
  static constexpr int THREADS = 256, MIN_BLOCKS = 4;
  struct Shared {};
  using C = AccOf<T>;

  static DEV void run(const GemmArgs& args, Shared&) {
    const Side &a = args.sides[0], &b = args.sides[1];
    u64 third = (u64)block_index() * THREADS + thread_index();
    const u64 first = take_digit(third, args.grid[0]), second = take_digit(third, args.grid[1]);
    const u64 row = args.down ? first : third, column = args.down ? second : first;
    const Spot<4> batch(args.batches, args.down ? third : second);
    if (row >= a.lines || batch.len == 0) return;

    const Window window(args, row, true);
    C sum = 0;
    for (Tap tap; tap.exists(args); tap.advance(args)) {
      const bool inside = tap.is_inside(args, window);
      u64 from_a = batch.at[0] + window.start + tap.offset(args, 0);
      u64 from_b = batch.at[1] + column * b.line_step + tap.offset(args, 1);
      for (u32 channel = 0; channel < args.channels; channel++, from_a += a.channel_step, from_b += b.channel_step) {
        const C value = inside ? convert<C>(((const T*)a.values.data)[from_a]) : 0;
        sum = fma(value, convert<C>(((const T*)b.values.data)[from_b]), sum);
      }
    }
    const C result = finish(args, sum, bias_of<C>(args, batch.at[3], column));
    ((Out*)args.out.data)[batch.at[2] + window.out + column * args.out.step] = convert<Out>(result);
  }
};
