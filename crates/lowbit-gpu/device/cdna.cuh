// The primitives of AMD's CDNA 3 cards. nvidia.cuh gives the contracts.

constexpr int WAVE = 64;

template <class T, int N>
using Native = T __attribute__((ext_vector_type(N)));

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

// A stream's kernels never overlap here.
DEV void start_next_kernel() {}
DEV void await_previous_kernel() {}

DEV u32 shuffle_word(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }
DEV u32 shuffle_word_xor(u32 value, int mask) { return shuffle_word(value, lane_index() ^ mask); }
DEV u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

DEV u32 atomic_add(u32* word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }

DEV u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u32 pairs = (selector & 0xFF) | (selector & 0xFF00) << 8;  // the instruction takes a byte for each nibble
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}
DEV u32 and_or(u32 a, u32 mask, u32 bits) { return (a & mask) | bits; }
DEV u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

DEV f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
DEV f32 sqrt(f32 x) { return __builtin_sqrtf(x); }
DEV f32 round_even(f32 x) { return __builtin_rintf(x); }
DEV f32 exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
DEV f32 log2(f32 x) { return __builtin_amdgcn_logf(x); }

DEV f32 to_f32(f16 x) { return bit_cast<_Float16>(x); }

template <class T>
DEV u32 pack2(f32 low, f32 high) {
  if constexpr (SAME<T, f16>) {
    return bit_cast<u32>(Native<_Float16, 2>{(_Float16)low, (_Float16)high});
  } else {
    const auto round = [](f32 x) {
      const u32 bits = bit_cast<u32>(x);
      return x != x ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
    };
    return permute_bytes(round(low), round(high), 0x7632);
  }
}

template <class T>
constexpr bool HAS_FMA2 = SAME<T, f16>;
template <class T>
DEV u32 fma2(u32 a, u32 b, u32 c) {
  static_assert(HAS_FMA2<T>);
  using Pair = Native<_Float16, 2>;
  return bit_cast<u32>(__builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
}
DEV u32 both_low(u32 pair) { return permute_bytes(pair, pair, 0x1010); }
DEV u32 both_high(u32 pair) { return permute_bytes(pair, pair, 0x3232); }

// The bytes pass through registers; the compiler keeps the loads in flight.
DEV void copy_async(void* shared, const void* global, bool valid = true) {
  using Line = Native<u32, 4>;  // a choice between structs would go through the stack
  *(Line*)shared = valid ? *(const Line*)global : Line{};
}
DEV void commit_copies() {}
template <int PENDING>
DEV void await_copies() {}

// MFMA leaves a lane the sums of one line of its second operand, so a goes second.
struct Matrix {
  static constexpr int COLUMNS = 16, A_PARTS = 1, B_PARTS = 1, SUMS = 4;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];

  static DEV Place a_place(int) { return {lane_index() % 16, lane_index() / 16}; }
  static DEV Place b_place(int part) { return a_place(part); }
  static DEV constexpr int sum_part(int) { return 0; }
  static DEV int sum_column(int i) { return lane_index() / 16 * 4 + i; }

  static DEV f32 sum_below(const f32 (&sums)[SUMS], int i) {
    return bit_cast<f32>(shuffle_word_xor(bit_cast<u32>(sums[i]), 8));
  }

  static DEV u32 from_quarter(const u32 (&values)[A_PARTS], int part, int quarter) {
    return shuffle_word(values[part], lane_index() % 16 + 16 * quarter);
  }

  static DEV int load_column() { return lane_index() % 16; }
  static DEV void load_b(B (&b)[2], const u8* line) {
    const u32* words = (const u32*)line + b_place(0).quarter;
    b[0][0] = {words[0], words[4]};
    b[1][0] = {words[8], words[12]};
  }
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    const auto at = [&](int i) -> u32 { return ((const u16*)(rows + sum_column(i) * stride))[b_place(0).line]; };
    b[0][0] = {at(0) | at(1) << 16, at(2) | at(3) << 16};
  }

  template <class T>
  static DEV void multiply(f32 (&sums)[SUMS], const A& a, const B& b) {
    Native<f32, 4> d = {sums[0], sums[1], sums[2], sums[3]};
    if constexpr (SAME<T, f16>) {
      using Operand = Native<_Float16, 4>;
      d = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Operand>(b[0]), bit_cast<Operand>(a[0]), d, 0, 0, 0);
    } else {
      using Operand = Native<i16, 4>;
      d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Operand>(b[0]), bit_cast<Operand>(a[0]), d, 0, 0, 0);
    }
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = d[i];
  }
  static DEV void multiply_i8(i32 (&sums)[SUMS], const A& a, const B& b) {
    Native<i32, 4> d = {sums[0], sums[1], sums[2], sums[3]};
    d = __builtin_amdgcn_mfma_i32_16x16x32_i8(bit_cast<i64>(b[0]), bit_cast<i64>(a[0]), d, 0, 0, 0);
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = d[i];
  }
};
