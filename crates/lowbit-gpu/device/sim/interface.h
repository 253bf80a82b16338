// What a simulated kernel calls in the simulator's library, which is compiled once and shared by all kernels.

#define SIM_EXPORT __attribute__((visibility("default")))

// Unrolling only keeps arrays in a GPU's registers. On the host it would multiply the time to compile.
#undef UNROLL
#define UNROLL

namespace sim {

// What a kernel's library exports.
struct Program {
  void (*run)(const void* args, u8* shared);
  const u8 *image_start, *image_end;
};

enum class Element { F16, Bf16, I8, U8, E4m3, E4m3Fnuz };

// How a matrix instruction's operands lie in the lanes, with the bytes of its depth. matrix.cpp describes each.
enum class Layout { Mma16x8x32, Mma16x8x16, Mma8x8x16, Mfma32, Mfma16, Rdna3x32, Rdna3x16, Rdna4x32, Rdna4x16 };

// Only integer operands may differ from each other, or have their sums clamped.
struct Instruction {
  Layout layout;
  Element a, b = a;
  bool clamp = false;
};

// The type of a block-scaled instruction's scales, and the values under each.
enum class Scales { Ue8m0By32, Ue4m3By16 };

#pragma GCC visibility push(default)

[[gnu::const]] u32 thread_index();
[[gnu::const]] u32 block_index();
[[gnu::const]] u32 block_threads();
[[gnu::const]] u32 block_count();

[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

void sync_block();

// The host's clock. It lets other streams run first, since a kernel reads it when it waits for one.
u64 nanoseconds();

// Every lane of the wave must make the same one of these calls.
void sync_wave();
u32 shuffle(u32 value, int lane);
// A bit for each lane.
u64 ballot(bool value);
void load_matrices(u32 words[4], const void* row, bool transposed);
void multiply(Instruction instruction, void* sums, const void* a, const void* b);
// gfx950's scaled MFMA of 16 by 16 by 128 on E2M1. An operand is four words of codes, and then its scale.
void multiply_mxfp4(void* sums, const u32 a[5], const u32 b[5]);
// PTX's block-scaled mma of 16 by 8 by 64 on E2M1, with zeros for the selectors of its scales.
void multiply_block_scaled(Scales kind, void* sums, const u32 a[4], u32 a_scales, const u32 b[2], u32 b_scales);

// A copy's 16 bytes land only in the `await_copies` that covers its batch.
void copy_async(void* shared, const void* global, u32 bytes);
void commit_copies();
void await_copies(int pending);

[[gnu::const]] u32 round_pair(Element element, f32 low, f32 high);
[[gnu::const]] u32 round_to_e2m1(f32 x);
[[gnu::const]] u32 fma_pair(Element element, u32 a, u32 b, u32 c);
[[gnu::const]] i32 dot4(Element of_a, u32 a, Element of_b, u32 b, i32 sum, bool clamp);
// Subnormal results are zero.
[[gnu::const]] f32 exp2_flushed(f32 x);
[[gnu::const]] f32 log2_flushed(f32 x);
[[gnu::const]] f32 reciprocal_flushed(f32 x);

#pragma GCC visibility pop

}  // namespace sim
