// The producers, as sources for `Prologue`. A pair of lanes computes a chunk, and each keeps half of it.
//
// No product here meets a sum outside an explicit `fma`, so a compiler cannot round two kernels differently.

#pragma once

#include "../../../../kernel/strided.cuh"
#include "../rotate.cuh"

struct RowNorm;
struct LinkedNorm;
struct SiluMul;
struct SigmoidGate;
struct GatedHeadNorm;

// X is the type of the inputs and the sum, Y of the result and W of the weight.
template <class Kind, class X, class Y, class W>
struct Produced {
  static constexpr bool MEASURES_ROWS = SAME<Kind, RowNorm> || SAME<Kind, LinkedNorm>;

  // What a token's norm multiplies by. The whole block takes part.
  template <int WAVES>
  static DEV f32 measure(const PrologueArgs& args, u32 token, f32 (&of_waves)[WAVES]) {
    const u32 len = token < args.m ? args.k : 0;
    f32 sum = 0;
    for (u32 column = thread_index() * CHUNK; column < len; column += WAVES * WAVE * CHUNK) {
      sum = add_squares(sum, inputs(args.producer, token, column, len).x);
    }
    sum = wave_sum(sum);
    if (lane_index() == 0) of_waves[thread_index() / WAVE] = sum;
    sync_block();
    return 1 / sqrt(wave_sum<WAVES>(of_waves[lane_index() % WAVES]) / args.k + args.producer.epsilon);
  }

  // The whole wave takes part.
  static DEV Four fetch(const PrologueArgs& args, u32 token, u32 column, f32 factor, bool writes) {
    const ProducerArgs& producer = args.producer;
    const u32 first = column / CHUNK * CHUNK, len = token < args.m ? args.k : 0;
    const u32 written = writes && column == first ? len : 0;
    const Row weight = Row(producer.weight).of<W>(), out = Row(producer.out, token).of<Y>();
    const u32 normed = MEASURES_ROWS ? args.k : SAME<Kind, GatedHeadNorm> ? GROUP : 0;
    const Fetched weights = weight.fetch(MEASURES_ROWS ? first : first % GROUP, producer.weight.data ? normed : 0);
    auto [x, z] = inputs(producer, token, first, len);

    if (MEASURES_ROWS && producer.sum.data) Row(producer.sum, token).of<X>().store(first, written, x);
    if constexpr (SAME<Kind, GatedHeadNorm>) {
      factor = 1 / sqrt(fma(wave_sum<GROUP_LANES>(add_squares(0, x)), 0.5f / GROUP, producer.epsilon));
    }
    if constexpr (MEASURES_ROWS || SAME<Kind, GatedHeadNorm>) {
      const Chunk w = weight.widen(weights);
      UNROLL for (int e = 0; e < CHUNK; e++) x[e] = x[e] * factor * (producer.weight.data ? producer.addend + w[e] : 1);
    }
    if constexpr (!MEASURES_ROWS) {
      UNROLL for (int e = 0; e < CHUNK; e++) z[e] = times_sigmoid(SAME<Kind, SigmoidGate> ? 1 : z[e], z[e]);
      if (!SAME<Kind, GatedHeadNorm>) z = out.widen(out.store(0, 0, z));
      UNROLL for (int e = 0; e < CHUNK; e++) x[e] *= z[e];
    }
    const Chunk rounded = out.widen(out.store(first, written, x));
    Four values;
    UNROLL for (int i = 0; i < 4; i++) {
      const f32 low = rounded[i], high = rounded[4 + i];
      values[i] = column >= len ? 0 : column == first ? low : high;
    }
    return values;
  }
  static DEV void widen(f32 (&values)[4], const Four& fetched, bool) {
    UNROLL for (int i = 0; i < 4; i++) values[i] = fetched[i];
  }

  // For a row's norm, x has the residual added, and before that any other rank's x.
  struct Inputs {
    Chunk x, z;
  };
  static DEV Inputs inputs(const ProducerArgs& producer, u32 token, u32 column, u32 len) {
    const Row x = Row(producer.x, token).of<X>(), z = Row(producer.z, token).of<X>();
    const Fetched from_x = x.fetch(column, len), from_z = z.fetch(column, producer.z.data ? len : 0);
    Inputs both = {x.widen(from_x), z.widen(from_z)};
    if constexpr (SAME<Kind, LinkedNorm>) {
      const Chunk theirs = Row(producer.theirs).of<X>().load(column, len);
      UNROLL for (int e = 0; e < CHUNK; e++) both.x[e] += theirs[e];
      both.x = x.widen(x.store(0, 0, both.x));
    }
    if (MEASURES_ROWS && producer.z.data) {
      UNROLL for (int e = 0; e < CHUNK; e++) both.x[e] += both.z[e];
    }
    return both;
  }

  static DEV f32 add_squares(f32 sum, const Chunk& values) {
    UNROLL for (int e = 0; e < CHUNK; e++) sum = fma(values[e], values[e], sum);
    return sum;
  }
};
