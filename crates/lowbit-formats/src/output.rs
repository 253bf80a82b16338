//! What the writers of files share: tensors that are declared ahead, and then written in order.

use std::collections::{HashSet, VecDeque};
use std::fmt::Debug;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, ensure, expect_len, in_file, within_limit};
use crate::input::{MAX_HEADER, MAX_TENSORS};
use crate::{Format, Partial, TensorData, tensor};

/// A tensor that a writer is told of before it has the bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Unique in the file.
    pub name: String,
    /// How the values will be stored.
    pub format: Format,
    /// Slowest first.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    /// `shape` lists the slowest dimension first.
    pub fn new(name: impl Into<String>, format: Format, shape: &[usize]) -> Self {
        Self { name: name.into(), format, shape: shape.into() }
    }

    /// The bytes that the tensor takes. Fails unless its rows are whole blocks.
    pub fn byte_len(&self) -> Result<usize> {
        tensor::byte_len(self.format, &self.shape).map_err(|error| error.in_tensor(&self.name))
    }
}

impl From<TensorData<'_>> for TensorInfo {
    fn from(tensor: TensorData) -> Self {
        Self::new(tensor.name(), tensor.format(), tensor.shape())
    }
}

/// What a writer must know of a tensor ahead.
pub(crate) trait Declared: Debug + PartialEq {
    fn name_and_shape(&self) -> (&str, &[usize]);
    fn size(&self) -> Result<usize>;
}

impl Declared for TensorInfo {
    fn name_and_shape(&self) -> (&str, &[usize]) {
        (&self.name, &self.shape)
    }

    fn size(&self) -> Result<usize> {
        self.byte_len()
    }
}

/// Checks a list of tensors, and gives the offset of each when all are padded to `alignment`.
pub(crate) fn lay_out(tensors: &[impl Declared], alignment: usize) -> Result<Vec<usize>> {
    within_limit("tensors", tensors.len() as u64, MAX_TENSORS)?;
    let mut names = HashSet::new();
    let mut offsets = Vec::new();
    let mut end = 0_usize;
    for tensor in tensors {
        let (name, shape) = tensor.name_and_shape();
        let start = end;
        ensure!(names.insert(name), "tensor {name:?} occurs twice");
        let padded = start.checked_add(tensor.size()?).and_then(|end| end.checked_next_multiple_of(alignment));
        end = padded.ok_or_else(|| Error::Overflow(shape.into()).in_tensor(name))?;
        offsets.push(start);
    }
    Ok(offsets)
}

/// A header and then each tensor, padded, under a temporary name that is removed on drop.
#[derive(Debug)]
pub(crate) struct Output<T = TensorInfo> {
    path: PathBuf,
    file: BufWriter<File>,
    partial: Partial,
    alignment: usize,
    pending: VecDeque<T>,
    /// Set while a tensor is partly written, so that a caller who carries on after an error cannot finish the file.
    torn: bool,
}

impl<T: Declared> Output<T> {
    pub fn create(path: &Path, header: &[u8], tensors: Vec<T>, alignment: usize) -> Result<Self> {
        within_limit("bytes of header", header.len() as u64, MAX_HEADER)?;
        // Renaming would put a plain file in the place of a device or a pipe, and fails on a folder only at the end.
        ensure!(path.is_file() || !path.exists(), "this is not a regular file");
        let (partial, file) = Partial::file(path)?;
        let file = BufWriter::new(file);
        let mut output = Self { path: path.into(), file, partial, alignment, pending: tensors.into(), torn: false };
        output.append([header])?;
        Ok(output)
    }

    /// Appends the next tensor, whose bytes come in `pieces`.
    pub fn write(&mut self, info: &T, pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
        in_file(&self.path.clone(), || {
            let next = self.pending.front();
            ensure!(next == Some(info), "got {info:?}, but the next tensor declared is {next:?}");
            expect_len("bytes", info.size()?, self.append(pieces)?)?;
            self.pending.pop_front();
            Ok(())
        })
    }

    fn append(&mut self, pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<usize> {
        ensure!(!self.torn, "an earlier write failed");
        self.torn = true;
        let mut len = 0_usize;
        for piece in pieces {
            self.file.write_all(piece.as_ref())?;
            len += piece.as_ref().len();
        }
        let padding = len.next_multiple_of(self.alignment) - len;
        io::copy(&mut io::repeat(0).take(padding as u64), &mut self.file)?;
        self.torn = false;
        Ok(len)
    }

    pub fn is_complete(&self) -> bool {
        self.pending.is_empty()
    }

    /// Puts a complete file on the disk, still under its temporary name.
    pub fn flush(&mut self) -> Result<()> {
        in_file(&self.path, || {
            ensure!(
                self.pending.is_empty(),
                "tensor {:?} was declared but not written",
                self.pending[0].name_and_shape().0
            );
            self.file.flush()?;
            Ok(self.file.get_ref().sync_all()?)
        })
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        drop(self.file);
        in_file(&self.path, || Ok(self.partial.finish()?))
    }
}
