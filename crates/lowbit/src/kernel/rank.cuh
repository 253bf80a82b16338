#pragma once

// An integer that is larger for a larger value, in the order of rank.rs.
DEV u32 rank_of(f32 value) {
  const u32 magnitude = bit_cast<u32>(abs(value)), zero = 1u << 31;
  return value != value ? ~0u : value < 0 ? zero - magnitude : zero + magnitude;
}

DEV f32 value_of_rank(u32 rank) {
  const u32 zero = 1u << 31;
  return rank < zero ? -bit_cast<f32>(zero - rank) : bit_cast<f32>(rank - zero);
}

// Of two candidates, the larger integer wins: the value's rank is above its index's complement.
DEV u64 candidate(f32 value, u32 index) { return (u64)rank_of(value) << 32 | ~index; }
