// Checks every access that a kernel makes. Clang's AddressSanitizer pass puts a call before each, and this file
// answers those calls in place of the sanitizer's library: it knows the exact bounds of every buffer, and which
// thread last touched each byte of shared memory.

namespace sim {

enum class Access { Read, Write };

constexpr Stamp TICK = MAX_THREADS, IN_FLIGHT = ~0u;
// No other block or lane runs while one polls, so a wait this long would never end.
constexpr u64 MAX_POLLS = 1 << 24;

static const char* verb(Access access) { return access == Access::Read ? "reads" : "writes"; }

static void forget_accesses() {
  __builtin_memset(block->written, 0, block->launch->shared_bytes * sizeof(Stamp));
  __builtin_memset(block->read, 0, block->launch->shared_bytes * sizeof(Stamp));
  __builtin_memset(block->waves, 0, sizeof block->waves);
  block->now = block->last_barrier = TICK;
}

static Stamp tick() {
  if (block->now >= IN_FLIGHT - 2 * TICK) forget_accesses();
  return block->now += TICK;
}

// Tells whether an earlier access by another thread is unordered with the running lane's next one.
struct Rival {
  u32 thread, wave_mask;
  Stamp since_in_wave, since_elsewhere;

  bool operator()(Stamp stamp) const {
    const u32 differing = (stamp ^ thread) % TICK;
    return (differing != 0) & (stamp >= (differing & wave_mask ? since_elsewhere : since_in_wave));
  }
};

[[noreturn]] static void fail_race(Access access, u64 offset, u64 bytes, const Stamp* stamps, Rival rival) {
  while (--bytes && !rival(stamps[offset])) offset++;
  if (stamps[offset] == IN_FLIGHT) {
    fail("race: %s byte %llu of shared memory before the copy into it was awaited", verb(access), offset);
  }
  fail("race: %s byte %llu of shared memory, which thread %u %s with no barrier in between", verb(access), offset,
       stamps[offset] % TICK, stamps == block->read ? "read" : "wrote");
}

// Within a wave, only `sync_wave` publishes a write, but any joint operation shows that earlier reads have ended, and
// lanes may store one value together.
[[gnu::always_inline]] inline void check_race(Access access, u64 offset, u64 bytes) {
  const u32 thread = thread_index(), wave = block->launch->wave;
  const WaveClock clock = block->waves[thread >> __builtin_ctz(wave)];
  const Stamp barrier = block->last_barrier, mine = block->now | thread;
  const Rival writer = {thread, -wave, access == Access::Read ? max(clock.last_sync, barrier) : IN_FLIGHT, barrier};
  const Rival reader = {thread, -wave, max(clock.last_op, barrier), barrier};
  Stamp *written = block->written + offset, *read = block->read + offset;

  u32 writers = 0, readers = 0;
  for (u64 i = 0; i < bytes; i++) writers |= writer(written[i]);
  if (writers) fail_race(access, offset, bytes, block->written, writer);
  if (access == Access::Read) {
    // A rival's stamp stays, since this lane may be the one that writes next.
    for (u64 i = 0; i < bytes; i++) read[i] = reader(read[i]) ? read[i] : mine;
    return;
  }
  for (u64 i = 0; i < bytes; i++) readers |= reader(read[i]);
  if (readers) fail_race(access, offset, bytes, block->read, reader);
  for (u64 i = 0; i < bytes; i++) written[i] = mine;
}

static void check_global(Access access, u64 address, u64 bytes) {
  const Launch& launch = *block->launch;
  const Range image = {(u64)launch.program->image_start, (u64)launch.program->image_end};
  if (access == Access::Read && (launch.args.holds(address, bytes) || image.holds(address, bytes))) return;

  block->polls = address == block->polled_address ? block->polls + 1 : 0;
  block->polled_address = address;
  if (block->polls > MAX_POLLS) fail("deadlock: it polls memory that nothing will change");
  if (block->recent_buffer.holds(address, bytes)) return;

  u64 after = 0;
  for (u64 end = launch.buffer_count; after < end;) {
    const u64 middle = (after + end) / 2;
    launch.buffers[middle].start <= address ? after = middle + 1 : end = middle;
  }
  if (after == 0) fail("out of bounds: %s %llu bytes at %#llx, below every buffer", verb(access), bytes, address);
  const Range buffer = block->recent_buffer = launch.buffers[after - 1];
  if (!buffer.holds(address, bytes)) {
    fail("out of bounds: %s %llu bytes at offset %llu of a buffer of %llu bytes", verb(access), bytes,
         address - buffer.start, buffer.end - buffer.start);
  }
}

static u64 shared_offset(const void* address) { return (u64)address - (u64)block->shared; }

[[gnu::always_inline]] inline void check(Access access, const void* address, u64 bytes) {
  if ((u64)address - (u64)block->stacks < sizeof block->stacks || bytes == 0) return;
  const u64 offset = shared_offset(address), size = block->launch->shared_bytes;
  if (offset >= MAX_SHARED) return check_global(access, (u64)address, bytes);
  if (offset + bytes > size) {
    fail("out of bounds: %s %llu bytes at offset %llu of %llu bytes of shared memory", verb(access), bytes, offset,
         size);
  }
  check_race(access, offset, bytes);
}

// For an instruction that takes 16 aligned bytes of shared memory.
[[gnu::always_inline]] inline void check_shared_line(const char* instruction, Access access, const void* address) {
  if (shared_offset(address) >= MAX_SHARED) fail("out of bounds: %s needs an address in shared memory", instruction);
  if ((u64)address % 16) fail("misaligned: %s needs an address that is a multiple of 16", instruction);
  check(access, address, 16);
}

static void stamp_line(const u8* shared, Stamp stamp) {
  for (int i = 0; i < 16; i++) block->written[shared_offset(shared) + i] = stamp;
}

void copy_async(void* shared, const void* global, u32 bytes) {
  Lane& lane = *block->running;
  check_shared_line("an asynchronous copy", Access::Write, shared);
  if (bytes && (u64)global % 16) fail("misaligned: an asynchronous copy needs a source that is a multiple of 16");
  if (bytes) check_global(Access::Read, (u64)global, bytes);
  if (lane.copies_started - lane.copies_landed == MAX_COPIES) fail("over %d copies are in flight", MAX_COPIES);

  Copy& copy = block->copies[lane.thread][lane.copies_started++ % MAX_COPIES];
  copy = {(u8*)shared, {}, lane.batches};
  if (bytes) __builtin_memcpy(copy.bytes, global, bytes);
  __builtin_memset(shared, POISON, 16);
  stamp_line(copy.to, IN_FLIGHT);
}

void commit_copies() { block->running->batches++; }

void await_copies(int pending) {
  Lane& lane = *block->running;
  for (; lane.copies_landed != lane.copies_started; lane.copies_landed++) {
    const Copy& copy = block->copies[lane.thread][lane.copies_landed % MAX_COPIES];
    if (copy.batch + pending >= lane.batches) return;
    __builtin_memcpy(copy.to, copy.bytes, 16);
    stamp_line(copy.to, block->now | lane.thread);
  }
}

// The start of what Clang tells each handler of its undefined-behaviour checks.
struct Site {
  const char* file;
  u32 line, column;
  const void* type;
  u8 log_alignment;
};

#pragma GCC visibility push(default)
extern "C" {

#define SIM_CHECKS(bytes)                                                                     \
  void lowbit_check_load##bytes(const void* address) { check(Access::Read, address, bytes); } \
  void lowbit_check_store##bytes(const void* address) { check(Access::Write, address, bytes); }
SIM_CHECKS(1)
SIM_CHECKS(2)
SIM_CHECKS(4)
SIM_CHECKS(8)
SIM_CHECKS(16)

void lowbit_check_loadN(const void* address, u64 bytes) { check(Access::Read, address, bytes); }
void lowbit_check_storeN(const void* address, u64 bytes) { check(Access::Write, address, bytes); }

void* lowbit_check_memmove(void* to, const void* from, u64 bytes) {
  if (bytes == 16) {
    lowbit_check_load16(from);
    lowbit_check_store16(to);
  } else {
    lowbit_check_loadN(from, bytes);
    lowbit_check_storeN(to, bytes);
  }
  return __builtin_memmove(to, from, bytes);
}
void* lowbit_check_memcpy(void* to, const void* from, u64 bytes) { return lowbit_check_memmove(to, from, bytes); }
void* lowbit_check_memset(void* to, int value, u64 bytes) {
  lowbit_check_storeN(to, bytes);
  return __builtin_memset(to, value, bytes);
}

void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1_abort(const Site* site, u64 address) {
  fail("misaligned: %s:%u needs a multiple of %d, and has %#llx", site->file, site->line, 1 << site->log_alignment,
       address);
}
void __ubsan_handle_divrem_overflow_abort(const Site* site, u64, u64) {
  fail("%s:%u divides by zero", site->file, site->line);
}
}
#pragma GCC visibility pop

}  // namespace sim
