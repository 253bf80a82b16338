//! Moving elements between a view and the caller's slices.

use super::view::Memory;
use super::{Element, Float, View, ViewMut, with_float};
use crate::error::require;
use crate::stream::Queue;
use crate::{Result, Stream};

/// A download costs about as much as this many more bytes in it.
const DOWNLOAD_OVERHEAD: usize = 64 << 10;

impl View<'_> {
    /// Waits for the stream and gives the elements in row-major order.
    pub fn to_vec<T: Element>(&self, stream: &Stream) -> Result<Vec<T>> {
        self.require_on(stream, "to_vec", "the tensor")?;
        require!(self.dtype == T::DTYPE, DType, "to_vec", "the tensor is {}, not {}", self.dtype, T::DTYPE);
        let (size, span) = (size_of::<T>(), self.layout.span());
        let gather = |memory: &[T]| {
            let mut values = Vec::with_capacity(self.layout.count());
            self.layout.runs().for_each(|run| values.extend(&memory[run.start - span.start..run.end - span.start]));
            values
        };
        let (Memory::Gpu(buffer), Queue::Gpu(queue), false) = (self.memory, &stream.queue, span.is_empty()) else {
            stream.synchronize()?;
            return Ok(if span.is_empty() { Vec::new() } else { gather(self.host()) });
        };
        let download = |range: std::ops::Range<usize>| -> Result<Vec<T>> {
            let mut values = vec![T::zeroed(); range.len()];
            queue.download(buffer, range.start * size, bytemuck::cast_slice_mut(&mut values))?;
            Ok(values)
        };
        match self.layout.runs().count() {
            1 => download(span),
            runs if (span.len() - self.layout.count()) * size <= runs * DOWNLOAD_OVERHEAD => {
                Ok(gather(&download(span.clone())?))
            }
            _ => Ok(self.layout.runs().map(download).collect::<Result<Vec<_>>>()?.concat()),
        }
    }

    /// Like [`to_vec`](Self::to_vec), widening any float type to f32.
    pub fn to_f32_vec(&self, stream: &Stream) -> Result<Vec<f32>> {
        self.require_floats(stream, "to_f32_vec", "the tensor")?;
        with_float!(self.dtype, T => Ok(self.to_vec::<T>(stream)?.into_iter().map(Float::to_f32).collect()))
    }
}

impl ViewMut<'_> {
    /// Sets the elements, given in row-major order, after the stream's work so far.
    pub fn copy_from_slice<T: Element>(&mut self, stream: &Stream, mut values: &[T]) -> Result<()> {
        const OP: &str = "copy_from_slice";
        self.require_on(stream, OP, "the tensor")?;
        require!(self.dtype == T::DTYPE, DType, OP, "the tensor is {}, not {}", self.dtype, T::DTYPE);
        let (layout, len) = (self.layout, values.len());
        require!(len == layout.count(), Shape, OP, "{len} values do not make the shape {:?}", self.shape());
        for run in layout.runs() {
            let piece;
            (piece, values) = values.split_at(run.len());
            if let (Memory::Gpu(buffer), Queue::Gpu(queue)) = (&self.memory, &stream.queue) {
                queue.upload(buffer, run.start * size_of::<T>(), bytemuck::cast_slice(piece))?;
            } else {
                self.host()[run.start - layout.offset()..][..piece.len()].copy_from_slice(piece);
            }
        }
        Ok(())
    }

    /// Like [`copy_from_slice`](Self::copy_from_slice), rounding to the view's float type.
    pub fn copy_from_f32(&mut self, stream: &Stream, values: &[f32]) -> Result<()> {
        self.require_floats(stream, "copy_from_f32", "the tensor")?;
        with_float!(self.dtype, T => {
            self.copy_from_slice(stream, &values.iter().map(|&value| Float::from_f32(value)).collect::<Vec<T>>())
        })
    }
}
