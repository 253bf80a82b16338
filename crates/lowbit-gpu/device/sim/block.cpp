// The state of a simulated block, and the fibers that are its lanes. The simulator's library is base.cuh, interface.h,
// this file, and then memory.cpp, scheduler.cpp, numbers.cpp and matrix.cpp.

extern "C" int snprintf(char* text, __SIZE_TYPE__ capacity, const char* format, ...);
extern "C" int vsnprintf(char* text, __SIZE_TYPE__ capacity, const char* format, __builtin_va_list args);

namespace sim {

constexpr int MAX_THREADS = 1024, MAX_WAVES = MAX_THREADS / 32, MAX_SHARED = 256 << 10, MAX_COPIES = 256;
// No power of two, or the tops of all the stacks would compete for one set of the host's cache.
constexpr u64 STACK_BYTES = (128 << 10) + 320;
constexpr u8 POISON = 0xFF;  // NaN in every float type

struct Range {
  u64 start, end;
  bool holds(u64 address, u64 bytes) const { return address >= start && address < end && bytes <= end - address; }
};

enum class Order : u32 { Alternating, Ascending, Descending };

// What the driver asks for; `Launch` in src/driver/sim/library.rs has the same layout.
struct Launch {
  const Program* program;
  Range args;
  const Range* buffers;  // sorted and disjoint
  u64 buffer_count;
  u32 blocks, threads, wave, shared_bytes;
  Order order;
  char failure[508];
};

struct Lane;

// What a wave does together, once all its lanes have asked for it.
struct WaveOp {
  const char* name;
  void (*apply)(Lane* lanes);
};

struct Lane {
  enum class State { Ready, AtWaveOp, AtBarrier, Exited } state;
  u32 thread;
  void* stack_pointer;
  const WaveOp* op;
  Instruction instruction;
  u32 a[8], b[8], result[8];
  u32 copies_started, copies_landed, batches;
};

struct Copy {
  u8* to;
  u8 bytes[16];
  u32 batch;
};

// Who last touched a byte of shared memory, and when: the block's clock above the thread's ten bits.
using Stamp = u32;

// The earliest stamps that are not yet ordered before what a wave does next.
struct WaveClock {
  Stamp last_sync, last_op;
};

// The driver gives each stream the memory for one of these.
struct Block {
  alignas(1024) u8 shared[MAX_SHARED];
  Launch* launch;
  u32 index;
  Lane* running;
  // The lanes of the running wave take turns in steps of `step`, up to `end`.
  int step;
  Lane* end;
  void* scheduler;

  Stamp now, last_barrier;
  WaveClock waves[MAX_WAVES];
  Range recent_buffer;
  u64 polled_address, polls;

  Lane lanes[MAX_THREADS];
  Stamp written[MAX_SHARED], read[MAX_SHARED];
  Copy copies[MAX_THREADS][MAX_COPIES];
  alignas(16) u8 stacks[MAX_THREADS][STACK_BYTES];
};

[[gnu::tls_model("initial-exec")]] static thread_local Block* block;

// Saves the System V callee-saved registers on this stack, and resumes another.
constexpr int SAVED_REGISTERS = 6;
[[gnu::naked, gnu::noinline]] static void switch_stack(void** from, void* to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

u32 thread_index() { return block->running->thread; }
u32 block_index() { return block->index; }
u32 block_threads() { return block->launch->threads; }
u32 block_count() { return block->launch->blocks; }

// Called by a lane. It abandons the launch.
void fail(const char* format, ...) {
  auto& text = block->launch->failure;
  const int used = snprintf(text, sizeof text, "block %u, thread %u: ", block_index(), thread_index());
  __builtin_va_list args;
  __builtin_va_start(args, format);
  vsnprintf(text + used, sizeof text - used, format, args);
  __builtin_va_end(args);
  switch_stack(&block->running->stack_pointer, block->scheduler);
  __builtin_unreachable();
}

}  // namespace sim
