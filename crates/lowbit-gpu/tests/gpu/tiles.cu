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

// y[16][16] = 1 + a[16][64 bytes] * b[16][64 bytes], by one wave. x holds a and then b.
template <class T, class Sum, bool WRONG_LAYOUT>
struct Tile {
  static constexpr int THREADS = WAVE;
  struct Shared {
    alignas(16) u32 b[16][16];
  };

  static DEV void run(const Words& args, Shared& shared) {
    const u32* x = (const u32*)args.x;
    for (int i = lane_index(); i < 256; i += WAVE) shared.b[i / 16][i % 16] = x[256 + i];
    sync_wave();

    for (int first = 0; first < 16; first += Matrix::COLUMNS) {
      Sum sums[Matrix::SUMS];
    UNROLL for (Sum& sum : sums) sum = 1;
      Matrix::B b[2];
      Matrix::load_b(b, (const u8*)shared.b[first + Matrix::load_column()]);
      UNROLL for (int step = 0; step < 2; step++) {
        Matrix::A a;
        UNROLL for (int part = 0; part < Matrix::A_PARTS; part++) {
          const Place place = Matrix::a_place(part);
          const u32* words = x + place.line * 16 + step * 8 + place.quarter;
          a[part] = WRONG_LAYOUT ? Quad{words[4], words[0]} : Quad{words[0], words[4]};
        }
        if constexpr (SAME<T, i8>) {
          Matrix::multiply_i8(sums, a, b[step]);
        } else {
          Matrix::multiply<T>(sums, a, b[step]);
        }
      }
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
        ((f32*)args.y)[Matrix::a_place(Matrix::sum_part(i)).line * 16 + first + Matrix::sum_column(i)] = sums[i];
      }
    }
  }
};
