//! Moving elements between a view and the caller's slices.

use std::ops::Range;

use bytemuck::Pod;

use super::view::Memory;
use super::{DType, Element, Float, View, ViewMut, codec, with_float};
use crate::error::require;
use crate::stream::Queue;
use crate::{Error, Result, Stream};

/// A download costs about as much as this many more bytes in it.
const DOWNLOAD_OVERHEAD: usize = 64 << 10;

/// From a range of elements to the range of the `T`s that they are made of.
fn in_units<T>(dtype: DType) -> impl Fn(Range<usize>) -> Range<usize> + Copy {
    let units = dtype.size() / size_of::<T>();
    move |range| range.start * units..range.end * units
}

impl View<'_> {
    /// Waits for the stream and gives the elements in row-major order.
    pub fn to_vec<T: Element>(&self, stream: &Stream) -> Result<Vec<T>> {
        self.require_on(stream, "to_vec", "the tensor")?;
        require!(self.dtype == T::DTYPE, DType, "to_vec", "the tensor is {}, not {}", self.dtype, T::DTYPE);
        self.download(stream)
    }

    /// Like [`to_vec`](Self::to_vec), widening or decoding any type whose values f32 holds.
    pub fn to_f32_vec(&self, stream: &Stream) -> Result<Vec<f32>> {
        let dtype = self.dtype;
        self.require_on(stream, "to_f32_vec", "the tensor")?;
        require!(dtype.fits_f32(), DType, "to_f32_vec", "the tensor is {dtype}, which f32 cannot hold");
        if dtype.is_float() {
            return with_float!(dtype, T => Ok(self.download::<T>(stream)?.into_iter().map(Float::to_f32).collect()));
        }
        let bytes = self.download(stream)?;
        let mut values = vec![0.0; self.layout.count() * dtype.block_len()];
        for (element, values) in bytes.chunks(dtype.size()).zip(values.chunks_mut(dtype.block_len())) {
            codec::decode(dtype, element, values);
        }
        Ok(values)
    }

    /// Like [`to_vec`](Self::to_vec), for elements of any type.
    pub fn to_bytes(&self, stream: &Stream) -> Result<Vec<u8>> {
        self.require_on(stream, "to_bytes", "the tensor")?;
        self.download(stream)
    }

    /// The elements, each as one or more `T`s. The caller has checked the device.
    pub(crate) fn download<T: Pod>(&self, stream: &Stream) -> Result<Vec<T>> {
        let size = size_of::<T>();
        let units = in_units::<T>(self.dtype);
        let span = units(self.layout.span());
        let len = units(0..self.layout.count()).end;
        let runs = || self.layout.runs().map(units);
        // A broadcast view can have more elements than any memory.
        let mut values = Vec::new();
        values.try_reserve_exact(len).map_err(|_| Error::no_host_memory(len.saturating_mul(size_of::<T>())))?;
        let gather = |memory: &[T]| {
            runs().for_each(|run| values.extend(&memory[run.start - span.start..run.end - span.start]));
            values
        };
        let (Memory::Gpu(buffer), Queue::Gpu(queue), false) = (self.memory, &stream.queue, span.is_empty()) else {
            stream.synchronize()?;
            return Ok(if span.is_empty() { Vec::new() } else { gather(bytemuck::cast_slice(self.host_bytes())) });
        };
        let download = |range: Range<usize>| -> Result<Vec<T>> {
            let mut values = vec![T::zeroed(); range.len()];
            queue.download(buffer, range.start * size, bytemuck::cast_slice_mut(&mut values))?;
            Ok(values)
        };
        match runs().count() {
            1 => download(span),
            count if span.len().saturating_sub(len) * size <= count * DOWNLOAD_OVERHEAD => {
                Ok(gather(&download(span.clone())?))
            }
            _ => Ok(runs().map(download).collect::<Result<Vec<_>>>()?.concat()),
        }
    }
}

impl ViewMut<'_> {
    /// Sets the elements, given in row-major order, after the stream's work so far.
    pub fn copy_from_slice<T: Element>(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        const OP: &str = "copy_from_slice";
        require!(self.dtype == T::DTYPE, DType, OP, "the tensor is {}, not {}", self.dtype, T::DTYPE);
        self.require_room(stream, OP, values.len())?;
        self.upload(stream, bytemuck::cast_slice(values))
    }

    /// Like [`copy_from_slice`](Self::copy_from_slice), rounding or encoding to any type whose values f32 holds.
    pub fn copy_from_f32(&mut self, stream: &Stream, values: &[f32]) -> Result<()> {
        let dtype = self.dtype;
        require!(dtype.fits_f32(), DType, "copy_from_f32", "the tensor is {dtype}, which f32 cannot hold");
        self.require_room(stream, "copy_from_f32", values.len())?;
        if dtype.is_float() {
            return with_float!(dtype, T => {
                self.copy_from_slice(stream, &values.iter().map(|&value| Float::from_f32(value)).collect::<Vec<T>>())
            });
        }
        let mut bytes = vec![0; self.layout.count() * dtype.size()];
        for (values, element) in values.chunks(dtype.block_len()).zip(bytes.chunks_mut(dtype.size())) {
            codec::encode(dtype, values, element);
        }
        self.upload(stream, &bytes)
    }

    /// Like [`copy_from_slice`](Self::copy_from_slice), for elements of any type. The bytes need not be aligned.
    pub fn copy_from_bytes(&mut self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        const OP: &str = "copy_from_bytes";
        let fits = bytes.len() == self.layout.count() * self.dtype.size();
        require!(fits, Shape, OP, "{} bytes do not make the shape {:?} of {}", bytes.len(), self.shape(), self.dtype);
        self.require_on(stream, OP, "the tensor")?;
        self.upload(stream, bytes)
    }

    fn require_room(&self, stream: &Stream, op: &'static str, len: usize) -> Result<()> {
        let fits = len == self.layout.count() * self.dtype.block_len();
        require!(fits, Shape, op, "{len} values do not make the shape {:?} of {}", self.shape(), self.dtype);
        self.require_on(stream, op, "the tensor")
    }

    /// The caller has checked the device and the number of bytes.
    pub(crate) fn upload(&mut self, stream: &Stream, mut bytes: &[u8]) -> Result<()> {
        let layout = self.layout;
        let start = self.layout.offset() * self.dtype.size();
        for run in layout.runs().map(in_units::<u8>(self.dtype)) {
            let piece;
            (piece, bytes) = bytes.split_at(run.len());
            if let (Memory::Gpu(buffer), Queue::Gpu(queue)) = (&self.memory, &stream.queue) {
                queue.upload(buffer, run.start, piece)?;
            } else {
                self.host_bytes()[run.start - start..][..piece.len()].copy_from_slice(piece);
            }
        }
        Ok(())
    }
}
