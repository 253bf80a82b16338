//! Dealing a model's tensors out to files of a limited size.

use std::path::{Path, PathBuf};

use super::{Metadata, Split, header};
use crate::TensorInfo;
use crate::error::{Error, Result, ensure, in_file};

/// A file that is yet to be written: a whole model, or one part of it.
#[derive(Clone, Debug)]
pub struct Part {
    pub(super) path: PathBuf,
    pub(super) header: Vec<u8>,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) alignment: usize,
    bytes: u64,
}

impl Part {
    /// One file with all the tensors.
    pub fn whole(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let path = path.as_ref();
        in_file(path, || {
            let header = header::write(metadata, tensors)?;
            let alignment = header::alignment(metadata)?;
            let mut bytes = header.len().next_multiple_of(alignment) as u64;
            for tensor in tensors {
                bytes += tensor.byte_len()?.next_multiple_of(alignment) as u64;
            }
            Ok(Self { path: path.into(), header, tensors: tensors.into(), alignment, bytes })
        })
    }

    /// Files of at most `max_bytes` each, with the tensors in their order.
    ///
    /// If one file will do, it is `path`. Otherwise `model.gguf` becomes `model-00001-of-00003.gguf` and so on, as
    /// llama.cpp expects, and the first has the metadata.
    pub fn split(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: &[TensorInfo],
        max_bytes: u64,
    ) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let whole = Self::whole(path, metadata, tensors)?;
        if whole.bytes <= max_bytes {
            return Ok(vec![whole]);
        }
        let runs = in_file(path, || deal(metadata, tensors, max_bytes))?;
        let too_many = |_| Error::Invalid(format!("{} parts are too many for a split file", runs.len()));
        let count = u16::try_from(runs.len()).map_err(too_many)?;

        let has_extension = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
        let stem = if has_extension { path.with_extension("") } else { path.into() };
        let part = |(number, run)| {
            let split = Split { number, count, tensors: tensors.len() };
            let mut path = stem.clone().into_os_string();
            path.push(split.suffix(number) + ".gguf");
            Self::whole(path, &keys_of(split, metadata), run)
        };
        (0..count).zip(runs).map(part).collect()
    }

    /// Where it will be.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size that it will have.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// The tensors of each part. The first has none if the metadata leaves no room for one.
fn deal<'a>(metadata: &Metadata, mut tensors: &'a [TensorInfo], max_bytes: u64) -> Result<Vec<&'a [TensorInfo]>> {
    let alignment = header::alignment(metadata)?;
    let mut runs = Vec::new();
    while runs.is_empty() || !tensors.is_empty() {
        // The keys of a split take the same room whatever their values.
        let split = Split { number: u16::from(!runs.is_empty()), count: 0, tensors: 0 };
        let mut header_len = header::write(&keys_of(split, metadata), &[])?.len();
        let fits = |header_len: usize, data_len: usize| {
            header_len.next_multiple_of(alignment) as u64 + data_len as u64 <= max_bytes
        };
        ensure!(fits(header_len, 0), "the metadata takes {header_len} bytes, and a part may have {max_bytes}");

        let mut data_len = 0;
        let mut taken = 0;
        for tensor in tensors {
            let len = tensor.byte_len()?;
            header_len += header::entry_len(tensor);
            data_len += len.next_multiple_of(alignment);
            if !fits(header_len, data_len) {
                let name = &tensor.name;
                let is_alone = taken == 0 && !runs.is_empty();
                ensure!(!is_alone, "tensor {name:?} takes {len} bytes, and does not fit a part of {max_bytes}");
                break;
            }
            taken += 1;
        }
        runs.push(&tensors[..taken]);
        tensors = &tensors[taken..];
    }
    Ok(runs)
}

/// The metadata of one part of a model that has `metadata`.
fn keys_of(split: Split, metadata: &Metadata) -> Metadata {
    let mut keys = if split.number == 0 { metadata.clone() } else { Metadata::new() };
    if let Some(alignment) = metadata.value(header::ALIGNMENT) {
        keys.insert(header::ALIGNMENT, alignment.clone());
    }
    split.put(&mut keys);
    keys
}
