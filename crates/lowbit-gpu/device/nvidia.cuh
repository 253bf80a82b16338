// The primitives of NVIDIA's GPUs. amd.cuh declares the same names; their contracts are given here.

constexpr bool AMPERE = ISA >= 80;  // or later
// The dies that take blocks in turn, each with an L2 cache of its own.
[[maybe_unused]] constexpr u32 CHIPLETS = 1;

DEV u32 thread_index() { return ptx::tid(); }
DEV u32 block_index() { return ptx::ctaid(); }
DEV u32 block_count() { return ptx::nctaid(); }
DEV int lane_index() { return thread_index() % WAVE; }

// Barriers that also order shared memory among the threads that they join.
DEV void sync_block() { ptx::bar_sync(); }
DEV void sync_wave() { ptx::bar_warp_sync(); }
// As `sync_block`, but loads from global memory may stay in flight across it.
DEV void sync_shared() { ptx::bar_sync(); }

// Programmatic dependent launch (PDL). The first lets the stream's next kernel begin. Until that has awaited this one,
// it may read only constants, and what this one had awaited before the call.
DEV void start_next_kernel() { ptx::griddepcontrol_launch_dependents(); }
DEV void await_previous_kernel() { ptx::griddepcontrol_wait(); }

// The whole wave takes part in these, with one `mask`. `uniform` tells the compiler that all lanes hold the same value.
DEV u32 shuffle_word(u32 value, int lane) { return ptx::shfl_idx<WAVE>(value, lane); }
DEV u32 shuffle_word_xor(u32 value, int mask) { return ptx::shfl_bfly(value, mask); }
DEV u32 uniform(u32 value) { return shuffle_word(value, 0); }
DEV bool any_lane(bool value) { return ptx::vote_any(value); }

// Has the compiler finish a value before it begins any later load. AMD's would otherwise start all the loads of an
// unrolled matmul at once, and spill them.
template <class T>
DEV void settle(T&) {}
// Has the compiler move no instruction across this point. For RDNA it would otherwise interleave the integer products
// of several groups of tokens, and spill their accumulators.
DEV void keep_order() {}
// Has the compiler start the loads before this point now. For CDNA it would otherwise start them just before their use.
DEV void issue_loads() {}
// Has the compiler keep an integer in a register. NVIDIA's would otherwise compute it again in each turn of a loop.
template <class T>
DEV void keep(T& value) {
  ptx::pin(value);
}

// Has the compiler forget how a word was made, where it would use that to make slower code.
DEV void conceal(u32& word) { ptx::opaque(word); }

// Gives what the word held before. It orders no other access.
DEV u32 atomic_add(u32* word, u32 value) { return ptx::atom_add(word, value); }
// The same among the blocks of one launch, in order: a thread that finds another's addition also sees what that one
// wrote before it. With a `sync_wave` before and after, so do their waves.
DEV u32 atomic_add_in_order(u32* word, u32 value) { return ptx::atom_add_acq_rel(word, value); }

// For kernels that run at once, on one GPU or two, in memory from `Stream::alloc_for_peers`. If `observe` gives what
// was `publish`ed, what preceded a `sync_gpus` before the one is visible after a `sync_gpus` that follows the other.
DEV void publish(u64* word, u64 value) { ptx::st_volatile(word, value); }
DEV u64 observe(const u64* word) { return ptx::ld_volatile(word); }
DEV void sync_gpus() { ptx::membar_sys(); }
DEV u64 atomic_add(u64* word, u64 value) { return ptx::atom_add(word, value); }
DEV u64 nanoseconds() { return ptx::globaltimer(); }

// Reads global memory that will not be wanted again, so that it is the first to leave the caches.
DEV Vec<u32, 4> load_streaming(const Vec<u32, 4>* global) { return ptx::ld_global_cs(global); }
// The same for memory that no kernel writes, of which the wave reads 512 bytes on end.
DEV Vec<u32, 4> load_streaming_constant(const Vec<u32, 4>* global) {
  if constexpr (AMPERE) {
    return ptx::ld_global_nc_no_allocate(global);
  } else {
    return load_streaming(global);
  }
}
// Hints that the line of 128 bytes at this address will soon be read. It observes nothing.
DEV void prefetch(const void* global) { ptx::prefetch_l2(global); }

// Byte i of the result is the byte of {low, high} that nibble i of `selector` names, from 0 to 7.
DEV u32 permute_bytes(u32 low, u32 high, u32 selector) { return ptx::prmt(low, high, selector); }
// The bytes of a constant table that the nibbles in one half of a word name; none may be past its end. In a table of
// 16, one eight must be at least 128, and the other eight from 1 to 128.
DEV u32 look_up(Quad table, u32 nibbles, int half) {
  // The assembler would copy a constant to a new register for each use, and cannot tell that this is one.
  const u32 low = table[0] + (ptx::laneid() ^ lane_index());
  // A dot product shifts, and spares the unit that permutes.
  return ptx::prmt(low, table[1], !half ? nibbles : ISA >= 61 ? ptx::dp2a_lo(nibbles, 0x100, 0) : nibbles >> 16);
}
DEV u32 look_up(Vec<u32, 4> table, u32 nibbles, int half) {
  // From 8 on, a nibble gives the sign of a byte, and that of a distance from 128 is zero.
  constexpr u32 MIDDLE = 0x80808080;
  const bool first_is_above = (table[0] & table[1] & MIDDLE) == MIDDLE;
  const auto distance = [](u32 bytes, bool is_above) { return is_above ? bytes - MIDDLE : MIDDLE - bytes; };
  const Quad first = {distance(table[0], first_is_above), distance(table[1], first_is_above)};
  const Quad second = {distance(table[2], !first_is_above), distance(table[3], !first_is_above)};
  const u32 difference = look_up(first, nibbles, half) - look_up(second, nibbles ^ 0x88888888, half);
  return first_is_above ? MIDDLE + difference : MIDDLE - difference;
}
// Each byte filled with its own top bit.
DEV u32 spread_signs(u32 bytes) { return ptx::prmt(bytes, 0, 0xBA98); }
// (a & mask) | bits, and the same with ^. The compiler would spend two instructions when both are constants.
DEV u32 and_or(u32 a, u32 mask, u32 bits) { return ptx::lop3<0xEA>(a, mask, bits); }
DEV u32 and_xor(u32 a, u32 mask, u32 bits) { return ptx::lop3<0x6A>(a, mask, bits); }
// The bits of a where `mask` is set, and elsewhere those of b.
DEV u32 select_bits(u32 mask, u32 a, u32 b) { return ptx::lop3<0xCA>(mask, a, b); }

