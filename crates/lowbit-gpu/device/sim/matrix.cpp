// The matrix instructions. Each gathers its lanes' operands by the vendor's layout, and multiplies them in one place.

namespace sim {

// A word of an operand: its line and its place along the depth. Or a sum: its row and its column.
struct Entry {
  int line, index;
};

// PTX's mma.sync. Four lanes share a line; their registers go down the rows, and then along the depth.
template <int M, int BYTES>
struct Mma {
  static constexpr int LANES = 32, ROWS = M, COLUMNS = 8, WORDS = BYTES / 4, A_WORDS = M * WORDS / 32,
                       B_WORDS = WORDS / 4;
  static Entry a(int lane, int i) { return {lane / 4 + i % (M / 8) * 8, lane % 4 + i / (M / 8) * 4}; }
  static Entry b(int lane, int i) { return {lane / 4, lane % 4 + i * 4}; }
  static Entry sum(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};

// What AMD's instructions of 16 by 16 have in common: every sixteenth lane shares a line, in a and b alike.
template <int WAVE, int BYTES, int OWN_WORDS>
struct Amd {
  static constexpr int LANES = WAVE, ROWS = 16, COLUMNS = 16, WORDS = BYTES / 4, A_WORDS = OWN_WORDS,
                       B_WORDS = OWN_WORDS;
};

template <int BYTES>
struct Mfma : Amd<64, BYTES, BYTES / 16> {
  static Entry a(int lane, int i) { return {lane % 16, lane / 16 * (BYTES / 16) + i}; }
  static constexpr auto b = a;
  static Entry sum(int lane, int i) { return {lane / 16 * 4 + i, lane % 16}; }
};

// Both halves of the wave hold all of both operands.
template <int BYTES>
struct Rdna3 : Amd<32, BYTES, BYTES / 4> {
  static Entry a(int lane, int i) { return {lane % 16, i}; }
  static constexpr auto b = a;
  static Entry sum(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
};

template <int BYTES>
struct Rdna4 : Amd<32, BYTES, BYTES / 8> {
  static Entry a(int lane, int i) { return {lane % 16, i / 2 * 4 + lane / 16 * 2 + i % 2}; }
  static constexpr auto b = a;
  static Entry sum(int lane, int i) { return {lane / 16 * 8 + i, lane % 16}; }
};

template <int COLUMNS>
struct Product {
  static constexpr int MAX_ROWS = 16, MAX_WORDS = 8;
  int rows, words;
  u32 a[MAX_WORDS][MAX_ROWS], b[MAX_WORDS][COLUMNS];
  alignas(4 * COLUMNS) u32 sums[MAX_ROWS][COLUMNS];

  // `value(element, word, i)` is one of the PER_WORD values of a word.
  template <int PER_WORD, class Sum>
  void multiply(Instruction instruction, auto value) {
    using Row = Sum __attribute__((ext_vector_type(COLUMNS)));
    Row dots[MAX_ROWS] = {};
    for (int word = 0; word < words; word++) {
      for (int i = 0; i < PER_WORD; i++) {
        Sum down[MAX_ROWS];
        alignas(Row) Sum across[COLUMNS];
        for (int row = 0; row < MAX_ROWS; row++) down[row] = value(instruction.a, a[word][row], i);
        for (int column = 0; column < COLUMNS; column++) across[column] = value(instruction.b, b[word][column], i);
        for (int row = 0; row < MAX_ROWS; row++) dots[row] += down[row] * *(const Row*)across;
      }
    }
    for (int row = 0; row < rows; row++) {
      if constexpr (SAME<Sum, f32>) {
        *(Row*)sums[row] += dots[row];
      } else {
        for (int i = 0; i < COLUMNS; i++) sums[row][i] = add_integers(sums[row][i], dots[row][i], instruction.clamp);
      }
    }
  }

