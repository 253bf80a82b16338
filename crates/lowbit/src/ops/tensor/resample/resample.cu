// A thread takes WIDTH channels of one pixel of the output. The blocks after `first_blocks` serve the second part.

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"

enum class Filter { Max, Average, Nearest, Bilinear };

template <Filter F, class C, int WIDTH, class In, class Out>
struct Resample {
  // Left to itself, NVRTC would spill to fit more blocks.
  static constexpr int THREADS = 256, MIN_BLOCKS = 2;
  static constexpr bool POOLS = F == Filter::Max || F == Filter::Average;
  struct Shared {};

  // The pixels for a place along one dimension.
  struct Span {
    u32 first, end;
    C second_weight = 0;

    DEV Span(const DeviceScale& scale, u64 place) {
      const i64 start = place * scale.stride + scale.origin;
      u64 whole = max<i64>(start, 0);
      const u32 rest = POOLS ? 0 : take_digit(whole, scale.unit);
      first =
          min<u32>(F == Filter::Nearest && scale.ratio != 0 ? (u32)((u32)place * scale.ratio) : whole, scale.len - 1);
      const bool blends = F == Filter::Bilinear && rest > 0 && first + 1 < scale.len;
      end = POOLS ? min<u32>(start + scale.taps, scale.len) : first + 1 + blends;
      if (blends) second_weight = (C)rest / (u32)scale.unit.size;
    }
    DEV C weight(u32 pixel) const { return pixel == first ? 1 - second_weight : second_weight; }
  };

  static DEV void run(const ResampleArgs& args, Shared&) {
    const bool second = block_index() >= args.first_blocks;
    const DevicePart& part = args.parts[second];
    const DeviceScale &down = part.scales[0], &across = part.scales[1];
    const u64 block = block_index() - (second ? args.first_blocks : 0);
    const Spot<4, WIDTH> spot(part.walk, block * THREADS + thread_index());
    if (spot.len == 0) return;

    const Span rows(down, spot.at[2]), columns(across, spot.at[3]);
    Vec<C, WIDTH> results = {};
    ROLLED for (u32 y = rows.first; y < rows.end; y++) {
      for (u32 x = columns.first; x < columns.end; x++) {
        const auto values = load<C, In, WIDTH>(part.x, spot.at[1] + y * down.step + x * across.step, spot.len);
        UNROLL for (int e = 0; e < WIDTH; e++) {
          const C value = F == Filter::Bilinear ? values[e] * (rows.weight(y) * columns.weight(x)) : values[e];
          const C joined = F != Filter::Max ? results[e] + value : value != value ? value : max(results[e], value);
          results[e] = y == rows.first && x == columns.first ? value : joined;
        }
      }
    }
    UNROLL for (int e = 0; e < WIDTH; e++) {
      if constexpr (F == Filter::Average) results[e] /= (C)down.taps * across.taps;
    }
    Elements<Out, WIDTH>::store(part.out, spot.at[0], spot.len, results);
  }
};
