// Kernels that do one thing as fast as the device can. Each stores only if its result is a value that it will not be.

// Reads `count` pieces of 16 bytes.
struct Read {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const LimitArgs& args, Shared&) {
    u32 mix = 0;
#pragma unroll 8
    for (u32 i = block_index() * THREADS + thread_index(); i < args.count; i += block_count() * THREADS) {
      const Vec<u32, 4> piece = ((const Vec<u32, 4>*)args.data)[i];
      mix ^= piece[0] ^ piece[1] ^ piece[2] ^ piece[3];
    }
    if (mix == 0x7FC17FC1) *(u32*)args.sink = mix;
  }
};

// Runs matrix instructions on operands in registers, for `count` rounds of 64 tokens by 64 columns.
struct Multiply {
  static constexpr int THREADS = 256, GROUPS = 64 / Matrix::COLUMNS;
  struct Shared {};

  static DEV void run(const LimitArgs& args, Shared&) {
    const Quad* next = (const Quad*)args.data + 64 * thread_index();
    Matrix::A a[4];
    Matrix::B b[GROUPS];
    UNROLL for (int i = 0; i < 4 * Matrix::A_PARTS; i++) a[i % 4][i / 4] = *next++;
    UNROLL for (int i = 0; i < GROUPS * Matrix::B_PARTS; i++) b[i % GROUPS][i / GROUPS] = *next++;
    f32 sums[GROUPS][Matrix::ACCS] = {}, total = 0;
    for (u32 round = 0; round < args.count; round++) {
      UNROLL for (int i = 0; i < 4 * GROUPS; i++) Matrix::multiply<f16>(sums[i % GROUPS], a[i / GROUPS], b[i % GROUPS]);
    }
    UNROLL for (int i = 0; i < GROUPS * Matrix::ACCS; i++) total += sums[i % GROUPS][i / GROUPS];
    if (total == INFINITE) *(f32*)args.sink = total;
  }
};
