// A block finds the best of one piece of a row, so that a single long row still spreads over the chip. If a row has
// several pieces, a second launch picks among their winners.

struct Argmax {
  static constexpr int THREADS = 256;
  struct Shared {
    u64 of_waves[THREADS / WAVE];
  };

  static DEV void run(const ArgmaxArgs& args, Shared& shared) {
    u64 best = 0;
    if (args.x.data) {
      const Row x(args.x, block_index() / args.pieces);
      const u32 first = block_index() % args.pieces * args.piece_len, end = min(first + args.piece_len, args.n);
      for (u32 column = first + thread_index() * CHUNK; column < end; column += THREADS * CHUNK) {
        const Chunk values = x.load(column, end);
        UNROLL for (int e = 0; e < CHUNK; e++) {
          if (column + e < end) best = max(best, candidate(values[e], column + e));
        }
      }
    } else {
      const u64* winners = (const u64*)args.winners + (u64)block_index() * args.pieces;
      for (u32 piece = thread_index(); piece < args.pieces; piece += THREADS) best = max(best, winners[piece]);
    }

    const u32 rank = wave_max<WAVE, u32>(best >> 32);
    const u32 place = wave_max<WAVE, u32>(best >> 32 == rank ? best : 0);
    if (lane_index() == 0) shared.of_waves[thread_index() / WAVE] = (u64)rank << 32 | place;
    sync_block();
    if (thread_index() != 0) return;
    UNROLL for (const u64 other : shared.of_waves) best = max(best, other);
    if (args.x.data && args.pieces > 1) {
      ((u64*)args.winners)[block_index()] = best;
    } else {
      ((u32*)args.out)[block_index() * args.out_stride] = ~(u32)best;
    }
  }
};
