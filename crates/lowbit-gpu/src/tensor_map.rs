//! Descriptions of matrices for TMA.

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

/// A row-major matrix, or a batch of them, that is copied in tiles. Reads beyond its edges give zeros, and writes there
/// are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorMapSpec<'a> {
    /// The first element, from [`In::address`](crate::In::address) or [`Out::address`](crate::Out::address).
    pub address: u64,
    /// 1, 2, 4 or 8.
    pub element_bytes: u32,
    /// Columns, then rows, then up to three dimensions of a batch.
    pub dims: &'a [u64],
    /// The step of each dimension but the first.
    pub stride_bytes: &'a [u64],
    /// A tile's columns, then its rows.
    pub tile: [u32; 2],
    /// A tile's layout in shared memory.
    pub swizzle: Swizzle,
}

impl TensorMapSpec<'_> {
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
            ((2..=5).contains(&self.dims.len()), "there must be from 2 to 5 dimensions"),
            (self.stride_bytes.len() + 1 == self.dims.len(), "each dimension but the first must have a stride"),
            (self.stride_bytes.iter().all(|step| step.is_multiple_of(16)), "a stride must be a multiple of 16 bytes"),
            (self.stride_bytes.iter().all(|&step| step < 1 << 40), "a stride must be below 2^40 bytes"),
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
            dims: &[4096, 7],
            stride_bytes: &[8192],
            tile: [64, 128],
            swizzle: Swizzle::Bytes128,
        };
        assert_eq!(good.check(), Ok(()));
        for (bad, word) in [
            (TensorMapSpec { address: 258, ..good }, "address"),
            (TensorMapSpec { stride_bytes: &[8200], ..good }, "stride"),
            (TensorMapSpec { dims: &[4096, 7, 2], ..good }, "have a stride"),
            (TensorMapSpec { dims: &[4096, 0], ..good }, "dimension"),
            (TensorMapSpec { swizzle: Swizzle::Bytes64, ..good }, "swizzle"),
        ] {
            assert!(bad.check().unwrap_err().to_string().contains(word));
        }
    }
}
