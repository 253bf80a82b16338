// What came with sm_90: barriers that count bytes, TMA, clusters and wgmma. As in ptx.cuh, each wrapper holds
// one instruction.

namespace ptx {

#define LOWBIT_PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

DEV void mbarrier_init(u64* barrier, u32 count) {
  LOWBIT_PTX("mbarrier.init.shared::cta.b64 [%0],%1;", "r"(shared_address(barrier)), "r"(count));
}
// A barrier's memory may be put to another use only after this.
DEV void mbarrier_inval(u64* barrier) {
  LOWBIT_PTX("mbarrier.inval.shared::cta.b64 [%0];", "r"(shared_address(barrier)));
}
DEV void mbarrier_arrive(u64* barrier) {
  LOWBIT_PTX("mbarrier.arrive.shared::cta.b64 _,[%0];", "r"(shared_address(barrier)));
}
DEV void mbarrier_arrive_expect_tx(u64* barrier, u32 bytes) {
  LOWBIT_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;", "r"(shared_address(barrier)), "r"(bytes));
}
DEV void mbarrier_expect_tx(u64* barrier, u32 bytes) {
  LOWBIT_PTX("mbarrier.expect_tx.shared::cta.b64 [%0],%1;", "r"(shared_address(barrier)), "r"(bytes));
}
// Arrives, as one of the barrier's count, once this thread's `cp.async` copies so far have landed.
DEV void cp_async_mbarrier_arrive_noinc(u64* barrier) {
  LOWBIT_PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "r"(shared_address(barrier)));
}
// Returns once the phase of this parity is complete.
DEV void mbarrier_wait_parity(u64* barrier, u32 parity) {
  LOWBIT_PTX("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra L;}",
             "r"(shared_address(barrier)), "r"(parity));
}
DEV void fence_mbarrier_init() { LOWBIT_PTX("fence.mbarrier_init.release.cluster;"); }
// Orders this thread's ordinary loads and stores before what the copy engine and wgmma do next.
DEV void fence_proxy_async() { LOWBIT_PTX("fence.proxy.async.shared::cta;"); }
// A barrier among `threads` threads. Number 0 is the block's.
DEV void bar_sync(u32 number, u32 threads) { LOWBIT_PTX("bar.sync %0,%1;", "r"(number), "r"(threads)); }
DEV void bar_arrive(u32 number, u32 threads) { LOWBIT_PTX("bar.arrive %0,%1;", "r"(number), "r"(threads)); }

DEV void barrier_cluster_arrive() { LOWBIT_PTX("barrier.cluster.arrive.relaxed;"); }
DEV void barrier_cluster_wait() { LOWBIT_PTX("barrier.cluster.wait;"); }
// The address of the same place in block `rank` of the cluster.
DEV u32 mapa(const void* shared, u32 rank) {
  u32 r;
  asm("mapa.shared::cluster.u32 %0,%1,%2;" : "=r"(r) : "r"(shared_address(shared)), "r"(rank));
  return r;
}
// Arrives at a barrier whose address `mapa` gave.
DEV void mbarrier_arrive_cluster(u32 barrier) {
  LOWBIT_PTX("mbarrier.arrive.shared::cluster.b64 _,[%0];", "r"(barrier));
}
// Stores 16 bytes in a block of the cluster and counts them on one of its barriers.
DEV void st_async(u32 place, Vec<f32, 4> v, u32 barrier) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
  // The instruction came with CUDA 12.1.
  LOWBIT_PTX("st.shared::cluster.v4.f32 [%0],{%1,%2,%3,%4};", "r"(place), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  LOWBIT_PTX("fence.acq_rel.cluster;");
  LOWBIT_PTX("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0],16;", "r"(barrier));
#else
  LOWBIT_PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0],{%2,%3,%4,%5},[%1];", "r"(place),
             "r"(barrier), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
#endif
}

// Where a TMA load lands, which is always its own block. Older assemblers know only the cluster's memory, and for
// sm_120 the assembler turns a load to that into a call.
#if __CUDA_ARCH__ >= 1200
#define LOWBIT_SHARED "shared::cta"
#else
#define LOWBIT_SHARED "shared::cluster"
#endif

