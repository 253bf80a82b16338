// Normalises and rotates the heads of queries, keys and values, and appends them to the KV cache.
//
// A block takes some of one token's heads, and a wave one head at a time. The block first works out the token's sines
// and cosines, which all its heads share. A lane reads both channels of a pair before it writes them, so the output
// may be the input. A head for an encoded cache waits in shared memory until its blocks are whole.

#include "../../../kernel/strided.cuh"
#include "../kv_cache.cuh"
#include "../position.cuh"

struct Angle {
  f32 sin, cos;
};

// An f32 angle would be off by 0.01 at position 131072, so whole quarter turns are taken off in f64.
DEV Angle angle_of(double turns) {
  constexpr double ROUNDER = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double quarters = 4 * turns, rounded = quarters + ROUNDER;
  const f32 x = (f32)(quarters - (rounded - ROUNDER)) * 1.57079633f, xx = x * x;
  const f32 sin = x + x * xx * (-1.f / 6 + xx * (1.f / 120 + xx * (-1.f / 5040 + xx * (1.f / 362880))));
  const f32 cos = 1 + xx * (-1.f / 2 + xx * (1.f / 24 + xx * (-1.f / 720 + xx * (1.f / 40320))));
  const u32 quadrant = bit_cast<u64>(rounded);
  const f32 sign = quadrant & 2 ? -1 : 1;
  return quadrant & 1 ? Angle{sign * cos, -sign * sin} : Angle{sign * sin, sign * cos};
}

DEV double power(double base, u32 exponent) {
  double result = 1;
  for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

DEV Angle angle_of_pair(const KvAppendArgs& args, u64 position, u32 pair) {
  if (args.cos.data) return {Row(args.sin, position).get(pair), Row(args.cos, position).get(pair)};
  double turns = position * bit_cast<double>(args.frequency) * power(bit_cast<double>(args.ratio), pair);
  if (args.factors.data) turns /= Row(args.factors).get(pair);
  return angle_of(turns);
}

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
    const u32 blocks_per_token = ceil_div(args.heads, args.heads_per_block), token = block_index() / blocks_per_token;
    u64 position, slot = 0;
    if (!read_position(args.position, token, token * args.position_step, position)) return;
    const bool is_padding = args.has_signed_slots && (i32)peek_position(args.slot, token, 0) < 0;
    if (!is_padding && !read_position(args.slot, token, token * args.slot_step, slot)) return;
    const u64 page = slot < args.page_len ? 0 : slot / args.page_len, line = slot - page * args.page_len;

    for (u32 pair = thread_index(); pair < args.pairs; pair += THREADS) {
      const Angle angle = angle_of_pair(args, position, pair);
      shared.angles[pair] = {angle.sin * args.magnitude, angle.cos * args.magnitude};
    }
    sync_block();

    const u32 first = block_index() % blocks_per_token * args.heads_per_block;
    for (u32 index = first + wave_index(); index < min(first + args.heads_per_block, args.heads);
         index += THREADS / WAVE) {
      u32 number = 0, head = index;
      while (head >= args.parts[number].heads) head -= args.parts[number++].heads;
      const PartArgs& part = args.parts[number];
      if (is_padding && part.cached) continue;
      const CacheRow out(part.out, part.cached ? page : 0, part.cached ? line : token, head);
      f32* staged = shared.staged[thread_index() / WAVE];
      Row target = out;
      if (out.encoded()) target.start = (u8*)staged, target.step = 1, target.type = Row::F32;
      move_head(args, shared, part, Row(part.x, 0, token, head), target);
      if (out.encoded()) {
        sync_wave();
        out.encode(staged, args.d);
        sync_wave();
      }
    }
  }
};
