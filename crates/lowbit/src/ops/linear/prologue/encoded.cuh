// Encoded activations: a token's row is a run of chunks, each for 64 columns of int8 or e4m3, or for 256 of MXFP4.

#pragma once

// A span of 32 values, each worth scale * code. The sums are of those values, for formats with an offset.
struct alignas(16) Int8Span {
  f32 scale, sum, step_sums[2];
};

// Within a step of 16, word q of the codes holds the columns of quarter q, in the order 0, 2, 1, 3.
struct Int8Chunk {
  u32 codes[16];
  Int8Span spans[2];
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