// sum + the products of four signed bytes.
DEV i32 dot4(u32 a, u32 b, i32 sum) {
  const auto term = [=](int shift) { return (i8)(a >> shift) * (i8)(b >> shift); };
  return ISA >= 61 ? ptx::dp4a(a, b, sum) : sum + term(0) + term(8) + term(16) + term(24);
}
// Whether `dot2<T>` exists: an f32 sum + the products of both halves of two words.
template <class T>
constexpr bool HAS_DOT2 = false;
template <class T>
DEV f32 dot2(u32 a, u32 b, f32 sum);

DEV f32 fma(f32 a, f32 b, f32 c) { return ptx::fma_rn(a, b, c); }
DEV f32 sqrt(f32 x) { return ptx::sqrt_rn(x); }
DEV f64 fma(f64 a, f64 b, f64 c) { return ptx::fma_rn(a, b, c); }
DEV f64 sqrt(f64 x) { return ptx::sqrt_rn(x); }
// Unlike `max`, one instruction. If one of the two is NaN, it gives the other.
DEV f32 larger(f32 a, f32 b) { return ptx::max_f32(a, b); }
DEV f32 round_even(f32 x) { return ptx::cvt_rni(x); }
// Within 2 units in the last place; a subnormal result is zero.
DEV f32 exp2(f32 x) { return ptx::ex2_approx(x); }
// Of a normal number, within 1 unit in the last place; a subnormal result is zero.
DEV f32 reciprocal(f32 x) { return ptx::rcp_approx(x); }
// Within 2^-22 times the larger of the result and 1; a subnormal counts as zero.
DEV f32 log2(f32 x) { return ptx::lg2_approx(x); }

DEV f32 to_f32(f16 x) { return ptx::cvt_f32_f16(x.bits); }

// Two values rounded to nearest even, in one word.
template <class T>
DEV u32 pack2(f32 low, f32 high) {
  if constexpr (AMPERE) {
    return SAME<T, f16> ? ptx::cvt_f16x2(high, low) : ptx::cvt_bf16x2(high, low);
  } else if constexpr (SAME<T, f16>) {
    return permute_bytes(ptx::cvt_f16_f32(low), ptx::cvt_f16_f32(high), 0x5410);
  } else {
    return permute_bytes(round_to_bf16(low), round_to_bf16(high), 0x7632);
  }
}

// The same, where no NaN has a payload. That spares a GPU without the instruction a test of each value.
template <class T>
DEV u32 pack2_plain(f32 low, f32 high) {
  return pack2<T>(low, high);
}

// Whether `widen_fp8` exists: the f16s of two bytes of OCP's E4M3, in one word.
[[maybe_unused]] constexpr bool HAS_WIDEN_FP8 = ISA >= 89 && ptx::CONVERTS_E4M3;
DEV u32 widen_fp8(u16 codes) { return ptx::cvt_f16x2_e4m3x2(codes); }

// Whether `fma2<T>` exists: a fused multiply-add on both halves of a word, subnormals included.
template <class T>
constexpr bool HAS_FMA2 = AMPERE || (SAME<T, f16> && ISA != 61);  // sm_61's runs at 1/64 of the rate of f32
template <class T>
DEV u32 fma2(u32 a, u32 b, u32 c) {
  static_assert(HAS_FMA2<T>);
  return SAME<T, f16> ? ptx::fma_f16x2(a, b, c) : ptx::fma_bf16x2(a, b, c);
}
DEV u32 both_low(u32 pair) { return ptx::mov_low_low(pair); }
DEV u32 both_high(u32 pair) { return ptx::mov_high_high(pair); }

// 16 aligned bytes, or zeros if not `valid`. Nothing waits for the load until the result is used.
using CopiedBytes = Vec<u32, 4>;
DEV CopiedBytes load_or_zeros(const void* global, bool valid) {
  CopiedBytes bytes = {};
  if (valid) bytes = *(const CopiedBytes*)global;
  return bytes;
}

// Without them `copy_async` goes through registers, so the thread waits for its load.
constexpr bool HAS_ASYNC_COPIES = AMPERE;
// Starts a copy of 16 aligned bytes, or of zeros if not `valid`. `await_copies<N>` returns when at most the N newest
// of this thread's committed batches are unfinished; other threads see the bytes after a barrier.
DEV void copy_async(void* shared, const void* global, bool valid = true) {
  if constexpr (HAS_ASYNC_COPIES) {
    ptx::cp_async_16(shared, global, valid ? 16 : 0);
  } else {
    *(CopiedBytes*)shared = load_or_zeros(global, valid);
  }
}
DEV void commit_copies() {
  if constexpr (AMPERE) ptx::cp_async_commit_group();
}
template <int PENDING>
DEV void await_copies() {
  if constexpr (AMPERE) ptx::cp_async_wait_group<PENDING>();
}
