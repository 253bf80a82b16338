// The compiler's builtins for AMD GPUs, with the meaning that AMD's ISA manuals give each instruction.

namespace amdgcn {

// Selectors 0 to 7 name a byte, 8 to 11 the sign of a 16-bit half, 12 zero, and the rest all ones.
DEV u32 perm(u32 high, u32 low, u32 selectors) {
  const auto pick = [bytes = (u64)high << 32 | low](u8 selector) -> u32 {
    if (selector < 8) return (u8)(bytes >> selector * 8);
    if (selector < 12) return bytes >> ((selector - 8) * 16 + 15) & 1 ? 0xFF : 0;
    return selector == 12 ? 0 : 0xFF;
  };
  return pick(selectors) | pick(selectors >> 8) << 8 | pick(selectors >> 16) << 16 | pick(selectors >> 24) << 24;
}

using HalfPair = _Float16 __attribute__((ext_vector_type(2)));

DEV HalfPair pk_fma(HalfPair a, HalfPair b, HalfPair c) {
  return bit_cast<HalfPair>(sim::fma_pair(sim::Element::F16, bit_cast<u32>(a), bit_cast<u32>(b), bit_cast<u32>(c)));
}

// The clamp is to the range from 0 to 1.
DEV f32 fdot2(HalfPair a, HalfPair b, f32 c, bool clamp) {
  const f32 sum = (f32)a[0] * (f32)b[0] + (f32)a[1] * (f32)b[1] + c;
  return !clamp ? sum : sum > 0 ? min(sum, 1.f) : 0;
}

DEV sim::Element byte(bool is_signed) { return is_signed ? sim::Element::I8 : sim::Element::U8; }
DEV i32 sudot4(bool a_signed, u32 a, bool b_signed, u32 b, i32 c, bool clamp) {
  return sim::dot4(byte(a_signed), a, byte(b_signed), b, c, clamp);
}

// Controls below 0x100 name, in two bits for each lane of a run of four, the lane of that run to read.
DEV u32 mov_dpp(u32 value, int control, int row_mask, int bank_mask, bool) {
  if (control > 0xFF || row_mask != 0xF || bank_mask != 0xF) sim::fail("of DPP, only quad_perm is simulated");
  const int lane = sim::thread_index() % WAVE;
  return sim::shuffle(value, lane / 4 * 4 + (control >> lane % 4 * 2 & 3));
}
// A nibble for each lane of a row of 16 names the lane to read in the other row of its pair.
DEV u32 permlanex16(u32, u32 value, u32 low_selectors, u32 high_selectors, bool, bool) {
  const int lane = sim::thread_index() % WAVE;
  return sim::shuffle(value,
                      (lane / 16 ^ 1) * 16 + (((u64)high_selectors << 32 | low_selectors) >> lane % 16 * 4 & 15));
}

using enum sim::Layout;
using enum sim::Element;
constexpr sim::Element FP8 = ISA == 0x942 ? E4m3Fnuz : E4m3;

template <sim::Layout LAYOUT, sim::Element ELEMENT, class Operand, class Sums>
DEV Sums wmma(Operand a, Operand b, Sums sums) {
  sim::multiply({LAYOUT, ELEMENT}, &sums, &a, &b);
  return sums;
}
template <sim::Layout LAYOUT, class Operand, class Sums>
DEV Sums wmma_iu8(bool a_signed, Operand a, bool b_signed, Operand b, Sums sums, bool clamp) {
  sim::multiply({LAYOUT, byte(a_signed), byte(b_signed), clamp}, &sums, &a, &b);
  return sums;
}
// gfx90a's matrix cores take 16-bit subnormals for zeros.
template <sim::Element ELEMENT, class Operand>
DEV Operand flushed(Operand operand) {
  const auto bits = bit_cast<short __attribute__((ext_vector_type(sizeof(Operand) / 2)))>(operand);
  return bit_cast<Operand>(bits & ((bits & short(ELEMENT == F16 ? 0x7C00 : 0x7F80)) != 0));
}
template <sim::Layout LAYOUT, sim::Element ELEMENT, class Operand, class Sums>
DEV Sums mfma(Operand a, Operand b, Sums sums, int cbsz, int abid, int blgp) {
  if (cbsz || abid || blgp) sim::fail("MFMA's broadcast controls are not simulated");
  if constexpr (ISA == 0x90a && (ELEMENT == F16 || ELEMENT == Bf16)) a = flushed<ELEMENT>(a), b = flushed<ELEMENT>(b);
  return wmma<LAYOUT, ELEMENT>(a, b, sums);
}
// Each operand has a format, of which 4 is E2M1, and a word with the number of the byte that is its scale.
template <class Operand, class Sums>
DEV Sums mfma_scale(Operand a, Operand b, Sums sums, int a_format, int b_format, int a_byte, u32 a_scales, int b_byte,
                    u32 b_scales) {
  if (ISA != 0x950 || a_format != 4 || b_format != 4) sim::fail("scaled MFMA is simulated for gfx950 and E2M1 only");
  const u32 first[] = {(u32)a[0], (u32)a[1], (u32)a[2], (u32)a[3], a_scales >> 8 * a_byte};
  const u32 second[] = {(u32)b[0], (u32)b[1], (u32)b[2], (u32)b[3], b_scales >> 8 * b_byte};
  sim::multiply_mxfp4(&sums, first, second);
  return sums;
}

// Replaces one byte of a word with two codes.
DEV u32 cvt_pk_fp4(u32 word, f32 low, f32 high, f32 scale, int byte) {
  if (ISA != 0x950 || scale != 1) sim::fail("the conversion to FP4 is simulated for gfx950 and a scale of one only");
  return (word & ~(0xFFu << 8 * byte)) | (sim::round_to_e2m1(low) | sim::round_to_e2m1(high) << 4) << 8 * byte;
}

}  // namespace amdgcn

