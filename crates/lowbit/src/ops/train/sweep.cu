// One pass over a list of tensors, which travels in the arguments. Each tensor has a run of blocks, and a thread takes
// VECTORS vectors of WIDTH elements, starting all its loads before it computes.

#include "../../kernel/elements/elements.cuh"
#include "../../kernel/elements/math.cuh"

enum class Rule { Copy, Unscale, Sgd, Adam };

template <Rule R, int WIDTH, int VECTORS, class Out, class In, class First, class Second, class Copy>
struct Sweep {
  static constexpr int THREADS = 256;
  static constexpr bool STEPS = R == Rule::Sgd || R == Rule::Adam;
  struct Shared {};

  template <class T>
  using Of = Elements<T, WIDTH>;
  using Weights = Of<Either<STEPS, Out, Absent>>;

  static DEV u32 find_entry(const SweepArgs& args) {
    u32 index = 0;
    UNROLL for (u32 half = sizeof(args.entries) / sizeof(ListEntry) / 2; half > 0; half /= 2) {
      if (args.entries[index + half].first_block <= block_index()) index += half;
    }
    return index;
  }

  static DEV void run(const SweepArgs& args, Shared&) {
    if (args.skip && *(const u32*)args.skip) return;
    const ListEntry& entry = args.entries[find_entry(args)];
    const auto operand = [&](int i) { return Operand{entry.data[i], 1, 0, entry.aligned}; };
    const Operand out = operand(0), in = operand(1), first = operand(2), second = operand(3), copy = operand(4);
    struct {
      u64 at;
      int len;
      typename Weights::Held w;
      typename Of<In>::Held g;
      typename Of<First>::Held m;
      typename Of<Second>::Held v;
    } vectors[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) {
      const u64 at = (((u64)(block_index() - entry.first_block) * VECTORS + i) * THREADS + thread_index()) * WIDTH;
      const int len = at < entry.len ? min<u64>(entry.len - at, WIDTH) : 0;
      vectors[i].at = at, vectors[i].len = len;
      vectors[i].w = Weights::fetch(out, at, len), vectors[i].g = Of<In>::fetch(in, at, len);
      vectors[i].m = Of<First>::fetch(first, at, len), vectors[i].v = Of<Second>::fetch(second, at, len);
    }

    const Settings& s = args.settings;
    const f32 factor = args.factor.data ? *(const f32*)args.factor.data : 1, rate = s.rate * factor;
    const f32 steps = R == Rule::Adam ? *(const u32*)args.word + 1.0f : 1;
    const f32 stride = rate / -expm1(steps * s.log_keep[0]), boost = 1 / sqrt(-expm1(steps * s.log_keep[1]));

    UNROLL for (const auto& vector : vectors) {
      auto w = Weights::template widen<f32>(out, vector.w), g = Of<In>::template widen<f32>(in, vector.g);
      auto m = Of<First>::template widen<f32>(first, vector.m), v = Of<Second>::template widen<f32>(second, vector.v);
      UNROLL for (int e = 0; e < WIDTH; e++) {
        if (STEPS && s.decay != 0) g[e] += s.decay * w[e];
        if constexpr (R == Rule::Copy) {
          w[e] = g[e];
        } else if constexpr (R == Rule::Unscale) {
          w[e] = g[e] * (1 / factor);
          if (!(abs(w[e]) <= args.limit)) *(u32*)args.word = 1;
        } else if constexpr (R == Rule::Sgd) {
          m[e] = SAME<First, Absent> ? g[e] : s.keep[0] * m[e] + g[e];
          w[e] -= rate * m[e];
        } else {
          m[e] = s.keep[0] * m[e] + s.gain[0] * g[e];
          v[e] = s.keep[1] * v[e] + s.gain[1] * g[e] * g[e];
          w[e] = w[e] * (1 - rate * s.shrinkage) - stride * m[e] / (sqrt(v[e]) * boost + s.epsilon);
        }
      }
      Of<Out>::store(out, vector.at, vector.len, w);
      Of<First>::store(first, vector.at, vector.len, m);
      Of<Second>::store(second, vector.at, vector.len, v);
      Of<Copy>::store(copy, vector.at, vector.len, w);
    }
  }
};
