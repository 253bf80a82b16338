// Encoded activations: a token's row is a run of chunks, each for 64 columns of int8 or e4m3, or for 256 of MXFP4.

#pragma once

// Two spans of 32 values. Within a step of 16, word q of the codes holds the columns of quarter q, in the order 0, 2,
// 1, 3.
struct alignas(16) Int8Chunk {
  u32 codes[16];
  // A value is worth its span's scale times its code.
  Vec<f32, 2> scales;
  // For formats with an offset: the sums of each span's values, and of those in its first step.
  Vec<f32, 2> sums, first_step_sums;
  Vec<bf16, 2> rounded_sums;

  DEV void set_span(int span, f32 scale, f32 sum, f32 first_step_sum) {
    scales[span] = scale;
    sums[span] = sum;
    first_step_sums[span] = first_step_sum;
    rounded_sums[span] = from_f32<bf16>(sum);
  }
};

struct e4m3;
// A weight's code c meets e4m3 as the byte c, which up to 16 is worth c / 512. A span's scale makes up for that, and
// for FNUZ reading both sides as half as much.
[[maybe_unused]] constexpr f32 E4M3_UNIT = Matrix::FP8 == Fp8::FNUZ ? 2048 : 512;

struct e2m1;
// Word q of a block holds its pairs of columns q, q + 4, q + 8 and q + 12, as a weight's does.
struct Mxfp4Chunk {
  Vec<u32, 4> blocks[8];
  u8 scales[8];
};

// For wgmma a row has no chunks. It is codes of e4m3 in the order of an `Int8Chunk`'s, and then their one
// scale.
struct TokenFp8;

// Likewise, but the codes are int8 in the order of their columns, after a Hadamard transform of each run of so many.
// The transform is not normalised.
struct HadamardInt8;
[[maybe_unused]] constexpr int HADAMARD_WIDTH = 64;

// Four values times a factor, rounded to int8, in whose range they must be.
DEV u32 pack_int8(Vec<f32, 4> values, f32 factor) {
  // The last bit of this sum is worth one.
  const auto code = [&](int i) { return bit_cast<u32>(fma(values[i], factor, 0x1.8p23f)); };
  return permute_bytes(permute_bytes(code(0), code(1), 0x40), permute_bytes(code(2), code(3), 0x40), 0x5410);
}
