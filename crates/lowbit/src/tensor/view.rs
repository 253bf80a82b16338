//! Borrowed, strided windows on a tensor or on the caller's own memory.

use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;
use lowbit_gpu::{Buffer, Gpu, In, Out};

use super::{DType, Element, Layout, MAX_RANK};
use crate::error::require;
use crate::{Device, Result, Stream};

/// What an op reads. `&Tensor` converts into it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) memory: Memory<'a, &'a [u8]>,
    pub(super) dtype: DType,
    pub(crate) layout: Layout,
}

/// What an op writes. `&mut Tensor` converts into it.
pub struct ViewMut<'a> {
    pub(super) memory: Memory<'a, &'a mut [u8]>,
    pub(super) dtype: DType,
    pub(crate) layout: Layout,
}

#[derive(Clone, Copy)]
pub(super) enum Memory<'a, Bytes> {
    Host(Bytes),
    Gpu(&'a Buffer),
}

macro_rules! common_to_views {
    ($View:ident) => {
        impl<'a> $View<'a> {
            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.dtype
            }

            /// The size of each dimension, slowest first.
            pub fn shape(&self) -> &[usize] {
                self.layout.shape()
            }

            /// The step of each dimension, in elements.
            pub fn strides(&self) -> &[usize] {
                self.layout.strides()
            }

            /// The device that holds the elements.
            pub fn device(&self) -> Device {
                Device(self.gpu().cloned())
            }

            /// Keeps a range of one dimension.
            pub fn narrow(self, dim: usize, range: Range<usize>) -> Result<Self> {
                Ok(Self { layout: self.layout.narrow("narrow", dim, range)?, ..self })
            }

            /// Keeps one index of a dimension, and drops the dimension.
            pub fn select(self, dim: usize, index: usize) -> Result<Self> {
                Ok(Self { layout: self.layout.select(dim, index)?, ..self })
            }

            /// Swaps two dimensions.
            pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
                Ok(Self { layout: self.layout.transpose(a, b)?, ..self })
            }

            /// Reorders the dimensions: dimension `i` of the result is dimension `order[i]` of this view.
            pub fn permute(self, order: impl AsRef<[usize]>) -> Result<Self> {
                Ok(Self { layout: self.layout.permute(order.as_ref())?, ..self })
            }

            /// The same elements under another shape. It never copies: where strides cannot express it, it fails.
            pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
                Ok(Self { layout: self.layout.reshape("reshape", shape.as_ref())?, ..self })
            }

            /// As a matrix whose rows are the last dimension.
            pub(crate) fn rows(self, op: &'static str) -> Result<Self> {
                Ok(Self { layout: self.layout.rows(op)?, ..self })
            }

            pub(crate) fn require_on(&self, stream: &Stream, op: &'static str, operand: &'static str) -> Result<()> {
                stream.require_here(op, operand, self.gpu())
            }

            /// Refuses anything but floats on the stream's device.
            pub(crate) fn require_floats(&self, stream: &Stream, op: &'static str, name: &'static str) -> Result<()> {
                require!(self.dtype.is_float(), DType, op, "{name} is {}, not f32, f16 or bf16", self.dtype);
                self.require_on(stream, op, name)
            }

            /// Refuses anything but u32 on the stream's device.
            pub(crate) fn require_indices(&self, stream: &Stream, op: &'static str, name: &'static str) -> Result<()> {
                require!(self.dtype == DType::U32, DType, op, "{name} is {}, not u32", self.dtype);
                self.require_on(stream, op, name)
            }

            /// Refuses blocks, and anything that is not on the stream's device.
            pub(crate) fn require_numbers(&self, stream: &Stream, op: &'static str, name: &'static str) -> Result<()> {
                require!(self.dtype.block_len() == 1, DType, op, "{name} is {}, which is a block", self.dtype);
                self.require_on(stream, op, name)
            }

            /// The same bits as integers. A block becomes a last dimension.
            pub(crate) fn bits(self, op: &'static str) -> Result<Self> {
                Ok(match self.dtype.size() {
                    1 => Self { dtype: DType::U8, ..self },
                    2 => Self { dtype: DType::I16, ..self },
                    4 => Self { dtype: DType::I32, ..self },
                    8 => Self { dtype: DType::I64, ..self },
                    size => Self { dtype: DType::I16, layout: self.layout.split_elements(op, size / 2)?, ..self },
                })
            }

            /// The shape in values. Refuses anything but a type that a cache can have, on the stream's device.
            pub(crate) fn cache_shape(
                &self,
                stream: &Stream,
                op: &'static str,
                name: &'static str,
            ) -> Result<ArrayVec<usize, MAX_RANK>> {
                let dtype = self.dtype;
                let mut shape = ArrayVec::from_iter(self.shape().iter().copied());
                let fits = dtype.is_float() || dtype.is_encoded();
                require!(fits, DType, op, "{name} is {dtype}, not a float type, fp8, q8_0 or q4_0");
                self.require_on(stream, op, name)?;
                shape.last_mut().into_iter().for_each(|len| *len *= dtype.block_len());
                Ok(shape)
            }

            fn byte_span(&self) -> Range<usize> {
                let span = self.layout.span();
                let size = self.dtype.size();
                span.start * size..span.end * size
            }

            fn gpu(&self) -> Option<&'a Gpu> {
                match self.memory {
                    Memory::Host(_) => None,
                    Memory::Gpu(buffer) => Some(buffer.gpu()),
                }
            }

            /// The buffer and the first element's byte offset. The caller has checked the device.
            pub(crate) fn place(&self) -> (&'a Buffer, usize) {
                let Memory::Gpu(buffer) = self.memory else { unreachable!("the view is on the host") };
                (buffer, self.layout.offset() * self.dtype.size())
            }
        }

        impl fmt::Debug for $View<'_> {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{} {:?} on {}", self.dtype, self.shape(), self.device())
            }
        }
    };
}
common_to_views!(View);
common_to_views!(ViewMut);

