// Applies a function to the same element of up to three inputs. A thread takes VECTORS vectors of WIDTH elements, and
// starts all its loads before it computes.

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/math.cuh"
#include "../../../kernel/elements/walk.cuh"
#include "../../../kernel/strided.cuh"

// In the order of function.rs.
// clang-format off
enum class Function {
  Copy, Fill, Eq, Ne, Lt, Le,
  Neg, Abs, Sign, Sqr, Floor, Ceil, Round, Relu, Add, Sub, Mul, Pow, Min, Max, AddRelu, ReluGradient, Select,
  Div, Affine, Axpy,
  Recip, Sqrt, Exp, Log, Sin, Cos, Tanh, Erf, Elu, Sigmoid, Powf, Silu, GeluTanh, GeluErf, ClampedSwiGlu,
  FatRelu,
  // The one that the arguments name.
  Any
};
// clang-format on

DEV f64 times_sigmoid(f64 x, f64 of) { return x / (1 + exp(-of)); }

DEV f32 normal_below(f32 x) { return x < 0 ? normal_tail(x) : 1 - normal_tail(x); }
DEV f64 normal_below(f64 x) { return (1 + erf(x * (1 / ROOT_2))) / 2; }

// p and q are the scalars. An activation is multiplied by b, which is one unless it is gated.
template <Function F, class C>
DEV C apply(C a, C b, C c, C p, C q) {
  using Wrapping = Either<IS_REAL<C>, C, u64>;
  [[maybe_unused]] const Wrapping x = a, y = b;
#define CASE(name, ...) else if constexpr (F == Function::name) return __VA_ARGS__;
  // clang-format off
  if constexpr (!IS_REAL<C> && (F == Function::Floor || F == Function::Ceil || F == Function::Round)) return a;
  else if constexpr (!IS_REAL<C> && F == Function::Div) return b == 0 ? 0 : b == -1 ? (C)-x : a / b;
  CASE(Copy, a)
  CASE(Fill, p)
  CASE(Eq, a == b)
  CASE(Ne, a != b)
  CASE(Lt, a < b)
  CASE(Le, a <= b)
  CASE(Neg, -x)
  CASE(Abs, abs(a))
  CASE(Sign, (a > 0) - (a < 0))
  CASE(Sqr, x * x)
  CASE(Floor, floor(a))
  CASE(Ceil, -floor(-a))
  CASE(Round, round_even(a))
  CASE(Relu, max<C>(a, 0))
  CASE(Add, x + y)
  CASE(Sub, x - y)
  CASE(Mul, x * y)
  CASE(Pow, pow(a, b))
  CASE(Min, b != b ? b : min(a, b))
  CASE(Max, b != b ? b : max(a, b))
  CASE(AddRelu, max<C>(x + y, 0))
  CASE(ReluGradient, b <= 0 ? 0 : a)
  CASE(Select, c != 0 ? a : b)
  CASE(Div, a / b)
  CASE(Affine, x * p + q)
  CASE(Axpy, x + y * p)
  CASE(Recip, 1 / a)
  CASE(Sqrt, sqrt(a))
  CASE(Exp, exp(a))
  CASE(Log, log(a))
  CASE(Sin, times_sign(shifted_sine(abs(a), 0), a))
  CASE(Cos, shifted_sine(abs(a), 1))
  CASE(Tanh, tanh(a))
  CASE(Erf, erf(a))
  CASE(Elu, a > 0 ? a : p * expm1(min<C>(a, 0)))
  CASE(Sigmoid, times_sigmoid(C(1), a) * b)
  CASE(Powf, p == 2 ? a * a : pow(a, p))
  CASE(Silu, times_sigmoid(a, a) * b)
  // (1 + tanh u) / 2 is the sigmoid of 2u.
  CASE(GeluTanh, times_sigmoid(a, C(ROOT_2 * TWO_OVER_ROOT_PI) * a * (1 + C(0.044715) * a * a)) * b)
  CASE(GeluErf, a * normal_below(a) * b)
  CASE(ClampedSwiGlu, times_sigmoid(min(a, q), p * min(a, q)) * (max(min(b, q), -q) + 1))
  CASE(FatRelu, (a <= p ? 0 : a) * b)
  // clang-format on
}

// The function with this number, which is no less than FIRST.
template <u32 FIRST, class C>
DEV C apply_any(u32 number, C a, C b, C c, C p, C q) {
  if constexpr (FIRST < (u32)(IS_REAL<C> ? Function::FatRelu : Function::Axpy)) {
    if (number != FIRST) return apply_any<FIRST + 1>(number, a, b, c, p, q);
  }
  return apply<(Function)FIRST>(a, b, c, p, q);
}

template <Function F, class C, int WIDTH, int VECTORS, class Out, class A, class B, class Third>
struct Map {
  static constexpr int THREADS = 256;
  struct Shared {};

  template <class T>
  using Of = Elements<T, WIDTH>;

  static DEV void run(const MapArgs& args, Shared&) {
    const auto& operands = args.operands;
    struct {
      u64 at;
      int len;
      typename Of<A>::Held a;
      typename Of<B>::Held b;
      typename Of<Third>::Held c;
    } vectors[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Spot<4, WIDTH> spot(args.walk, ((u64)block_index() * VECTORS + v) * THREADS + thread_index());
      vectors[v].at = spot.at[0], vectors[v].len = spot.len;
      vectors[v].a = Of<A>::fetch(operands[1], spot.at[1], spot.len);
      vectors[v].b = Of<B>::fetch(operands[2], spot.at[2], spot.len);
      vectors[v].c = Of<Third>::fetch(operands[3], spot.at[3], spot.len);
    }
    const C p = scalar<C>(args.scalars[0]), q = scalar<C>(args.scalars[1]);
    const bool divides = !IS_REAL<C> && (F == Function::Any ? (Function)args.function : F) == Function::Div;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      auto a = Of<A>::template widen<C>(operands[1], vectors[v].a);
      const auto b = Of<B>::template widen<C>(operands[2], vectors[v].b);
      const auto c = Of<Third>::template widen<C>(operands[3], vectors[v].c);
      UNROLL for (int e = 0; e < WIDTH; e++) {
        if (divides && e < vectors[v].len && b[e] == 0) *(u32*)args.fault_word = args.fault;
        if constexpr (F == Function::Any) {
          a[e] = apply_any<0>(args.function, a[e], b[e], c[e], p, q);
        } else {
          a[e] = apply<F>(a[e], b[e], c[e], p, q);
        }
      }
      Of<Out>::store(operands[0], vectors[v].at, vectors[v].len, a);
    }
  }
};
