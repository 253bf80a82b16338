// The matrix instructions. Each gathers its lanes' operands by the vendor's layout, and multiplies them in one place.

namespace sim {

// Every instruction here takes 32 bytes of depth from each line.
constexpr int DEPTH_WORDS = 8, ROWS = 16;

template <Element ELEMENT, int COLUMNS>
struct Product {
  using Sum = decltype(unpack<ELEMENT>(0, 0));
  using Row = Sum __attribute__((ext_vector_type(COLUMNS)));
  static constexpr int PER_WORD = ELEMENT == Element::I8 ? 4 : 2, DEPTH = DEPTH_WORDS * PER_WORD;

  Sum a[ROWS][DEPTH];
  alignas(Row) Sum b[DEPTH][COLUMNS], sums[ROWS][COLUMNS];

  void set_a(int row, int word, u32 bits) {
    for (int i = 0; i < PER_WORD; i++) a[row][word * PER_WORD + i] = unpack<ELEMENT>(bits, i);
  }
  void set_b(int column, int word, u32 bits) {
    for (int i = 0; i < PER_WORD; i++) b[word * PER_WORD + i][column] = unpack<ELEMENT>(bits, i);
  }

  // Adds the product to the lanes' results. `sum_of(lane, i)` is the entry of `sums` that a result stands for.
  void accumulate(Lane* lanes, auto sum_of) {
    for (int row = 0; row < ROWS; row++) {
      Row sum = 0;
      for (int k = 0; k < DEPTH; k++) sum += a[row][k] * *(const Row*)b[k];
      *(Row*)sums[row] = sum;
    }
    for (int lane = 0; lane < ROWS * COLUMNS / 4; lane++) {
      for (int i = 0; i < 4; i++) ((Sum*)lanes[lane].result)[i] += sum_of(lane, i);
    }
  }
};

// PTX's mma.m16n8k16 and mma.m16n8k32. Four lanes share a line.
template <Element ELEMENT>
static void apply_mma(Lane* lanes) {
  Product<ELEMENT, 8> product;
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) product.set_a(lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4, lanes[lane].a[i]);
    for (int i = 0; i < 2; i++) product.set_b(lane / 4, lane % 4 + i * 4, lanes[lane].b[i]);
  }
  product.accumulate(lanes, [&](int lane, int i) { return product.sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; });
}

// CDNA's 16x16x16 and 16x16x32 MFMA. Every sixteenth lane shares a line.
template <Element ELEMENT>
static void apply_mfma(Lane* lanes) {
  Product<ELEMENT, 16> product;
  for (int lane = 0; lane < 64; lane++) {
    for (int i = 0; i < 2; i++) {
      product.set_a(lane % 16, lane / 16 * 2 + i, lanes[lane].a[i]);
      product.set_b(lane % 16, lane / 16 * 2 + i, lanes[lane].b[i]);
    }
  }
  product.accumulate(lanes, [&](int lane, int i) { return product.sums[lane / 16 * 4 + i][lane % 16]; });
}

template <int A_WORDS>
[[gnu::always_inline]] inline void multiply(const WaveOp& op, void* sums, const void* a, const void* b) {
  Lane& lane = *block->running;
  __builtin_memcpy(lane.a, a, A_WORDS * sizeof(u32));
  __builtin_memcpy(lane.b, b, sizeof lane.b);
  __builtin_memcpy(lane.result, sums, sizeof lane.result);
  join(op);
  __builtin_memcpy(sums, lane.result, sizeof lane.result);
}

void mma_m16n8(Element element, void* sums, const u32 a[4], const u32 b[2]) {
  static constexpr WaveOp OPS[] = {
      {"an f16 mma", apply_mma<Element::F16>},
      {"a bf16 mma", apply_mma<Element::Bf16>},
      {"an int8 mma", apply_mma<Element::I8>},
  };
  multiply<4>(OPS[(int)element], sums, a, b);
}

void mfma_16x16(Element element, void* sums, u64 a, u64 b) {
  static constexpr WaveOp OPS[] = {
      {"an f16 MFMA", apply_mfma<Element::F16>},
      {"a bf16 MFMA", apply_mfma<Element::Bf16>},
      {"an int8 MFMA", apply_mfma<Element::I8>},
  };
  multiply<2>(OPS[(int)element], sums, &a, &b);
}

// PTX's ldmatrix.x4: lane 8m + r names row r of matrix m, and lane 4r + w receives word w of row r of each.
// Transposed, it receives value r of rows 2w and 2w + 1.
void load_matrices(u32 words[4], const void* row, bool transposed) {
  static constexpr auto deal = [](Lane* lanes) {
    for (int lane = 0; lane < 32; lane++) {
      for (int matrix = 0; matrix < 4; matrix++) lanes[lane].result[matrix] = lanes[8 * matrix + lane / 4].a[lane % 4];
    }
  };
  static constexpr auto deal_transposed = [](Lane* lanes) {
    for (int lane = 0; lane < 32; lane++) {
      for (int matrix = 0; matrix < 4; matrix++) {
        const auto value = [&](int i) -> u32 { return ((u16*)lanes[8 * matrix + lane % 4 * 2 + i].a)[lane / 4]; };
        lanes[lane].result[matrix] = value(0) | value(1) << 16;
      }
    }
  };
  static constexpr WaveOp OPS[] = {{"ldmatrix", deal}, {"a transposing ldmatrix", deal_transposed}};
  Lane& lane = *block->running;
  check_shared_line("ldmatrix", Access::Read, row);
  __builtin_memcpy(lane.a, row, sizeof lane.a);
  join(OPS[transposed]);
  __builtin_memcpy(words, lane.result, sizeof lane.result);
}

}  // namespace sim
