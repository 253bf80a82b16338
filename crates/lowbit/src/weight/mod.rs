//! Matrices that are packed once, for one device.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
pub(crate) mod cpu;
mod experts;
mod export;
pub(crate) mod gpu;
mod rotation;

use std::fmt;
use std::ops::Range;

pub use experts::Experts;
pub(crate) use experts::{GATE_RUN, MAX_EXPERTS};
use lowbit_formats::nvfp4;
pub use rotation::Rotation;

use crate::error::require;
use crate::stream::Queue;
use crate::{Device, Error, Format, Result, Stream, TensorData};

/// Kernels count rows and columns in 32 bits, with room to round them up. Offsets are 64 bits.
pub(crate) const MAX_EXTENT: usize = 1 << 30;

/// On the CPU a strip is about a sixteenth of its matrix, and at most about this large: allocators keep what is freed.
const STRIP_BYTES: usize = 1 << 20;
/// For a GPU the host keeps no copy, and has to wait for the upload of each strip.
const GPU_STRIP_BYTES: usize = 16 << 20;
// A strip of whole panels is one of whole tiles too.
const _: () = assert!(cpu::PANEL.is_multiple_of(gpu::TILE_ROWS));

/// Gives the blocks of a row, or nothing for a row of zeros.
type Rows<'a> = &'a (dyn Fn(usize) -> &'a [u8] + Sync + 'a);

/// A matrix of N rows (outputs) by K columns (inputs) in any [`Format`].
///
/// Loading reorders its bits, without loss, into what the device's matrix instructions want. That one copy serves
/// every op and every batch size.
pub struct Weight {
    format: Format,
    /// As they are packed, so twice the outputs if it is gated.
    rows: usize,
    columns: usize,
    pub(crate) gated: bool,
    packed: Packed,
}

enum Packed {
    Cpu(cpu::Packed),
    Gpu(gpu::Packed),
}

impl Weight {
    /// Packs a tensor of shape `[N, K]` for the stream's device. When this returns, any stream may use it.
    ///
    /// A tensor in `nvfp4` [with scales](TensorData::with_scales) becomes a weight in `nvfp4_scaled`.
    pub fn load(stream: &Stream, data: TensorData) -> Result<Self> {
        let whole = |dim| 0..data.shape().get(dim).copied().unwrap_or(0);
        Self::load_part(stream, data, whole(0), whole(1))
    }

