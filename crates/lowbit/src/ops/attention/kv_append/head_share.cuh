// A thread's share of one aligned head of the float type T, on its way through a norm with weights of the type W and
// through RoPE.
//
// LANES threads take a head, and each of them the two chunks that hold eight of RoPE's pairs: in HALVES, or else side
// by side. A thread starts all its loads before it uses any, so it waits for memory once. The block works on one token,
// and has a thread for each pair's angle.

#pragma once

#include "../../../kernel/strided.cuh"
#include "token.cuh"

template <class T, class W, int LANES, bool HALVES>
struct HeadShare {
  struct Angles {
    Vec<f32, CHUNK> sines[LANES], cosines[LANES];
  };

  const KvAppendArgs& args;
  const PartArgs& part;
  const u32 head, len;
  const bool rotates;
  const Row x, weight;
  u32 columns[2];
  double frequency;
  Fetched from_x[2], weights[2];
  Chunk values[2];

  static DEV u32 lane() { return lane_index() % LANES; }
  DEV u32 weight_len() const { return part.weight.data ? len : 0; }

  // This may come before the previous kernel has ended. A thread whose head does not exist touches nothing, but takes
  // part in its wave's shuffles.
  DEV HeadShare(const KvAppendArgs& args, const PartArgs& part, u32 token, u32 head, bool exists)
      : args(args),
        part(part),
        head(head),
        len(exists ? args.d : 0),
        rotates(part.rotated && lane() * CHUNK < args.pairs),
        x(Row(part.x, 0, token, head).of<T>()),
        weight(Row(part.weight).of<W>()) {
    const bool is_apart = HALVES && rotates;
    columns[0] = lane() * (is_apart ? CHUNK : 2 * CHUNK);
    columns[1] = columns[0] + (is_apart ? args.pairs : CHUNK);
    UNROLL for (u32 column : columns) x.announce(column, len), weight.announce(column, weight_len());
    Row(args.factors).announce(thread_index(), args.factors.data ? args.pairs : 0);
  }

  DEV void fetch() {
    UNROLL for (int c = 0; c < 2; c++) {
      from_x[c] = x.fetch(columns[c], len);
      weights[c] = weight.fetch(columns[c], weight_len());
    }
    frequency = thread_index() < args.pairs ? frequency_of(args, thread_index()) : 0;
  }

  // Makes the values. The whole block takes part, and the token is in range.
  DEV void transform(const Token& token, Angles& angles) {
    if (const u32 pair = thread_index(); pair < args.pairs) {
      const Angle angle = token.angle(args, pair, frequency);
      angles.sines[pair / CHUNK][pair % CHUNK] = angle.sin, angles.cosines[pair / CHUNK][pair % CHUNK] = angle.cos;
    }
    UNROLL for (int c = 0; c < 2; c++) values[c] = x.widen(from_x[c]);
    if (part.normalised) normalise();
    sync_block();
    if (rotates) rotate(angles.sines[lane()], angles.cosines[lane()]);
  }

  DEV void store(const Token& token) const {
    if (part.cached && token.is_padding(args)) return;
    const Row out = token.target<Row>(args, part, head).template of<T>();
    UNROLL for (int c = 0; c < 2; c++) out.store(columns[c], len, values[c]);
  }

  DEV void normalise() {
    f32 squares = 0;
    UNROLL for (const Chunk& chunk : values) {
      UNROLL for (int e = 0; e < CHUNK; e++) squares = fma(chunk[e], chunk[e], squares);
    }
    const f32 scale = 1 / sqrt(wave_sum<LANES>(squares) / args.d + part.epsilon);
    UNROLL for (int c = 0; c < 2; c++) {
      const Chunk factors = weight.widen(weights[c]);
      UNROLL for (int e = 0; e < CHUNK; e++) values[c][e] = values[c][e] * scale * (part.weight.data ? factors[e] : 1);
    }
  }

  DEV void rotate(const Chunk sines, const Chunk cosines) {
    UNROLL for (int pair = 0; pair < CHUNK; pair++) {
      const int i = HALVES ? pair : 2 * pair, j = HALVES ? CHUNK + pair : i + 1;
      const f32 a = values[i / CHUNK][i % CHUNK], b = values[j / CHUNK][j % CHUNK];
      values[i / CHUNK][i % CHUNK] = fma(a, cosines[pair], -b * sines[pair]);
      values[j / CHUNK][j % CHUNK] = fma(a, sines[pair], b * cosines[pair]);
    }
  }
};
