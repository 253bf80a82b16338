// The matrix cores of AMD's CDNA GPUs. mma.cuh gives the contract.
//
// MFMA leaves a lane the accumulators of one line of its second operand, so a goes second. Where an instruction is only
// half a step deep, each word of the quads has its own.
struct Matrix {
  static constexpr int COLUMNS = 16, A_PARTS = 1, B_PARTS = 1, ACCS = 4;
  static constexpr bool HAS_CORES = true;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];

  static DEV Place a_place(int) { return {lane_index() % 16, lane_index() / 16}; }
  static DEV Place b_place(int part) { return a_place(part); }
  static constexpr int B_LANES_APART = 16;
  static DEV constexpr int acc_part(int) { return 0; }
  static DEV constexpr int quarter_column(int quarter, int n) { return 4 * quarter + n; }
  static DEV int acc_column(int i) { return quarter_column(lane_index() / 16, i); }

  static DEV f32 acc_below(const f32 (&acc)[ACCS], int i) { return shuffle_xor(acc[i], 8); }

  static DEV u32 from_quarter(const u32 (&values)[A_PARTS], int part, int quarter) {
    return shuffle(values[part], lane_index() % 16 + 16 * quarter);
  }

  static DEV int load_column() { return lane_index() % 16; }
  static DEV void load_b(B (&b)[2], const u8* line) {
    UNROLL for (int s = 0; s < 2; s++) b[s][0] = load_quarter(line + 32 * s, b_place(0).quarter);
  }
  static DEV void load_b_step(B (&b)[16 / COLUMNS], const u8* lines, int stride) {
    b[0][0] = load_quarter(lines + load_column() * stride, b_place(0).quarter);
  }
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    b[0][0] = load_down(rows + acc_column(0) * stride, stride, load_column());
  }

#define LOWBIT_MFMA(shape_and_type, Operand, a, b) \
  d = __builtin_amdgcn_mfma_##shape_and_type(bit_cast<Operand>(b), bit_cast<Operand>(a), d, 0, 0, 0)

  static constexpr bool HAS_BF16 = true;
  template <class T>
  static DEV void multiply(f32 (&acc)[ACCS], const A& a, const B& b) {
    auto d = bit_cast<Native<f32, ACCS>>(acc);
    if constexpr (SAME<T, f16>) {
      LOWBIT_MFMA(f32_16x16x16f16, Halves<4>, a, b);
    } else if constexpr (ISA == 0x908) {
      UNROLL for (int w = 0; w < 2; w++) LOWBIT_MFMA(f32_16x16x8bf16, Shorts<2>, a[0][w], b[0][w]);
    } else {
      LOWBIT_MFMA(f32_16x16x16bf16_1k, Shorts<4>, a, b);
    }
    UNROLL for (int i = 0; i < ACCS; i++) {
      acc[i] = d[i];
      if constexpr (ISA == 0x908) settle(acc[i]);  // later GPUs have twice the registers
    }
  }
  static DEV void multiply_i8(i32 (&acc)[ACCS], const A& a, const B& b) {
    if constexpr (ISA >= 0x942) {
      auto d = bit_cast<Ints<ACCS>>(acc);
      LOWBIT_MFMA(i32_16x16x32_i8, i64, a, b);
      UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
    } else {
      UNROLL for (int w = 0; w < 2; w++) multiply_i8_half(acc, a, b, w);
    }
  }
  static DEV void multiply_i8_half(i32 (&acc)[ACCS], const A& a, const B& b, int w) {
    if constexpr (ISA >= 0x942) {
      A half = {};
      half[0][w] = a[0][w];
      multiply_i8(acc, half, b);
    } else {
      auto d = bit_cast<Ints<ACCS>>(acc);
      LOWBIT_MFMA(i32_16x16x16i8, i32, a[0][w], b[0][w]);
      UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
    }
  }

  static constexpr Fp8 FP8 = ISA == 0x942 ? Fp8::FNUZ : ISA == 0x950 ? Fp8::OCP : Fp8::NONE;
  static DEV void multiply_fp8(f32 (&acc)[ACCS], const A& a, const B& b) {
    auto d = bit_cast<Native<f32, ACCS>>(acc);
    LOWBIT_MFMA(f32_16x16x32_fp8_fp8, i64, a, b);
    UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
  }

  // The rest is for gfx950 alone. Older compilers lack its builtins, and look a template's up only if it is used.

  // Eight values as E2M1 codes from the lowest nibble up, rounded to nearest even and held within 6.
  template <class Values>
  static DEV u32 pack_fp4(const Values& values) {
    u32 codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, values[0], values[1], 1, 0);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, values[2], values[3], 1, 1);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, values[4], values[5], 1, 2);
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, values[6], values[7], 1, 3);
  }
  // A step of 128 values, of which a quarter is one block of MXFP4: four words of codes, and a scale in a low byte.
  template <class Block>
  static DEV void multiply_mxfp4(f32 (&acc)[ACCS], const Block& a, u32 a_scale, const Block& b, u32 b_scale) {
    constexpr int E2M1 = 4;
    const Native<i32, 8> first = {(i32)b[0], (i32)b[1], (i32)b[2], (i32)b[3], 0, 0, 0, 0};
    const Native<i32, 8> second = {(i32)a[0], (i32)a[1], (i32)a[2], (i32)a[3], 0, 0, 0, 0};
    auto d = bit_cast<Native<f32, sizeof(Block) / sizeof(f32)>>(acc);
    d = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(first, second, d, E2M1, E2M1, 0, b_scale, 0, a_scale);
    UNROLL for (int i = 0; i < ACCS; i++) acc[i] = d[i];
  }

#undef LOWBIT_MFMA
};
