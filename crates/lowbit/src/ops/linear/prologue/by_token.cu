// Rounds activations with one scale for each token, where no producer or rotation comes before. A block takes a token,
// and holds all of it in registers, CHUNKS chunks for each thread, while it finds the peak.
//
// X is the type of the activations, or Any. To is bf16 or TokenFp8, for which it gives the bits that `Prologue` would,
// or HadamardInt8.

#include "../../../kernel/strided.cuh"
#include "../../quantize/grid.cuh"
#include "encoded.cuh"

template <class X, class To, int THREADS_, int CHUNKS>
struct RoundByToken {
  static constexpr int THREADS = THREADS_, WAVES = THREADS / WAVE;
  struct Shared {
    u32 peaks[WAVES];
  };

  static DEV void run(const ByTokenArgs& args, Shared& shared) {
    const Row x = Row(args.x, block_index()).of<X>();
    u8* out = (u8*)args.out + block_index() * args.out_stride;
    const auto column_of = [](int c) { return (c * THREADS + thread_index()) * CHUNK; };
    Fetched fetched[CHUNKS];
    UNROLL for (int c = 0; c < CHUNKS; c++) fetched[c] = x.fetch(column_of(c), args.k);

    Chunk values[CHUNKS];
    u32 peak = 0;  // compared as bits, a NaN is the largest
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      values[c] = x.widen(fetched[c]);
      if constexpr (SAME<To, HadamardInt8>) transform(values[c]);
      UNROLL for (int e = 0; e < CHUNK; e++) peak = max(peak, bit_cast<u32>(abs(values[c][e])));
    }
    peak = wave_max(peak);
    if (lane_index() == 0) shared.peaks[thread_index() / WAVE] = peak;
    sync_block();
    const Scaling scaling = scaling_of(args.grid, wave_max<WAVES>(shared.peaks[lane_index() % WAVES]));

    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const auto words = encode(values[c], args.grid, scaling);
      if (column_of(c) < args.k) ((decltype(encode(values[c], args.grid, scaling))*)out)[column_of(c) / CHUNK] = words;
    }
    if (!SAME<To, bf16> && thread_index() == 0) *(f32*)(out + args.k) = scaling.scale;
  }

  // The Hadamard transform of the 64 values that eight neighbouring lanes hold.
  static DEV void transform(Chunk& values) {
    UNROLL for (int bit = 1; bit < CHUNK; bit *= 2) {
      const Chunk before = values;
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = before[e ^ bit] + (e & bit ? -before[e] : before[e]);
    }
    UNROLL for (int bit = 1; bit < HADAMARD_WIDTH / CHUNK; bit *= 2) {
      const f32 sign = lane_index() & bit ? -1 : 1;
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] = fma(values[e], sign, shuffle_xor(values[e], bit));
    }
  }

  // The whole wave takes part.
  template <class M = Matrix>
  static DEV auto encode(Chunk v, const Grid& grid, Scaling scaling) {
    if constexpr (SAME<To, HadamardInt8>) {
      return Quad{pack_int8({v[0], v[1], v[2], v[3]}, scaling.inverse),
                  pack_int8({v[4], v[5], v[6], v[7]}, scaling.inverse)};
    } else {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        const f32 value = SAME<X, bf16> ? v[e] : to_f32(from_f32<bf16>(v[e]));
        v[e] = SAME<To, bf16> ? rounded(grid, value, scaling) : value * scaling.inverse;
      }
      if constexpr (SAME<To, bf16>) {
        return pack_chunk<bf16>(v);
      } else {
        // Within a step of 16, the codes of one lane alternate with those of the next.
        const u32 low = M::pack_fp8({v[0], v[1], v[2], v[3]}), high = M::pack_fp8({v[4], v[5], v[6], v[7]});
        const bool is_second = lane_index() % 2;
        const u32 other = shuffle_xor(is_second ? low : high, 1);
        const u32 first = is_second ? other : low, second = is_second ? high : other;
        return Quad{permute_bytes(first, second, 0x5140), permute_bytes(first, second, 0x7362)};
      }
    }
  }
};
