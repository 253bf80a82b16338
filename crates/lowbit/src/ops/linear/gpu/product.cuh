// What the main loops share: the order of their jobs, and the way out for their sums.

// The types of the output and the bias are arguments, since they cost nothing outside the loops.
enum class Type : u32 { F32, F16, BF16 };

DEV f32 load_as(u32 type, const void* values, u64 index) {
  if (Type(type) == Type::F32) return ((const f32*)values)[index];
  const u16 bits = ((const u16*)values)[index];
  return Type(type) == Type::F16 ? to_f32(f16{bits}) : to_f32(bf16{bits});
}

DEV void store_as(u32 type, void* values, u64 index, f32 value) {
  if (Type(type) == Type::F32) {
    ((f32*)values)[index] = value;
  } else {
    ((u16*)values)[index] = Type(type) == Type::F16 ? from_f32<f16>(value).bits : from_f32<bf16>(value).bits;
  }
}

DEV f32 bias_of(const LinearArgs& args, u32 row) {
  return args.bias && row < args.n ? load_as(args.bias_type, args.bias, row * args.bias_stride) : 0;
}

// Stores the sums of one matrix instruction, for a tile of rows and the tokens from `token` on.
template <class Values>
DEV void store_sums(const LinearArgs& args, const Values& sums, u32 tile, u32 token) {
  UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
    const u32 m = token + Matrix::sum_column(i), n = 16 * tile + Matrix::a_place(Matrix::sum_part(i)).line;
    if (m < args.m && n < args.n) {
      const f32 value = fma(sums[i], args.inverse_gain, bias_of(args, n));
      store_as(args.y_type, args.y, m * args.y_strides[0] + n * args.y_strides[1], value);
    }
  }
}

// Sums over PARTS ranges of K, for UNITS matrix instructions. They are added in order, so every run gives the same bits.
template <int PARTS, int UNITS>
struct Partials {
  using Part = Vec<f32, Matrix::SUMS>;
  Part parts[PARTS][UNITS][WAVE];

  DEV Part& at(int part, int unit) { return parts[part][unit][lane_index()]; }
  DEV Part total(int unit) {
    Part sums = at(0, unit);
    UNROLL for (int part = 1; part < PARTS; part++) {
      const Part more = at(part, unit);
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] += more[i];
    }
    return sums;
  }
};

// A block of the output: TOKENS tokens by TILES tiles of rows.
template <int TOKENS, int TILES>
struct Job {
  u32 token, tile;

  static DEV u32 count(const LinearArgs& args) { return ceil_div<u32>(args.m, TOKENS) * ceil_div<u32>(args.row_tiles, TILES); }

  // Jobs go through all rows for a band of tokens at a time, which keeps that band's activations in the L2 cache.
  static DEV Job at(const LinearArgs& args, u32 index) {
    constexpr u32 BAND = 2048 / TOKENS;
    const u32 band_jobs = BAND * ceil_div<u32>(args.row_tiles, TILES), first = index / band_jobs * BAND;
    const u32 height = min(BAND, ceil_div<u32>(args.m, TOKENS) - first), i = index % band_jobs;
    return {(first + i % height) * TOKENS, i / height * TILES};
  }
};

template <class F>
DEV const u8* tile_address(const LinearArgs& args, u32 step, u32 tile) {
  return (const u8*)args.weight + ((u64)step * args.row_tiles + tile) * F::BYTES;
}

// Starts copying the 16 bytes at `offset` of a token's row. Past the row's end they are zeros.
DEV void copy_activations(void* shared, const LinearArgs& args, u32 token, u64 offset) {
  const bool inside = offset < args.x_row_bytes;
  copy_async(shared, (const u8*)args.x + token * args.x_stride + (inside ? offset : 0), inside);
}
