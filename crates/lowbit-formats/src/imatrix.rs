//! Importance matrices, as `llama-imatrix` writes them: GGUF, or the older `.dat` layout.

use std::{collections::BTreeMap, path::Path};

use crate::error::{Error, Result, ensure, expect_len, in_file};
use crate::input::{self, Cursor};
use crate::{Format, TensorData, TensorInfo, gguf};

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
const DATASETS: &str = "imatrix.datasets";
const CHUNKS: &str = "imatrix.chunk_count";

/// For each weight tensor, the mean square of the activations that each column multiplied.
#[derive(Clone, Debug, Default)]
pub struct Imatrix {
    entries: BTreeMap<String, Entry>,
    origin: Origin,
}

/// Where a matrix comes from, as far as its file says. Files are named without their folders.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The file that it was read from.
    pub file: Option<String>,
    /// The first text that it was measured on.
    pub dataset: Option<String>,
    /// The number of chunks that were run.
    pub chunks: Option<u32>,
}

/// A row of means for each matrix of a stack, and the number of activations behind each row. Neither is empty.
#[derive(Clone, Debug)]
struct Entry {
    means: Vec<f32>,
    counts: Vec<f32>,
}

/// The text that a matrix was measured on, which llama.cpp expects a file to state.
#[derive(Clone, Debug)]
pub struct Sample {
    name: String,
    chunks: u32,
    chunk_len: u32,
}

impl Sample {
    /// A text that was run as `chunks` sequences of `chunk_len` tokens.
    pub fn new(name: impl Into<String>, chunks: u32, chunk_len: u32) -> Self {
        Self { name: name.into(), chunks, chunk_len }
    }
}

impl Imatrix {
    /// A matrix that has met no activations yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// What [`TensorData::encode_with_importance`] takes for the tensor of this name, if the sample reached it.
    pub fn get(&self, tensor: &str) -> Option<&[f32]> {
        self.entries.get(tensor).map(|entry| entry.means.as_slice())
    }

    /// The names of the tensors that it has, in order.
    pub fn tensors(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Where it comes from. Nothing is known of one that was not read from a file.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// How many matrices, over all stacks of experts, met no activations.
    #[doc(hidden)]
    pub fn unreached(&self) -> usize {
        self.entries.values().flat_map(|entry| &entry.counts).filter(|&&count| count == 0.0).count()
    }

    /// Adds rows of activations that multiplied a tensor of shape `[N, K]` or `[experts, N, K]`. Each comes with the
    /// index of its expert, which is 0 for a plain matrix. After an error nothing has been added.
    pub fn record<'a>(
        &mut self,
        tensor: &str,
        shape: &[usize],
        rows: impl IntoIterator<Item = (usize, &'a [f32])>,
    ) -> Result<()> {
        let add = || {
            let len = crate::tensor::value_count(shape)?;
            ensure!(len > 0 && (2..=3).contains(&shape.len()), "the shape {shape:?} is no matrix or stack of them");
            let experts = shape[..shape.len() - 2].iter().product();
            let columns = shape[shape.len() - 1];
            let (mut sums, mut counts) = (vec![0.0; experts * columns], vec![0.0; experts]);
            if let Some(old) = self.entries.get(tensor) {
                ensure!((old.means.len(), old.counts.len()) == (sums.len(), experts), "it had another shape before");
                (sums, counts) = (old.sums().collect(), old.counts.iter().copied().map(f64::from).collect());
            }
            for (expert, row) in rows {
                ensure!(expert < experts, "there is no expert {expert} among {experts}");
                expect_len("activations in a row", columns, row.len())?;
                sums[expert * columns..].iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x).powi(2));
                counts[expert] += 1.0;
            }
            Entry::new(sums, counts.into_iter().map(|count| count as f32).collect())
        };
        let entry = add().map_err(|error: Error| error.in_tensor(tensor))?;
        self.entries.insert(tensor.into(), entry);
        Ok(())
    }

    /// Writes the GGUF layout. If this fails, a file already at `path` is left whole.
    pub fn save(&self, path: impl AsRef<Path>, sample: &Sample) -> Result<()> {
        let mut metadata = gguf::Metadata::new();
        metadata.insert("general.type", "imatrix");
        metadata.insert(DATASETS, vec![sample.name.clone()]);
        metadata.insert(CHUNKS, sample.chunks);
        metadata.insert("imatrix.chunk_size", sample.chunk_len);

        let tensors = Vec::from_iter(self.entries.iter().flat_map(|(name, entry)| {
            let sums = entry.sums().map(|sum| sum as f32).collect();
            [(SUMS, sums), (COUNTS, entry.counts.clone())].map(|(suffix, values)| {
                let shape = [entry.counts.len(), values.len() / entry.counts.len()];
                (TensorInfo::new(format!("{name}{suffix}"), Format::F32, &shape), values)
            })
        }));
        let mut writer = gguf::Writer::create(path, &metadata, tensors.iter().map(|(info, _)| info.clone()))?;
        for (TensorInfo { name, format, shape }, values) in &tensors {
            let bytes = Vec::from_iter(values.iter().copied().flat_map(f32::to_le_bytes));
            writer.write(TensorData::new(name, *format, shape, &bytes)?)?;
        }
        writer.finish()
    }
}

