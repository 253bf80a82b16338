//! A layer's channel scales and Givens rotations, and what they do to activations and to weights.

use std::fmt;
use std::ops::Range;

use half::f16;
use rayon::prelude::*;

use super::{GROUP, MAX_ROUNDS};
use crate::error::{Error, Result, ensure, expect_len};
use crate::safetensors::{self, RawInfo};
use crate::{Format, TensorBuf, TensorData};

/// A scale for each of K channels, and then rounds in each of which every channel is rotated with one of its group.
#[derive(Clone, PartialEq)]
pub struct RotationData {
    scales: Vec<f32>,
    /// `[rounds, K / 2]`, as is `rotations`.
    angles: Vec<f32>,
    rotations: Vec<Givens>,
}

/// A Givens rotation: it takes the values `(a, b)` of two channels to `(a cos + b sin, b cos − a sin)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Givens {
    /// Their numbers within their group.
    pub channels: [u8; 2],
    /// The cosine of the angle.
    pub cos: f32,
    /// Its sine.
    pub sin: f32,
}

impl Givens {
    pub(super) fn new(channels: [u8; 2], angle: f32) -> Self {
        let (sin, cos) = f64::from(angle).sin_cos();
        Self { channels, cos: cos as f32, sin: sin as f32 }
    }

    #[inline(always)]
    pub(super) fn apply(self, [a, b]: [f32; 2]) -> [f32; 2] {
        [a * self.cos + b * self.sin, b * self.cos - a * self.sin]
    }
}

impl RotationData {
    /// From the arrays of a checkpoint: `channel_scales` is `[K]`, `pairs` is `[krot, K]` and `theta`, in radians,
    /// `[krot, K / 2]`. K must be a positive multiple of 128 and `krot` from 1 to 8.
    pub fn new(channel_scales: &[f32], pairs: &[i16], theta: &[f32]) -> Result<Self> {
        let (k, rounds) = (channel_scales.len(), pairs.len() / channel_scales.len().max(1));
        ensure!(k > 0 && k % GROUP == 0, "a rotation has {k} channels, which is no positive multiple of {GROUP}");
        ensure!((1..=MAX_ROUNDS).contains(&rounds), "krot is {rounds}, not from 1 to {MAX_ROUNDS}");
        expect_len("entries of pairs", rounds * k, pairs.len())?;
        expect_len("angles in theta", rounds * k / 2, theta.len())?;
        for (name, values) in [("channel_scales", channel_scales), ("theta", theta)] {
            ensure!(values.iter().all(|value| value.is_finite()), "{name} holds a NaN or an infinity");
        }
        for (index, group) in pairs.chunks(GROUP).enumerate() {
            let seen = group.iter().fold(0, |seen, &channel| seen | 1u128.unbounded_shl(channel as u32));
            let round = index / (k / GROUP);
            let group = index % (k / GROUP);
            ensure!(seen == u128::MAX, "the pairs of round {round}, group {group} are no permutation of 0 to 127");
        }
        let rotations =
            pairs.chunks(2).zip(theta).map(|(pair, &angle)| Givens::new([pair[0] as u8, pair[1] as u8], angle));
        Ok(Self { scales: channel_scales.into(), angles: theta.into(), rotations: rotations.collect() })
    }

    /// The tensors in which a checkpoint stores one.
    #[doc(hidden)]
    pub fn tensors(prefix: &str, rounds: usize, k: usize) -> [RawInfo; 3] {
        [("channel_scales", "f16", [1, k]), ("pairs", "i16", [rounds, k]), ("theta", "f16", [rounds, k / 2])]
            .map(|(name, dtype, shape)| RawInfo::new(format!("{prefix}{name}"), dtype, &shape))
    }

    /// Reads `channel_scales`, `pairs` and `theta`, whose names follow `prefix`: a module's name and a dot, or for
    /// all of a layer's experts one that ends in `gate_up_weight_` or `down_weight_`.
    ///
    /// The floats may be of any type, and the scales of the shape `[K]`.
    pub fn read(file: &safetensors::File, prefix: &str, rounds: usize, k: usize) -> Result<Self> {
        let [scales, pairs, theta] = Self::tensors(prefix, rounds, k);
        let floats = |RawInfo { name, shape, .. }: &RawInfo| {
            let tensor = file.tensor(name)?;
            let flat = shape.strip_prefix(&[1]);
            let found = tensor.shape();
            ensure!(found == shape || Some(found) == flat, "tensor {name:?} has shape {found:?}, not {shape:?}");
            Ok(tensor.to_f32())
        };
        let pairs = Vec::from_iter(file.raw(&pairs)?.as_chunks().0.iter().copied().map(i16::from_le_bytes));
        Self::new(&floats(&scales)?, &pairs, &floats(&theta)?).map_err(|error| error.in_tensor(&format!("{prefix}*")))
    }

    /// The bytes of each of its [`tensors`](Self::tensors).
    #[doc(hidden)]
    pub fn export(&self) -> [Vec<u8>; 3] {
        let halves = |values: &[f32]| values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
        let pairs = self.rotations.iter().flat_map(|givens| [givens.channels[0], 0, givens.channels[1], 0]).collect();
        [halves(&self.scales), pairs, halves(&self.angles)]
    }

