// Runs a launch, one block at a time. A wave runs alone until the block's next barrier, and within it each lane runs
// alone until the wave's next joint operation. That is as far apart as a GPU could let them drift.

extern "C" int sched_yield();
// Under another name, since a program that includes this may also include <time.h>, whose types differ.
int read_clock(int clock, i64 (*time)[2]) asm("clock_gettime");

namespace sim {

using enum Lane::State;

// Passes to the next lane of the running wave that can go on, or back to the scheduler after the last.
[[gnu::always_inline]] inline void pass_on(void** from, Lane* next) {
  while (next != block->end && next->state != Ready) next += block->step;
  if (next == block->end) return switch_stack(from, block->scheduler);
  block->running = next;
  switch_stack(from, next->stack_pointer);
}

[[gnu::always_inline]] inline void park(Lane::State state) {
  Lane* lane = block->running;
  if (__builtin_frame_address(0) < block->stacks[lane->thread]) fail("its stack is over %llu bytes", STACK_BYTES);
  lane->state = state;
  pass_on(&lane->stack_pointer, lane + block->step);
}

// Returns when the wave has done `op` on the operands in its lanes.
[[gnu::always_inline]] inline void join(const WaveOp& op) {
  block->running->op = &op;
  park(AtWaveOp);
}

static void lane_main() {
  block->launch->program->run((const void*)block->launch->args.start, block->shared);
  commit_copies();
  await_copies(0);
  park(Exited);
}

static void start_lane(u32 thread) {
  // As if `lane_main` had been called, and had then called `switch_stack`.
  void** top = (void**)(block->stacks[thread] + STACK_BYTES);
  top[-1] = nullptr;
  top[-2] = (void*)lane_main;
  block->lanes[thread] = {.state = Ready, .thread = thread, .stack_pointer = top - 2 - SAVED_REGISTERS};
}

static bool failed() { return block->launch->failure[0]; }

static void report_divergence(const Lane& waiting, const Lane& absent) {
  const char* place = absent.state == Exited ? "the kernel's end" : "a barrier";
  snprintf(block->launch->failure, sizeof block->launch->failure,
           "block %u: divergent wave: thread %u waits at %s, and thread %u is at %s", block->index, waiting.thread,
           waiting.op->name, absent.thread, absent.state == AtWaveOp ? absent.op->name : place);
}

// Returns when every lane is at a barrier or has exited, or the launch has failed.
static void run_wave(u32 wave) {
  const int width = block->launch->wave;
  Lane *lanes = block->lanes + wave * width, *end = lanes + width;
  block->end = block->step > 0 ? end : lanes - 1;
  while (true) {
    Lane* first = block->end - block->step * width;
    while (first != block->end && first->state != Ready) first += block->step;
    if (first == block->end) return;
    pass_on(&block->scheduler, first);

    Lane* waiting = lanes;
    while (waiting != end && waiting->state != AtWaveOp) waiting++;
    if (failed() || waiting == end) return;
    for (Lane* lane = lanes; lane != end; lane++) {
      if (lane->state != AtWaveOp || lane->op != waiting->op) return report_divergence(*waiting, *lane);
      lane->state = Ready;
    }
    block->waves[wave].last_op = tick();
    waiting->op->apply(lanes);
    if (failed()) return;
  }
}

static void run_block(u32 index) {
  const Launch& launch = *block->launch;
  const bool descending = launch.order == Order::Alternating ? index % 2 : launch.order == Order::Descending;
  const u32 waves = launch.threads / launch.wave;
  block->index = index;
  block->step = descending ? -1 : 1;
  block->polls = 0;
  __builtin_memset(block->shared, POISON, launch.shared_bytes);
  for (u32 thread = 0; thread < launch.threads; thread++) start_lane(thread);

  for (bool running = true; running && !failed();) {
    block->last_barrier = tick();
    for (u32 i = 0; i < waves && !failed(); i++) run_wave(descending ? waves - 1 - i : i);
    running = false;
    for (Lane* lane = block->lanes; lane != block->lanes + launch.threads; lane++) {
      if (lane->state == AtBarrier) lane->state = Ready, running = true;
    }
  }
}

void sync_block() { park(AtBarrier); }

u64 nanoseconds() {
  constexpr int MONOTONIC = 1;
  i64 time[2];
  sched_yield();
  read_clock(MONOTONIC, &time);
  return time[0] * 1'000'000'000 + time[1];
}

void sync_wave() {
  static constexpr auto publish = [](Lane* lanes) {
    block->waves[lanes->thread / block->launch->wave].last_sync = block->now;
  };
  static constexpr WaveOp OP = {"sync_wave", publish};
  join(OP);
}

u32 shuffle(u32 value, int source) {
  static constexpr auto exchange = [](Lane* lanes) {
    for (u32 i = 0; i < block->launch->wave; i++) lanes[i].result[0] = lanes[lanes[i].b[0]].a[0];
  };
  static constexpr WaveOp OP = {"a shuffle", exchange};
  Lane& lane = *block->running;
  lane.a[0] = value;
  lane.b[0] = source;
  join(OP);
  return lane.result[0];
}

u64 ballot(bool value) {
  static constexpr auto gather = [](Lane* lanes) {
    u64 bits = 0;
    for (u32 i = 0; i < block->launch->wave; i++) bits |= (u64)lanes[i].a[0] << i;
    for (u32 i = 0; i < block->launch->wave; i++) lanes[i].result[0] = bits, lanes[i].result[1] = bits >> 32;
  };
  static constexpr WaveOp OP = {"a ballot", gather};
  Lane& lane = *block->running;
  lane.a[0] = value;
  join(OP);
  return (u64)lane.result[1] << 32 | lane.result[0];
}

extern "C" SIM_EXPORT u64 lowbit_workspace_bytes() { return sizeof(Block); }

// Leaves `launch->failure` empty if all went well.
extern "C" SIM_EXPORT void lowbit_run(Launch* launch, Block* workspace) {
  block = workspace;
  block->launch = launch;
  block->recent_buffer = {};
  forget_accesses();
  for (u32 i = 0; i < launch->blocks && !failed(); i++) {
    run_block(launch->order == Order::Descending ? launch->blocks - 1 - i : i);
  }
}

}  // namespace sim
