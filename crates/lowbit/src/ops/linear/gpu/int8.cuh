// Activations encoded to int8: a token's row is a run of chunks, each for 64 columns.

// A span of 32 values, each worth scale * code. The sums are of those values, for formats with an offset.
struct alignas(16) Int8Span {
  f32 scale, sum, step_sums[2];
};

// Within a step of 16, word q of the codes holds the columns of quarter q, in the order 0, 2, 1, 3.
struct Int8Chunk {
  u32 codes[16];
  Int8Span spans[2];
};
