// The matrix cores of AMD's RDNA 3 and 4 GPUs. mma.cuh gives the contract.
//
// As with MFMA, a goes second. Each half of the wave holds two quarters of all 16 rows, which is what RDNA 4 takes.
// RDNA 3 wants whole lines in both halves: b is loaded so, and the halves trade their quarters of a.
struct Matrix {
  static constexpr bool RDNA4 = ISA >= 0x1200;
  static constexpr int COLUMNS = 16, A_PARTS = 2, B_PARTS = RDNA4 ? 2 : 4, ACCS = 8;
  static constexpr bool HAS_CORES = true;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];
  using Words = Vec<u32, B_PARTS>;

  static DEV int half() { return lane_index() / 16; }

  static DEV Place a_place(int part) { return {lane_index() % 16, 2 * half() + part}; }
  static DEV Place b_place(int part) { return RDNA4 ? a_place(part) : Place{lane_index() % 16, part}; }
  static constexpr int B_LANES_APART = 16;
  static DEV constexpr int acc_part(int i) { return i / 4; }
  static DEV constexpr int quarter_column(int quarter, int n) {
    return RDNA4 ? 4 * quarter + n : 2 * (quarter % 2 * 4 + n) + quarter / 2;
  }
  static DEV int acc_column(int i) { return quarter_column(a_place(acc_part(i)).quarter, i % 4); }

  static DEV f32 acc_below(const f32 (&acc)[ACCS], int i) { return shuffle_xor(acc[i], 8); }

  static DEV u32 from_quarter(const u32 (&values)[A_PARTS], int, int quarter) {
    const u32 others[] = {shuffle_xor(values[0], 16), shuffle_xor(values[1], 16)};
    const u32 own = quarter & 1 ? values[1] : values[0], other = quarter & 1 ? others[1] : others[0];
    return quarter >> 1 == half() ? own : other;
  }

  static DEV int load_column() { return lane_index() % 16; }
  static DEV void load_column_step(B& b, const u8* line) {
    const u32* words = (const u32*)line + b_place(0).quarter;
    const Words first = *(const Words*)words, second = *(const Words*)(words + 4);
    UNROLL for (int p = 0; p < B_PARTS; p++) b[p] = {first[p], second[p]};
  }
  static DEV void load_b(B (&b)[2], const u8* line) {
    UNROLL for (int s = 0; s < 2; s++) load_column_step(b[s], line + 32 * s);
  }
  static DEV void load_b_step(B (&b)[16 / COLUMNS], const u8* lines, int stride) {
    load_column_step(b[0], lines + load_column() * stride);
  }
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    // Unsettled, this has ROCm 6 keep an address for each call in a register, across the loop around them.
    int own = quarter_column(b_place(0).quarter, 0) * stride + 2 * load_column();
    settle(own);
    UNROLL for (int p = 0; p < B_PARTS; p++) {
      b[0][p] = load_down(rows + own + quarter_column(p, 0) * stride, quarter_column(0, 1) * stride, 0);
    }
  }

  // An operand has the first words of a line's quarters and then the second ones, which is how `load_b` finds them.
  using Operand = Vec<Words, 2>;
  static DEV Operand columns(const B& b) {
    Operand words;
    UNROLL for (int i = 0; i < 2 * B_PARTS; i++) words[i % 2][i / 2] = b[i / 2][i % 2];
    return words;
  }
  static DEV Operand rows(const A& a) {
    Operand words;
    UNROLL for (int p = 0; p < A_PARTS; p++) {
      UNROLL for (int w = 0; w < 2; w++) {
        if constexpr (RDNA4) {
          words[w][p] = a[p][w];
        } else {
          const u32 own = a[p][w], other = shuffle_xor(own, 16);
          words[w][p] = half() ? other : own;
          words[w][A_PARTS + p] = half() ? own : other;
        }
      }
    }
    return words;
  }

#define LOWBIT_WMMA(type, As, a, b) d = __builtin_amdgcn_wmma_f32_16x16x16_##type(bit_cast<As>(b), bit_cast<As>(a), d)
#define LOWBIT_WMMA_I8(type, As, a, b) \
  d = __builtin_amdgcn_wmma_i32_16x16x16_##type(true, bit_cast<As>(b), true, bit_cast<As>(a), d, false)

  static constexpr bool HAS_BF16 = true;
  template <class T>
  static DEV void multiply(f32 (&acc)[ACCS], const A& a, const B& b) {
    auto d = bit_cast<Native<f32, ACCS>>(acc);
    if constexpr (RDNA4 && SAME<T, f16>) {
      LOWBIT_WMMA(f16_w32_gfx12, Halves<8>, rows(a), columns(b));
    } else if constexpr (RDNA4) {
      LOWBIT_WMMA(bf16_w32_gfx12, Shorts<8>, rows(a), columns(b));
    } else if constexpr (SAME<T, f16>) {
      LOWBIT_WMMA(f16_w32, Halves<16>, rows(a), columns(b));
    } else {
      LOWBIT_WMMA(bf16_w32, Shorts<16>, rows(a), columns(b));
    }
    settle(d);
    UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
  }
  // With bytes, an instruction is half a step deep.
  template <int WORDS = B_PARTS>
  static DEV void multiply_i8_half(i32 (&acc)[ACCS], const A& a, const B& b, int w) {
    auto d = bit_cast<Ints<ACCS>>(acc);
    if constexpr (RDNA4) {
      LOWBIT_WMMA_I8(iu8_w32_gfx12, Ints<WORDS>, rows(a)[w], columns(b)[w]);
    } else {
      LOWBIT_WMMA_I8(iu8_w32, Ints<WORDS>, rows(a)[w], columns(b)[w]);
    }
    UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
  }
  static DEV void multiply_i8(i32 (&acc)[ACCS], const A& a, const B& b) {
    UNROLL for (int w = 0; w < 2; w++) multiply_i8_half(acc, a, b, w);
  }

  static constexpr Fp8 FP8 = RDNA4 ? Fp8::OCP : Fp8::NONE;
  template <int WORDS = B_PARTS>
  static DEV void multiply_fp8(f32 (&acc)[ACCS], const A& a, const B& b) {
    auto d = bit_cast<Native<f32, ACCS>>(acc);
    UNROLL for (int w = 0; w < 2; w++) LOWBIT_WMMA(fp8_fp8_w32_gfx12, Ints<WORDS>, rows(a)[w], columns(b)[w]);
    UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
  }

#undef LOWBIT_WMMA
#undef LOWBIT_WMMA_I8
};
