//! A tensor's bytes, borrowed or owned.

use std::fmt;

use rayon::prelude::*;

use crate::error::{Error, Result, ensure, expect_len};
use crate::importance::Importance;
use crate::{Format, nvfp4};

/// The most dimensions that a tensor may have.
pub const MAX_RANK: usize = 8;

/// Values that one thread converts at a time: a whole number of blocks of any format, and few enough for the stack.
const PIECE: usize = 4096;
/// The fewest pieces whose decoding is worth handing to another thread.
const MIN_TASK_PIECES: usize = 16;

/// A named tensor whose bytes are known to match its format and shape. The bytes need not be aligned.
#[derive(Clone, Copy)]
pub struct TensorData<'a> {
    name: &'a str,
    format: Format,
    dims: [usize; MAX_RANK],
    rank: usize,
    bytes: &'a [u8],
    /// For `nvfp4`, the bytes of an f32 for each matrix.
    scales: Option<&'a [u8]>,
}

impl<'a> TensorData<'a> {
    /// Checks `bytes` against `shape`, which lists the slowest dimension first. Rows must be whole blocks.
    pub fn new(name: &'a str, format: Format, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let checked = byte_len(format, shape).and_then(|len| expect_len("bytes", len, bytes.len()));
        checked.map_err(|error| error.in_tensor(name))?;
        let mut dims = [0; MAX_RANK];
        dims[..shape.len()].copy_from_slice(shape);
        Ok(Self { name, format, dims, rank: shape.len(), bytes, scales: None })
    }

    /// A tensor in `nvfp4` with each of its matrices multiplied by an f32, as a GGUF file gives one that has a
    /// [tensor of scales](nvfp4::scale_name). Decoding, encoding and loading apply them; `bytes` does not.
    pub fn with_scales(self, scales: TensorData<'a>) -> Result<Self> {
        ensure!(self.format == Format::Nvfp4, "{self:?} is not in nvfp4, and so cannot have scales beside it");
        let count = self.matrix_count();
        let fits = scales.format == Format::F32 && scales.shape().iter().product::<usize>() == count;
        ensure!(fits, "{self:?} takes {count} f32 as its scales, not {scales:?}");
        Ok(Self { scales: Some(scales.bytes), ..self })
    }

    /// Whether its bytes stand for its values only [with scales](Self::with_scales).
    pub fn has_scales(&self) -> bool {
        self.scales.is_some()
    }

    /// If it has scales, the same values in `nvfp4_scaled`, whose blocks need nothing beside them.
    pub fn joined(&self) -> Option<TensorBuf> {
        let bytes = nvfp4::join(self.bytes, self.scales?);
        Some(TensorBuf { name: self.name.into(), format: Format::Nvfp4Scaled, shape: self.shape().into(), bytes })
    }

    pub(crate) fn matrix_count(&self) -> usize {
        self.shape()[..self.rank.saturating_sub(2)].iter().product()
    }