    /// Like [`load`](Self::load), for a matrix that has yet to be converted or joined, and so need never be in memory
    /// twice. `strip` is asked for the blocks of one range of rows after another.
    ///
    /// ```
    /// # use lowbit::{Device, Format, TensorData, Weight};
    /// # let stream = Device::cpu().stream()?;
    /// let weight = Weight::load_strips(&stream, "up", Format::Q4_0, [100, 64], |rows| {
    ///     let floats = vec![0; 4 * rows.len() * 64];
    ///     let strip = TensorData::new("up", Format::F32, &[rows.len(), 64], &floats)?;
    ///     Ok::<_, lowbit::Error>(strip.encode(Format::Q4_0)?)
    /// })?;
    /// assert_eq!(weight.rows(), 100);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    pub fn load_strips<E: From<Error>>(
        stream: &Stream,
        name: &str,
        format: Format,
        shape @ [rows, columns]: [usize; 2],
        mut strip: impl FnMut(Range<usize>) -> Result<Vec<u8>, E>,
    ) -> Result<Self, E> {
        let row_bytes = format.row_bytes(columns).map_err(Error::from)?;
        let mut weight = Self::unfilled(stream, name, format, shape)?;
        if stream.is_stand_in() {
            return Ok(weight);
        }
        let strip_rows = match weight.packed {
            Packed::Cpu(_) => (rows / 16).min(STRIP_BYTES / row_bytes.max(1)),
            Packed::Gpu(_) => GPU_STRIP_BYTES / row_bytes.max(1),
        };
        let step = strip_rows.max(1).next_multiple_of(cpu::PANEL);
        for part in (0..rows).step_by(step).map(|first| first..rows.min(first + step)) {
            let blocks = strip(part.clone())?;
            TensorData::new(name, format, &[part.len(), columns], &blocks).map_err(Error::from)?;
            weight.fill(stream, part, &|row| &blocks[row * row_bytes..][..row_bytes])?;
        }
        Ok(weight)
    }

    fn pack(stream: &Stream, name: &str, format: Format, shape: [usize; 2], source: Rows) -> Result<Self> {
        let mut weight = Self::unfilled(stream, name, format, shape)?;
        if !stream.is_stand_in() {
            weight.fill(stream, 0..shape[0], source)?;
        }
        Ok(weight)
    }

    fn unfilled(stream: &Stream, name: &str, format: Format, shape: [usize; 2]) -> Result<Self> {
        let [rows, columns] = shape;
        require!(rows.max(columns) <= MAX_EXTENT, Shape, "load", "`{name}` is {shape:?}; a side may be {MAX_EXTENT}");
        let packed = match &stream.queue {
            Queue::Cpu(cpu) => Packed::Cpu(cpu::Packed::zeros(cpu, format, rows, columns)?),
            Queue::Gpu(queue) => {
                let unsupported = || stream.device().unsupported(format!("the format {format} of `{name}`"));
                let layout = gpu::TileLayout::of(format).ok_or_else(unsupported)?;
                Packed::Gpu(gpu::Packed::new(queue, layout, rows, columns)?)
            }
        };
        Ok(Self { format, rows, columns, gated: false, packed })
    }

    fn fill(&mut self, stream: &Stream, rows: Range<usize>, source: Rows) -> Result<()> {
        match (&stream.queue, &mut self.packed) {
            (Queue::Cpu(cpu), Packed::Cpu(packed)) => packed.fill(cpu, rows, source),
            (Queue::Gpu(queue), Packed::Gpu(packed)) => packed.fill(queue, rows, source)?,
            _ => unreachable!("the weight was made for this stream"),
        }
        Ok(())
    }

    /// Encodes row-major values of shape `[N, K]` and loads them.
    ///
    /// For `nvfp4` the result is in `nvfp4_scaled`, unless the values need no scale.
    pub fn quantize(stream: &Stream, values: &[f32], shape: impl AsRef<[usize]>, format: Format) -> Result<Self> {
        let dense = TensorData::new("weight", Format::F32, shape.as_ref(), bytemuck::cast_slice(values))?;
        let (format, blocks) = nvfp4::scaled_if_needed(format, |format| dense.encode(format))?;
        Self::load(stream, TensorData::new("weight", format, shape.as_ref(), &blocks)?)
    }

    /// A weight on a GPU that has a shape and no values, and so costs nothing to pack.
    ///
    /// # Safety
    /// No kernel that is given it runs.
    #[cfg(feature = "diagnostics")]
    pub(crate) unsafe fn hollow(stream: &Stream, format: Format, [rows, columns]: [usize; 2]) -> Result<Self> {
        let mut weight = Self::load(stream, TensorData::new("weight", format, &[0, columns], &[])?)?;
        if let Packed::Gpu(packed) = &mut weight.packed {
            (weight.rows, packed.rows) = (rows, rows);
        }
        Ok(weight)
    }

    /// The format that it was loaded in.
    pub fn format(&self) -> Format {
        self.format
    }

    /// N, the number of outputs.
    pub fn rows(&self) -> usize {
        if self.gated { self.rows / 2 } else { self.rows }
    }

    /// K, the number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Whether it is from [`load_gated`](Self::load_gated).
    pub fn is_gated(&self) -> bool {
        self.gated
    }

    /// The memory that it takes on its device.
    pub fn packed_bytes(&self) -> usize {
        match &self.packed {
            Packed::Cpu(packed) => packed.bytes(),
            Packed::Gpu(packed) => packed.buffer.len(),
        }
    }

    /// The device that it is packed for.
    pub fn device(&self) -> Device {
        Device(self.gpu().cloned())
    }

    fn gpu(&self) -> Option<&lowbit_gpu::Gpu> {
        match &self.packed {
            Packed::Cpu(_) => None,
            Packed::Gpu(packed) => Some(packed.buffer.gpu()),
        }
    }

    /// Pairs the packed form with the stream's queue, or refuses a stream of another device.
    pub(crate) fn on<'a>(&'a self, stream: &'a Stream, op: &'static str) -> Result<Placed<'a>> {
        stream.require_here(op, "the weight", self.gpu())?;
        Ok(match (&stream.queue, &self.packed) {
            (Queue::Cpu(cpu), Packed::Cpu(packed)) => Placed::Cpu(cpu, packed),
            (Queue::Gpu(queue), Packed::Gpu(packed)) => Placed::Gpu(queue, packed),
            _ => unreachable!("the devices are equal"),
        })
    }
}

pub(crate) enum Placed<'a> {
    Cpu(&'a crate::cpu::Cpu, &'a cpu::Packed),
    Gpu(&'a lowbit_gpu::Stream, &'a gpu::Packed),
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gated = if self.gated { "gated " } else { "" };
        write!(f, "{gated}{} [{}, {}] on {}", self.format, self.rows(), self.columns, self.device())
    }
}
