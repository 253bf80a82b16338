// Two reductions of one kind in one launch. The second has the last blocks.

#include "reduce.cu"

template <Reduction R, class C, class T, int WIDTH, bool ACROSS, class T2, int WIDTH2, bool ACROSS2>
struct ReduceBoth {
  using First = Reduce<R, C, T, WIDTH, ACROSS>;
  using Second = Reduce<R, C, T2, WIDTH2, ACROSS2>;
  static constexpr int THREADS = First::THREADS, MIN_BLOCKS = 2;
  union Shared {
    typename First::Shared first;
    typename Second::Shared second;
  };

  static DEV void run(const BothArgs& args, Shared& shared) {
    if (block_index() < args.first_blocks) {
      First::run(args.first, shared.first);
    } else {
      Second::run(args.second, shared.second, block_index() - args.first_blocks);
    }
  }
};
