// `LossScale::update`, by one thread.
struct Adapt {
  static constexpr int THREADS = WAVE;
  struct Shared {};

  static DEV void run(const AdaptArgs& args, Shared&) {
    if (thread_index() != 0) return;
    f32& scale = *(f32*)args.scale;
    u32 &overflow = *(u32*)args.overflow, &streak = *(u32*)args.streak;
    if (++streak == args.interval || overflow) {
      const f32 next = scale * (overflow ? 0.5f : 2.0f);
      if (next >= 0x1p-126f && next < INFINITE) scale = next;
      streak = overflow = 0;
    }
  }
};
