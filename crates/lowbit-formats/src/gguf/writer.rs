//! Writing a file one tensor at a time.

use std::path::Path;

use super::{Metadata, Part};
use crate::error::{Error, Result, in_file};
use crate::output::Output;
use crate::{TensorData, TensorInfo};

/// Writes a version 3 file one tensor at a time, so that a model need never be in memory whole.
///
/// Nothing appears at the path, and a file that is there stays as it was, until [`finish`](Self::finish) succeeds.
#[derive(Debug)]
#[must_use = "the file appears only when `finish` is called"]
pub struct Writer(Vec<Output>);

impl Writer {
    /// Starts a file that will hold `tensors`, in that order. The key `general.alignment` is obeyed.
    pub fn create(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = TensorInfo>,
    ) -> Result<Self> {
        Self::create_parts([Part::whole(path, metadata, &Vec::from_iter(tensors))?])
    }

    /// Starts the files of [`Part::split`]. None appears before all are complete.
    pub fn create_parts(parts: impl IntoIterator<Item = Part>) -> Result<Self> {
        let create = |Part { path, header, tensors, alignment, .. }| {
            in_file(&path, || Output::create(&path, &header, tensors, alignment))
        };
        parts.into_iter().map(create).collect::<Result<_>>().map(Self)
    }

    /// Appends a tensor, which must have the name, format and shape of the next one declared.
    pub fn write(&mut self, tensor: TensorData) -> Result<()> {
        let Some(output) = self.0.iter_mut().find(|output| !output.is_complete()) else {
            return Err(Error::Invalid(format!("got {tensor:?}, but there is no next tensor declared")));
        };
        output.write(&tensor.into(), [tensor.bytes()])
    }

    /// Flushes the file to disk and moves it into place. Fails if a tensor is still to be written.
    pub fn finish(mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(Output::flush)?;
        self.0.into_iter().try_for_each(Output::finish)
    }
}
