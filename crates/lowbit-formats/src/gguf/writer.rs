//! Writing a file one tensor at a time.

use std::path::Path;

use super::{Metadata, header};
use crate::error::{Result, in_file};
use crate::output::Output;
use crate::{TensorData, TensorInfo};

/// Writes a version 3 file one tensor at a time, so that a model need never be in memory whole.
///
/// Nothing appears at the path, and a file that is there stays as it was, until [`finish`](Self::finish) succeeds.
#[derive(Debug)]
#[must_use = "the file appears only when `finish` is called"]
pub struct Writer(Output);

impl Writer {
    /// Starts a file that will hold `tensors`, in that order. The key `general.alignment` is obeyed.
    pub fn create(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = TensorInfo>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let tensors = Vec::from_iter(tensors);
        in_file(path, || {
            Output::create(path, &header::write(metadata, &tensors)?, tensors, header::alignment(metadata)?).map(Self)
        })
    }

    /// Appends a tensor, which must have the name, format and shape of the next one declared.
    pub fn write(&mut self, tensor: TensorData) -> Result<()> {
        self.0.write(&tensor.into(), [tensor.bytes()])
    }

    /// Flushes the file to disk and moves it into place. Fails if a tensor is still to be written.
    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }
}
