// Small kernels for the tests of the runtime.

// y = x + AMOUNT
template <int AMOUNT>
struct AddConstant {
  static constexpr int THREADS = 64;
  struct Shared {};
  static DEV void run(const Words& args, Shared&) {
    const u64 i = (u64)block_index() * THREADS + thread_index();
    if (i < args.len) ((u32*)args.y)[i] = ((const u32*)args.x)[i] + AMOUNT;
  }
};

// Reports `len` as a fault in the word at `y`.
struct Report {
  static constexpr int THREADS = 64;
  struct Shared {};
  static DEV void run(const Words& args, Shared&) { *(u32*)args.y = args.len; }
};

// Reverses 128 words by way of the last of BYTES of shared memory.
template <int BYTES, int BLOCKS_IN_CLUSTER>
struct Reverse {
  static constexpr int THREADS = 128, MIN_BLOCKS = 1, CLUSTER = BLOCKS_IN_CLUSTER;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {
    u32 words[BYTES / 4];
  };
  static DEV void run(const Words& args, Shared& shared) {
    start_next_kernel();
    await_previous_kernel();
    const u32 i = thread_index(), first = block_index() * THREADS;
    shared.words[BYTES / 4 - 1 - i] = ((const u32*)args.x)[first + i];
    sync_block();
    ((u32*)args.y)[first + i] = shared.words[BYTES / 4 - THREADS + i];
  }
};

// Holds more values at once than a block of this size has registers for.
struct Spill {
  static constexpr int THREADS = 1024, LIVE = 264;
  struct Shared {};
  static DEV void run(const Words& args, Shared&) {
    u32 values[LIVE];
    UNROLL for (int i = 0; i < LIVE; i++) values[i] = ((const u32*)args.x)[thread_index() + i * THREADS];
    for (u32 round = 0; round < args.len; round++) {
      UNROLL for (int i = 0; i < LIVE; i++) values[i] *= values[(i + 1) % LIVE];
    }
    UNROLL for (int i = 0; i < LIVE; i++)((u32*)args.y)[thread_index() + i * THREADS] = values[i];
  }
};
