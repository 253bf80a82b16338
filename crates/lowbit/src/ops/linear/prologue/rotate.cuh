// A rotation of 128 channels, of which each of 32 lanes has four neighbours. weight/rotation/lanes.rs makes its table.

#pragma once

constexpr int GROUP_LANES = 32, GROUP = 4 * GROUP_LANES;
using Four = Vec<f32, 4>;

// A lane's part of a group's table.
template <int ROUNDS>
struct Rotation {
  static constexpr u32 SENDS_SWAPPED = 1 << 16, RECEIVES_SWAPPED = 1 << 17;
  struct Round {
    Four coefficients[GROUP_LANES];
    u32 words[GROUP_LANES];
  };

  u32 words[ROUNDS];
  f32 scales[4], coefficients[ROUNDS][4];

  // The table may have fewer rounds, or none. The rest then change nothing.
  DEV void load(const void* tables, u32 rounds, u32 group) {
    const int lane = thread_index() % GROUP_LANES;
    const Four* table = (const Four*)((const u8*)tables + group * (GROUP * sizeof(f32) + rounds * sizeof(Round)));
    const auto take = [](f32(&to)[4], Four from) { UNROLL for (int i = 0; i < 4; i++) to[i] = from[i]; };
    take(scales, {1, 1, 1, 1});
    if (rounds > 0) take(scales, table[lane]);
    UNROLL for (int s = 0; s < ROUNDS; s++) {
      const Round& round = ((const Round*)(table + GROUP_LANES))[s];
      take(coefficients[s], {1, 0, 1, 0}), words[s] = lane * 0x101;
      if (s < rounds) take(coefficients[s], round.coefficients[lane]), words[s] = round.words[lane];
    }
  }

  // The whole wave takes part.
  template <int TOKENS>
  DEV void apply(f32 (&values)[TOKENS][4]) const {
    UNROLL for (int i = 0; i < 4 * TOKENS; i++) values[i / 4][i % 4] *= scales[i % 4];
    rotate(values, 0);
    move(values, 0, words[0]);
    UNROLL for (int s = 1; s < ROUNDS; s++) move(values, 1, words[s]), rotate(values, s);
  }

  template <int TOKENS>
  DEV void rotate(f32 (&values)[TOKENS][4], int s) const {
    UNROLL for (int slot = 0; slot < 2; slot++) {
      const f32 p = coefficients[s][2 * slot], q = coefficients[s][2 * slot + 1];
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const f32 a = values[t][2 * slot], b = values[t][2 * slot + 1];
        values[t][2 * slot] = fma(p, a, q * b), values[t][2 * slot + 1] = fma(-q, a, p * b);
      }
    }
  }

  // Permutes the first or the second value of the group's slots.
  template <int TOKENS>
  static DEV void move(f32 (&values)[TOKENS][4], int which, u32 word) {
    const auto source = [](u32 bits) { return lane_index() / GROUP_LANES * GROUP_LANES + bits % GROUP_LANES; };
    const bool sends_swapped = word & SENDS_SWAPPED, receives_swapped = word & RECEIVES_SWAPPED;
    UNROLL for (int t = 0; t < TOKENS; t++) {
      const f32 a = values[t][which], b = values[t][2 + which];
      const f32 first = shuffle(sends_swapped ? b : a, source(word));
      const f32 second = shuffle(sends_swapped ? a : b, source(word >> 8));
      values[t][which] = receives_swapped ? second : first, values[t][2 + which] = receives_swapped ? first : second;
    }
  }
};

template <>
struct Rotation<0> {
  DEV void load(const void*, u32, u32) {}
  template <int TOKENS>
  DEV void apply(f32 (&)[TOKENS][4]) const {}
};
