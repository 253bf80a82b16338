// Normalises and rotates the heads of queries, keys and values, and appends them to the KV cache. It takes any types,
// strides and sizes, one value at a time.
//
// A block takes some of one token's heads, and a wave one head at a time. The block first works out the token's sines
// and cosines, which all its heads share. A lane reads both channels of a pair before it writes them, so the output
// may be the input. A head for an encoded cache waits in shared memory until its blocks are whole.

#include "../../../kernel/strided.cuh"
#include "../kv_cache.cuh"
#include "token.cuh"

template <int MAX_PAIRS, int MAX_ENCODED>
struct KvAppend {
  static constexpr int THREADS = 256, MIN_BLOCKS = 4;
  struct Shared {
    Angle angles[MAX_PAIRS];
    f32 staged[THREADS / WAVE][MAX_ENCODED];
  };

  static DEV void move_head(const KvAppendArgs& args, const Shared& shared, const PartArgs& part, const Row& x,
                            const Row& out) {
    const Row weight(part.weight);
    f32 scale = 1;
    if (part.normalised) {
      f32 squares = 0;
      for (u32 i = lane_index(); i < args.d; i += WAVE) squares = fma(x.get(i), x.get(i), squares);
      scale = 1 / sqrt(wave_sum(squares) / args.d + part.epsilon);
    }
    const auto normalised = [&](u32 i) { return x.get(i) * scale * (part.weight.data ? weight.get(i) : 1); };

    const u32 pairs = part.rotated ? args.pairs : 0;
    for (u32 pair = lane_index(); pair < pairs; pair += WAVE) {
      const u32 i = pair * args.pair_steps[0], j = i + args.pair_steps[1];
      const f32 a = normalised(i), b = normalised(j);
      const Angle angle = shared.angles[pair];
      out.set(i, fma(a, angle.cos, -b * angle.sin));
      out.set(j, fma(a, angle.sin, b * angle.cos));
    }
    for (u32 i = 2 * pairs + lane_index(); i < args.d; i += WAVE) out.set(i, normalised(i));
  }

  static DEV void run(const KvAppendArgs& args, Shared& shared) {
    const u32 blocks_per_token = ceil_div(args.waves, args.waves_per_block);
    const Token token(args, block_index() / blocks_per_token);
    if (!token.is_in_range(args)) return;
    for (u32 pair = thread_index(); pair < args.pairs; pair += THREADS) {
      shared.angles[pair] = token.angle(args, pair, frequency_of(args, pair));
    }
    sync_block();

    const u32 first = block_index() % blocks_per_token * args.waves_per_block;
    for (u32 index = first + wave_index(); index < min(first + args.waves_per_block, args.waves);
         index += THREADS / WAVE) {
      u32 head = index;
      const PartArgs& part = part_of<1>(args, head);
      if (part.cached && token.is_padding(args)) continue;
      const CacheRow out = token.target<CacheRow>(args, part, head);
      f32* staged = shared.staged[thread_index() / WAVE];
      Row target = out;
      if (out.encoded()) target.start = (u8*)staged, target.step = 1, target.type = Row::F32;
      move_head(args, shared, part, Row(part.x, 0, token.index, head), target);
      if (out.encoded()) {
        sync_wave();
        out.encode(staged, args.d);
        sync_wave();
      }
    }
  }
};
