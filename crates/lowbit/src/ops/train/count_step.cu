// Counts a step that was not skipped. It follows the step's launches, all of which read the count.
struct CountStep {
  static constexpr int THREADS = WAVE;
  struct Shared {};

  static DEV void run(const CountArgs& args, Shared&) {
    if (thread_index() != 0 || (args.skip && *(const u32*)args.skip)) return;
    u32& steps = *(u32*)args.steps;
    steps += steps != ~0u;
  }
};
