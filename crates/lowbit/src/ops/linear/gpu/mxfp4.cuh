// The arithmetic of activations in MXFP4, beside that of their values in bf16, which holds them exactly.

// Both sides go to the scaled matrix instruction as they are.
template <class F>
struct Arithmetic<F, e2m1> {
  static constexpr int CHUNK_BYTES = sizeof(Mxfp4Chunk);
  // A lane's two blocks of a row.
  struct Blocks {
    Vec<u32, 4> codes[2];
    u32 scales;
  };
  using Weights = Blocks;
  using Tokens = Blocks;
  Tile<F> tile;

  DEV void set(const Tile<F>& new_tile, f32) { tile = new_tile; }
  DEV void prepare(Weights& w, int) const {
    UNROLL for (int i = 0; i < 8; i++) w.codes[i / 4][i % 4] = tile.strands[0].own.words[i];
    w.scales = tile.strands[0].own.words[8];
  }
  static DEV void load(Tokens& x, Lines lines, int token) {
    const auto [line, quarter] = Matrix::b_place(0);
    const Mxfp4Chunk& chunk = *(const Mxfp4Chunk*)lines[token + line];
    x = {{chunk.blocks[2 * quarter], chunk.blocks[2 * quarter + 1]}, ((const u16*)chunk.scales)[quarter]};
  }
  template <class M = Matrix>
  static DEV void multiply(Sums& sums, const Weights& w, const Tokens& x) {
    UNROLL for (int b = 0; b < 2; b++)
        M::multiply_mxfp4(sums, w.codes[b], w.scales >> 8 * b, x.codes[b], x.scales >> 8 * b);
  }
};

// Activations of the 16-bit type T that every wave encodes for itself as it loads them, which saves a launch. They then
// meet the weight as X does.
template <class T, class X>
struct Encoding;

// Magnitudes of either type keep their order as integers.
DEV u32 peak_of_pair(u32 pair) { return max(pair & 0x7FFF, pair >> 16 & 0x7FFF); }

template <class T>
DEV Scaling scaling_of_block(u32 peak) {
  return scaling_of(Mxfp4Grid{}, bit_cast<u32>(to_f32(T{(u16)peak})));
}

template <class F, class T>
struct Arithmetic<F, Encoding<T, bf16>> : Arithmetic<F, bf16> {
  using Plain = Arithmetic<F, bf16>;

  template <class M = Matrix>
  static DEV void load(typename Plain::Tokens& x, Lines lines, int token) {
    constexpr int PARTS = Matrix::B_PARTS;
    Plain::load(x, lines, token);
    UNROLL for (auto& block : x.spans) {
      u32 peak = 0;
      UNROLL for (int i = 0; i < 4 * PARTS; i++) peak = max(peak, peak_of_pair(block[i / 2 % 2][i / 4][i % 2]));
      UNROLL for (int lanes = 1; lanes < 4 / PARTS; lanes *= 2) peak =
          max(peak, shuffle_xor(peak, lanes * M::B_LANES_APART));
      const Scaling scaling = scaling_of_block<T>(peak);
      const auto rounded = [&](f32 value) { return nearest(Mxfp4Grid{}, value, scaling).value * scaling.scale; };
      UNROLL for (int i = 0; i < 4 * PARTS; i++) {
        u32& pair = block[i / 2 % 2][i / 4][i % 2];
        pair = pack2<bf16>(rounded(unpack2<T>(pair)[0]), rounded(unpack2<T>(pair)[1]));
      }
    }
  }
};

template <class F, class T>
struct Arithmetic<F, Encoding<T, e2m1>> : Arithmetic<F, e2m1> {
  static constexpr int CHUNK_BYTES = 256 * sizeof(T);

  template <class M = Matrix>
  static DEV void load(typename Arithmetic<F, e2m1>::Tokens& x, Lines lines, int token) {
    const auto [line, quarter] = Matrix::b_place(0);
    x.scales = 0;
    UNROLL for (int b = 0; b < 2; b++) {
      Vec<u32, 4> pairs[4];
      u32 peak = 0;
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = ((const Vec<u32, 4>*)lines[token + line])[8 * quarter + 4 * b + i];
      UNROLL for (int i = 0; i < 16; i++) peak = max(peak, peak_of_pair(pairs[i / 4][i % 4]));
      const Scaling scaling = scaling_of_block<T>(peak);
      UNROLL for (int q = 0; q < 4; q++) {
        f32 values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = unpack2<T>(pairs[i / 2][q])[i % 2] * scaling.inverse;
        x.codes[b][q] = M::pack_fp4(values);
      }
      x.scales |= scaling.byte << 8 * b;
    }
  }
};