template <bool EVICT_FIRST>
DEV u64 createpolicy() {
  u64 policy;
  if constexpr (EVICT_FIRST) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}
DEV void cp_async_bulk(void* shared, const void* global, u32 bytes, u64* barrier, u64 policy) {
  LOWBIT_PTX("cp.async.bulk." LOWBIT_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;",
             "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(policy));
}
DEV void prefetch_tensormap(const TensorMap& map) { LOWBIT_PTX("prefetch.tensormap [%0];", "l"(&map)); }
DEV void cp_async_bulk_tensor_load(void* shared, const TensorMap& map, u32 column, u32 row, u64* barrier) {
  LOWBIT_PTX("cp.async.bulk.tensor.2d." LOWBIT_SHARED ".global.mbarrier::complete_tx::bytes [%0],[%1,{%2,%3}],[%4];",
             "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)));
}
DEV void cp_async_bulk_tensor_load(void* shared, const TensorMap& map, Vec<u32, 4> at, u64* barrier) {
  LOWBIT_PTX("cp.async.bulk.tensor.4d." LOWBIT_SHARED
             ".global.mbarrier::complete_tx::bytes [%0],[%1,{%2,%3,%4,%5}],[%6];",
             "r"(shared_address(shared)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
             "r"(shared_address(barrier)));
}
DEV void cp_async_bulk_tensor_load(void* shared, const TensorMap& map, Vec<u32, 4> at, u64* barrier, u64 policy) {
  LOWBIT_PTX(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0],[%1,{%2,%3,%4,%5}],[%6],%7;",
      "r"(shared_address(shared)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(shared_address(barrier)), "l"(policy));
}
// Copies to the same place in each of the cluster's blocks that `mask` names, and counts the bytes on its barrier
// there.
DEV void cp_async_bulk_tensor_multicast(void* shared, const TensorMap& map, u32 column, u32 row, u64* barrier,
                                        u16 mask) {
  LOWBIT_PTX(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0],[%1,{%2,%3}],[%4],%5;",
      "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(mask));
}
DEV void cp_async_bulk_tensor_store(const TensorMap& map, u32 column, u32 row, const void* shared) {
  LOWBIT_PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0,{%1,%2}],[%3];", "l"(&map), "r"(column),
             "r"(row), "r"(shared_address(shared)));
}
DEV void cp_async_bulk_commit_group() { LOWBIT_PTX("cp.async.bulk.commit_group;"); }
template <int PENDING>
DEV void cp_async_bulk_wait_group_read() {
  LOWBIT_PTX("cp.async.bulk.wait_group.read %0;", "n"(PENDING));
}

DEV void stmatrix_x4(void* shared, Vec<u32, 4> v) {
  LOWBIT_PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0],{%1,%2,%3,%4};", "r"(shared_address(shared)), "r"(v[0]),
             "r"(v[1]), "r"(v[2]), "r"(v[3]));
}
DEV void stmatrix_x4_trans(void* shared, Vec<u32, 4> v) {
  LOWBIT_PTX("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0],{%1,%2,%3,%4};", "r"(shared_address(shared)),
             "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]));
}

// Unlike a mask on the bits, this becomes part of the instruction that uses it.
DEV f32 abs_f32(f32 x) {
  f32 r;
  asm("abs.f32 %0,%1;" : "=f"(r) : "f"(x));
  return r;
}
DEV u32 max_u16x2(u32 a, u32 b) {
  u32 r;
  asm("max.u16x2 %0,%1,%2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}
DEV u32 vabsdiff4(u32 a, u32 b) {
  u32 r;
  asm("vabsdiff4.u32.u32.u32 %0,%1,%2,%3;" : "=r"(r) : "r"(a), "r"(b), "r"(0));
  return r;
}
// True in one lane of the warp. The assembler then knows that a TMA copy has one issuer, and needs no loop over lanes.
DEV bool elect() {
  u32 r;
  asm volatile("{.reg .pred p; elect.sync _|p,0xFFFFFFFF; selp.u32 %0,1,0,p;}" : "=r"(r));
  return r;
}
DEV u32 redux_max(u32 value) { return __reduce_max_sync(~0u, value); }

template <int REGISTERS>
DEV void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEV void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEV void wgmma_fence() { LOWBIT_PTX("wgmma.fence.sync.aligned;"); }
DEV void wgmma_commit_group() { LOWBIT_PTX("wgmma.commit_group.sync.aligned;"); }
template <int PENDING>
DEV void wgmma_wait_group() {
  LOWBIT_PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING));
}
// No instruction: these keep the compiler from moving a register's uses across a wgmma fence or wait.
DEV void pin(f32& value) { asm volatile("" : "+f"(value)::"memory"); }

// The descriptor of one step of 32 bytes in a tile whose rows are 128 bytes, as TMA swizzles them.
DEV u64 swizzled_tile(const void* shared, int step) {
  constexpr u64 LEADING = 1ull << 16, EIGHT_ROWS_APART = 1024ull / 16 << 32, SWIZZLE_128 = 1ull << 62;
  return ((shared_address(shared) & 0x3FFFF) >> 4 | LEADING | EIGHT_ROWS_APART | SWIZZLE_128) + 2 * step;
}

// The same for a tile whose rows are its depth: one step is 16 rows, and each 64 columns are a panel of their own.
DEV u64 transposed_tile(const void* shared, u32 panel_bytes, int step) {
  constexpr u64 LEADING = 0x3FFFull << 16;
  return ((swizzled_tile(shared, 0) & ~LEADING) | (u64)panel_bytes / 16 << 16) + 128 * step;
}

// d[64][N] += a[64][16] * b[N][16], for T f16 or bf16. Each warp holds 16 rows of a and d as for mma.sync, and d[j] is
// the j-th 8 columns. b is the descriptor of a K-major tile in shared memory, or for `wgmma_transposed` of a
// `transposed_tile`.
// clang-format off
#define LOWBIT_D1(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define LOWBIT_D2(j) LOWBIT_D1(j), LOWBIT_D1(j + 1)
#define LOWBIT_D4(j) LOWBIT_D2(j), LOWBIT_D2(j + 2)
#define LOWBIT_D8(j) LOWBIT_D4(j), LOWBIT_D4(j + 4)
#define LOWBIT_D16(j) LOWBIT_D8(j), LOWBIT_D8(j + 8)
#define LOWBIT_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define LOWBIT_R10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define LOWBIT_R20 LOWBIT_R10 LOWBIT_TEN(1)
#define LOWBIT_R30 LOWBIT_R20 LOWBIT_TEN(2)
#define LOWBIT_R60 LOWBIT_R30 LOWBIT_TEN(3) LOWBIT_TEN(4) LOWBIT_TEN(5)
#define LOWBIT_R120 LOWBIT_R60 LOWBIT_TEN(6) LOWBIT_TEN(7) LOWBIT_TEN(8) LOWBIT_TEN(9) LOWBIT_TEN(10) LOWBIT_TEN(11)
#define LOWBIT_WGMMA_AS(type, transposed, n, acc, operands, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" acc "}," operands ",1,1,1,"    \
               #transposed ";" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define LOWBIT_WGMMA_NAMED(name, transposed, n, ...)                                                                \
  template <class T> DEV void name(f32 (&d)[n / 8][4], Vec<u32, 4> a, u64 b) {                                      \
    if constexpr (SAME<T, f16>) LOWBIT_WGMMA_AS("f16", transposed, n, __VA_ARGS__);                                 \
    else LOWBIT_WGMMA_AS("bf16", transposed, n, __VA_ARGS__);                                                       \
  }
#define LOWBIT_WGMMA(...) LOWBIT_WGMMA_NAMED(wgmma, 0, __VA_ARGS__) LOWBIT_WGMMA_NAMED(wgmma_transposed, 1, __VA_ARGS__)
LOWBIT_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11},%12", LOWBIT_D2(0))
LOWBIT_WGMMA(32, LOWBIT_R10 ",%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19},%20", LOWBIT_D4(0))
LOWBIT_WGMMA(48, LOWBIT_R20 ",%20,%21,%22,%23", "{%24,%25,%26,%27},%28", LOWBIT_D4(0), LOWBIT_D2(4))
LOWBIT_WGMMA(64, LOWBIT_R30 ",%30,%31", "{%32,%33,%34,%35},%36", LOWBIT_D8(0))
LOWBIT_WGMMA(96, LOWBIT_R30 LOWBIT_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47", "{%48,%49,%50,%51},%52", LOWBIT_D8(0),
             LOWBIT_D4(8))
