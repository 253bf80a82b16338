//! Moves of bits within a block at load, which put each where a decoder needs it.

/// A permutation of the bits of four or eight bytes.
pub(super) struct Shuffle {
    bytes: usize,
    /// For each nibble and each value of it, the bits that it becomes: forward, and back.
    tables: [[[u64; 16]; 16]; 2],
}

/// Takes the new place of each bit.
macro_rules! shuffle {
    ($bytes:literal, |$bit:ident| $place:expr) => {{
        let mut tables = [[[0; 16]; 16]; 2];
        let mut i = 0;
        while i < 8 * $bytes * 16 {
            let $bit = i / 16;
            let value = i % 16;
            let place: usize = $place;
            tables[0][$bit / 4][value] |= (value as u64 >> ($bit % 4) & 1) << place;
            tables[1][place / 4][value] |= (value as u64 >> (place % 4) & 1) << $bit;
            i += 1;
        }
        Shuffle { bytes: $bytes, tables }
    }};
}

/// A bit for each of 32 columns. That of byte `b` of word `w` of the codes goes to bit `w` of byte `b`.
pub(super) static COLUMN_BITS: Shuffle = shuffle!(4, |bit| bit % 4 * 8 + bit / 4);

/// Two bits for each of 16 columns. Those of byte `b` of word `w` of the codes become pair `w` of byte `b`.
pub(super) static COLUMN_PAIRS: Shuffle = shuffle!(4, |bit| bit / 2 % 4 * 8 + bit / 8 * 2 + bit % 2);

/// Where a lattice's decoder wants the sign of a column of one of a group's four runs: bit `run` of the column's nibble.
const fn sign(run: usize, column: usize) -> usize {
    nibble(column) + run
}

/// The place of a column's nibble in a run of eight: the first four are the low halves of the bytes.
pub(super) const fn nibble(column: usize) -> usize {
    column % 4 * 8 + column / 4 * 4
}

/// A byte of signs for each run.
pub(super) static EIGHT_SIGNS: Shuffle = shuffle!(4, |bit| sign(bit / 8, bit % 8));

/// Seven signs for each run. The top four bits, where the eighth signs would go, stay.
pub(super) static SEVEN_SIGNS: Shuffle = shuffle!(4, |bit| if bit < 28 { sign(bit / 7, bit % 7) } else { bit });

/// Four runs of a point's nine bits and seven signs. They become the points' low bytes, and then a word like that of
/// [`SEVEN_SIGNS`] with the points' ninth bits at its top.
pub(super) static IQ2_XS_RUNS: Shuffle = shuffle!(8, |bit| match (bit / 16, bit % 16) {
    (run, low @ ..8) => 8 * run + low,
    (run, 8) => 60 + run,
    (run, high) => 32 + sign(run, high - 9),
});

/// Four halves, each of four scales of three bits and a nibble of an f16. They become a word of the scales' low two
/// bits, a half of their top bits, and the f16.
pub(super) static IQ1_M_SCALES: Shuffle = shuffle!(8, |bit| match (bit / 16, bit % 16) {
    (half, top @ 12..) => 48 + 4 * half + top - 12,
    (half, low) if low % 3 == 2 => 32 + 4 * half + low / 3,
    (half, low) => 2 * (4 * half + low / 3) + low % 3,
});

impl Shuffle {
    /// Moves the bits at the start of `bytes`.
    pub fn apply(&self, bytes: &mut [u8]) {
        self.through(&self.tables[0], bytes);
    }

    pub fn undo(&self, bytes: &mut [u8]) {
        self.through(&self.tables[1], bytes);
    }

    fn through(&self, table: &[[u64; 16]; 16], bytes: &mut [u8]) {
        fn sized<const BYTES: usize>(table: &[[u64; 16]; 16], bytes: &mut [u8]) {
            let nibble = |i: usize| table[i][usize::from(bytes[i / 2] >> (i % 2 * 4) & 15)];
            let moved = (0..2 * BYTES).fold(0, |moved, i| moved | nibble(i));
            bytes[..BYTES].copy_from_slice(&moved.to_le_bytes()[..BYTES]);
        }
        if self.bytes == 4 { sized::<4>(table, bytes) } else { sized::<8>(table, bytes) }
    }
}
