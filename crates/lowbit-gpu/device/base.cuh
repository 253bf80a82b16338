// Types that every kernel uses. Device code includes no header but lowbit's own. A kernel's source is this file, its
// vendor's primitives, common.cuh, its GPU's `Matrix`, its arguments, and then the kernel's file with what that
// includes, all inside `namespace lowbit`. The namespace lets our `min`, `fma` and `exp2` hide those that NVRTC
// declares.
//
// Two constants come from the table of architectures: WAVE, the lanes in a wave, and ISA, which only primitives read.
// Where there is TMA, so does SHARED_PER_SM, in bytes.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

// The 16-bit floats are storage only: arithmetic goes through f32, or through `fma2` on pairs.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

#if defined(__CUDACC_RTC__)
#define DEV __device__ __forceinline__
#elif defined(__HIP__)
// Constants outside functions count as host code, and they call constexpr functions too.
#define DEV __attribute__((host, device, always_inline)) inline
#else
#define DEV inline
#define SIMULATED
#endif

// A kernel that NVRTC spills is compiled again with this set, and may then choose a leaner way. Whichever
// attempt spills least is kept, which may be the first.
#if defined(LOWBIT_MIN_BLOCKS)
[[maybe_unused]] constexpr bool HAS_SPILLED = true;
#else
[[maybe_unused]] constexpr bool HAS_SPILLED = false;
#endif

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#if defined(__CUDACC_RTC__)
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#else
#define OFFSET_OF __builtin_offsetof
#endif

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

// N values that move in one access, or in several of 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T items[N];
  DEV T& operator[](int i) { return items[i]; }
  DEV const T& operator[](int i) const { return items[i]; }
#if defined(SIMULATED)
  // Clang checks the alignment of every access but a trivial copy, so this makes the copies of a Vec non-trivial.
  [[no_unique_address]] struct Witness {
    Witness() = default;
    constexpr Witness(const Witness&) {}
    constexpr void operator=(const Witness&) {}
  } witness;
#endif
};

// What one lane gives a matrix instruction from one row: four 16-bit values or eight bytes.
using Quad = Vec<u32, 2>;

// The four lanes that share a row of a matrix operand each hold a quarter of its depth.
struct Place {
  int line, quarter;
};

// The E4M3 of a matrix instruction. FNUZ has a bias of 8 rather than 7, and its only NaN in place of -0.
enum class Fp8 { NONE, OCP, FNUZ };

// A descriptor for TMA, made on the host.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class To, class From>
DEV To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
#if defined(SIMULATED)  // where a Vec is not trivially copyable
  To result;
  return *(To*)__builtin_memcpy((void*)&result, &value, sizeof(To));
#elif __has_builtin(__builtin_bit_cast)
  return __builtin_bit_cast(To, value);
#else  // early releases of NVRTC 12
  To result;
  return *(To*)memcpy(&result, &value, sizeof(To));
#endif
}
template <class T>
DEV constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
DEV constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
DEV constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// For GPUs with no instruction for it: the top half of the result is x as a bf16, rounded to nearest even.
DEV u32 round_to_bf16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
}
