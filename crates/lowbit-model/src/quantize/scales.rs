//! The tensors of scales that a GGUF file has beside its weights in `nvfp4`.

use std::collections::BTreeMap;

use lowbit_formats::{Format, TensorData, TensorInfo, gguf, nvfp4};

use crate::checkpoint::{Bytes, Entry};
use crate::schema::{EXPERTS, MLP, SHARED_EXPERT};
use crate::{Checkpoint, Result};

/// The architectures in which llama.cpp's build 9222 applies all scales. In others it loads some and ignores them.
const ARCHITECTURES: [&str; 7] = ["gemma4", "llama", "qwen2", "qwen3", "qwen35", "qwen35moe", "qwen3moe"];
/// With those of MLPs and experts, the weights whose scales llama.cpp reads. It refuses a file that has any other.
const STEMS: [&str; 10] = [
    "output",
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_qkv",
    "attn_gate",
    "attn_output",
    "ssm_alpha",
    "ssm_beta",
    "ssm_out",
];

/// Whether an entry that is written in `format` gets scales.
fn gets_scales(entry: &Entry, format: Format) -> bool {
    format == Format::Nvfp4 && entry.encoding_for(format) == Format::Nvfp4Scaled
}

/// `format`, unless that needs a scale which llama.cpp would not apply. Bare blocks of `nvfp4` lose small weights, so
/// the entry then takes a format of the same size, or one that keeps its values nearly if it has only four bits itself.
pub(super) fn storable(checkpoint: &Checkpoint, entry: &Entry, format: Format) -> Format {
    let stem = &entry.slot.stem;
    let is_read = STEMS.contains(stem) || [MLP, SHARED_EXPERT, EXPERTS].as_flattened().contains(stem);
    let is_applied = is_read && ARCHITECTURES.contains(&checkpoint.architecture().gguf_name);
    match entry.format {
        _ if is_applied || !gets_scales(entry, format) => format,
        Format::Nvfp4Scaled => Format::Q8_0,
        _ => Format::Iq4Nl,
    }
}

/// Appends the tensors of scales to those of the checkpoint's entries. One that the model has already is not added.
pub(super) fn append(checkpoint: &Checkpoint, tensors: &mut Vec<TensorInfo>) {
    let scaled = checkpoint.entries().iter().zip(&*tensors).filter(|(entry, info)| gets_scales(entry, info.format));
    let scales = scaled.filter_map(|(entry, info)| {
        let name = nvfp4::scale_name(&info.name).filter(|name| checkpoint.entry(name).is_none())?;
        Some(TensorInfo::new(name, Format::F32, &[if entry.slot.is_stack() { info.shape[0] } else { 1 }]))
    });
    let scales = Vec::from_iter(scales);
    tensors.extend(scales);
}

/// Writes the entries, and keeps their scales until it is their turn.
pub(super) struct EntryWriter {
    writer: gguf::Writer,
    scales: BTreeMap<String, Vec<f32>>,
}

impl EntryWriter {
    pub fn new(writer: gguf::Writer) -> Self {
        Self { writer, scales: BTreeMap::new() }
    }

    /// Encodes and writes the next entry, whose values are `read`.
    pub fn write(&mut self, entry: &Entry, info: &TensorInfo, read: &Bytes, importance: Option<&[f32]>) -> Result<()> {
        if gets_scales(entry, info.format) {
            let (blocks, scales) = nvfp4::split(read.encode(Format::Nvfp4Scaled, importance)?.data()?)?;
            self.scales.extend(nvfp4::scale_name(&info.name).map(|name| (name, scales)));
            return self.write_bytes(info, &blocks);
        }
        // Gemma 4 has a factor of its own for each expert, under the name that their scales have.
        if let Some(scales) = self.scales.remove(&info.name) {
            let own = read.data()?.to_f32();
            return self.write_floats(info, own.iter().zip(scales).map(|(own, scale)| own * scale));
        }
        self.write_bytes(info, read.encode(info.format, importance)?.data()?.bytes())
    }

    /// `scales` are the tensors that [`append`] added.
    pub fn finish(mut self, scales: &[TensorInfo]) -> Result<()> {
        for info in scales {
            let values = self.scales.remove(&info.name).unwrap_or_default();
            self.write_floats(info, values.into_iter())?;
        }
        Ok(self.writer.finish()?)
    }

    fn write_floats(&mut self, info: &TensorInfo, values: impl Iterator<Item = f32>) -> Result<()> {
        self.write_bytes(info, &Vec::from_iter(values.flat_map(f32::to_le_bytes)))
    }

    fn write_bytes(&mut self, info: &TensorInfo, bytes: &[u8]) -> Result<()> {
        Ok(self.writer.write(TensorData::new(&info.name, info.format, &info.shape, bytes)?)?)
    }
}
