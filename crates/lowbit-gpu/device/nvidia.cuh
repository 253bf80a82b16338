// The primitives of NVIDIA's cards from Ampere on. Every family's file declares the same names; their contracts are
// given here.

constexpr int WAVE = 32;

DEV u32 thread_index() { return ptx::tid(); }
DEV u32 block_index() { return ptx::ctaid(); }
DEV u32 block_count() { return ptx::nctaid(); }
DEV int lane_index() { return thread_index() % WAVE; }

// Barriers that also order shared memory among the threads that they join.
DEV void sync_block() { ptx::bar_sync(); }
DEV void sync_wave() { ptx::bar_warp_sync(); }

// Lets the stream's next kernel begin. That kernel may read only constants until it has awaited this one.
DEV void start_next_kernel() { ptx::griddepcontrol_launch_dependents(); }
DEV void await_previous_kernel() { ptx::griddepcontrol_wait(); }

// The whole wave takes part in these. `uniform` tells the compiler that all lanes hold the same value.
DEV u32 shuffle_word(u32 value, int lane) { return ptx::shfl_idx<WAVE>(value, lane); }
DEV u32 shuffle_word_xor(u32 value, int mask) { return ptx::shfl_bfly(value, mask); }
DEV u32 uniform(u32 value) { return shuffle_word(value, 0); }

// Gives what the word held before. It orders no other access.
DEV u32 atomic_add(u32* word, u32 value) { return ptx::atom_add(word, value); }

// Byte i of the result is the byte of {low, high} that nibble i of `selector` names, from 0 to 7.
DEV u32 permute_bytes(u32 low, u32 high, u32 selector) { return ptx::prmt(low, high, selector); }
// (a & mask) | bits. The compiler would spend two instructions when both are constants.
DEV u32 and_or(u32 a, u32 mask, u32 bits) { return ptx::lop3<0xEA>(a, mask, bits); }
// The bits of a where `mask` is set, and elsewhere those of b.
DEV u32 select_bits(u32 mask, u32 a, u32 b) { return ptx::lop3<0xCA>(mask, a, b); }

DEV f32 fma(f32 a, f32 b, f32 c) { return ptx::fma_rn(a, b, c); }
DEV f32 sqrt(f32 x) { return ptx::sqrt_rn(x); }
DEV f32 round_even(f32 x) { return ptx::cvt_rni(x); }
// Within 2 units in the last place; a subnormal result is zero.
DEV f32 exp2(f32 x) { return ptx::ex2_approx(x); }
// Within 2^-22 times the larger of the result and 1; a subnormal counts as zero.
DEV f32 log2(f32 x) { return ptx::lg2_approx(x); }

DEV f32 to_f32(f16 x) { return ptx::cvt_f32_f16(x.bits); }

// Two values rounded to nearest even, in one word.
template <class T>
DEV u32 pack2(f32 low, f32 high) {
  return SAME<T, f16> ? ptx::cvt_f16x2(high, low) : ptx::cvt_bf16x2(high, low);
}

// Whether `fma2<T>` exists: a fused multiply-add on both halves of a word, subnormals included.
template <class T>
constexpr bool HAS_FMA2 = true;
template <class T>
DEV u32 fma2(u32 a, u32 b, u32 c) {
  return SAME<T, f16> ? ptx::fma_f16x2(a, b, c) : ptx::fma_bf16x2(a, b, c);
}
DEV u32 both_low(u32 pair) { return ptx::mov_low_low(pair); }
DEV u32 both_high(u32 pair) { return ptx::mov_high_high(pair); }

// Starts a copy of 16 aligned bytes, or of zeros if not `valid`. `await_copies<N>` returns when at most the N newest
// of this thread's committed batches are unfinished; other threads see the bytes after a barrier.
DEV void copy_async(void* shared, const void* global, bool valid = true) {
  ptx::cp_async_16(shared, global, valid ? 16 : 0);
}
DEV void commit_copies() { ptx::cp_async_commit_group(); }
template <int PENDING>
DEV void await_copies() {
  ptx::cp_async_wait_group<PENDING>();
}

// The matrix instruction: sums[16 rows][COLUMNS] += a[16 rows][depth] * b[COLUMNS][depth], over a step of 32 bytes of
// depth. A line (a row of a, or a column of b) is held as four quarters. Which values of the step a quarter stands
// for is free as long as a and b agree; `load_b` gives quarter q the words q and q + 4.
struct Matrix {
  static constexpr int COLUMNS = 8, A_PARTS = 2, B_PARTS = 1, SUMS = 4;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];

  static DEV Place a_place(int part) { return {lane_index() / 4 + 8 * part, lane_index() % 4}; }
  static DEV Place b_place(int) { return {lane_index() / 4, lane_index() % 4}; }
  // A lane's sums lie in its own rows of a: sum i is in the row of part `sum_part(i)`.
  static DEV constexpr int sum_part(int i) { return i / 2; }
  static DEV int sum_column(int i) { return lane_index() % 4 * 2 + i % 2; }

  // For a sum in one of the first 8 rows, the one 8 rows below it. The whole wave takes part.
  static DEV f32 sum_below(const f32 (&sums)[SUMS], int i) { return sums[i | 2]; }

  // The value that the holder of `quarter` of the row of `part` has for that quarter.
  static DEV u32 from_quarter(const u32 (&values)[A_PARTS], int part, int quarter) {
    return ptx::shfl_idx<4>(values[part], quarter);
  }

  // Two steps of b from shared memory. `line` points to 64 bytes, aligned to 16, of column `load_column()`.
  static DEV int load_column() { return lane_index() % 8; }
  static DEV void load_b(B (&b)[2], const u8* line) {
    const Vec<u32, 4> words = ptx::ldmatrix_x4(line + lane_index() / 8 * 16);
    b[0][0] = {words[0], words[1]};
    b[1][0] = {words[2], words[3]};
  }

  // One step of b for 16 columns, from 16-bit values in shared memory that lie with their columns side by side: 16
  // rows of depth, `stride` bytes apart and aligned to 16. The quad of a that goes with it is, in order, that part's
  // four sums in 16 columns: so one product's sums are the next one's a.
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    const Vec<u32, 4> words = ptx::ldmatrix_x4_trans(rows + lane_index() % 16 * stride + lane_index() / 16 * 16);
    b[0][0] = {words[0], words[1]};
    b[1][0] = {words[2], words[3]};
  }

  // T is f16 or bf16.
  template <class T>
  static DEV void multiply(f32 (&sums)[SUMS], const A& a, const B& b) {
    if constexpr (SAME<T, f16>) {
      ptx::mma_m16n8k16_f16(sums, registers(a), b[0]);
    } else {
      ptx::mma_m16n8k16_bf16(sums, registers(a), b[0]);
    }
  }
  static DEV void multiply_i8(i32 (&sums)[SUMS], const A& a, const B& b) {
    ptx::mma_m16n8k32_s8(sums, registers(a), b[0]);
  }

  // The order in which both mma.sync and wgmma take a.
  static DEV Vec<u32, 4> registers(const A& a) { return {a[0][0], a[1][0], a[0][1], a[1][1]}; }
};