impl Entry {
    fn new(sums: Vec<f64>, counts: Vec<f32>) -> Result<Self> {
        let whole_rows = !sums.is_empty() && sums.len().is_multiple_of(counts.len());
        ensure!(whole_rows, "it has {} sums for {} counts", sums.len(), counts.len());
        let columns = sums.len() / counts.len();
        let mean = |(at, sum): (usize, f64)| (sum / f64::from(counts[at / columns].max(1.0))) as f32;
        Ok(Self { means: sums.into_iter().enumerate().map(mean).collect(), counts })
    }

    fn sums(&self) -> impl Iterator<Item = f64> {
        let rows = self.means.chunks(self.means.len() / self.counts.len()).zip(&self.counts);
        rows.flat_map(|(means, &count)| means.iter().map(move |&mean| f64::from(mean) * f64::from(count)))
    }

    fn read(name: &str, sums: TensorData, counts: Vec<f32>) -> Result<(String, Self)> {
        let entry = Self::new(sums.to_f32().into_iter().map(f64::from).collect(), counts);
        Ok((name.into(), entry.map_err(|error| error.in_tensor(name))?))
    }
}

/// Reads a file of either layout.
pub fn open(path: impl AsRef<Path>) -> Result<Imatrix> {
    let path = path.as_ref();
    let map = in_file(path, || input::map(path))?;
    let file = map.starts_with(gguf::MAGIC).then(|| gguf::open(path)).transpose()?;
    in_file(path, || {
        let mut matrix = match file {
            Some(file) => from_gguf(&file)?,
            None => from_dat(&map).map_err(|error| Error::Invalid(format!("this is no importance matrix: {error}")))?,
        };
        ensure!(!matrix.entries.is_empty(), "this is no importance matrix: it has no entries");
        matrix.origin.file = path.to_str().and_then(file_name);
        Ok(matrix)
    })
}

/// The last part of a path of any system.
fn file_name(path: &str) -> Option<String> {
    path.rsplit(['/', '\\']).next().filter(|name| !name.is_empty()).map(String::from)
}

/// `NAME.in_sum2` has a row of sums for each expert, and `NAME.counts` the number of tokens in each.
fn from_gguf(file: &gguf::File) -> Result<Imatrix> {
    let named = file.tensors().filter_map(|sums| Some((sums.name().strip_suffix(SUMS)?, sums)));
    let entries = named.map(|(name, sums)| Entry::read(name, sums, file.tensor(&format!("{name}{COUNTS}"))?.to_f32()));
    let datasets = file.metadata().get::<&gguf::Strings>(DATASETS).ok();
    let dataset = datasets.and_then(|datasets| file_name(datasets.iter().next()?));
    let origin = Origin { file: None, dataset, chunks: file.metadata().get(CHUNKS).ok() };
    Ok(Imatrix { entries: entries.collect::<Result<_>>()?, origin })
}

/// A count of entries; then for each its name, its number of calls, and a mean times that number for each column.
/// All but the oldest files end with the number of chunks and the name of the text.
fn from_dat(bytes: &[u8]) -> Result<Imatrix> {
    const MIN_ENTRY_BYTES: usize = 3 * size_of::<u32>();
    let mut input = Cursor::new(bytes);
    let count = input.u32()?;
    let entries = (0..input.expect("the entries", count.into(), MIN_ENTRY_BYTES)?).map(|_| {
        let name_len = input.u32()?;
        let name = input.text(name_len.into())?;
        let calls = input.u32()?;
        let len = input.u32()?;
        let sums = TensorData::new(name, Format::F32, &[len as usize], input.take("an entry", 4 * u64::from(len))?)?;
        Entry::read(name, sums, vec![calls as f32])
    });
    let entries = entries.collect::<Result<_>>()?;
    let chunks = input.u32().ok();
    let dataset = input.u32().and_then(|len| input.text(len.into())).ok().and_then(file_name);
    Ok(Imatrix { entries, origin: Origin { file: None, dataset, chunks } })
}
