// Applies a function to the same element of one or two operands. A thread takes one chunk of a row.

struct Copy {
  static DEV f32 apply(f32 x, f32) { return x; }
};

struct Add {
  static DEV f32 apply(f32 a, f32 b) { return a + b; }
};

struct SwiGlu {
  static DEV f32 apply(f32 gate, f32 up) { return times_sigmoid(gate, gate) * up; }
};

// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh {
  static DEV f32 apply(f32 x, f32) { return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x)); }
};

// The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
struct GeluErf {
  static DEV f32 apply(f32 x, f32) {
    const f32 t = 1 / (1 + 0.2316419f * abs(x)), density = 0.39894228f * exp2(-0.5f * LOG2_E * x * x);
    const f32 series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const f32 tail = density * t * series;
    return x * (x < 0 ? tail : 1 - tail);
  }
};

template <class Function>
struct Map {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const MapArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index(), len = args.shape[2];
    const u64 chunks = ceil_div<u64>(len, CHUNK), row = index / chunks, column = (index - row * chunks) * CHUNK;
    const u64 i = row / args.shape[1], j = row - i * args.shape[1];
    if (i >= args.shape[0]) return;

    const Row a(args.a, i, j), b(args.b, i, j);
    const Fetched from_a = a.fetch(column, len), from_b = b.fetch(column, args.b.data ? len : 0);
    Chunk values = a.widen(from_a);
    const Chunk others = b.widen(from_b);
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] = Function::apply(values[e], others[e]);
    Row(args.out, i, j).store(column, len, values);
  }
};