    /// The name, which errors quote.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// How the values are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The dimensions, slowest first.
    pub fn shape(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    /// The stored bytes, without any [scales](Self::has_scales) that lie beside them.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Decodes every value, in parallel.
    pub fn to_f32(&self) -> Vec<f32> {
        if let Some(joined) = self.joined() {
            return joined.data().to_f32();
        }
        let mut values = vec![0.0; self.shape().iter().product()];
        let pieces = self.bytes.par_chunks(piece_bytes(self.format)).zip(values.par_chunks_mut(PIECE));
        pieces.with_min_len(MIN_TASK_PIECES).for_each(|(bytes, values)| self.format.decode_blocks(bytes, values));
        values
    }

    /// Decodes the values of a tensor without scales in order, a few thousand at a time.
    pub(crate) fn decoded_pieces(&self) -> impl Iterator<Item = Vec<f32>> {
        self.bytes.chunks(piece_bytes(self.format)).map(|bytes| {
            let mut values = vec![0.0; bytes.len() / self.format.block_bytes() * self.format.block_len()];
            self.format.decode_blocks(bytes, &mut values);
            values
        })
    }

    /// The tensor's bytes in another format, encoded in parallel and without an f32 copy of the whole.
    ///
    /// Fails if a value is a NaN, an infinity or too large for `format`. A tensor that is in `format` already keeps
    /// its bytes, unless it has scales. The result has none, so `nvfp4` loses small weights that `nvfp4_scaled` keeps.
    pub fn encode(&self, format: Format) -> Result<Vec<u8>> {
        self.convert(format, None).map_err(|error| error.in_tensor(self.name))
    }

    /// [`encode`](Self::encode), with each column's squared error counted in proportion to its `importance`: the mean
    /// square of the activations that multiply it.
    ///
    /// `importance` has a value for each column, or for each column of each matrix in a stack of experts.
    pub fn encode_with_importance(&self, format: Format, importance: &[f32]) -> Result<Vec<u8>> {
        let encoded =
            Importance::new(self.shape(), importance).and_then(|weights| self.convert(format, Some(&weights)));
        encoded.map_err(|error| error.in_tensor(self.name))
    }

    fn convert(&self, format: Format, importance: Option<&Importance>) -> Result<Vec<u8>> {
        if let Some(joined) = self.joined() {
            return joined.data().convert(format, importance);
        }
        let mut out = vec![0; byte_len(format, self.shape())?];
        let pieces = self.bytes.par_chunks(piece_bytes(self.format)).zip(out.par_chunks_mut(piece_bytes(format)));
        let first_error = pieces.enumerate().find_map_first(|(i, (bytes, out))| {
            let values = &mut [0.0; PIECE][..out.len() / format.block_bytes() * format.block_len()];
            self.format.decode_blocks(bytes, values);
            let unfit = if format == self.format {
                out.copy_from_slice(bytes);
                values.iter().position(|value| !value.is_finite())
            } else {
                let weights = importance.map(|importance| importance.of(i * PIECE, values.len()));
                let block = format.encode_blocks(values, weights.as_deref(), out);
                let within = |block| (block * format.block_len()..).take(format.block_len());
                block.and_then(|block| within(block).max_by(|&a, &b| values[a].abs().total_cmp(&values[b].abs())))
            };
            unfit.map(|at| Error::Unencodable { format, index: i * PIECE + at, value: values[at] })
        });
        first_error.map_or(Ok(out), Err)
    }
}

impl fmt::Debug for TensorData<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorData({:?}, {}, {:?})", self.name, self.format, self.shape())
    }
}

/// A tensor that owns its bytes, as an importer makes it.
#[derive(Clone)]
pub struct TensorBuf {
    name: String,
    format: Format,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl TensorBuf {
    pub(crate) fn new(name: &str, format: Format, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        TensorData::new(name, format, shape, &bytes)?;
        Ok(Self { name: name.into(), format, shape: shape.into(), bytes })
    }

    /// The tensor, for loading, decoding or writing.
    pub fn data(&self) -> TensorData<'_> {
        TensorData::new(&self.name, self.format, &self.shape, &self.bytes).expect("`new` checked it")
    }

    /// Its blocks.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

impl fmt::Debug for TensorBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.data().fmt(f)
    }
}

fn piece_bytes(format: Format) -> usize {
    PIECE / format.block_len() * format.block_bytes()
}

/// The number of values in `shape`. An empty dimension does not excuse the others, so any partial product is safe.
pub(crate) fn value_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::Rank { rank: shape.len(), limit: MAX_RANK });
    }
    let widest_bytes = shape.iter().try_fold(size_of::<f64>(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
    widest_bytes.map(|_| shape.iter().product()).ok_or_else(|| Error::Overflow(shape.into()))
}

/// The bytes that a tensor takes.
pub(crate) fn byte_len(format: Format, shape: &[usize]) -> Result<usize> {
    let count = value_count(shape)?;
    format.row_bytes(shape.last().copied().unwrap_or(1))?;
    format.row_bytes(count)
}
