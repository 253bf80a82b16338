// The compiler's builtins for AMD cards, with the meaning that AMD's ISA manuals give each instruction.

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

template <sim::Element ELEMENT, class Operand, class Sums>
DEV Sums mfma(Operand a, Operand b, Sums sums, int cbsz, int abid, int blgp) {
  if (cbsz || abid || blgp) sim::fail("MFMA's broadcast controls are not simulated");
  sim::mfma_16x16(ELEMENT, &sums, bit_cast<u64>(a), bit_cast<u64>(b));
  return sums;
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
#define __builtin_amdgcn_readfirstlane(value) sim::shuffle(value, 0)

#define __builtin_amdgcn_perm amdgcn::perm
#define __builtin_amdgcn_exp2f sim::exp2_flushed
#define __builtin_amdgcn_logf sim::log2_flushed
#define __builtin_elementwise_fma amdgcn::pk_fma

#define __builtin_amdgcn_mfma_f32_16x16x16f16 amdgcn::mfma<sim::Element::F16>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k amdgcn::mfma<sim::Element::Bf16>
#define __builtin_amdgcn_mfma_i32_16x16x32_i8 amdgcn::mfma<sim::Element::I8>
