//! GGUF files: versions 2 and 3, little-endian, whole or split.
//!
//! ```
//! use lowbit_formats::{Format, TensorData, gguf};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//! let mut metadata = gguf::Metadata::new();
//! metadata.insert("llama.block_count", 30_u32);
//! let tensor = TensorData::new("norm.weight", Format::F16, &[2], &[0, 0x3C, 0, 0x40])?;
//!
//! let mut writer = gguf::Writer::create(&path, &metadata, [tensor.into()])?;
//! writer.write(tensor)?;
//! writer.finish()?;
//!
//! let file = gguf::open(&path)?;
//! assert_eq!(file.metadata().get::<usize>("llama.block_count")?, 30);
//! assert_eq!(file.tensor("norm.weight")?.to_f32(), [1.0, 2.0]);
//! # Ok::<(), lowbit_formats::Error>(())
//! ```

mod header;
mod metadata;
mod parts;
mod strings;
mod value;
mod writer;

use std::path::{Path, PathBuf};

pub use metadata::{FromValue, Metadata};
pub use parts::Part;
pub use strings::Strings;
pub use value::{Array, Value};
pub use writer::Writer;

use crate::error::{Error, Result, ensure, in_file, within_limit};
use crate::input::{self, MAX_TENSORS};
use crate::store::{Store, tensor_methods};
use header::Header;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";

/// An open GGUF file, or all the parts of a split one.
#[derive(Debug)]
pub struct File {
    metadata: Metadata,
    store: Store,
}

/// Maps a file and checks its header. Any part of a split file opens the whole.
///
/// A weight in `nvfp4` comes [with its scales](crate::TensorData::with_scales), which stay among the tensors too.
///
/// The file must not be changed in place while it is open.
pub fn open(path: impl AsRef<Path>) -> Result<File> {
    let path = path.as_ref();
    let file = read_parts(path)?;
    in_file(path, || file.store.check_scales())?;
    Ok(file)
}

fn read_parts(path: &Path) -> Result<File> {
    let mut store = Store::default();
    let (metadata, split) = read_part(path, &mut store)?;
    let Some(split) = split else { return Ok(File { metadata, store }) };

    let mut file = File { metadata, store: Store::default() };
    for number in 0..split.count {
        let part = in_file(path, || split.sibling(path, number))?;
        let (metadata, found) = read_part(&part, &mut file.store)?;
        in_file(&part, || {
            ensure!(found == Some(Split { number, ..split }), "this is not part {} of the same model", number + 1);
            within_limit("tensors", file.store.len() as u64, MAX_TENSORS)
        })?;
        if number == 0 {
            file.metadata = metadata;
        }
    }
    in_file(path, || {
        let found = file.store.len();
        ensure!(found == split.tensors, "the parts hold {found} tensors, but declare {}", split.tensors);
        Ok(file)
    })
}

impl File {
    /// The keys and values, in file order. Those that describe a split (`split.no` and the like) are left out, so the
    /// rest can be written to another file as they are.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    tensor_methods!();
}

fn read_part(path: &Path, store: &mut Store) -> Result<(Metadata, Option<Split>)> {
    in_file(path, || {
        let map = input::map(path)?;
        let Header { mut metadata, tensors, data_start } = Header::read(&map)?;
        store.add(path, map, data_start, tensors)?;
        let split = Split::take(&mut metadata)?;
        Ok((metadata, split))
    })
}

/// What each part of a split file says of itself.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    number: u16,
    count: u16,
    tensors: usize,
}

impl Split {
    const KEYS: [&str; 3] = ["split.no", "split.count", "split.tensors.count"];

    fn take(metadata: &mut Metadata) -> Result<Option<Self>> {
        let [number, count, tensors] = Self::KEYS;
        let split = match metadata.optional(count)? {
            Some(count @ 2..) => Some(Self { number: metadata.get(number)?, count, tensors: metadata.get(tensors)? }),
            _ => None,
        };
        for key in Self::KEYS {
            metadata.remove(key);
        }
        Ok(split)
    }

    /// In the types that llama.cpp demands.
    fn put(self, metadata: &mut Metadata) {
        let [number, count, tensors] = Self::KEYS;
        metadata.insert(number, self.number);
        metadata.insert(count, self.count);
        metadata.insert(tensors, self.tensors as i32);
    }

    /// What a part has in its name.
    fn suffix(self, number: u16) -> String {
        format!("-{:05}-of-{:05}", u32::from(number) + 1, self.count)
    }

    /// The path of another part, given the path of this one.
    fn sibling(self, path: &Path, number: u16) -> Result<PathBuf> {
        let own = self.suffix(self.number);
        let name = path.file_name().and_then(|name| name.to_str());
        let (stem, rest) = name.and_then(|name| name.rsplit_once(&own)).ok_or_else(|| {
            Error::Invalid(format!("this is part of a split file, so its name must end in {own}.gguf"))
        })?;
        Ok(path.with_file_name(format!("{stem}{}{rest}", self.suffix(number))))
    }
}