  [[gnu::noinline]] void multiply(Instruction instruction) {
    switch (instruction.a) {
      case Element::F16:
        return multiply<2, f32>(instruction, [](Element, u32 word, int i) { return unpack<Element::F16>(word, i); });
      case Element::Bf16:
        return multiply<2, f32>(instruction, [](Element, u32 word, int i) { return unpack<Element::Bf16>(word, i); });
      case Element::I8:
      case Element::U8:
        return multiply<4, i32>(instruction, [](Element of, u32 word, int i) { return unpack_byte(of, word, i); });
      case Element::E4m3:
      case Element::E4m3Fnuz:
        return multiply<4, f32>(
            instruction, [](Element of, u32 word, int i) { return from_e4m3(word >> 8 * i, of == Element::E4m3Fnuz); });
    }
  }
};

template <class L>
constexpr int SUMS = L::ROWS * L::COLUMNS / L::LANES;

template <class L>
static void apply(Lane* lanes) {
  Product<L::COLUMNS> product = {L::ROWS, L::WORDS};
  const auto for_each = [&](int count, auto place, auto visit) {
    for (int lane = 0; lane < L::LANES; lane++) {
      for (int i = 0; i < count; i++) visit(lanes[lane], i, place(lane, i));
    }
  };
  for_each(L::A_WORDS, L::a, [&](Lane& lane, int i, Entry at) { product.a[at.index][at.line] = lane.a[i]; });
  for_each(L::B_WORDS, L::b, [&](Lane& lane, int i, Entry at) { product.b[at.index][at.line] = lane.b[i]; });
  if constexpr (L::A_WORDS * L::LANES > L::ROWS * L::WORDS) {
    for_each(L::A_WORDS, L::a, [&](Lane& lane, int i, Entry at) {
      if (lane.a[i] == product.a[at.index][at.line] && lane.b[i] == product.b[at.index][at.line]) return;
      snprintf(block->launch->failure, sizeof block->launch->failure,
               "block %u, thread %u: WMMA needs the same operands in both halves of the wave", block->index,
               lane.thread);
    });
  }
  for_each(SUMS<L>, L::sum, [&](Lane& lane, int i, Entry at) { product.sums[at.line][at.index] = lane.result[i]; });
  product.multiply(lanes->instruction);
  for_each(SUMS<L>, L::sum, [&](Lane& lane, int i, Entry at) { lane.result[i] = product.sums[at.line][at.index]; });
}

template <class L>
static void multiply(void* sums, const void* a, const void* b) {
  static constexpr WaveOp OP = {"a matrix instruction", apply<L>};
  Lane& lane = *block->running;
  __builtin_memcpy(lane.a, a, L::A_WORDS * sizeof(u32));
  __builtin_memcpy(lane.b, b, L::B_WORDS * sizeof(u32));
  __builtin_memcpy(lane.result, sums, SUMS<L> * sizeof(u32));
  join(OP);
  __builtin_memcpy(sums, lane.result, SUMS<L> * sizeof(u32));
}

void multiply(Instruction instruction, void* sums, const void* a, const void* b) {
  block->running->instruction = instruction;
  switch (instruction.layout) {
    case Layout::Mma16x8x32: return multiply<Mma<16, 32>>(sums, a, b);
    case Layout::Mma16x8x16: return multiply<Mma<16, 16>>(sums, a, b);
    case Layout::Mma8x8x16: return multiply<Mma<8, 16>>(sums, a, b);
    case Layout::Mfma32: return multiply<Mfma<32>>(sums, a, b);
    case Layout::Mfma16: return multiply<Mfma<16>>(sums, a, b);
    case Layout::Rdna3x32: return multiply<Rdna3<32>>(sums, a, b);
    case Layout::Rdna3x16: return multiply<Rdna3<16>>(sums, a, b);
    case Layout::Rdna4x32: return multiply<Rdna4<32>>(sums, a, b);
    case Layout::Rdna4x16: return multiply<Rdna4<16>>(sums, a, b);
  }
}

// Lane 16g + i has block g of line i, in a and b alike.
void multiply_mxfp4(void* sums, const u32 a[5], const u32 b[5]) {
  static constexpr auto apply = [](Lane* lanes) {
    f32 rows[64][32], columns[64][32];
    for (int i = 0; i < 64 * 32; i++) {
      rows[i / 32][i % 32] = from_e2m1(lanes[i / 32].a[i % 32 / 8] >> i % 8 * 4);
      columns[i / 32][i % 32] = from_e2m1(lanes[i / 32].b[i % 32 / 8] >> i % 8 * 4);
    }
    for (int i = 0; i < 64 * 4; i++) {
      const auto [row, column] = Mfma<64>::sum(i / 4, i % 4);
      double sum = bit_cast<f32>(lanes[i / 4].result[i % 4]);
      for (int first = 0; first < 64; first += 16) {
        f32 dot = 0;
        for (int e = 0; e < 32; e++) dot += rows[first + row][e] * columns[first + column][e];
        sum += dot * from_e8m0(lanes[first + row].a[4]) * from_e8m0(lanes[first + column].b[4]);
      }
      lanes[i / 4].result[i % 4] = bit_cast<u32>((f32)sum);
    }
  };
  static constexpr WaveOp OP = {"a scaled matrix instruction", apply};
  Lane& lane = *block->running;
  __builtin_memcpy(lane.a, a, 5 * sizeof(u32));
  __builtin_memcpy(lane.b, b, 5 * sizeof(u32));
  __builtin_memcpy(lane.result, sums, 4 * sizeof(f32));
  join(OP);
  __builtin_memcpy(sums, lane.result, 4 * sizeof(f32));
}

// The codes lie as those of any mma of 32 bytes, from the lowest nibble up. A line's scales are the first bytes of a
// word: in the first of its four lanes, or for the lower eight rows of a in the second.
template <Scales KIND>
static void apply_block_scaled(Lane* lanes) {
  using L = Mma<16, 32>;
  constexpr int UNDER_A_SCALE = KIND == Scales::Ue8m0By32 ? 32 : 16;
  const auto fill = [](double (&values)[64], int word, u32 codes, u32 scales) {
    const u8 byte = scales >> 8 * word / UNDER_A_SCALE * 8;
    const double scale = KIND == Scales::Ue8m0By32 ? from_e8m0(byte) : from_e4m3(byte & 0x7F, false);
    for (int i = 0; i < 8; i++) values[8 * word + i] = scale * from_e2m1(codes >> 4 * i);
  };
  double rows[L::ROWS][64], columns[L::COLUMNS][64];
  for (int lane = 0; lane < L::LANES; lane++) {
    for (int i = 0; i < L::A_WORDS; i++) {
      const auto [row, word] = L::a(lane, i);
      fill(rows[row], word, lanes[lane].a[i], lanes[row % 8 * 4 + row / 8].a[L::A_WORDS]);
    }
    for (int i = 0; i < L::B_WORDS; i++) {
      const auto [column, word] = L::b(lane, i);
      fill(columns[column], word, lanes[lane].b[i], lanes[column * 4].b[L::B_WORDS]);
    }
  }
  for (int i = 0; i < L::LANES * 4; i++) {
    const auto [row, column] = L::sum(i / 4, i % 4);
    double sum = bit_cast<f32>(lanes[i / 4].result[i % 4]);
    for (int k = 0; k < 64; k++) sum += rows[row][k] * columns[column][k];
    lanes[i / 4].result[i % 4] = bit_cast<u32>((f32)sum);
  }
}

void multiply_block_scaled(Scales kind, void* sums, const u32 a[4], u32 a_scales, const u32 b[2], u32 b_scales) {
  static constexpr WaveOp OPS[] = {{"mma on MXFP4", apply_block_scaled<Scales::Ue8m0By32>},
                                   {"mma on NVFP4", apply_block_scaled<Scales::Ue4m3By16>}};
  Lane& lane = *block->running;
  __builtin_memcpy(lane.a, a, 4 * sizeof(u32));
  __builtin_memcpy(lane.b, b, 2 * sizeof(u32));
  lane.a[4] = a_scales;
  lane.b[2] = b_scales;
  __builtin_memcpy(lane.result, sums, 4 * sizeof(f32));
  join(OPS[(int)kind]);
  __builtin_memcpy(sums, lane.result, 4 * sizeof(f32));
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
  __builtin_memcpy(lane.a, row, 16);
  join(OPS[transposed]);
  __builtin_memcpy(words, lane.result, 16);
}

}  // namespace sim
