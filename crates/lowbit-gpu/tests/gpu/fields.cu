// Echoes one field of each type.
struct Echo {
  static constexpr int THREADS = 64;
  struct Shared {};
  static DEV void run(const Fields& args, Shared&) {
    const u32 words[] = {args.small,     (u32)(args.wide >> 32),     bit_cast<u32>(args.real), (u32)args.grid[1][2],
                         (u32)args.last, (u32)((u64)&args.map % 64), args.absent == nullptr};
    if (thread_index() < 7) ((u32*)args.y)[thread_index()] = words[thread_index()];
  }
};
