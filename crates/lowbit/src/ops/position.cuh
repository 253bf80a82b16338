DEV void report(const Bounded& position) {
  if (thread_index() == 0) *(u32*)position.fault_word = position.fault;
}

// Reads one item's position, plus `more`. If that is out of range, reports it and gives false.
DEV bool read_position(const Bounded& position, u64 item, u64 more, u64& value) {
  value = position.host + more + (position.tensor ? ((const u32*)position.tensor)[item * position.stride] : 0);
  if (value >= position.limit) report(position);
  return value < position.limit;
}