LOWBIT_WGMMA(128, LOWBIT_R60 ",%60,%61,%62,%63", "{%64,%65,%66,%67},%68", LOWBIT_D16(0))
LOWBIT_WGMMA(192, LOWBIT_R60 LOWBIT_TEN(6) LOWBIT_TEN(7) LOWBIT_TEN(8) ",%90,%91,%92,%93,%94,%95",
             "{%96,%97,%98,%99},%100", LOWBIT_D16(0), LOWBIT_D8(16))
LOWBIT_WGMMA(256, LOWBIT_R120 ",%120,%121,%122,%123,%124,%125,%126,%127", "{%128,%129,%130,%131},%132",
             LOWBIT_D16(0), LOWBIT_D16(16))

// The same with a in shared memory too. Unless it ADDS, it replaces d.
#define LOWBIT_WGMMA_SHARED_AS(type, n, acc, operands, ...)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" acc "}," operands ",1,1,0,0;"   \
               : __VA_ARGS__ : "l"(a), "l"(b), "n"((int)ADDS))
#define LOWBIT_WGMMA_SHARED(n, ...)                                                                                 \
  template <class T, bool ADDS> DEV void wgmma_shared(f32 (&d)[n / 8][4], u64 a, u64 b) {                           \
    if constexpr (SAME<T, f16>) LOWBIT_WGMMA_SHARED_AS("f16", n, __VA_ARGS__);                                      \
    else LOWBIT_WGMMA_SHARED_AS("bf16", n, __VA_ARGS__);                                                            \
  }