/// The layout of a whole slice.
pub(super) fn layout_of(op: &'static str, len: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(op, shape)?;
    require!(layout.count() == len, Shape, op, "{len} values do not make the shape {shape:?}");
    Ok(layout)
}

impl<'a> View<'a> {
    /// Wraps the caller's memory, for ops on the CPU.
    pub fn from_slice<T: Element>(values: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = layout_of("from_slice", values.len(), shape.as_ref())?;
        Ok(Self { memory: Memory::Host(bytemuck::cast_slice(values)), dtype: T::DTYPE, layout })
    }

    /// Lays a vector along one dimension of `shape`, and repeats it along the others.
    pub(crate) fn along(self, dim: usize, shape: &[usize]) -> Result<Self> {
        let mut own = [1; MAX_RANK];
        own[dim] = shape[dim];
        self.reshape(&own[..shape.len()])?.broadcast(shape)
    }

    pub(crate) fn require_integers(&self, stream: &Stream, op: &'static str, name: &'static str) -> Result<()> {
        require!(self.dtype.is_integer(), DType, op, "{name} is {}, not an integer type", self.dtype);
        self.require_on(stream, op, name)
    }

    /// Repeats the elements to fill `shape`, by NumPy's rule. A [`ViewMut`] cannot do this: it would overlap itself.
    pub fn broadcast(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self { layout: self.layout.broadcast("broadcast", shape.as_ref())?, ..self })
    }

    /// The memory from the first element to the last; index it by the strides. The caller has checked device and type.
    pub(crate) fn host<T: Element>(&self) -> &'a [T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice(self.host_bytes())
    }

    pub(crate) fn host_bytes(&self) -> &'a [u8] {
        let Memory::Host(bytes) = self.memory else { unreachable!("{self:?}") };
        &bytes[self.byte_span()]
    }

    /// The first element's address, for a kernel on `stream`.
    pub(crate) fn input(&self, stream: &lowbit_gpu::Stream) -> In {
        let (buffer, offset) = self.place();
        stream.input(buffer, offset)
    }
}

impl<'a> ViewMut<'a> {
    /// Wraps the caller's memory, for ops on the CPU.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = layout_of("from_slice", values.len(), shape.as_ref())?;
        Ok(Self { memory: Memory::Host(bytemuck::cast_slice_mut(values)), dtype: T::DTYPE, layout })
    }

    /// Contiguous elements in a buffer that has room for them, from a byte that is aligned for their type.
    pub(crate) fn in_buffer(buffer: &'a Buffer, byte: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = buffer.len() / dtype.size();
        let first = byte / dtype.size();
        let count = Layout::contiguous("scratch", shape)?.count();
        let layout = Layout::contiguous("scratch", &[len])?.narrow("scratch", 0, first..first + count)?;
        Self { memory: Memory::Gpu(buffer), dtype, layout }.reshape(shape)
    }

    /// Refuses a type that cannot number `count` places.
    pub(crate) fn require_places(&self, op: &'static str, name: &'static str, count: usize) -> Result<()> {
        let dtype = self.dtype;
        let most = i32::MAX as usize;
        let fits = matches!(dtype, DType::U32 | DType::I32 | DType::I64);
        require!(fits, DType, op, "{name} is {dtype}, not u32, i32 or i64");
        require!(count <= most, Shape, op, "{count} places are over the limit of {most}");
        Ok(())
    }

    /// The same elements, to read.
    pub fn view(&self) -> View<'_> {
        let memory = match &self.memory {
            Memory::Host(bytes) => Memory::Host(&**bytes),
            Memory::Gpu(buffer) => Memory::Gpu(buffer),
        };
        View { memory, dtype: self.dtype, layout: self.layout }
    }

    /// The same elements for a shorter time, so that this view can be used again.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let memory = match &mut self.memory {
            Memory::Host(bytes) => Memory::Host(&mut **bytes),
            Memory::Gpu(buffer) => Memory::Gpu(buffer),
        };
        ViewMut { memory, dtype: self.dtype, layout: self.layout }
    }

    /// The memory from the first element to the last; index it by the strides. The caller has checked device and type.
    pub(crate) fn host<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice_mut(self.host_bytes())
    }

    pub(crate) fn host_bytes(&mut self) -> &mut [u8] {
        let span = self.byte_span();
        let Memory::Host(bytes) = &mut self.memory else { unreachable!("the view is not on the host") };
        &mut bytes[span]
    }

    /// The first element's address, for a kernel on `stream`.
    pub(crate) fn output(&self, stream: &lowbit_gpu::Stream) -> Out {
        let (buffer, offset) = self.place();
        stream.output(buffer, offset)
    }
}

impl<'a> From<&'a ViewMut<'_>> for View<'a> {
    fn from(view: &'a ViewMut) -> Self {
        view.view()
    }
}

impl<'a> From<&'a mut ViewMut<'_>> for ViewMut<'a> {
    fn from(view: &'a mut ViewMut) -> Self {
        view.view_mut()
    }
}
