//! Seeded inputs.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use super::Placement;
use crate::tensor::{Float, codec, with_float};
use crate::{DType, Error, Format, Result};

pub(crate) struct Random {
    rng: SmallRng,
    /// Whether the device computes nothing, so that encoding weights or multiplying them would be time lost.
    pub hollow: bool,
}

impl Random {
    pub fn named(name: &str) -> Self {
        Self::seeded(name, 0)
    }

    pub fn seeded(name: &str, seed: u64) -> Self {
        let seed = name.bytes().fold(seed, |seed: u64, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        Self { rng: SmallRng::seed_from_u64(seed), hollow: false }
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }

    /// From 1 to `most`, and as likely in any octave.
    pub fn size(&mut self, most: usize) -> usize {
        ((most as f64 + 1.0).powf(self.rng.random()) as usize).clamp(1, most.max(1))
    }

    /// Most are aligned, since the fastest kernels take no others.
    pub fn placement(&mut self) -> Placement {
        let step = self.pick(&[1, 2, 4, 8, 16, 16]);
        let spaced = Placement::Spaced { offset: step * self.below(20), gap: step * self.below(20) };
        self.pick(&[Placement::Plain, Placement::Plain, Placement::Transposed, spaced, spaced, spaced])
    }

    /// Standard normal values that `dtype` holds exactly.
    pub fn gaussian(&mut self, count: usize, dtype: DType) -> Vec<f32> {
        (0..count).map(|_| round_to(dtype, self.rng.sample(StandardNormal))).collect()
    }

    /// `count` normal values of deviation `scale`, encoded. Encoders are searches, so a few are drawn again and again.
    pub fn encoded(&mut self, format: Format, count: usize, scale: f32) -> Result<Vec<u8>> {
        let distinct = count.min(1 << 16);
        let values: Vec<f32> = self.gaussian(distinct, DType::F32).iter().map(|value| value * scale).collect();
        let mut pool = vec![0; format.row_bytes(distinct)?];
        // Zero bytes of MXFP4 have scales far above their values, and would send a matmul to other kernels.
        if !self.hollow || format == Format::Mxfp4 {
            format.encode(&values, &mut pool)?;
        }
        let size = format.block_bytes();
        let len = format.row_bytes(count)?;
        let mut blocks = Vec::new();
        blocks.try_reserve_exact(len).map_err(|_| Error::no_host_memory(len))?;
        while blocks.len() < len {
            let start = self.below(pool.len() / size) * size;
            blocks.extend(&pool[start..pool.len().min(start + (len - blocks.len()).min(256 * size))]);
        }
        if format == Format::Fp8 {
            // As in a checkpoint, a scale covers 128 columns.
            blocks.chunks_exact_mut(2 * size).for_each(|pair| pair.copy_within(..size_of::<f32>(), size));
        }
        Ok(blocks)
    }

    /// Blocks of random bits, which reach codes and signs that no encoder makes. Their values are finite.
    pub fn arbitrary(&mut self, format: Format, count: usize) -> Result<Vec<u8>> {
        let mut blocks = vec![0; format.row_bytes(count)?];
        let mut values = vec![0.0; format.block_len()];
        for block in blocks.chunks_mut(format.block_bytes()) {
            loop {
                self.rng.fill(block);
                format.decode(block, &mut values)?;
                if values.iter().all(|value| value.abs() < 1e4) {
                    break;
                }
            }
        }
        Ok(blocks)
    }
}

/// The nearest value of a float type.
pub(crate) fn round_to(dtype: DType, value: f32) -> f32 {
    with_float!(dtype, T => Float::to_f32(<T as Float>::from_f32(value)))
}

/// What a tensor of any type but u32 keeps of these values.
pub(crate) fn round_all(dtype: DType, values: &[f32]) -> Vec<f32> {
    if dtype.is_float() {
        return values.iter().map(|&value| round_to(dtype, value)).collect();
    }
    let mut values = values.to_vec();
    let mut element = vec![0; dtype.size()];
    for block in values.chunks_mut(dtype.block_len()) {
        codec::encode(dtype, block, &mut element);
        codec::decode(dtype, &element, block);
    }
    values
}
