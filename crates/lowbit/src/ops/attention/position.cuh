#pragma once

// Any wave may be the only one that reads a position.
DEV void report(const Bounded& position) {
  if (lane_index() == 0) *(u32*)position.fault_word = position.fault;
}

// One item's position, plus `more`.
DEV u64 peek_position(const Bounded& position, u64 item, u64 more) {
  return position.host + more + (position.tensor ? ((const u32*)position.tensor)[item * position.stride] : 0);
}

// The same, but if it is out of range, reports it and gives false.
DEV bool read_position(const Bounded& position, u64 item, u64 more, u64& value) {
  value = peek_position(position, item, more);
  if (value >= position.limit) report(position);
  return value < position.limit;
}
