// A weight as `Requantize` writes it, for activations of `HadamardInt8`.

#pragma once

// Tiles of int8, in the order of any weight's, and then an f32 scale for each of their rows. A tile's rows are swizzled
// as TMA would, so four tiles in shared memory are an operand of wgmma.
struct Requantized {
  static constexpr int DEPTH = 128, BYTES = 16 * DEPTH, CODEBOOK_BYTES = 0;

  static DEV u32 byte_of(u32 line, u32 column) { return line * DEPTH + (column ^ line % 8 * 16); }
};
