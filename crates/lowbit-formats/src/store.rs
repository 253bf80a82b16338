//! The index of the tensors in one or more mapped files, which the readers of files share.

use std::ops::Range;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use memmap2::Mmap;

use crate::error::{Error, Result, ensure};
use crate::{Format, TensorData, nvfp4};

/// A tensor as a header describes it.
#[derive(Debug)]
pub(crate) struct Entry {
    pub name: String,
    /// The name of the type, if it is no [`Format`].
    pub format: Result<Format, String>,
    pub shape: Vec<usize>,
    /// From the start of the data area.
    pub offset: u64,
    pub len: usize,
}

#[derive(Debug)]
struct Located {
    format: Result<Format, String>,
    shape: Vec<usize>,
    part: usize,
    bytes: Range<usize>,
}

/// The tensors of one or more mapped files, in file order.
#[derive(Debug, Default)]
pub(crate) struct Store {
    parts: Vec<Mmap>,
    pub paths: Vec<PathBuf>,
    tensors: IndexMap<String, Located>,
}

impl Store {
    pub fn add(&mut self, path: &Path, map: Mmap, data_start: usize, entries: Vec<Entry>) -> Result<()> {
        let left = map.len().saturating_sub(data_start);
        let data_start = map.len() - left;
        for Entry { name, format, shape, offset, len } in entries {
            let needed = u128::from(offset) + len as u128;
            if needed > left as u128 {
                return Err(Error::Truncated { what: "the data up to its end", needed, left }.in_tensor(&name));
            }
            let start = data_start + offset as usize;
            if let Ok(format) = format {
                TensorData::new(&name, format, &shape, &map[start..start + len])?;
            }
            ensure!(!self.tensors.contains_key(&name), "tensor {name:?} occurs twice");
            self.tensors.insert(name, Located { format, shape, part: self.parts.len(), bytes: start..start + len });
        }
        self.parts.push(map);
        self.paths.push(path.into());
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    pub fn release(&self) {
        #[cfg(target_os = "linux")]
        for part in &self.parts {
            // SAFETY: the map is shared with the file and never written, so a page that is read again has the same bytes.
            let _ = unsafe { part.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// One in `nvfp4` comes with its scales.
    pub fn tensor(&self, name: &str) -> Result<TensorData<'_>> {
        let tensor = self.alone(name)?;
        let scale_name = (tensor.format() == Format::Nvfp4).then(|| nvfp4::scale_name(name)).flatten();
        match scale_name.filter(|name| self.contains(name)) {
            Some(scales) => tensor.with_scales(self.alone(&scales)?),
            None => Ok(tensor),
        }
    }

    /// Refuses scales that do not fit their weights, which `tensors` would leave out without a word.
    pub fn check_scales(&self) -> Result<()> {
        let mut in_nvfp4 = self.tensors.iter().filter(|(_, tensor)| tensor.format == Ok(Format::Nvfp4));
        in_nvfp4.try_for_each(|(name, _)| self.tensor(name).map(drop))
    }

    fn alone(&self, name: &str) -> Result<TensorData<'_>> {
        let (name, tensor) = self.tensors.get_key_value(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        let format =
            tensor.format.as_ref().map_err(|kind| Error::Unsupported(format!("type {kind}")).in_tensor(name))?;
        TensorData::new(name, *format, &tensor.shape, &self.parts[tensor.part][tensor.bytes.clone()])
    }

    /// The name of a tensor's type, whichever that is, its shape and its bytes.
    pub fn raw(&self, name: &str) -> Result<(&str, &[usize], &[u8])> {
        let tensor = self.tensors.get(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        let kind = tensor.format.as_ref().map_or_else(String::as_str, |format| format.name());
        Ok((kind, &tensor.shape, &self.parts[tensor.part][tensor.bytes.clone()]))
    }

    pub fn tensors(&self) -> impl Iterator<Item = TensorData<'_>> {
        self.tensors.keys().filter_map(|name| self.tensor(name).ok())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn other_tensors(&self) -> impl Iterator<Item = (&str, &str)> {
        self.tensors.iter().filter_map(|(name, tensor)| Some((name.as_str(), tensor.format.as_ref().err()?.as_str())))
    }
}

/// Gives a file type with a `store` field the methods that read it.
macro_rules! tensor_methods {
    () => {
        /// The tensor of this name. Fails if there is none, or if its type is no [`Format`](crate::Format).
        pub fn tensor(&self, name: &str) -> $crate::Result<$crate::TensorData<'_>> {
            self.store.tensor(name)
        }

        /// On Linux, takes what has been read out of the process's memory. It is mapped again when it is next read.
        pub fn release(&self) {
            self.store.release();
        }

        /// The files that hold the tensors.
        pub fn paths(&self) -> &[std::path::PathBuf] {
            &self.store.paths
        }

        /// Whether there is a tensor of this name, of any type.
        pub fn contains(&self, name: &str) -> bool {
            self.store.contains(name)
        }

        /// The name of every tensor, of any type, in file order.
        pub fn names(&self) -> impl Iterator<Item = &str> {
            self.store.names()
        }

        /// Every tensor whose type is a [`Format`](crate::Format), in file order.
        pub fn tensors(&self) -> impl Iterator<Item = $crate::TensorData<'_>> {
            self.store.tensors()
        }

        /// The name and the type of each tensor that [`tensors`](Self::tensors) leaves out, such as an integer mask.
        pub fn other_tensors(&self) -> impl Iterator<Item = (&str, &str)> {
            self.store.other_tensors()
        }
    };
}
pub(crate) use tensor_methods;
