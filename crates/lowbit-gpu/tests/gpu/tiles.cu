// Three batches of copies, of which every fifth is of zeros. Each thread reads its neighbour's in another wave.
struct Pipeline {
  static constexpr int THREADS = 128;
  using Line = Vec<u32, 4>;
  struct Shared {
    Line lines[3][THREADS];
  };

  template <int BATCH>
  static DEV void drain(const Words& args, Shared& shared) {
    await_copies<2 - BATCH>();
    sync_block();
    ((Line*)args.y)[BATCH * THREADS + (thread_index() ^ 64)] = shared.lines[BATCH][thread_index() ^ 64];
  }

  static DEV void run(const Words& args, Shared& shared) {
    for (int batch = 0; batch < 3; batch++) {
      const int line = batch * THREADS + thread_index();
      copy_async(&shared.lines[batch][thread_index()], (const Line*)args.x + line, line % 5 != 0);
      commit_copies();
    }
    drain<0>(args, shared);
    drain<1>(args, shared);
    drain<2>(args, shared);
  }
};

// y[16][16] = 1 + a[16][64 bytes] * b[16][64 bytes], by one wave. x holds a, b, their `Element`, and whether to put a
// in the wrong layout.
struct Tile {
  enum Element { F16, BF16, I8, FP8 };
  static constexpr int THREADS = WAVE;
  struct Shared {
    alignas(16) u32 b[16][16];
  };

  static DEV void run(const Words& args, Shared& shared) {
    using Line = Vec<u32, 4>;
    for (int i = lane_index(); i < 64; i += WAVE) ((Line*)shared.b)[i] = load_streaming((const Line*)args.x + 64 + i);
    sync_wave();
    const u32 element = ((const u32*)args.x)[512];
    if (element == F16) multiply<Matrix, F16, f32>(args, shared);
    if (element == BF16) multiply<Matrix, BF16, f32>(args, shared);
    if (element == I8) multiply<Matrix, I8, i32>(args, shared);
    if (element == FP8) multiply<Matrix, FP8, f32>(args, shared);
  }

  template <class M, Element ELEMENT, class Sum>
  static DEV void multiply(const Words& args, Shared& shared) {
    const u32* x = (const u32*)args.x;
    for (int first = 0; first < 16; first += Matrix::COLUMNS) {
      Sum sums[Matrix::ACCS];
      UNROLL for (Sum& sum : sums) sum = 1;
      Matrix::B b[2];
      Matrix::load_b(b, (const u8*)shared.b[first + Matrix::load_column()]);
      UNROLL for (int step = 0; step < 2; step++) {
        Matrix::A a;
        UNROLL for (int part = 0; part < Matrix::A_PARTS; part++) {
          const Place place = Matrix::a_place(part);
          const u32* words = x + place.line * 16 + step * 8 + place.quarter;
          a[part] = x[513] ? Quad{words[4], words[0]} : Quad{words[0], words[4]};
        }
        if constexpr (ELEMENT == F16) M::template multiply<f16>(sums, a, b[step]);
        if constexpr (ELEMENT == BF16) M::template multiply<bf16>(sums, a, b[step]);
        if constexpr (ELEMENT == I8) M::multiply_i8(sums, a, b[step]);
        if constexpr (ELEMENT == FP8 && M::FP8 != Fp8::NONE) M::multiply_fp8(sums, a, b[step]);
      }
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        ((f32*)args.y)[Matrix::a_place(Matrix::acc_part(i)).line * 16 + first + Matrix::acc_column(i)] = sums[i];
      }
    }
  }
};

// y = a * b for 16 by 16 floats, with a taken in the layout of sums and b read with its columns side by side.
struct Chained {
  static constexpr int THREADS = WAVE, TILES = 16 / Matrix::COLUMNS;
  struct Shared {
    alignas(16) f16 b[16][24];
  };

  static DEV void run(const Words& args, Shared& shared) {
    const f32* x = (const f32*)args.x;
    for (int i = lane_index(); i < 256; i += WAVE) shared.b[i / 16][i % 16] = from_f32<f16>(x[256 + i]);
    sync_wave();

    const auto index = [](int tile, int i) {
      return Matrix::a_place(Matrix::acc_part(i)).line * 16 + tile * Matrix::COLUMNS + Matrix::acc_column(i);
    };
    Vec<f16, 4> quads[Matrix::A_PARTS];
    int filled[Matrix::A_PARTS] = {};
    UNROLL for (int i = 0; i < TILES * Matrix::ACCS; i++) {
      const int part = Matrix::acc_part(i % Matrix::ACCS);
      quads[part][filled[part]++] = from_f32<f16>(x[index(i / Matrix::ACCS, i % Matrix::ACCS)]);
    }
    Matrix::A a;
    UNROLL for (int part = 0; part < Matrix::A_PARTS; part++) a[part] = bit_cast<Quad>(quads[part]);
    Matrix::B b[TILES];
    Matrix::load_b_transposed(b, (const u8*)shared.b, sizeof shared.b[0]);
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      f32 sums[Matrix::ACCS] = {};
      Matrix::multiply<f16>(sums, a, b[tile]);
      UNROLL for (int i = 0; i < Matrix::ACCS; i++)((f32*)args.y)[index(tile, i)] = sums[i];
    }
  }
};

// y = 1 + a * b for 16 lines of 128 floats each, as MXFP4. x holds a, b, and then a word for the scale of each block.
template <class M>
struct Scaled {
  static constexpr int THREADS = WAVE;
  struct Shared {};

  static DEV void run(const Words& args, Shared&) {
    const int own = M::a_place(0).line * 4 + M::a_place(0).quarter;
    const f32* values = (const f32*)args.x + 32 * own;
    const u32* scales = (const u32*)args.x + 4096 + own;
    Vec<u32, 4> a, b;
    UNROLL for (int w = 0; w < 4; w++) a[w] = M::pack_fp4(values + 8 * w), b[w] = M::pack_fp4(values + 2048 + 8 * w);
    f32 sums[] = {1, 1, 1, 1};
    M::multiply_mxfp4(sums, a, scales[0], b, scales[64]);
    UNROLL for (int i = 0; i < 4; i++)((f32*)args.y)[M::a_place(0).line * 16 + M::acc_column(i)] = sums[i];
  }
};
