// `KvAppend` for aligned heads of one float type T, with norms' weights of the type W, which it moves in whole chunks.
//
// LANES threads take a head, and each of them the two chunks that hold eight of RoPE's pairs: in HALVES, or else side
// by side. A thread starts all its loads before it uses any, so the kernel waits for memory once.

#include "../../../kernel/strided.cuh"
#include "token.cuh"

template <class T, class W, int LANES, bool HALVES>
struct KvAppendVectors {
  // There is a thread for each pair's angle.
  static constexpr int THREADS = max(128, LANES* CHUNK), HEADS = WAVE / LANES;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {
    Vec<f32, CHUNK> sines[LANES], cosines[LANES];
  };

  static DEV void run(const KvAppendArgs& args, Shared& shared) {
    start_next_kernel();
    const u32 blocks_per_token = ceil_div<u32>(args.waves, THREADS / WAVE), index = block_index() / blocks_per_token;
    const u32 wave = block_index() % blocks_per_token * (THREADS / WAVE) + wave_index();
    u32 wave_of_part = min(wave, args.waves - 1);
    const PartArgs& part = part_of<HEADS>(args, wave_of_part);
    const u32 head = wave_of_part * HEADS + lane_index() / LANES, lane = lane_index() % LANES, pair = thread_index();
    // A thread without a head touches nothing, but takes part in its wave's shuffles.
    const u32 len = wave < args.waves && head < part.heads ? args.d : 0;
    const bool rotates = part.rotated && lane * CHUNK < args.pairs, is_apart = HALVES && rotates;
    const u32 first = lane * (is_apart ? CHUNK : 2 * CHUNK),
              columns[2] = {first, first + (is_apart ? args.pairs : CHUNK)};

    const Row x = Row(part.x, 0, index, head).of<T>(), weight = Row(part.weight).of<W>();
    const u32 weight_len = part.weight.data ? len : 0;
    UNROLL for (u32 column : columns) x.announce(column, len), weight.announce(column, weight_len);
    Row(args.factors).announce(pair, args.factors.data ? args.pairs : 0);
    await_previous_kernel();

    const Token token(args, index);
    Fetched from_x[2], weights[2];
    UNROLL for (int c = 0; c < 2; c++) from_x[c] = x.fetch(columns[c], len),
                                       weights[c] = weight.fetch(columns[c], weight_len);
    const double frequency = pair < args.pairs ? frequency_of(args, pair) : 0;
    if (!token.is_in_range(args)) return;
    if (pair < args.pairs) {
      const Angle angle = token.angle(args, pair, frequency);
      shared.sines[pair / CHUNK][pair % CHUNK] = angle.sin, shared.cosines[pair / CHUNK][pair % CHUNK] = angle.cos;
    }

    Chunk values[2] = {x.widen(from_x[0]), x.widen(from_x[1])};
    if (part.normalised) {
      f32 squares = 0;
      UNROLL for (const Chunk& chunk : values) {
        UNROLL for (int e = 0; e < CHUNK; e++) squares = fma(chunk[e], chunk[e], squares);
      }
      const f32 scale = 1 / sqrt(wave_sum<LANES>(squares) / args.d + part.epsilon);
      UNROLL for (int c = 0; c < 2; c++) {
        const Chunk factors = weight.widen(weights[c]);
        UNROLL for (int e = 0; e < CHUNK; e++) values[c][e] =
            values[c][e] * scale * (part.weight.data ? factors[e] : 1);
      }
    }
    sync_block();
    if (rotates) rotate(values, shared.sines[lane], shared.cosines[lane]);
    if (part.cached && token.is_padding(args)) return;
    const Row out = token.target<Row>(args, part, head).template of<T>();
    UNROLL for (int c = 0; c < 2; c++) out.store(columns[c], len, values[c]);
  }

  static DEV void rotate(Chunk (&values)[2], const Chunk sines, const Chunk cosines) {
    UNROLL for (int pair = 0; pair < CHUNK; pair++) {
      const int i = HALVES ? pair : 2 * pair, j = HALVES ? CHUNK + pair : i + 1;
      const f32 a = values[i / CHUNK][i % CHUNK], b = values[j / CHUNK][j % CHUNK];
      values[i / CHUNK][i % CHUNK] = fma(a, cosines[pair], -b * sines[pair]);
      values[j / CHUNK][j % CHUNK] = fma(a, sines[pair], b * cosines[pair]);
    }
  }
};
