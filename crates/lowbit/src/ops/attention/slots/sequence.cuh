#pragma once

#include "../position.cuh"

// One sequence of a recurrent op's batch. If its tokens or its slot are out of range, that is reported and it has no
// tokens. The whole wave takes part.
struct Sequence {
  u32 index, start, len, slot;

  Sequence() = default;
  DEV Sequence(const BatchArgs& batch, u32 index) : index(index), start(index * batch.longest), len(batch.longest) {
    slot = peek_position(batch.slots, index, 0);
    if (batch.starts.tensor) {
      start = peek_position(batch.starts, index, 0);
      const u32 end = peek_position(batch.starts, index + 1, 0);
      len = end - start;
      if (end < start || end >= batch.starts.limit || len > batch.longest) report(batch.starts), len = 0;
    }
    if (!is_padding() && slot >= batch.slots.limit) report(batch.slots), len = 0;
  }

  // Padding has no state, and its output is zeros.
  DEV bool is_padding() const { return (i32)slot < 0; }
};

// A sequence's slot, before the previous kernel has been awaited. That kernel may yet change it, so it is only a guess,
// to start the state on its way. It may be out of range.
DEV u32 guess_slot(const BatchArgs& batch, u32 index) { return peek_position(batch.slots, index, 0); }
