//! An entry's values: as they are stored, or encoded in another format.

use std::borrow::Cow;
use std::ops::Range;

use lowbit_formats::paro::RotationData;
use lowbit_formats::{Format, TensorBuf, TensorData};

use super::random::Pools;
use super::{Checkpoint, Entry, Source, Stored};
use crate::layout::Layout;
use crate::schema::{Role, Slot, bias_name, weight_name};
use crate::tiling::Tiling;
use crate::{Recipe, Result};

/// A tensor's bytes in GGUF's layout: mapped from the file if they could be, and else made for the occasion.
pub(crate) struct Bytes<'a> {
    slot: &'a Slot,
    format: Format,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Bytes<'a> {
    /// The start of `zeros`, in place of an entry's values.
    pub fn zeros(entry: &'a Entry, format: Format, zeros: &'a [u8]) -> Self {
        Self { slot: &entry.slot, format, bytes: zeros[..entry.slot.bytes(format)].into() }
    }

    pub fn data(&self) -> Result<TensorData<'_>> {
        Ok(TensorData::new(&self.slot.name, self.format, &self.slot.shape, &self.bytes)?)
    }

    pub fn encode(&self, format: Format, importance: Option<&[f32]>) -> Result<Self> {
        Ok(Self { slot: self.slot, format, bytes: encode(self.data()?, format, importance)?.into() })
    }

    /// In f32, with each column moved to the place that its matrix's order has for it.
    fn with_columns_restored(self, orders: &[u32]) -> Result<Self> {
        let [rows, columns] = self.slot.matrix();
        let values = self.data()?.to_f32();
        let mut restored = vec![[0; 4]; values.len()];
        for (index, (row, out)) in values.chunks(columns).zip(restored.chunks_mut(columns)).enumerate() {
            let order = &orders[index / rows * columns..];
            row.iter().zip(order).for_each(|(value, &column)| out[column as usize] = value.to_le_bytes());
        }
        Ok(Self { format: Format::F32, bytes: restored.into_flattened().into(), ..self })
    }

    /// The same slot with other contents.
    fn replaced(&self, tensor: TensorBuf) -> Self {
        Self { slot: self.slot, format: tensor.data().format(), bytes: tensor.into_bytes().into() }
    }
}

fn encode(data: TensorData, format: Format, importance: Option<&[f32]>) -> Result<Vec<u8>> {
    Ok(match importance {
        Some(importance) => data.encode_with_importance(format, importance)?,
        None => data.encode(format)?,
    })
}

impl Entry {
    /// Whether to have it in `format` by [`Checkpoint::read_strip`] saves a copy of the whole. Quantized modules can
    /// only be read whole, and what stays as it is stored is not copied.
    pub fn gains_by_strips(&self, format: Format) -> bool {
        !self.is_read_whole() && (format != self.format || self.is_rearranged())
    }

    fn is_rearranged(&self) -> bool {
        matches!(self.stored, Stored::Tensors { layout, .. } if layout != Layout::Same)
    }
}

impl Checkpoint {
    /// Lets go of the pages of its files that have been read.
    pub(crate) fn release(&self) {
        match &self.source {
            Source::Gguf(file) => file.release(),
            Source::Folder { weights, .. } => weights.release(),
            Source::Random(_) => {}
        }
    }

    /// The tensor for plain activations: as it is stored, or in f32 with its rotation or its act-order undone.
    pub(crate) fn read<'a>(&'a self, entry: &'a Entry) -> Result<Bytes<'a>> {
        Ok(match self.read_stored(entry)? {
            (stored, Some(rotation)) => stored.replaced(rotation.restore(stored.data()?)?),
            (stored, None) => match entry.column_order() {
                Some(order) => stored.with_columns_restored(order)?,
                None => stored,
            },
        })
    }

    /// The same, with a delta rule's value heads in GGUF's order.
    pub(crate) fn read_for_gguf<'a>(&'a self, entry: &'a Entry) -> Result<Bytes<'a>> {
        let read = self.read(entry)?;
        Ok(match Tiling::of(&entry.slot) {
            None => read,
            Some(tiling) if tiling.of_columns => {
                let values = read.data()?.to_f32();
                let tiled = values.chunks(entry.slot.shape[1]).flat_map(|row| tiling.apply(row));
                Bytes { format: Format::F32, bytes: tiled.flat_map(f32::to_le_bytes).collect(), ..read }
            }
            Some(tiling) => Bytes { bytes: tiling.apply(&read.bytes).into(), ..read },
        })
    }

