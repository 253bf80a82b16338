// NVIDIA's instructions, one to a wrapper and nothing else. PTX has no builtins to replace, so the simulator
// replaces this file.

namespace ptx {

DEV u32 tid() { return threadIdx.x; }
DEV u32 laneid() {
  u32 r;
  asm("mov.u32 %0,%%laneid;" : "=r"(r));
  return r;
}
DEV u32 ctaid() { return blockIdx.x; }
DEV u32 nctaid() { return gridDim.x; }
DEV u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

DEV void bar_sync() { __syncthreads(); }
DEV void bar_warp_sync() { __syncwarp(); }

// Reads from lane `source` of the caller's run of WIDTH lanes.
template <int WIDTH>
DEV u32 shfl_idx(u32 value, int source) {
  return __shfl_sync(~0u, value, source, WIDTH);
}
DEV u32 shfl_bfly(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEV bool vote_any(bool value) { return __any_sync(~0u, value); }

// These do nothing before sm_90.
DEV void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEV void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// No instruction: the compiler must have the value in a register here, and can assume nothing of it afterwards.
DEV void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEV void pin(u64& value) { asm volatile("" : "+l"(value)); }
// The same, but the compiler may move it.
DEV void opaque(u32& value) { asm("" : "+r"(value)); }

DEV u32 atom_add(u32* word, u32 value) { return atomicAdd(word, value); }
DEV u64 atom_add(u64* word, u64 value) { return atomicAdd(word, value); }

DEV u32 atom_add_acq_rel(u32* word, u32 value) {
  u32 r;
#if __CUDA_ARCH__ >= 700
  asm volatile("atom.acq_rel.gpu.add.u32 %0,[%1],%2;" : "=r"(r) : "l"(word), "r"(value) : "memory");
#else
  asm volatile("membar.gl; atom.add.u32 %0,[%1],%2; membar.gl;" : "=r"(r) : "l"(word), "r"(value) : "memory");
#endif
  return r;
}

DEV u64 ld_volatile(const u64* word) { return *(const volatile u64*)word; }
DEV void st_volatile(u64* word, u64 value) { *(volatile u64*)word = value; }
DEV void membar_sys() { __threadfence_system(); }
DEV u64 globaltimer() {
  u64 r;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(r));
  return r;
}

DEV Vec<u32, 4> ld_global_cs(const void* global) {
  Vec<u32, 4> r;
  asm volatile("ld.global.cs.v4.b32 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "l"(global)
               : "memory");
  return r;
}

DEV Vec<u32, 4> ld_global_nc_no_allocate(const void* global) {
  Vec<u32, 4> r;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "l"(global));
  return r;
}

DEV void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

