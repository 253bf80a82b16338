//! The tables that define the non-linear formats. They are ggml's (MIT licence).

/// The value of each code of `iq4_nl` and `iq4_xs`.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each E2M1 code, as `mxfp4` and `nvfp4` unpack it.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
