// A thread makes one word of codes, so four lanes share a block. It may also write one byte of shuffled scales'
// padding.

#include "../../../kernel/strided.cuh"
#include "../grid.cuh"

struct EncodeMxfp4 {
  static constexpr int THREADS = 256, LANES = 32 / CHUNK;
  struct Shared {};

  // As `shuffled_scale_index` in lowbit-formats.
  static DEV u8& scale_of(const EncodeArgs& args, u64 row, u64 block) {
    const Row scales(args.scales, args.shuffled[1] ? row / 32 * 32 : row);
    const u64 shuffled = block / 8 * 256 + (block % 4 * 16 + row % 16) * 4 + block / 4 % 2 * 2 + row / 16 % 2;
    return scales.start[args.shuffled[1] ? shuffled : block * scales.step];
  }

  static DEV void pad(const EncodeArgs& args, u64 index) {
    const u64 row = index / args.shuffled[1], block = index % args.shuffled[1];
    if (row >= args.rows || block >= args.chunks / LANES) scale_of(args, row, block) = args.padding;
  }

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
    if (index < args.shuffled[0] * args.shuffled[1]) pad(args, index);
    if (row >= args.rows) return;
    const Row codes(args.codes, row);
    if (codes.aligned) {
      ((u32*)codes.start)[chunk] = word;
    } else {
      UNROLL for (int i = 0; i < 4; i++) codes.start[(4 * chunk + i) * codes.step] = word >> 8 * i;
    }
    if (chunk % LANES == 0) scale_of(args, row, chunk / LANES) = scaling.byte;
  }
};
