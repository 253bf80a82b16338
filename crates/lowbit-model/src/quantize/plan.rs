//! What will be written, and the writing of a GGUF file.

use std::path::Path;

use lowbit_formats::gguf::{self, Metadata, Part};
use lowbit_formats::{Format, TensorInfo};

use super::folder::FolderWriter;
use super::scales::{self, EntryWriter};
use super::{Fallback, QuantizeOptions, Quantized, importance, size, tensor_type};
use crate::checkpoint::Entry;
use crate::schema::EMBEDDING;
use crate::{Checkpoint, Error, Formats, Progress, Recipe, Result, Unit};

/// The revision of the block layouts, which llama.cpp expects a file to state.
const QUANTIZATION_VERSION: u32 = 2;
const FILE_TYPE: &str = "general.file_type";

/// The first half of [`quantize`](super::quantize()): every format is chosen, and nothing is written yet.
pub struct QuantizePlan<'a> {
    checkpoint: &'a Checkpoint,
    options: QuantizeOptions<'a>,
    report: Quantized,
    output: Output<'a>,
}

enum Output<'a> {
    Gguf(Vec<Part>),
    Folder(FolderWriter<'a>),
}

impl<'a> QuantizePlan<'a> {
    /// This reads no weights, unless formats are chosen [for a size](QuantizeOptions::for_size).
    pub fn new(
        checkpoint: &'a Checkpoint,
        options: QuantizeOptions<'a>,
        out: impl AsRef<Path>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let QuantizeOptions { recipe, imatrix, tensor_types, max_part_size, .. } = options;
        let out = out.as_ref();
        if let Some(imatrix) = imatrix {
            importance::require_fit(imatrix, checkpoint)?;
        }
        if recipe.makes_a_folder() && (!tensor_types.is_empty() || max_part_size.is_some()) {
            return Err(Error::Argument(format!("{recipe} makes a folder, which has one format and is not split")));
        }
        let given = tensor_type::assign(tensor_types, checkpoint)?;
        let formats_of = |(entry, given): (&Entry, &Option<Format>)| {
            let Formats { wanted, used } = checkpoint.formats(entry, given.map_or(recipe, Recipe::uniform));
            Formats { wanted, used: scales::storable(checkpoint, entry, used) }
        };
        let mut formats = Vec::from_iter(checkpoint.entries().iter().zip(&given).map(formats_of));

        if let Some(scheme) = recipe.scheme() {
            let writer = FolderWriter::new(checkpoint, recipe, scheme, imatrix, out)?;
            let report = Quantized { bytes: writer.bytes()?, ..report(checkpoint, options, &formats)? };
            return Ok(Self { checkpoint, options, report, output: Output::Folder(writer) });
        }

        let mut caveats = Vec::new();
        let mut metadata = checkpoint.metadata(&mut caveats)?;
        metadata.insert("general.quantization_version", QUANTIZATION_VERSION);
        state_file_type(recipe, &mut metadata);
        if let Some(imatrix) = imatrix {
            importance::write_origin(imatrix, &mut metadata);
        }
        if let Some(max_bytes) = options.size {
            let fit = size::Fit { checkpoint, options, metadata: &metadata, max_bytes };
            fit.choose(&given, &mut formats, progress)?;
            state_file_type(Recipe::uniform(commonest(checkpoint, &formats)), &mut metadata);
        }

        let mut report = report(checkpoint, options, &formats)?;
        caveats.extend(format_caveat(&report.tensors, checkpoint.spec().tied));
        scales::append(checkpoint, &mut report.tensors);
        let parts = Part::split(out, &metadata, &report.tensors, max_part_size.unwrap_or(u64::MAX))?;
        report.files = parts.iter().map(|part| (part.path().into(), part.bytes())).collect();
        report.caveats = caveats;
        Ok(Self { checkpoint, options, report, output: Output::Gguf(parts) })
    }

    /// What [`write`](Self::write) will make.
    pub fn report(&self) -> &Quantized {
        &self.report
    }

    /// Encodes the tensors and writes them.
    pub fn write(self, progress: &dyn Progress) -> Result<Quantized> {
        let Self { checkpoint, options, report, output } = self;
        let job = if options.size.is_some() { "encoding".into() } else { format!("encoding as {}", options.recipe) };
        progress.begin(&job, report.bytes, Unit::Bytes);
        match output {
            Output::Folder(writer) => writer.write(progress)?,
            Output::Gguf(parts) => {
                let mut writer = EntryWriter::new(gguf::Writer::create_parts(parts)?);
                for (entry, info) in checkpoint.entries().iter().zip(&report.tensors) {
                    let importance = importance::measured_or_guessed(options, checkpoint, &entry.slot)?;
                    writer.write(entry, info, &checkpoint.read_for_gguf(entry)?, importance.as_deref())?;
                    progress.advance(info.byte_len()? as u64);
                }
                writer.finish(&report.tensors[checkpoint.entries().len()..])?;
            }
        }
        progress.end();
        Ok(report)
    }
}

/// What follows from each entry's formats alone.
fn report(checkpoint: &Checkpoint, options: QuantizeOptions, formats: &[Formats]) -> Result<Quantized> {
    let mut report = Quantized::default();
    for (Entry { slot, .. }, &Formats { wanted, used }) in checkpoint.entries().iter().zip(formats) {
        let info = TensorInfo::new(checkpoint.gguf_name(slot), used, &slot.shape);
        report.weights += slot.shape.iter().product::<usize>() as u64;
        report.bytes += info.byte_len()? as u64;
        report.tensors.push(info);
        if used != wanted {
            report.fallbacks.push(Fallback { tensor: slot.name.clone(), wanted, used });
        }
        let lacks_it = |imatrix| importance::measured(imatrix, checkpoint, slot).is_none();
        if slot.is_projection() && !used.is_dense() && options.imatrix.is_some_and(lacks_it) {
            report.without_importance.push(slot.name.clone());
        }
    }
    Ok(report)
}

fn state_file_type(recipe: Recipe, metadata: &mut Metadata) {
    match recipe.file_type() {
        Some(file_type) => metadata.insert(FILE_TYPE, file_type),
        None => drop(metadata.remove(FILE_TYPE)),
    }
}

/// The format that most of the weights have.
fn commonest(checkpoint: &Checkpoint, formats: &[Formats]) -> Format {
    let weights_in = |format: &Format| -> usize {
        let entries = checkpoint.entries().iter().zip(formats).filter(|(_, formats)| formats.used == *format);
        entries.map(|(entry, _)| entry.slot.shape.iter().product::<usize>()).sum()
    };
    Format::ALL.iter().copied().max_by_key(weights_in).expect("there are formats")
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
