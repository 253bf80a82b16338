//! The tables that define the non-linear formats. They are ggml's (MIT licence).

/// The value of each code of `iq4_nl` and `iq4_xs`.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each E2M1 code, as `mxfp4` and `nvfp4` unpack it.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Half the value of each scale byte of `nvfp4`, in rising order up to the NaN at 0x7F, which ggml reads as zero. It
/// ignores the top bit, and reads the NaN that has it by the rule for numbers.
pub static NVFP4_FACTORS: [f32; 256] = {
    let mut factors = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        let low = byte % 128;
        let units = if low < 8 { low } else { (8 + low % 8) << (low / 8 - 1) };
        factors[byte] = if byte == 0x7F { 0.0 } else { units as f32 / 1024.0 };
        byte += 1;
    }
    factors
};

/// The points of `iq1_s` and `iq1_m`.
pub static IQ1_S_GRID: [[i8; 8]; 2048] = grid(include_str!("iq1_s.txt"), &[-1, 0, 1]);
/// The points of `iq2_xxs`.
pub static IQ2_XXS_GRID: [[i8; 8]; 256] = grid(include_str!("iq2_xxs.txt"), &[8, 25, 43]);
/// The points of `iq2_xs`.
pub static IQ2_XS_GRID: [[i8; 8]; 512] = grid(include_str!("iq2_xs.txt"), &[8, 25, 43]);
/// The points of `iq2_s`.
pub static IQ2_S_GRID: [[i8; 8]; 1024] = grid(include_str!("iq2_s.txt"), &[8, 25, 43]);
/// The points of `iq3_xxs`.
pub static IQ3_XXS_GRID: [[i8; 4]; 256] = grid(include_str!("iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62]);
/// The points of `iq3_s`.
pub static IQ3_S_GRID: [[i8; 4]; 512] = grid(include_str!("iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15]);

/// Eight signs from the low seven of `stored`: the eighth makes the number of set bits even.
pub const fn even_signs(stored: u8) -> u8 {
    let seven = stored & 0x7F;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Reads a word for each point, with a digit for each coordinate: its place in `levels`.
const fn grid<const DIM: usize, const POINTS: usize>(text: &str, levels: &[i8]) -> [[i8; DIM]; POINTS] {
    let mut grid = [[0; DIM]; POINTS];
    let mut filled = 0;
    let mut rest = text.as_bytes();
    while let [byte, tail @ ..] = rest {
        if byte.is_ascii_digit() {
            grid[filled / DIM][filled % DIM] = levels[(*byte - b'0') as usize];
            filled += 1;
        }
        rest = tail;
    }
    assert!(filled == DIM * POINTS);
    grid
}
