// NVIDIA's tensor cores, from Turing on. Every file in this folder declares the same `Matrix`; its contract is here.

// The matrix instruction: acc[16 rows][COLUMNS] += a[16 rows][depth] * b[COLUMNS][depth], over a step of 32 bytes of
// depth. A line (a row of a, or a column of b) is held as four quarters. Which values of the step a quarter stands
// for is free as long as a and b agree; `load_b` gives quarter q the words q and q + 4. Equal columns of
// b give the same bits, wherever they stand.
struct Matrix {
  static constexpr int COLUMNS = 8, A_PARTS = 2, B_PARTS = 1, ACCS = 4;
  // Whether matrix cores do the work. A tile without them also has `multiply_steps`.
  static constexpr bool HAS_CORES = true;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];

  static DEV Place a_place(int part) { return {lane_index() / 4 + 8 * part, lane_index() % 4}; }
  static DEV Place b_place(int) { return {lane_index() / 4, lane_index() % 4}; }
  // With matrix cores, a column of b lies in 4 / B_PARTS lanes that are this far apart.
  static constexpr int B_LANES_APART = 1;
  // A lane's accumulators lie in its own rows of a: accumulator i is in the row of part `acc_part(i)`.
  static DEV constexpr int acc_part(int i) { return i / 2; }
  static DEV int acc_column(int i) { return lane_index() % 4 * 2 + i % 2; }
  // In 16 columns of accumulators, the column of the nth of the four that belong to the part that holds `quarter`.
  static DEV constexpr int quarter_column(int quarter, int n) { return n / 2 * 8 + 2 * quarter + n % 2; }

  // For an accumulator in one of the first 8 rows, the one 8 rows below it. The whole wave takes part.
  static DEV f32 acc_below(const f32 (&acc)[ACCS], int i) { return acc[i | 2]; }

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

  // One step of b for 16 columns, whose lines are `stride` bytes apart and aligned to 16.
  static DEV void load_b_step(B (&b)[16 / COLUMNS], const u8* lines, int stride) {
    const int lane = lane_index();
    const Vec<u32, 4> words = ptx::ldmatrix_x4(lines + (lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 16);
    b[0][0] = {words[0], words[1]};
    b[1][0] = {words[2], words[3]};
  }

  // One step of b for 16 columns, from 16-bit values in shared memory that lie with their columns side by side: 16
  // rows of depth, `stride` bytes apart and aligned to 16. The quad of a that goes with it is, in order, that part's
  // four accumulators in 16 columns: so one matmul's accumulators are the next one's a.
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    const Vec<u32, 4> words = ptx::ldmatrix_x4_trans(rows + lane_index() % 16 * stride + lane_index() / 16 * 16);
    b[0][0] = {words[0], words[1]};
    b[1][0] = {words[2], words[3]};
  }

  // T is f16 or bf16. Unless the matrix cores have bf16, it takes many times as long.
  static constexpr bool HAS_BF16 = AMPERE;
  template <class T>
  static DEV void multiply(f32 (&acc)[ACCS], const A& a, const B& b) {
    if constexpr (AMPERE && SAME<T, f16>) {
      ptx::mma_m16n8k16_f16(acc, registers(a), b[0]);
    } else if constexpr (AMPERE) {
      ptx::mma_m16n8k16_bf16(acc, registers(a), b[0]);
    } else if constexpr (SAME<T, f16>) {
      UNROLL for (int w = 0; w < 2; w++) ptx::mma_m16n8k8_f16(acc, {a[0][w], a[1][w]}, b[0][w]);
    } else {
      // Turing's tensor cores lack bf16, and f16 lacks its range, so each lane gathers its own rows and columns.
      const auto gather = [](Quad quad, int lane) { return Quad{shuffle(quad[0], lane), shuffle(quad[1], lane)}; };
      ROLLED for (int quarter = 0; quarter < 4; quarter++) {
        const Quad rows[] = {gather(a[0], lane_index() / 4 * 4 + quarter),
                             gather(a[1], lane_index() / 4 * 4 + quarter)};
        const Quad columns[] = {gather(b[0], acc_column(0) * 4 + quarter), gather(b[0], acc_column(1) * 4 + quarter)};
        UNROLL for (int i = 0; i < ACCS; i++) acc[i] = dot_quads<T>(rows[i / 2], columns[i % 2], acc[i]);
      }
    }
  }
  static DEV void multiply_i8(i32 (&acc)[ACCS], const A& a, const B& b) {
    if constexpr (AMPERE) {
      ptx::mma_m16n8k32_s8(acc, registers(a), b[0]);
    } else {
      UNROLL for (int w = 0; w < 2; w++) multiply_i8_half(acc, a, b, w);
    }
  }
  // The same for half a step, which is word w of each quad.
  static DEV void multiply_i8_half(i32 (&acc)[ACCS], const A& a, const B& b, int w) {
    if constexpr (AMPERE) {
      ptx::mma_m16n8k16_s8(acc, {a[0][w], a[1][w]}, b[0][w]);
    } else {
      UNROLL for (int p = 0; p < A_PARTS; p++) ptx::mma_m8n8k16_s8(acc + 2 * p, a[p][w], b[0][w]);
    }
  }

  // Where this is not NONE, `multiply_fp8` takes bytes of that kind, and has f32 accumulators. The hardware may keep
  // only some 14 bits of them, so they should be added to others after at most 128 values.
  static constexpr Fp8 FP8 = ISA >= 89 ? Fp8::OCP : Fp8::NONE;
  static DEV void multiply_fp8(f32 (&acc)[ACCS], const A& a, const B& b) {
    ptx::mma_m16n8k32_e4m3(acc, registers(a), b[0]);
  }

  // Four such bytes, rounded to nearest even and to at most 448.
  static DEV u32 pack_fp8(Vec<f32, 4> v) { return ptx::cvt_e4m3x2(v[1], v[0]) | ptx::cvt_e4m3x2(v[3], v[2]) << 16; }

  // The next three are for sm_120 alone. This is eight values as E2M1 codes from the lowest nibble up, rounded to
  // nearest even and held within 6.
  template <class Values>
  static DEV u32 pack_fp4(const Values& values) {
    u32 codes = 0;
    UNROLL for (int i = 0; i < 4; i++) codes |= ptx::cvt_e2m1x2(values[2 * i + 1], values[2 * i]) << 8 * i;
    return codes;
  }
  // A step of 64 such codes, with each line's scales in the bytes of a word. Word w of a quad lies under scale w, of
  // E8M0.
  static DEV void multiply_mxfp4(f32 (&acc)[ACCS], const A& a, const u32 (&a_scales)[A_PARTS], const B& b,
                                 u32 b_scales) {
    ptx::mma_m16n8k64_mxf4(acc, registers(a), lane_index() % 2 ? a_scales[1] : a_scales[0], b[0], b_scales);
  }
  // The same with four scales of E4M3. Word w of quarter q lies under scale 2w + q / 2.
  static DEV void multiply_nvfp4(f32 (&acc)[ACCS], const A& a, const u32 (&a_scales)[A_PARTS], const B& b,
                                 u32 b_scales) {
    ptx::mma_m16n8k64_nvf4(acc, registers(a), lane_index() % 2 ? a_scales[1] : a_scales[0], b[0], b_scales);
  }

  // The order in which both mma.sync and wgmma take a.
  static DEV Vec<u32, 4> registers(const A& a) { return {a[0][0], a[1][0], a[0][1], a[1][1]}; }
};
