//! A model in other formats, written a tensor at a time.

mod folder;

use std::path::Path;

use lowbit_formats::imatrix::Imatrix;
use lowbit_formats::{Format, TensorData, TensorInfo, gguf};

use crate::checkpoint::Entry;
use crate::schema::{EMBEDDING, Slot};
use crate::{Checkpoint, Error, Formats, Progress, Recipe, Result, Unit};

/// What [`quantize`] makes.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeOptions<'a> {
    recipe: Recipe,
    imatrix: Option<&'a Imatrix>,
}

impl<'a> QuantizeOptions<'a> {
    /// The formats of this recipe.
    pub fn new(recipe: Recipe) -> Self {
        Self { recipe, imatrix: None }
    }

    /// Has the encoders spend their precision on the columns that meet large activations.
    pub fn imatrix(self, imatrix: &'a Imatrix) -> Self {
        Self { imatrix: Some(imatrix), ..self }
    }
}

/// What [`quantize`] wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Quantized {
    /// The values in all tensors.
    pub weights: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// The tensors that could not have the recipe's format.
    pub fallbacks: Vec<Fallback>,
    /// The layers' quantized matrices that the importance matrix, if there is one, says nothing of.
    pub without_importance: Vec<String>,
    /// Sentences that say where llama.cpp will read the file differently, or not at all.
    pub caveats: Vec<String>,
}

impl Quantized {
    /// Stored bits for each value, over the whole model.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights as f64
    }
}

/// A tensor whose rows are no whole number of the wanted format's blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fallback {
    /// Its GGUF name.
    pub tensor: String,
    /// What the recipe asks for.
    pub wanted: Format,
    /// What it got.
    pub used: Format,
}

/// The revision of the block layouts, which llama.cpp expects a file to state.
const QUANTIZATION_VERSION: u32 = 2;

/// Writes `checkpoint` to `out` in other formats. If this fails, a file already at `out` is left whole.
///
/// `out` is a GGUF file, or a new folder if the recipe [makes one](Recipe::makes_a_folder).
pub fn quantize(
    checkpoint: &Checkpoint,
    options: QuantizeOptions,
    out: impl AsRef<Path>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let QuantizeOptions { recipe, imatrix } = options;
    let out = out.as_ref();
    let entries = checkpoint.entries();
    let importance = |entry: &Entry| measured(imatrix?, checkpoint, &entry.slot);
    if let Some(imatrix) = imatrix {
        require_fit(imatrix, checkpoint)?;
    }

    let mut report = Quantized::default();
    let mut plan = Vec::new();
    for entry @ Entry { slot, .. } in entries {
        let Formats { wanted, used } = checkpoint.formats(entry, recipe);
        let info = TensorInfo::new(&checkpoint.architecture().gguf_names(slot)[0].name, used, &slot.shape);
        report.weights += slot.shape.iter().product::<usize>() as u64;
        report.bytes += info.byte_len()? as u64;
        if used != wanted {
            report.fallbacks.push(Fallback { tensor: slot.name.clone(), wanted, used });
        }
        if imatrix.is_some() && slot.is_projection() && !used.is_dense() && importance(entry).is_none() {
            report.without_importance.push(slot.name.clone());
        }
        plan.push(info);
    }

    if let Some(scheme) = recipe.scheme() {
        folder::FolderWriter { checkpoint, recipe, scheme, imatrix }.write(out, &mut report, progress)?;
        return Ok(report);
    }

    let mut metadata = checkpoint.metadata(&mut report.caveats)?;
    report.caveats.extend(format_caveat(&plan, checkpoint.spec().tied));
    metadata.insert("general.quantization_version", QUANTIZATION_VERSION);
    match recipe.file_type() {
        Some(file_type) => metadata.insert("general.file_type", file_type),
        None => drop(metadata.remove("general.file_type")),
    }

    let mut writer = gguf::Writer::create(out, &metadata, plan.clone())?;
    progress.begin(&format!("encoding as {recipe}"), report.bytes, Unit::Bytes);
    for (entry, info) in entries.iter().zip(plan) {
        let guessed = checkpoint.guessed_importance(&entry.slot, recipe)?;
        let encoded = checkpoint.read_for_gguf(entry)?.encode(info.format, importance(entry).or(guessed.as_deref()))?;
        writer.write(TensorData::new(&info.name, info.format, &entry.slot.shape, encoded.data()?.bytes())?)?;
        progress.advance(info.byte_len()? as u64);
    }
    writer.finish()?;
    progress.end();
    Ok(report)
}

/// Why llama.cpp cannot run tensors in these formats, if it cannot.
fn format_caveat(tensors: &[TensorInfo], tied: bool) -> Option<String> {
    if tensors.iter().any(|tensor| tensor.format == Format::Q8_1) {
        return Some("llama.cpp cannot run weights in q8_1; q8_0 has the same values".into());
    }
    let has_nvfp4_embedding = tensors.iter().any(|tensor| tensor.name == EMBEDDING && tensor.format == Format::Nvfp4);
    (tied && has_nvfp4_embedding)
        .then(|| "llama.cpp cannot run an nvfp4 embedding that is the output matrix too".into())
}

/// The importance of a slot's columns, in GGUF's order. It may have been measured on a file that has the slot fused.
fn measured<'a>(imatrix: &'a Imatrix, checkpoint: &Checkpoint, slot: &Slot) -> Option<&'a [f32]> {
    checkpoint.architecture().gguf_names(slot).iter().find_map(|way| imatrix.get(&way.name))
}

/// Refuses an importance matrix that was measured on another model, before any time goes into encoding.
fn require_fit(imatrix: &Imatrix, checkpoint: &Checkpoint) -> Result<()> {
    let slots = checkpoint.entries().iter().map(|entry| &entry.slot);
    let mut measured = slots.filter_map(|slot| Some((slot, measured(imatrix, checkpoint, slot)?))).peekable();
    if measured.peek().is_none() {
        return Err(Error::Argument("the importance matrix has none of this model's tensors".into()));
    }
    for (Slot { name, shape, .. }, importance) in measured {
        let values = importance.len();
        let fits = match shape[..] {
            [experts, _, columns] => values == columns || values == experts * columns,
            _ => shape.last() == Some(&values),
        };
        if !fits {
            let cause = format!("it has {values} values for {name}, whose shape is {shape:?}");
            return Err(Error::Argument(format!("the importance matrix is another model's: {cause}")));
        }
    }
    Ok(())
}
