#pragma once

// Slots in Hopper's shared memory that are filled and read in turn.
template <int SLOTS>
struct Pipeline {
  // A thread's place in the ring.
  struct Cursor {
    u32 slot = 0, lap = 0;

    DEV void advance(u32 slots = 1) {
      slot += slots;
      if (slot >= SLOTS) slot -= SLOTS, lap ^= 1;
    }
  };
  u64 filled[SLOTS], emptied[SLOTS];

  DEV void init(u32 readers, u32 writers = 1) {
    UNROLL for (int i = 0; i < SLOTS; i++) {
      ptx::mbarrier_init(filled + i, writers);
      ptx::mbarrier_init(emptied + i, readers);
    }
  }
  DEV void retire() {
    UNROLL for (int i = 0; i < SLOTS; i++) ptx::mbarrier_inval(filled + i), ptx::mbarrier_inval(emptied + i);
  }
  // Waits for a slot to be free, and gives the barrier at which its writers arrive.
  DEV u64* claim(Cursor at) {
    ptx::mbarrier_wait_parity(emptied + at.slot, at.lap ^ 1);
    return filled + at.slot;
  }
  // The same for a bulk copy, whose bytes the barrier must count.
  DEV u64* claim(Cursor at, u32 bytes) {
    ptx::mbarrier_arrive_expect_tx(claim(at), bytes);
    return filled + at.slot;
  }
  DEV void await(Cursor at) { ptx::mbarrier_wait_parity(filled + at.slot, at.lap); }
  // Each reader arrives for itself, which is faster than having one lane wait for its wave.
  DEV void release(u32 slot) { ptx::mbarrier_arrive(emptied + slot); }
  // The same after ordinary loads from a slot that bulk copies fill. Without the fence the arrival can overtake the
  // loads, and the next copy then overwrites what they have yet to read.
  DEV void release_loaded(u32 slot) {
    ptx::fence_proxy_async();
    release(slot);
  }
};
