#pragma once

// The barriers of a pipeline: STAGES buffers in shared memory, which producers fill and consumers read in turn.
template <int STAGES>
struct Pipeline {
  // A thread's place in the pipeline.
  struct Cursor {
    u32 stage = 0, phase = 0;

    DEV void advance(u32 stages = 1) {
      stage += stages;
      if (stage >= STAGES) stage -= STAGES, phase ^= 1;
    }
  };
  u64 filled[STAGES], emptied[STAGES];

  DEV void init(u32 readers, u32 writers = 1) {
    UNROLL for (int i = 0; i < STAGES; i++) {
      ptx::mbarrier_init(filled + i, writers);
      ptx::mbarrier_init(emptied + i, readers);
    }
  }
  DEV void retire() {
    UNROLL for (int i = 0; i < STAGES; i++) ptx::mbarrier_inval(filled + i), ptx::mbarrier_inval(emptied + i);
  }
  // Waits for a stage to be free, and gives the barrier at which its writers arrive.
  DEV u64* claim(Cursor at) {
    ptx::mbarrier_wait_parity(emptied + at.stage, at.phase ^ 1);
    return filled + at.stage;
  }
  // The same for a TMA copy, whose bytes the barrier must count.
  DEV u64* claim(Cursor at, u32 bytes) {
    ptx::mbarrier_arrive_expect_tx(claim(at), bytes);
    return filled + at.stage;
  }
  DEV void await(Cursor at) { ptx::mbarrier_wait_parity(filled + at.stage, at.phase); }
  // Each reader arrives for itself, which is faster than having one lane wait for its wave.
  DEV void release(u32 stage) { ptx::mbarrier_arrive(emptied + stage); }
  // The same after ordinary loads from a stage that TMA fills. Without the fence the arrival can overtake the
  // loads, and the next copy then overwrites what they have yet to read.
  DEV void release_loaded(u32 stage) {
    ptx::fence_proxy_async();
    release(stage);
  }
};
