// Part of a wave takes one block of a row. As integers, magnitudes keep their order and a NaN is above them all.

struct Absmax {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const AbsmaxArgs& args, Shared&) {
    const u64 index = (u64)block_index() * (THREADS / args.lanes) + thread_index() / args.lanes;
    const u64 row = index / args.blocks, block = index - row * args.blocks, first = block * args.block;
    // Lanes past the last row read nothing, but take part in their wave's shuffles.
    const u64 end = row < args.rows ? min(first + args.block, args.len) : 0;
    const u32 lane = thread_index() % args.lanes;
    Row x(args.x, row);
    x.aligned &= first % CHUNK == 0;

    u32 largest = 0;
    for (u64 column = first + lane * CHUNK; column < end; column += args.lanes * CHUNK) {
      const Chunk values = x.load(column, end);
      UNROLL for (int e = 0; e < CHUNK; e++) largest = max(largest, bit_cast<u32>(abs(values[e])));
    }
    for (u32 mask = args.lanes / 2; mask > 0; mask /= 2) largest = max(largest, shuffle_xor(largest, mask));
    if (lane == 0 && row < args.rows) Row(args.out, row).set(block, bit_cast<f32>(largest));
  }
};
