#pragma once

// Of two candidates, the larger integer wins: the value's rank, as rank.rs gives it, is above its index's complement.
DEV u64 candidate(f32 value, u32 index) {
  const u32 magnitude = bit_cast<u32>(abs(value)), zero = 1u << 31;
  const u32 rank = value != value ? ~0u : value < 0 ? zero - magnitude : zero + magnitude;
  return (u64)rank << 32 | ~index;
}
