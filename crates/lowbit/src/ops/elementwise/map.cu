// Applies a function to the same element of one or two operands. A missing second operand is all ones.
// A thread takes one chunk of a row.

struct Copy {
  static DEV f32 apply(f32 x, f32, f32) { return x; }
};

// Moves elements that are not floats.
struct CopyBits;

struct Add {
  static DEV f32 apply(f32 a, f32 b, f32) { return a + b; }
};

struct SwiGlu {
  static DEV f32 apply(f32 gate, f32 up, f32) { return times_sigmoid(gate, gate) * up; }
};

// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh {
  static DEV f32 apply(f32 x, f32 up, f32) { return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x)) * up; }
};

// The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
struct GeluErf {
  static DEV f32 apply(f32 x, f32 up, f32) {
    const f32 t = 1 / (1 + 0.2316419f * abs(x)), density = 0.39894228f * exp2(-0.5f * LOG2_E * x * x);
    const f32 series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const f32 tail = density * t * series;
    return x * (x < 0 ? tail : 1 - tail) * up;
  }
};

struct FatRelu {
  static DEV f32 apply(f32 x, f32 up, f32 threshold) { return (x <= threshold ? 0 : x) * up; }
};

template <class Function>
struct Map {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const MapArgs& args, Shared&) {
    u64 i = (u64)block_index() * THREADS + thread_index();
    const auto peel = [&](u64 size) {
      const u64 all = i;
      i = all < size ? 0 : all / size;
      return all - i * size;
    };
    const u64 len = args.shape[3], column = peel(ceil_div<u64>(len, CHUNK)) * CHUNK;
    const u64 k = peel(args.shape[2]), j = peel(args.shape[1]);
    if (i >= args.shape[0]) return;

    const Row a(args.a, i, j, k), b(args.b, i, j, k), out(args.out, i, j, k);
    if constexpr (SAME<Function, CopyBits>) {
      const u32 size = args.element_bytes;
      for (u64 at = column; at < min(column + CHUNK, len); at++) {
        for (u32 byte = 0; byte < size; byte++)
          out.start[at * out.step * size + byte] = a.start[at * a.step * size + byte];
      }
    } else {
      const Fetched from_a = a.fetch(column, len), from_b = b.fetch(column, args.b.data ? len : 0);
      Chunk values = a.widen(from_a);
      const Chunk others = b.widen(from_b);
      UNROLL for (int e = 0; e < CHUNK; e++) {
        values[e] = Function::apply(values[e], args.b.data ? others[e] : 1, args.threshold);
      }
      out.store(column, len, values);
    }
  }
};
