// From the number of a vector to its place in each operand. walk.rs builds the walk.

#pragma once

DEV u64 quotient(u64 n, const Divisor& by) {
  const u64 n_low = (u32)n, n_high = n >> 32, low = (u32)by.magic, high = by.magic >> 32;
  const u64 middle = n_high * low + (n_low * low >> 32);
  return (n + n_high * high + (middle >> 32) + ((n_low * high + (u32)middle) >> 32)) >> by.shift;
}

// Divides `index`, and gives the remainder.
DEV u64 take_digit(u64& index, const Divisor& by) {
  const u64 all = index;
  index = quotient(all, by);
  return all - index * by.size;
}

template <int OPERANDS, int WIDTH = 1>
struct Spot {
  u64 at[OPERANDS];
  // The number of its first element in the walk, and how many it has. Past the walk's end it has none.
  u64 first;
  int len;

  Spot() = default;
  DEV Spot(const DeviceWalk& walk, u64 index) {
    u64 rest = walk.rank == 1 ? 0 : quotient(index, walk.dims[0].by);
    const u64 column = index - rest * walk.dims[0].by.size;
    first = rest * walk.row_len + column * WIDTH;
    len = index >= walk.count ? 0 : WIDTH == 1 ? 1 : min<u64>(walk.row_len - column * WIDTH, WIDTH);
    UNROLL for (int i = 0; i < OPERANDS; i++) at[i] = column * walk.dims[0].strides[i];
    ROLLED for (u32 d = 1; d < walk.rank; d++) {
      const u64 all = rest;
      rest = d + 1 == walk.rank ? 0 : quotient(all, walk.dims[d].by);
      UNROLL for (int i = 0; i < OPERANDS; i++) at[i] += (all - rest * walk.dims[d].by.size) * walk.dims[d].strides[i];
    }
  }
};