LOWBIT_WGMMA_SHARED(32, LOWBIT_R10 ",%10,%11,%12,%13,%14,%15", "%16,%17,%18", LOWBIT_D4(0))
LOWBIT_WGMMA_SHARED(64, LOWBIT_R30 ",%30,%31", "%32,%33,%34", LOWBIT_D8(0))
LOWBIT_WGMMA_SHARED(128, LOWBIT_R60 ",%60,%61,%62,%63", "%64,%65,%66", LOWBIT_D16(0))

// d[64][64] += a[64][32] * b[64][32] in e4m3. Unless it ADDS, it replaces d.
template <bool ADDS> DEV void wgmma_e4m3(f32 (&d)[8][4], Vec<u32, 4> a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" LOWBIT_R30 ",%30,%31},{%32,%33,%34,%35},%36,"
               "%37,1,1;" : LOWBIT_D8(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADDS));
}

// d[64][N] += a[64][32] * b[N][32] in int8, both in shared memory. The words of d are signed.
#undef LOWBIT_D1
#define LOWBIT_D1(j) "+r"(d[j][0]), "+r"(d[j][1]), "+r"(d[j][2]), "+r"(d[j][3])
#define LOWBIT_WGMMA_S8(n, acc, operands, ...)                                                                      \
  DEV void wgmma_s8(u32 (&d)[n / 8][4], u64 a, u64 b) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" acc "}," operands ",1;"                   \
                 : __VA_ARGS__ : "l"(a), "l"(b));                                                                   \
  }
LOWBIT_WGMMA_S8(128, LOWBIT_R60 ",%60,%61,%62,%63", "%64,%65", LOWBIT_D16(0))
LOWBIT_WGMMA_S8(192, LOWBIT_R60 LOWBIT_TEN(6) LOWBIT_TEN(7) LOWBIT_TEN(8) ",%90,%91,%92,%93,%94,%95", "%96,%97",
                LOWBIT_D16(0), LOWBIT_D8(16))
LOWBIT_WGMMA_S8(256, LOWBIT_R120 ",%120,%121,%122,%123,%124,%125,%126,%127", "%128,%129", LOWBIT_D16(0),
                LOWBIT_D16(16))
// clang-format on

}  // namespace ptx
