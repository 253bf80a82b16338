// The tile for GPUs without matrix cores, made of dot products. mma.cuh gives the contract.
//
// A run of four lanes shares two rows and all four columns. Each lane multiplies its own quarter of every pair of
// those, and the run adds the quarters up so that each lane is left with one column. A lane keeps the columns in the
// order in which it meets their lanes in shuffles, so that it never has to pick a register by its index.
struct Matrix {
  static constexpr int COLUMNS = 4, A_PARTS = 2, B_PARTS = 4, ACCS = 2;
  static constexpr bool HAS_CORES = false;
  using A = Quad[A_PARTS];
  using B = Quad[B_PARTS];

  static DEV int own() { return lane_index() % 4; }

  static DEV Place a_place(int part) { return {lane_index() / 4 + 8 * part, own()}; }
  static DEV Place b_place(int part) { return {own() ^ part, own()}; }
  static DEV constexpr int acc_part(int i) { return i; }
  static DEV constexpr int quarter_column(int quarter, int n) { return COLUMNS * n + quarter; }
  static DEV int acc_column(int) { return own(); }

  static DEV f32 acc_below(const f32 (&acc)[ACCS], int) { return acc[1]; }

  static DEV u32 from_quarter(const u32 (&values)[A_PARTS], int part, int quarter) {
    return shuffle(values[part], lane_index() - own() + quarter);
  }

  static DEV int load_column() { return own(); }
  static DEV void load_b(B (&b)[2], const u8* line) {
    const u32 address = (u64)line, next = shuffle_xor(address, 1);
    const u32 addresses[] = {address, next, shuffle_xor(address, 2), shuffle_xor(next, 2)};
    UNROLL for (int p = 0; p < B_PARTS; p++) {
      UNROLL for (int s = 0; s < 2; s++) b[s][p] = load_quarter(line + (i32)(addresses[p] - address) + 32 * s, own());
    }
  }
  static DEV void load_b_step(B (&b)[16 / COLUMNS], const u8* lines, int stride) {
    UNROLL for (int tile = 0; tile < 16 / COLUMNS; tile++) {
      UNROLL for (int p = 0; p < B_PARTS; p++) {
        b[tile][p] = load_quarter(lines + (COLUMNS * tile + b_place(p).line) * stride, own());
      }
    }
  }
  static DEV void load_b_transposed(B (&b)[16 / COLUMNS], const u8* rows, int stride) {
    UNROLL for (int tile = 0; tile < 16 / COLUMNS; tile++) {
      UNROLL for (int p = 0; p < B_PARTS; p++) {
        b[tile][p] = load_down(rows + own() * stride, COLUMNS * stride, COLUMNS * tile + b_place(p).line);
      }
    }
  }

  template <class T>
  static DEV void multiply(f32 (&acc)[ACCS], const A& a, const B& b) {
    f32 quarters[ACCS][B_PARTS] = {};
    multiply_quarters<T>(quarters, a, b);
    add_quarters(acc, quarters);
  }
  // The same for four steps, with the shuffles of one.
  template <class T>
  static DEV void multiply_steps(f32 (&acc)[ACCS], const A (&a)[2][2], const B (&b)[2][2]) {
    f32 quarters[ACCS][B_PARTS] = {};
    UNROLL for (int s = 0; s < 4; s++) multiply_quarters<T>(quarters, a[s / 2][s % 2], b[s / 2][s % 2]);
    add_quarters(acc, quarters);
  }
  template <class T>
  static DEV void multiply_quarters(f32 (&quarters)[ACCS][B_PARTS], const A& a, const B& b) {
    UNROLL for (int row = 0; row < ACCS; row++) {
      UNROLL for (int p = 0; p < B_PARTS; p++) quarters[row][p] = dot_quads<T>(a[row], b[p], quarters[row][p]);
    }
  }
  // Each column meets the quarters in another order. Only a sum in pairs rounds alike for all of them.
  static DEV void add_quarters(f32 (&acc)[ACCS], const f32 (&quarters)[ACCS][B_PARTS]) {
    UNROLL for (int row = 0; row < ACCS; row++) {
      const auto pair = [&](int part) { return quarters[row][part] + shuffle_xor(quarters[row][part + 1], 1); };
      acc[row] += pair(0) + shuffle_xor(pair(2), 2);
      settle(acc[row]);
    }
  }

  // Integers are exact in any order, so each dot product starts from a neighbour's, which saves two adds.
  static DEV void multiply_i8(i32 (&acc)[ACCS], const A& a, const B& b) {
    UNROLL for (int row = 0; row < ACCS; row++) {
      const auto add = [&](int part, i32 sum) { return dot_quads<i8>(a[row], b[part], sum); };
      const i32 far = add(2, shuffle_xor(add(3, 0), 1)), near = add(0, shuffle_xor(add(1, 0), 1));
      acc[row] += near + shuffle_xor(far, 2);
      settle(acc[row]);
    }
  }
  static DEV void multiply_i8_half(i32 (&acc)[ACCS], const A& a, const B& b, int w) {
    A half = {};
    UNROLL for (int p = 0; p < A_PARTS; p++) half[p][w] = a[p][w];
    multiply_i8(acc, half, b);
  }

  static constexpr bool HAS_BF16 = false;
  static constexpr Fp8 FP8 = Fp8::NONE;
};
