//! Places in a sequence, given on the host or read on the device.

use lowbit_gpu::{In, Out, kernel_args};

use crate::error::Fault;
use crate::error::require;
use crate::{Result, Stream, Tensor, View};

/// A place in a sequence. A `usize`, a `&Tensor` and a [`View`] convert into it.
///
/// A `usize` is checked at the call, and a graph keeps its value. A tensor is u32 and is read when the op runs, so a
/// replayed graph sees what it holds then; if that is out of range, the stream's next synchronization says so.
#[derive(Clone, Copy, Debug)]
pub struct Position<'a> {
    /// What is added to the tensor's value.
    pub(crate) host: usize,
    pub(crate) tensor: Option<View<'a>>,
}

kernel_args! {
    /// A position for a kernel, with its range and where to report it.
    pub(crate) struct Bounded { tensor: In, stride: u64, host: u64, limit: u64, fault_word: Out, fault: u32 }
}

impl<'a> Position<'a> {
    /// Refuses a tensor that holds neither one value nor one for each of `count` items, and makes it a vector.
    pub(crate) fn checked(self, stream: &Stream, op: &'static str, count: usize) -> Result<Self> {
        let Some(tensor) = self.tensor else { return Ok(self) };
        tensor.require_on(stream, op, "the position")?;
        tensor.require_indices(stream, op, "the position")?;
        let shape = tensor.shape();
        let len = tensor.layout.count();
        require!(len == 1 || shape == [count], Shape, op, "the position is {shape:?}, not one value or [{count}]");
        Ok(Self { tensor: Some(tensor.reshape([len])?), ..self })
    }

    /// From one item's value to the next's in the tensor, or 0 if they share one.
    pub(crate) fn stride(&self) -> usize {
        self.tensor.filter(|tensor| tensor.shape() != [1]).map_or(0, |tensor| tensor.strides()[0])
    }

    /// The value for one item, on the CPU.
    pub(crate) fn of(&self, item: usize) -> usize {
        self.host + self.tensor.map_or(0, |tensor| tensor.host::<u32>()[item * self.stride()] as usize)
    }

    /// For a kernel on `stream`, to which a value of `limit` or more is `fault`.
    pub(crate) fn bounded(&self, stream: &lowbit_gpu::Stream, limit: usize, fault: Fault) -> Bounded {
        Bounded {
            tensor: self.tensor.map_or(In::NULL, |tensor| tensor.input(stream)),
            stride: self.stride() as u64,
            host: self.host as u64,
            limit: limit as u64,
            fault_word: stream.fault_word(),
            fault: fault as u32,
        }
    }
}

impl From<usize> for Position<'_> {
    fn from(host: usize) -> Self {
        Self { host, tensor: None }
    }
}

impl<'a> From<View<'a>> for Position<'a> {
    fn from(tensor: View<'a>) -> Self {
        Self { host: 0, tensor: Some(tensor) }
    }
}

impl<'a> From<&'a Tensor> for Position<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}
