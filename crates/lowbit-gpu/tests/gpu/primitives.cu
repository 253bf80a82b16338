// Each primitive alone. The input opens with the op and its 16-bit type. After those, thread i reads the words a, b
// and c at 3i, and writes word i.

enum class Op {
  Indices,
  Shuffle,
  ShuffleXor,
  Uniform,
  AnyLane,
  WaveSum,
  QuadMax,
  FromQuarter,
  PermuteBytes,
  LookUp,
  SpreadSigns,
  AndOr,
  SelectBits,
  BothHalves,
  Fma,
  Sqrt,
  RootResidue,
  Larger,
  RoundEven,
  Reciprocal,
  Exp2,
  Log2,
  Unpack2,
  Pack2,
  PackFp8,
  Fma2,
  Dot4,
  DotQuads,
};

struct Apply {
  static constexpr int THREADS = 128;
  struct Shared {};

  static DEV u32 from_quarter(u32 a) {
    u32 places[Matrix::A_PARTS], wrong = 0;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) places[p] =
        Matrix::a_place(p).line * 4 + Matrix::a_place(p).quarter;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      wrong |= Matrix::from_quarter(places, p, a % 4) ^ (Matrix::a_place(p).line * 4 + a % 4);
    }
    return wrong;
  }

  // The table's upper eight come first or last.
  static DEV u32 look_up_either(u32 a, u32 b, u32 nibbles) {
    const u32 above[] = {a | 0x80808080, b | 0x80808080}, below[] = {(a & 0x7F7F7F7F) + 0x01010101, 0x80017F02};
    const Vec<u32, 4> first = {above[0], above[1], below[0], below[1]}, last = {below[0], below[1], above[0], above[1]};
    return look_up(first, nibbles, 0) ^ look_up(last, nibbles, 1);
  }

  template <class M>
  static DEV u32 pack_fp8(Vec<f32, 4> values) {
    if constexpr (M::FP8 != Fp8::NONE && requires { M::pack_fp8(values); }) return M::pack_fp8(values);
    return 0;
  }

  template <class T>
  static DEV u32 apply(Op op, u32 a, u32 b, u32 c) {
    const f32 x = bit_cast<f32>(a), y = bit_cast<f32>(b), z = bit_cast<f32>(c);
    switch (op) {
      case Op::Indices: return block_count() << 16 | wave_index() << 8 | lane_index();
      case Op::Shuffle: return shuffle(a, b % WAVE);
      case Op::ShuffleXor: return shuffle_xor(a, WAVE / 2 + 3);
      case Op::Uniform: return uniform(thread_index() / WAVE + 5);
      case Op::AnyLane: return any_lane(thread_index() == 95);
      case Op::WaveSum: return wave_sum(a);
      case Op::QuadMax: return wave_max<4>(a);
      case Op::FromQuarter: return from_quarter(a);
      case Op::PermuteBytes: return permute_bytes(a, b, c & 0x7777);
      case Op::LookUp: return look_up_either(a, b, c);
      case Op::SpreadSigns: return spread_signs(a);
      case Op::AndOr: return and_or(a, b, c);
      case Op::SelectBits: return select_bits(a, b, c);
      case Op::BothHalves: return both_low(a) ^ both_high(b);
      case Op::Fma: return bit_cast<u32>(fma(x, y, z));
      case Op::Sqrt: return bit_cast<u32>(sqrt(abs(x)));
      case Op::RootResidue: return bit_cast<u32>((f32)fma(sqrt((f64)abs(x)), -sqrt((f64)abs(x)), (f64)abs(x)));
      case Op::Larger: return bit_cast<u32>(larger(x * 2, y * 2));  // the products make any NaN quiet
      case Op::RoundEven: return bit_cast<u32>(round_even(x));
      case Op::Reciprocal: return bit_cast<u32>(reciprocal(x));
      case Op::Exp2: return bit_cast<u32>(exp2(x));
      case Op::Log2: return bit_cast<u32>(log2(x));
      case Op::Unpack2: return bit_cast<u32>(b % 2 ? unpack2<T>(a)[1] : unpack2<T>(a)[0]);
      case Op::Pack2: return pack2<T>(x, y);
      case Op::PackFp8: return pack_fp8<Matrix>({x, y, z, -x});
      case Op::Dot4: return dot4(a, b, (i32)c >> 1);
      case Op::DotQuads: return bit_cast<u32>(dot_quads<T>({a, b}, {c, a}, 1.f));
      case Op::Fma2:
        if constexpr (HAS_FMA2<T>) return fma2<T>(a, b, c);
    }
    return 0;
  }

  static DEV void run(const Words& args, Shared&) {
    const u32 i = block_index() * THREADS + thread_index();
    const u32 *head = (const u32*)args.x, *in = head + 2 + 3 * i;
    const Op op = Op(head[0]);
    ((u32*)args.y)[i] = head[1] ? apply<bf16>(op, in[0], in[1], in[2]) : apply<f16>(op, in[0], in[1], in[2]);
  }
};
