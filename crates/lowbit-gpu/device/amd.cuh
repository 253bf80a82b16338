// The primitives of AMD's GPUs. nvidia.cuh gives the contracts. ISA is a target's number, in hexadecimal.

template <class T, int N>
using Native = T __attribute__((ext_vector_type(N)));
// The types in which the builtins take f16, bf16 and bytes.
template <int N>
using Halves = Native<_Float16, N>;
template <int N>
using Shorts = Native<i16, N>;
template <int N>
using Ints = Native<i32, N>;

[[maybe_unused]] constexpr u32 CHIPLETS = ISA == 0x942 || ISA == 0x950 ? 8 : 1;

DEV u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEV u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEV u32 block_count() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
DEV int lane_index() { return thread_index() % WAVE; }

DEV void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEV void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEV void sync_shared() {
#if defined(SIMULATED) || __clang_major__ < 19
  sync_block();
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#endif
}

// A stream's kernels never overlap here.
DEV void start_next_kernel() {}
DEV void await_previous_kernel() {}

DEV u32 shuffle_word(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }
DEV u32 shuffle_word_xor(u32 value, int mask) {
  // These three need no trip through shared memory's crossbar.
  if (mask == 1) return __builtin_amdgcn_mov_dpp(value, 0b10'11'00'01, 0xF, 0xF, true);
  if (mask == 2) return __builtin_amdgcn_mov_dpp(value, 0b01'00'11'10, 0xF, 0xF, true);
  if constexpr (WAVE == 32) {
    if (mask == 16) return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xFEDCBA98, false, true);
  }
  return shuffle_word(value, lane_index() ^ mask);
}
DEV u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEV bool any_lane(bool value) {
  if constexpr (WAVE == 32) {
    return __builtin_amdgcn_ballot_w32(value);
  } else {
    return __builtin_amdgcn_ballot_w64(value);
  }
}

template <class T>
DEV void settle([[maybe_unused]] T& value) {
#if !defined(SIMULATED)
  asm volatile("" : "+v"(value)::"memory");
#endif
}
// As one vector, which leaves CDNA its FMAs of two values at once.
template <int N>
DEV void settle(f32 (&values)[N]) {
  Native<f32, N> all;
  UNROLL for (int i = 0; i < N; i++) all[i] = values[i];
  settle(all);
  UNROLL for (int i = 0; i < N; i++) values[i] = all[i];
}

template <class T>
DEV void keep(T&) {}

DEV void conceal([[maybe_unused]] u32& word) {
#if !defined(SIMULATED)
  asm("" : "+v"(word));
#endif
}

DEV void keep_order() {
#if !defined(SIMULATED)
  if constexpr (ISA >= 0x1100) __builtin_amdgcn_sched_barrier(0);
#endif
}

DEV void issue_loads() {
#if !defined(SIMULATED)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

DEV u32 atomic_add(u32* word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
DEV u32 atomic_add_in_order(u32* word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL); }

// The scope of these builtins is the whole system.
DEV void publish(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
DEV u64 observe(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
DEV void sync_gpus() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEV u64 atomic_add(u64* word, u64 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
DEV u64 nanoseconds() {
  // The clock ticks at 25 MHz up to CDNA 2, and elsewhere at 100 MHz.
  constexpr u64 TICK = ISA < 0x942 ? 40 : 10;
#if defined(SIMULATED)
  return sim::nanoseconds() / TICK * TICK;
#else
  if constexpr (ISA >= 0x1100) {
    constexpr u32 MSG_RTN_GET_REALTIME = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(MSG_RTN_GET_REALTIME) * TICK;
  } else {
    return __builtin_amdgcn_s_memrealtime() * TICK;
  }
#endif
}

DEV Vec<u32, 4> load_streaming(const Vec<u32, 4>* global) {
  return bit_cast<Vec<u32, 4>>(__builtin_nontemporal_load((const Native<u32, 4>*)global));
}
DEV Vec<u32, 4> load_streaming_constant(const Vec<u32, 4>* global) { return *global; }
DEV void prefetch(const void*) {}

DEV u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u32 pairs = (selector & 0xFF) | (selector & 0xFF00) << 8;  // the instruction takes a byte for each nibble
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
DEV u32 look_up(Quad table, u32 nibbles, int half) { return permute_bytes(table[0], table[1], nibbles >> 16 * half); }
DEV u32 look_up(Vec<u32, 4> table, u32 nibbles, int half) {
  const u32 places = nibbles & 0x77777777, sides = (nibbles >> 1 & 0x44444444) | 0x32103210;
  const Quad both = {look_up(Quad{table[0], table[1]}, places, half), look_up(Quad{table[2], table[3]}, places, half)};
  return look_up(both, sides, half);
}
DEV u32 spread_signs(u32 bytes) { return (bytes >> 7 & 0x01010101) * 0xFF; }
DEV u32 and_or(u32 a, u32 mask, u32 bits) { return (a & mask) | bits; }
DEV u32 and_xor(u32 a, u32 mask, u32 bits) { return (a & mask) ^ bits; }
DEV u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

DEV i32 dot4(u32 a, u32 b, i32 sum) {
  if constexpr (ISA >= 0x1100) {
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
  } else {
    return __builtin_amdgcn_sdot4(a, b, sum, false);
  }
}
template <class T>
constexpr bool HAS_DOT2 = SAME<T, f16>;
template <class T>
DEV f32 dot2(u32 a, u32 b, f32 sum) {
  static_assert(HAS_DOT2<T>);
  return __builtin_amdgcn_fdot2(bit_cast<Halves<2>>(a), bit_cast<Halves<2>>(b), sum, false);
}

DEV f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
DEV f32 sqrt(f32 x) { return __builtin_sqrtf(x); }
DEV f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
DEV f64 sqrt(f64 x) { return __builtin_sqrt(x); }
DEV f32 larger(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
DEV f32 round_even(f32 x) { return __builtin_rintf(x); }
DEV f32 exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
DEV f32 reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
DEV f32 log2(f32 x) { return __builtin_amdgcn_logf(x); }

DEV f32 to_f32(f16 x) { return bit_cast<_Float16>(x); }

template <class T>
DEV u32 pack2(f32 low, f32 high) {
  if constexpr (SAME<T, f16>) {
    return bit_cast<u32>(Halves<2>{(_Float16)low, (_Float16)high});
  } else if constexpr (ISA == 0x950) {
    using Pair = Native<__bf16, 2>;
    return bit_cast<u32>(__builtin_convertvector((Native<f32, 2>{low, high}), Pair));
  } else {
    return permute_bytes(round_to_bf16(low), round_to_bf16(high), 0x7632);
  }
}

template <class T>
DEV u32 pack2_plain(f32 low, f32 high) {
  if constexpr (SAME<T, f16> || ISA == 0x950) {
    return pack2<T>(low, high);
  } else {
    const auto round = [](u32 bits) { return bits + 0x7FFF + (bits >> 16 & 1); };
    return permute_bytes(round(bit_cast<u32>(low)), round(bit_cast<u32>(high)), 0x7632);
  }
}

[[maybe_unused]] constexpr bool HAS_WIDEN_FP8 = false;
DEV u32 widen_fp8(u16 codes);

template <class T>
constexpr bool HAS_FMA2 = SAME<T, f16>;
template <class T>
DEV u32 fma2(u32 a, u32 b, u32 c) {
  static_assert(HAS_FMA2<T>);
  return bit_cast<u32>(
      __builtin_elementwise_fma(bit_cast<Halves<2>>(a), bit_cast<Halves<2>>(b), bit_cast<Halves<2>>(c)));
}
// Written so, these become part of the instruction that takes them.
DEV u32 both_low(u32 pair) { return bit_cast<u32>(Halves<2>(bit_cast<Halves<2>>(pair).xx)); }
DEV u32 both_high(u32 pair) { return bit_cast<u32>(Halves<2>(bit_cast<Halves<2>>(pair).yy)); }

using CopiedBytes = Native<u32, 4>;
// A branch around the load would have the compiler wait for it, and for all before it. So this chooses an address.
DEV CopiedBytes load_or_zeros(const void* global, bool valid) {
  static constexpr CopiedBytes ZEROS = {};
#if defined(SIMULATED)
  using Global = const CopiedBytes;
#else
  using Global = __attribute__((address_space(1))) const CopiedBytes;
#endif
  return *(Global*)(valid ? (u64)global : (u64)&ZEROS);
}

[[maybe_unused]] constexpr bool HAS_ASYNC_COPIES = false;
DEV void copy_async(void* shared, const void* global, bool valid = true) {
  *(CopiedBytes*)shared = load_or_zeros(global, valid);
}
DEV void commit_copies() {}
template <int PENDING>
DEV void await_copies() {}
