// Stands in for ../ptx.cuh: the same wrappers, with the meaning that the PTX manual gives each instruction.

namespace ptx {

DEV u32 tid() { return sim::thread_index(); }
DEV u32 laneid() { return tid() % 32; }
DEV u32 ctaid() { return sim::block_index(); }
DEV u32 nctaid() { return sim::block_count(); }

DEV void bar_sync() { sim::sync_block(); }
DEV void bar_warp_sync() { sim::sync_wave(); }

template <int WIDTH>
DEV u32 shfl_idx(u32 value, int source) {
  return sim::shuffle(value, (tid() % 32 & ~(WIDTH - 1)) | (source & (WIDTH - 1)));
}
DEV u32 shfl_bfly(u32 value, int mask) { return sim::shuffle(value, (tid() ^ mask) % 32); }
DEV bool vote_any(bool value) { return sim::ballot(value); }

// Simulated kernels never overlap.
DEV void griddepcontrol_launch_dependents() {}
DEV void griddepcontrol_wait() {}

DEV void pin(u32&) {}
DEV void pin(u64&) {}
DEV void opaque(u32&) {}

DEV u32 atom_add(u32* word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
DEV u64 atom_add(u64* word, u64 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
DEV u32 atom_add_acq_rel(u32* word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL); }

DEV u64 ld_volatile(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
DEV void st_volatile(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
DEV void membar_sys() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEV u64 globaltimer() { return sim::nanoseconds(); }

DEV Vec<u32, 4> ld_global_cs(const void* global) { return *(const Vec<u32, 4>*)global; }
DEV Vec<u32, 4> ld_global_nc_no_allocate(const void* global) { return ld_global_cs(global); }
DEV void prefetch_l2(const void*) {}

DEV i32 dp4a(u32 a, u32 b, i32 c) { return sim::dot4(sim::Element::I8, a, sim::Element::I8, b, c, false); }
DEV u32 dp2a_lo(u32 a, u32 b, u32 c) { return c + (u16)a * (u8)b + (a >> 16) * (u8)(b >> 8); }
DEV u32 prmt(u32 low, u32 high, u32 selector) {
  const auto pick = [bytes = (u64)high << 32 | low](u32 nibble) -> u32 {
    const i8 byte = bytes >> nibble % 8 * 8;
    return (u8)(nibble & 8 ? byte >> 7 : byte);  // the fourth bit asks for the byte's sign
  };
  return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
}
// Bit 4a + 2b + c of TABLE is the result for those three bits.
template <int TABLE, int ROW = 7>
DEV u32 lop3(u32 a, u32 b, u32 c) {
  const u32 term = TABLE >> ROW & 1 ? (ROW & 4 ? a : ~a) & (ROW & 2 ? b : ~b) & (ROW & 1 ? c : ~c) : 0;
  if constexpr (ROW == 0) {
    return term;
  } else {
    return term | lop3<TABLE, ROW - 1>(a, b, c);
  }
}

DEV f32 fma_rn(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
DEV f32 sqrt_rn(f32 x) { return __builtin_sqrtf(x); }
DEV f64 fma_rn(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
DEV f64 sqrt_rn(f64 x) { return __builtin_sqrt(x); }
DEV f32 max_f32(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
DEV f32 cvt_rni(f32 x) { return __builtin_rintf(x); }
DEV f32 lg2_approx(f32 x) { return sim::log2_flushed(x); }
DEV f32 rcp_approx(f32 x) { return sim::reciprocal_flushed(x); }
DEV f32 ex2_approx(f32 x) { return sim::exp2_flushed(x); }

DEV f32 cvt_f32_f16(u16 bits) { return bit_cast<_Float16>(bits); }
DEV u16 cvt_f16_f32(f32 x) { return sim::round_pair(sim::Element::F16, x, 0); }
DEV u32 cvt_f16x2(f32 high, f32 low) { return sim::round_pair(sim::Element::F16, low, high); }
DEV u32 cvt_e4m3x2(f32 high, f32 low) {
  const auto code = [](f32 x) -> u32 {
    if (x != x) return 0x7F;
    f32 steps = __builtin_fminf(__builtin_fabsf(x), 448) * 512;
    u32 binade = 0;
    for (; steps >= 16; binade++) steps /= 2;
    return (bit_cast<u32>(x) >> 31 << 7) + 8 * binade + (u32)cvt_rni(steps);
  };
  return code(high) << 8 | code(low);
}
[[maybe_unused]] constexpr bool CONVERTS_E4M3 = ISA >= 89;
DEV u32 cvt_f16x2_e4m3x2(u16 codes) {
  const auto value = [](u32 code) {
    const u32 exponent = code >> 3 & 15, steps = exponent ? (8 + code % 8) << (exponent - 1) : code % 8;
    return code % 128 == 127 ? __builtin_nanf("") : steps * (code & 128 ? -0x1p-9f : 0x1p-9f);
  };
  return cvt_f16x2(value(codes >> 8), value(codes & 255));
}
DEV u32 cvt_bf16x2(f32 high, f32 low) { return sim::round_pair(sim::Element::Bf16, low, high); }
DEV u32 fma_f16x2(u32 a, u32 b, u32 c) { return sim::fma_pair(sim::Element::F16, a, b, c); }
DEV u32 fma_bf16x2(u32 a, u32 b, u32 c) { return sim::fma_pair(sim::Element::Bf16, a, b, c); }
DEV u32 mov_low_low(u32 pair) { return (pair & 0xFFFF) * 0x10001; }
DEV u32 mov_high_high(u32 pair) { return (pair >> 16) * 0x10001; }

DEV void cp_async_16(void* shared, const void* global, u32 bytes) { sim::copy_async(shared, global, bytes); }
DEV void cp_async_commit_group() { sim::commit_copies(); }
template <int PENDING>
DEV void cp_async_wait_group() {
  sim::await_copies(PENDING);
}

DEV Vec<u32, 4> ldmatrix_x4(const void* shared) {
  Vec<u32, 4> words;
  sim::load_matrices(words.items, shared, false);
  return words;
}
DEV Vec<u32, 4> ldmatrix_x4_trans(const void* shared) {
  Vec<u32, 4> words;
  sim::load_matrices(words.items, shared, true);
  return words;
}

DEV void mma_m16n8k16_f16(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  sim::multiply({sim::Layout::Mma16x8x32, sim::Element::F16}, d, &a, &b);
}
DEV void mma_m16n8k16_bf16(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  sim::multiply({sim::Layout::Mma16x8x32, sim::Element::Bf16}, d, &a, &b);
}
DEV void mma_m16n8k32_s8(i32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  sim::multiply({sim::Layout::Mma16x8x32, sim::Element::I8}, d, &a, &b);
}
DEV void mma_m16n8k32_e4m3(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  sim::multiply({sim::Layout::Mma16x8x32, sim::Element::E4m3}, d, &a, &b);
}
DEV void mma_m16n8k64_mxf4(f32 (&d)[4], Vec<u32, 4> a, u32 a_scales, Vec<u32, 2> b, u32 b_scales) {
  if (ISA != 120) sim::fail("only sm_120 has the block-scaled mma");
  sim::multiply_block_scaled(sim::Scales::Ue8m0By32, d, a.items, a_scales, b.items, b_scales);
}
DEV void mma_m16n8k64_nvf4(f32 (&d)[4], Vec<u32, 4> a, u32 a_scales, Vec<u32, 2> b, u32 b_scales) {
  if (ISA != 120) sim::fail("only sm_120 has the block-scaled mma");
  sim::multiply_block_scaled(sim::Scales::Ue4m3By16, d, a.items, a_scales, b.items, b_scales);
}
DEV u32 cvt_e2m1x2(f32 high, f32 low) { return sim::round_to_e2m1(high) << 4 | sim::round_to_e2m1(low); }
DEV void mma_m16n8k8_f16(f32 (&d)[4], Vec<u32, 2> a, u32 b) {
  sim::multiply({sim::Layout::Mma16x8x16, sim::Element::F16}, d, &a, &b);
}
DEV void mma_m16n8k16_s8(i32 (&d)[4], Vec<u32, 2> a, u32 b) {
  sim::multiply({sim::Layout::Mma16x8x16, sim::Element::I8}, d, &a, &b);
}
DEV void mma_m8n8k16_s8(i32 d[2], u32 a, u32 b) {
  sim::multiply({sim::Layout::Mma8x8x16, sim::Element::I8}, d, &a, &b);
}

}  // namespace ptx
