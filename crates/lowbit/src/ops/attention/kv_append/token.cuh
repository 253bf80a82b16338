// What all of a token's heads share: its place in the KV cache, and the angles by which RoPE turns their pairs.

#pragma once

#include "../../../kernel/strided.cuh"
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

// The turns of a pair from one position to the next.
DEV double frequency_of(const KvAppendArgs& args, u32 pair) {
  const double frequency = bit_cast<double>(args.frequency) * power(bit_cast<double>(args.ratio), pair);
  return args.factors.data ? frequency / Row(args.factors).get(pair) : frequency;
}

struct Token {
  u32 index;
  u64 position, slot;

  DEV Token(const KvAppendArgs& args, u32 index)
      : index(index),
        position(peek_position(args.position, index, index * args.position_step)),
        slot(peek_position(args.slot, index, index * args.slot_step)) {}

  // Such a token is not cached.
  DEV bool is_padding(const KvAppendArgs& args) const {
    return args.has_signed_slots && (i32)(slot - index * args.slot_step) < 0;
  }

  // Reports a position or a slot that is not.
  DEV bool is_in_range(const KvAppendArgs& args) const {
    if (position >= args.position.limit) return report(args.position), false;
    if (slot >= args.slot.limit && !is_padding(args)) return report(args.slot), false;
    return true;
  }

  // Times RoPE's magnitude.
  DEV Angle angle(const KvAppendArgs& args, u32 pair, double frequency) const {
    const Angle unit = args.cos.data ? Angle{Row(args.sin, position).get(pair), Row(args.cos, position).get(pair)}
                                     : angle_of(position * frequency);
    return {unit.sin * args.magnitude, unit.cos * args.magnitude};
  }

  DEV u64 page(const KvAppendArgs& args) const { return slot < args.page_len ? 0 : slot / args.page_len; }

  // Where a head of one of its parts goes.
  template <class Target>
  DEV Target target(const KvAppendArgs& args, const PartArgs& part, u32 head) const {
    if (!part.cached) return Target(part.out, 0, index, head);
    const u64 own = page(args);
    return Target(part.out, own, slot - own * args.page_len, head);
  }
};

// The part that has a wave's work, where each wave takes so many heads. `wave` is left counting from that part's first.
template <int HEADS>
DEV const PartArgs& part_of(const KvAppendArgs& args, u32& wave) {
  u32 number = 0;
  while (wave >= ceil_div<u32>(args.parts[number].heads, HEADS))
    wave -= ceil_div<u32>(args.parts[number++].heads, HEADS);
  return args.parts[number];
}