#define __builtin_amdgcn_workitem_id_x sim::thread_index
#define __builtin_amdgcn_workgroup_id_x sim::block_index
#define __builtin_amdgcn_workgroup_size_x sim::block_threads
#define __builtin_amdgcn_grid_size_x() (sim::block_count() * sim::block_threads())

// Lanes take turns on one host thread, so memory needs no ordering beyond the barriers'.
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier sim::sync_block
#define __builtin_amdgcn_wave_barrier sim::sync_wave

#define __builtin_amdgcn_ds_bpermute(address, value) sim::shuffle(value, (u32)(address) / 4 % WAVE)
#define __builtin_amdgcn_mov_dpp amdgcn::mov_dpp
#define __builtin_amdgcn_permlanex16 amdgcn::permlanex16
#define __builtin_amdgcn_readfirstlane(value) sim::shuffle(value, 0)
#define __builtin_amdgcn_ballot_w32 sim::ballot
#define __builtin_amdgcn_ballot_w64 sim::ballot

#define __builtin_amdgcn_perm amdgcn::perm
#define __builtin_amdgcn_exp2f sim::exp2_flushed
#define __builtin_amdgcn_rcpf sim::reciprocal_flushed
#define __builtin_amdgcn_logf sim::log2_flushed
#define __builtin_elementwise_fma amdgcn::pk_fma

#define __builtin_amdgcn_fdot2 amdgcn::fdot2
#define __builtin_amdgcn_sdot4(a, b, c, clamp) amdgcn::sudot4(true, a, true, b, c, clamp)
#define __builtin_amdgcn_sudot4 amdgcn::sudot4
// Its one use is for gfx950's conversion to bf16.
#define __builtin_convertvector(pair, Bf16Pair) sim::round_pair(sim::Element::Bf16, pair[0], pair[1])

#define SIM_MATRIX(kind, layout, element) amdgcn::kind<amdgcn::layout, amdgcn::element>
#define __builtin_amdgcn_mfma_f32_16x16x16f16 SIM_MATRIX(mfma, Mfma32, F16)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k SIM_MATRIX(mfma, Mfma32, Bf16)
#define __builtin_amdgcn_mfma_f32_16x16x8bf16 SIM_MATRIX(mfma, Mfma16, Bf16)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8 SIM_MATRIX(mfma, Mfma32, I8)
#define __builtin_amdgcn_mfma_i32_16x16x16i8 SIM_MATRIX(mfma, Mfma16, I8)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 SIM_MATRIX(mfma, Mfma32, FP8)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4 amdgcn::mfma_scale
#define __builtin_amdgcn_cvt_scalef32_pk_fp4_f32 amdgcn::cvt_pk_fp4

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 SIM_MATRIX(wmma, Rdna3x32, F16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 SIM_MATRIX(wmma, Rdna3x32, Bf16)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 amdgcn::wmma_iu8<amdgcn::Rdna3x16>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 SIM_MATRIX(wmma, Rdna4x32, F16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 SIM_MATRIX(wmma, Rdna4x32, Bf16)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12 SIM_MATRIX(wmma, Rdna4x16, FP8)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 amdgcn::wmma_iu8<amdgcn::Rdna4x16>