    /// The rotation that goes with these columns of the weight, which are whole groups of 128.
    pub fn part(&self, columns: Range<usize>) -> Result<Self> {
        let k = self.scales.len();
        let Range { start, end } = columns;
        let is_groups = start < end && end <= k && start % GROUP == 0 && end % GROUP == 0;
        ensure!(is_groups, "the channels {start}..{end} are no whole groups of {GROUP} among {k}");
        let pairs = (0..self.rotations.len()).filter(|pair| (start..end).contains(&(2 * pair % k)));
        let (angles, rotations) = pairs.map(|pair| (self.angles[pair], self.rotations[pair])).unzip();
        Ok(Self { scales: self.scales[start..end].into(), angles, rotations })
    }

    /// What each of the K channels is multiplied by.
    pub fn channel_scales(&self) -> &[f32] {
        &self.scales
    }

    /// The 64 Givens rotations of each round in one group.
    #[doc(hidden)]
    pub fn rounds(&self, group: usize) -> impl DoubleEndedIterator<Item = &[Givens]> + ExactSizeIterator {
        self.rotations.chunks(self.scales.len() / 2).map(move |round| &round[group * GROUP / 2..][..GROUP / 2])
    }

    /// Scales and rotates a row of K activations.
    pub fn apply(&self, row: &mut [f32]) -> Result<()> {
        expect_len("activations", self.scales.len(), row.len())?;
        row.iter_mut().zip(&self.scales).for_each(|(value, scale)| *value *= scale);
        self.rotate(row, Givens::apply);
        Ok(())
    }

    #[inline(always)]
    fn rotate(&self, row: &mut [f32], apply: impl Fn(Givens, [f32; 2]) -> [f32; 2]) {
        for (index, group) in row.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            self.rounds(index).for_each(|round| rotate_group(group, round, &apply));
        }
    }

    /// The weight that goes with this rotation: each row over the scales, rotated, and encoded.
    ///
    /// `importance` is as in [`TensorData::encode_with_importance`], for the activations before the rotation.
    pub fn encode(&self, weight: TensorData, format: Format, importance: Option<&[f32]>) -> Result<TensorBuf> {
        let k = self.require_columns(weight)?;
        let mut weights = super::fit::column_importance(weight, importance)?;
        weights.iter_mut().zip(&self.scales).for_each(|(weight, scale)| *weight *= scale * scale);
        // As if the channels were independent.
        let mixed = |givens: Givens, a: f32, b: f32| a * givens.cos * givens.cos + b * givens.sin * givens.sin;
        self.rotate(&mut weights, |givens, [a, b]| [mixed(givens, a, b), mixed(givens, b, a)]);
        self.map_rows(weight, format, |index, row, out| {
            let unfit = |at: usize, value| Error::Unencodable { format, index: index * k + at, value };
            if let Some(at) = row.iter().position(|value| !value.is_finite()) {
                return Err(unfit(at, row[at]));
            }
            row.iter_mut().zip(&self.scales).for_each(|(value, scale)| *value /= scale);
            self.rotate(row, Givens::apply);
            if let Some(block) = format.encode_blocks(row, Some(&weights), out) {
                let at = block * format.block_len();
                return Err(unfit(at, row[at]));
            }
            Ok(())
        })
    }

    /// The f32 weight that does to plain activations what `weight` does to rotated ones.
    pub fn restore(&self, weight: TensorData) -> Result<TensorBuf> {
        self.require_columns(weight)?;
        self.map_rows(weight, Format::F32, |_, row, out| {
            for (index, group) in row.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                let back = |givens: Givens, pair| Givens { sin: -givens.sin, ..givens }.apply(pair);
                self.rounds(index).rev().for_each(|round| rotate_group(group, round, back));
            }
            row.iter_mut().zip(&self.scales).for_each(|(value, scale)| *value *= scale);
            Format::F32.encode(row, out)
        })
    }

    fn require_columns(&self, weight: TensorData) -> Result<usize> {
        let k = self.scales.len();
        ensure!(weight.shape().last() == Some(&k), "{weight:?} does not have the rotation's {k} columns");
        Ok(k)
    }

    /// `convert` takes each row's number and values, and writes its bytes.
    fn map_rows(
        &self,
        weight: TensorData,
        format: Format,
        convert: impl Fn(usize, &mut [f32], &mut [u8]) -> Result<()> + Sync,
    ) -> Result<TensorBuf> {
        let joined = weight.joined();
        let weight = joined.as_ref().map_or(weight, TensorBuf::data);
        let k = self.scales.len();
        let rows = weight.bytes().par_chunks(weight.format().row_bytes(k)?);
        let row_bytes = format.row_bytes(k)?;
        let mut bytes = vec![0; rows.len() * row_bytes];
        let first_error =
            rows.zip(bytes.par_chunks_mut(row_bytes)).enumerate().find_map_first(|(index, (from, to))| {
                let mut row = vec![0.0; k];
                weight.format().decode_blocks(from, &mut row);
                convert(index, &mut row, to).err()
            });
        if let Some(error) = first_error {
            return Err(error.in_tensor(weight.name()));
        }
        TensorBuf::new(weight.name(), format, weight.shape(), bytes)
    }
}

#[inline(always)]
fn rotate_group(group: &mut [f32; GROUP], round: &[Givens], apply: impl Fn(Givens, [f32; 2]) -> [f32; 2]) {
    for &givens in round {
        let [i, j] = givens.channels.map(|channel| usize::from(channel) % GROUP);
        [group[i], group[j]] = apply(givens, [group[i], group[j]]);
    }
}

impl fmt::Debug for RotationData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RotationData({} channels, {} rounds)", self.scales.len(), self.rounds(0).len())
    }
}
