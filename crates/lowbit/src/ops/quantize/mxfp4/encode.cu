// A thread makes one word of codes, so four lanes share a block.

#include "../../../kernel/strided.cuh"
#include "../grid.cuh"

struct EncodeMxfp4 {
  static constexpr int THREADS = 256, LANES = 32 / CHUNK;
  struct Shared {};

  static DEV void run(const EncodeArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), row = index / args.chunks;
    const u64 chunk = index - row * args.chunks;
    const Chunk values = Row(args.x, row).load(chunk * CHUNK, row < args.rows ? args.chunks * CHUNK : 0);
    u32 peak = 0, word = 0;
    UNROLL for (int e = 0; e < CHUNK; e++) peak = max(peak, bit_cast<u32>(abs(values[e])));
    const Scaling scaling = scaling_of(args.grid, wave_max<LANES>(peak));
    UNROLL for (int e = 0; e < CHUNK; e++) {
      const Level level = nearest(args.grid, values[e], scaling);
      word |= (level.magnitude | level.negative << 3) << 4 * e;
    }
    if (row >= args.rows) return;
    const Row codes(args.codes, row), scales(args.scales, row);
    if (codes.aligned) {
      ((u32*)codes.start)[chunk] = word;
    } else {
      UNROLL for (int i = 0; i < 4; i++) codes.start[(4 * chunk + i) * codes.step] = word >> 8 * i;
    }
    if (chunk % LANES == 0) scales.start[chunk / LANES * scales.step] = scaling.byte;
  }
};
