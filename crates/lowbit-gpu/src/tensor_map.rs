//! Descriptions of matrices for Hopper's bulk copies.

use crate::{Error, Result};

/// The hardware's description of a matrix and its tiles, from [`Gpu::tensor_map`](crate::Gpu::tensor_map).
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct TensorMap(pub(crate) [u64; 16]);

impl TensorMap {
    /// A placeholder for a map that the kernel does not use.
    pub const NULL: Self = Self([0; 16]);
}

/// How the 16-byte pieces of a tile's rows are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Swizzle {
    /// They stay in order.
    None,
    /// Within rows of 64 bytes.
    Bytes64,
    /// Within rows of 128 bytes.
    Bytes128,
}

/// A row-major matrix that is copied in tiles. Reads beyond its edges give zeros, and writes there are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorMapSpec {
    /// The first element, from [`In::address`](crate::In::address) or [`Out::address`](crate::Out::address).
    pub address: u64,
    /// 1, 2, 4 or 8.
    pub element_bytes: u32,
    /// Columns, then rows.
    pub dims: [u64; 2],
    /// The distance from one row to the next.
    pub row_stride_bytes: u64,
    /// A tile's columns, then its rows.
    pub tile: [u32; 2],
    /// A tile's layout in shared memory.
    pub swizzle: Swizzle,
}

impl TensorMapSpec {
    /// Names the rule that is broken, where the driver would only say "invalid value".
    pub(crate) fn check(&self) -> Result<()> {
        let tile_row = u64::from(self.tile[0]) * u64::from(self.element_bytes);
        let widest = match self.swizzle {
            Swizzle::None => u64::MAX,
            Swizzle::Bytes64 => 64,
            Swizzle::Bytes128 => 128,
        };
        let rules = [
            (matches!(self.element_bytes, 1 | 2 | 4 | 8), "an element must have 1, 2, 4 or 8 bytes"),
            (self.address.is_multiple_of(16), "the address must be a multiple of 16"),
            (self.row_stride_bytes.is_multiple_of(16), "the row stride must be a multiple of 16 bytes"),
            (self.row_stride_bytes < 1 << 40, "the row stride must be below 2^40 bytes"),
            (self.dims.iter().all(|dim| (1..=1 << 32).contains(dim)), "each dimension must be from 1 to 2^32"),
            (self.tile.iter().all(|side| (1..=256).contains(side)), "each side of a tile must be from 1 to 256"),
            (tile_row.is_multiple_of(16), "a tile's row must be a multiple of 16 bytes"),
            (tile_row <= widest, "a tile's row must not be wider than its swizzle"),
        ];
        rules.into_iter().try_for_each(|(holds, rule)| if holds { Ok(()) } else { Err(Error::TensorMap(rule)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broken_rules_are_named() {
        let good = TensorMapSpec {
            address: 256,
            element_bytes: 2,
            dims: [4096, 7],
            row_stride_bytes: 8192,
            tile: [64, 128],
            swizzle: Swizzle::Bytes128,
        };
        assert_eq!(good.check(), Ok(()));
        for (bad, word) in [
            (TensorMapSpec { address: 258, ..good }, "address"),
            (TensorMapSpec { row_stride_bytes: 8200, ..good }, "stride"),
            (TensorMapSpec { dims: [4096, 0], ..good }, "dimension"),
            (TensorMapSpec { swizzle: Swizzle::Bytes64, ..good }, "swizzle"),
        ] {
            assert!(bad.check().unwrap_err().to_string().contains(word));
        }
    }
}
