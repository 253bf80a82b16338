//! Importance matrices, as `llama-imatrix` writes them: GGUF, or the older `.dat` layout.

use std::{collections::BTreeMap, path::Path};

use crate::error::{Error, Result, ensure, in_file};
use crate::input::{self, Cursor};
use crate::{Format, TensorData, gguf};

/// For each weight tensor, the mean square of the activations that each column multiplied.
#[derive(Clone, Debug)]
pub struct Imatrix(BTreeMap<String, Vec<f32>>);

impl Imatrix {
    /// What [`TensorData::encode_with_importance`] takes for the tensor of this name, if the sample reached it.
    pub fn get(&self, tensor: &str) -> Option<&[f32]> {
        self.0.get(tensor).map(Vec::as_slice)
    }
}

/// Reads a file of either layout.
pub fn open(path: impl AsRef<Path>) -> Result<Imatrix> {
    let path = path.as_ref();
    let map = in_file(path, || input::map(path))?;
    let file = map.starts_with(gguf::MAGIC).then(|| gguf::open(path)).transpose()?;
    in_file(path, || {
        let entries = match file {
            Some(file) => from_gguf(&file)?,
            None => from_dat(&map).map_err(|error| Error::Invalid(format!("this is no importance matrix: {error}")))?,
        };
        ensure!(!entries.is_empty(), "this is no importance matrix: it has no entries");
        Ok(Imatrix(entries))
    })
}

/// `NAME.in_sum2` has a row of sums for each expert, and `NAME.counts` the number of tokens in each.
fn from_gguf(file: &gguf::File) -> Result<BTreeMap<String, Vec<f32>>> {
    let mut entries = BTreeMap::new();
    for sums in file.tensors() {
        let Some(name) = sums.name().strip_suffix(".in_sum2") else { continue };
        let (mut means, counts) = (sums.to_f32(), file.tensor(&format!("{name}.counts"))?.to_f32());
        let whole_rows = !means.is_empty() && means.len().is_multiple_of(counts.len());
        ensure!(whole_rows, "tensor {name:?} has {} sums for {} counts", means.len(), counts.len());
        let columns = means.len() / counts.len();
        means.chunks_mut(columns).zip(counts).for_each(|(sums, count)| divide(sums, count));
        entries.insert(name.into(), means);
    }
    Ok(entries)
}

/// A count of entries; then for each its name, its number of calls, and a mean times that number for each column.
fn from_dat(bytes: &[u8]) -> Result<BTreeMap<String, Vec<f32>>> {
    let (mut input, mut entries) = (Cursor::new(bytes), BTreeMap::new());
    let count = input.u32()?;
    for _ in 0..input.expect("the entries", count.into(), 12)? {
        let name_len = input.u32()?;
        let (name, calls, len) = (input.text(name_len.into())?, input.u32()?, input.u32()?);
        let sums = input.take("an entry", 4 * u64::from(len))?;
        let mut means = TensorData::new(name, Format::F32, &[len as usize], sums)?.to_f32();
        divide(&mut means, calls as f32);
        entries.insert(name.into(), means);
    }
    Ok(entries)
}

fn divide(sums: &mut [f32], count: f32) {
    sums.iter_mut().for_each(|sum| *sum /= count.max(1.0));
}