    /// The tensor as it is stored, and the rotation that it expects. It may also expect a [column order](Entry::column_order).
    pub(crate) fn read_stored<'a>(&'a self, entry: &'a Entry) -> Result<(Bytes<'a>, Option<RotationData>)> {
        let (slot, format) = (&entry.slot, entry.format);
        if let (Stored::Modules { modules, quantization }, Source::Folder { weights, .. }) =
            (&entry.stored, &self.source)
        {
            let bytes = modules.read(weights, *quantization, entry)?.into();
            let rotation =
                quantization.rounds().map(|rounds| modules.read_rotation(weights, rounds, slot)).transpose()?;
            return Ok((Bytes { slot, format, bytes }, rotation));
        }
        if let (Stored::Mxfp4(experts), Source::Folder { weights, .. }) = (&entry.stored, &self.source) {
            return Ok((Bytes { slot, format, bytes: experts.read(weights, slot)?.into() }, None));
        }
        if let (Stored::StackedFp8(experts), Source::Folder { weights, .. }) = (&entry.stored, &self.source) {
            return Ok((Bytes { slot, format, bytes: experts.read(weights, slot)?.into() }, None));
        }
        if let (Stored::Scaled { name, layout }, Source::Gguf(file)) = (&entry.stored, &self.source) {
            let mut bytes = file.tensor(name)?.joined().expect("the entry was made for its scales").into_bytes();
            if *layout != Layout::Same {
                bytes = layout.undo(&[&bytes], slot, 0, 0..slot.shape[0]).into();
            }
            return Ok((Bytes { slot, format, bytes: bytes.into() }, None));
        }
        if let Stored::Adapted(adapted) = &entry.stored {
            let base = self.read(&adapted.base)?.data()?.to_f32();
            return Ok((Bytes { slot, format, bytes: adapted.merge(base, format)?.into() }, None));
        }
        Ok((Bytes { slot, format, bytes: self.part(entry, 0..slot.shape[0])? }, None))
    }

    /// The tensor in `format`. One that must be rearranged too goes in strips, as the whole can dwarf its encoding.
    pub(crate) fn read_as<'a>(
        &'a self,
        entry: &'a Entry,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Bytes<'a>> {
        const STRIPS: usize = 16;
        if !entry.is_rearranged() || importance.is_some() {
            return self.read(entry)?.encode(format, importance);
        }
        let rows = entry.slot.shape[0];
        let strip_len = rows.div_ceil(STRIPS);
        let mut bytes = Vec::with_capacity(format.row_bytes(entry.slot.shape.iter().product())?);
        for first in (0..rows).step_by(strip_len) {
            bytes.extend(self.encode_part(entry, first..rows.min(first + strip_len), format, None)?);
        }
        Ok(Bytes { slot: &entry.slot, format, bytes: bytes.into() })
    }

    /// Some rows of a matrix that [gains by strips](Entry::gains_by_strips), in `format`.
    pub(crate) fn read_strip(
        &self,
        entry: &Entry,
        rows: Range<usize>,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        if format == entry.format {
            Ok(self.part(entry, rows)?.into())
        } else {
            self.encode_part(entry, rows, format, importance)
        }
    }

    /// Fits one rotation to tensors that share an input, and encodes each for it.
    pub(crate) fn read_rotated<'a>(
        &'a self,
        entries: &[&'a Entry],
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<(Vec<Bytes<'a>>, RotationData)> {
        let plain = entries.iter().map(|entry| self.read(entry)).collect::<Result<Vec<_>>>()?;
        let rotation = RotationData::fit(&plain.iter().map(Bytes::data).collect::<Result<Vec<_>>>()?, importance)?;
        let encode = |plain: &Bytes<'a>| Ok(plain.replaced(rotation.encode(plain.data()?, format, importance)?));
        Ok((plain.iter().map(encode).collect::<Result<_>>()?, rotation))
    }

    /// The importance of a tensor's columns where none was measured.
    ///
    /// A mix guesses it for the output matrix, whose errors go straight to the logits: the last norm makes a column's
    /// mean square about that of its weight and bias, and in GPT-2 a few are hundreds of times the rest.
    pub(crate) fn guessed_importance(&self, slot: &Slot, recipe: Recipe) -> Result<Option<Vec<f32>>> {
        if slot.role != Role::Output || !recipe.is_mix() {
            return Ok(None);
        }
        let mut squares = vec![0.0; self.config().width];
        for name in [weight_name(None, "output_norm"), bias_name(None, "output_norm")] {
            let Some(entry) = self.entry(&name) else { continue };
            squares.iter_mut().zip(self.read(entry)?.data()?.to_f32()).for_each(|(sum, x)| *sum += x * x);
        }
        // A damaged norm is reported under its own name, when it is encoded.
        Ok(squares.iter().all(|square| square.is_finite()).then_some(squares))
    }

    fn encode_part(
        &self,
        entry: &Entry,
        part: Range<usize>,
        format: Format,
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let name = format!("{}[{part:?}]", entry.slot.name);
        let shape = [&[part.len()], &entry.slot.shape[1..]].concat();
        encode(TensorData::new(&name, entry.format, &shape, &self.part(entry, part)?)?, format, importance)
    }

    /// A range of the slowest dimension of an entry that need not be read whole.
    fn part<'a>(&'a self, entry: &'a Entry, part: Range<usize>) -> Result<Cow<'a, [u8]>> {
        let (stored, layout) = match (&entry.stored, &self.source) {
            (Stored::Tensors { names, layout }, Source::Gguf(file)) => (vec![file.tensor(&names[0])?.bytes()], *layout),
            (Stored::Tensors { names, layout }, Source::Folder { weights, .. }) => {
                if let Some(function) = layout.function() {
                    let values = weights.tensor(&names[0])?.to_f32();
                    return Ok(values[part].iter().flat_map(|&value| function(value).to_le_bytes()).collect());
                }
                (names.iter().map(|name| Ok(weights.tensor(name)?.bytes())).collect::<Result<_>>()?, *layout)
            }
            (Stored::Computed(bytes), _) => (vec![&bytes[..]], Layout::Same),
            (Stored::Random, Source::Random(pools)) => {
                if pools.get().is_none() {
                    drop(pools.set(Pools::new(&self.entries)?));
                }
                let index = self.entries.iter().take_while(|other| other.slot.name != entry.slot.name).count();
                (vec![pools.wait().tensor(entry, index)], Layout::Same)
            }
            _ => unreachable!("an entry is stored as its source stores, or is read whole"),
        };
        Ok(layout.undo(&stored, &entry.slot, entry.format.block_bytes(), part))
    }
}