DEV i32 dp4a(u32 a, u32 b, i32 c) {
  i32 r;
  asm("dp4a.s32.s32 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}
DEV u32 dp2a_lo(u32 a, u32 b, u32 c) {
  u32 r;
  asm("dp2a.lo.u32.u32 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}
DEV u32 prmt(u32 low, u32 high, u32 selector) {
  u32 r;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(r) : "r"(low), "r"(high), "r"(selector));
  return r;
}
template <int TABLE>
DEV u32 lop3(u32 a, u32 b, u32 c) {
  u32 r;
  asm("lop3.b32 %0,%1,%2,%3,%4;" : "=r"(r) : "r"(a), "r"(b), "r"(c), "n"(TABLE));
  return r;
}

DEV f32 fma_rn(f32 a, f32 b, f32 c) { return __fmaf_rn(a, b, c); }
DEV f32 sqrt_rn(f32 x) { return __fsqrt_rn(x); }
DEV f64 fma_rn(f64 a, f64 b, f64 c) { return __fma_rn(a, b, c); }
DEV f64 sqrt_rn(f64 x) { return __dsqrt_rn(x); }
DEV f32 max_f32(f32 a, f32 b) { return fmaxf(a, b); }
DEV f32 cvt_rni(f32 x) { return rintf(x); }
DEV f32 lg2_approx(f32 x) {
  f32 r;
  asm("lg2.approx.ftz.f32 %0,%1;" : "=f"(r) : "f"(x));
  return r;
}
DEV f32 rcp_approx(f32 x) {
  f32 r;
  asm("rcp.approx.ftz.f32 %0,%1;" : "=f"(r) : "f"(x));
  return r;
}
DEV f32 ex2_approx(f32 x) {
  f32 r;
  asm("ex2.approx.ftz.f32 %0,%1;" : "=f"(r) : "f"(x));
  return r;
}

DEV f32 cvt_f32_f16(u16 bits) {
  f32 r;
  asm("cvt.f32.f16 %0,%1;" : "=f"(r) : "h"(bits));
  return r;
}
DEV u16 cvt_f16_f32(f32 x) {
  u16 r;
  asm("cvt.rn.f16.f32 %0,%1;" : "=h"(r) : "f"(x));
  return r;
}
DEV u32 cvt_f16x2(f32 high, f32 low) {
  u32 r;
  asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
DEV u32 cvt_e4m3x2(f32 high, f32 low) {
  u16 r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0,%1,%2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
}
// On sm_89 the instruction came with CUDA 12.1.
[[maybe_unused]] constexpr bool CONVERTS_E4M3 =
    __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201);
DEV u32 cvt_f16x2_e4m3x2(u16 codes) {
  u32 r;
  asm("cvt.rn.f16x2.e4m3x2 %0,%1;" : "=r"(r) : "h"(codes));
  return r;
}
DEV u32 cvt_bf16x2(f32 high, f32 low) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
DEV u32 fma_f16x2(u32 a, u32 b, u32 c) {
  u32 r;
  asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}
DEV u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  u32 r;
  asm("fma.rn.bf16x2 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}
// Both halves set to one half of a word. The assembler folds this into the operand of a packed FMA.
DEV u32 mov_low_low(u32 pair) {
  u32 r;
  asm("{.reg .b16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{l,l};}" : "=r"(r) : "r"(pair));
  return r;
}
DEV u32 mov_high_high(u32 pair) {
  u32 r;
  asm("{.reg .b16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{h,h};}" : "=r"(r) : "r"(pair));
  return r;
}

// Copies `bytes` (0 or 16) and fills the rest of the 16 with zeros.
DEV void cp_async_16(void* shared, const void* global, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
               : "memory");
}
DEV void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEV void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEV Vec<u32, 4> ldmatrix_x4(const void* shared) {
  Vec<u32, 4> r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(shared))
               : "memory");
  return r;
}
DEV Vec<u32, 4> ldmatrix_x4_trans(const void* shared) {
  Vec<u32, 4> r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(shared))
               : "memory");
  return r;
}

#define LOWBIT_MMA(shape_and_types, sum)                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEV void mma_m16n8k16_f16(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  LOWBIT_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
DEV void mma_m16n8k16_bf16(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  LOWBIT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
DEV void mma_m16n8k32_s8(i32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  LOWBIT_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}
DEV void mma_m16n8k32_e4m3(f32 (&d)[4], Vec<u32, 4> a, Vec<u32, 2> b) {
  LOWBIT_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}
#undef LOWBIT_MMA

// These three need the target sm_120a.
#define LOWBIT_SCALED_MMA(kind, scales, scale_type)                                                              \
  asm("mma.sync.aligned.m16n8k64.row.col.kind::" kind ".block_scale.scale_vec::" scales                          \
      ".f32.e2m1.e2m1.f32." scale_type " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3},%10,{0,0},%11,{0,0};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))
DEV void mma_m16n8k64_mxf4(f32 (&d)[4], Vec<u32, 4> a, u32 a_scales, Vec<u32, 2> b, u32 b_scales) {
  LOWBIT_SCALED_MMA("mxf4", "2X", "ue8m0");
}
DEV void mma_m16n8k64_nvf4(f32 (&d)[4], Vec<u32, 4> a, u32 a_scales, Vec<u32, 2> b, u32 b_scales) {
  LOWBIT_SCALED_MMA("mxf4nvf4", "4X", "ue4m3");
}
#undef LOWBIT_SCALED_MMA
DEV u32 cvt_e2m1x2(f32 high, f32 low) {
  u32 r;
  asm("{.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t,%1,%2; cvt.u32.u8 %0,t;}" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

DEV void mma_m16n8k8_f16(f32 (&d)[4], Vec<u32, 2> a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}
DEV void mma_m16n8k16_s8(i32 (&d)[4], Vec<u32, 2> a, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}
DEV void mma_m8n8k16_s8(i32 d[2], u32 a, u32 b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1},{%2},{%3},{%0,%1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a), "r"(b));
}

}  // namespace ptx
