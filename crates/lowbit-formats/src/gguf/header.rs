//! Everything in a file before the tensors' data, read and written.

use super::value::{Field, Value};
use super::{MAGIC, Metadata};
use crate::error::{Error, Result, ensure, within_limit};
use crate::input::{Cursor, MAX_TENSORS};
use crate::output::lay_out;
use crate::store::Entry;
use crate::{Format, TensorInfo, tensor};

const MAX_KEYS: usize = 1 << 16;
pub(super) const ALIGNMENT: &str = "general.alignment";
const DEFAULT_ALIGNMENT: usize = 32;
const WRITTEN_VERSION: u32 = 3;
/// ggml reads no more dimensions than this, nor a longer tensor name.
const MAX_RANK: usize = 4;
const MAX_NAME: usize = 63;

/// The types that are no [`Format`]: id, name, values and bytes in a block. A file that has them still opens.
const OTHER_TYPES: [(u32, &str, usize, usize); 6] = [
    (15, "q8_k", 256, 292),
    (24, "i8", 1, 1),
    (25, "i16", 1, 2),
    (26, "i32", 1, 4),
    (27, "i64", 1, 8),
    (28, "f64", 1, 8),
];

pub(super) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<Entry>,
    pub data_start: usize,
}

impl Header {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let input = &mut Cursor::new(bytes);
        let magic = &input.array()?;
        ensure!(magic == MAGIC, "this is not a GGUF file: it starts with \"{}\"", magic.escape_ascii());
        match input.u32()? {
            2 | 3 => {}
            version if version != 0 && version & 0xFFFF == 0 => {
                return Err(Error::Unsupported("big-endian GGUF".into()));
            }
            version => return Err(Error::Unsupported(format!("GGUF version {version}"))),
        }
        let tensor_count = within_limit("tensors", input.u64()?, MAX_TENSORS)?;
        let key_count = within_limit("metadata keys", input.u64()?, MAX_KEYS)?;

        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            let key = String::read(input)?;
            ensure!(metadata.value(&key).is_none(), "metadata key {key:?} occurs twice");
            metadata.insert(key, Value::read(input)?);
        }
        let alignment = alignment(&metadata)?;

        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            let name = String::read(input)?;
            tensors.push(read_entry(&name, input).map_err(|error| error.in_tensor(&name))?);
        }
        check_placement(&tensors, alignment)?;
        Ok(Self { metadata, tensors, data_start: input.position().next_multiple_of(alignment) })
    }
}

pub(super) fn alignment(metadata: &Metadata) -> Result<usize> {
    match metadata.value(ALIGNMENT) {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::U32(alignment)) if alignment.is_power_of_two() => Ok(alignment as usize),
        Some(other) => {
            Err(Error::Invalid(format!("general.alignment is {}, not a u32 that is a power of two", other.describe())))
        }
    }
}

fn check_name_and_rank(name: &str, rank: usize) -> Result<()> {
    within_limit("bytes of name", name.len() as u64, MAX_NAME)?;
    if rank > MAX_RANK { Err(Error::Rank { rank, limit: MAX_RANK }) } else { Ok(()) }
}

fn read_entry(name: &str, input: &mut Cursor) -> Result<Entry> {
    let rank = input.u32()? as usize;
    check_name_and_rank(name, rank)?;
    let mut shape = vec![0; rank];
    for dim in shape.iter_mut().rev() {
        *dim = usize::try_from(input.u64()?).unwrap_or(usize::MAX);
    }
    let id = input.u32()?;
    let (format, len) = if let Some(format) = Format::from_ggml_id(id) {
        (Ok(format), tensor::byte_len(format, &shape)?)
    } else if let Some(&(_, name, values, bytes)) = OTHER_TYPES.iter().find(|other| other.0 == id) {
        (Err(name.into()), tensor::value_count(&shape)?.div_ceil(values) * bytes)
    } else {
        // A type that is newer than this code has no known size, but its offset is enough to find the other tensors.
        (Err(format!("id {id}")), 0)
    };
    Ok(Entry { name: name.into(), format, shape, offset: input.u64()?, len })
}

/// Gaps and any order are allowed, but an overlap means that an offset, a shape or a type is wrong.
fn check_placement(tensors: &[Entry], alignment: usize) -> Result<()> {
    let mut in_order: Vec<_> = tensors.iter().filter(|tensor| tensor.len > 0).collect();
    in_order.sort_by_key(|tensor| tensor.offset);
    let mut end = 0;
    for Entry { name, offset, len, .. } in in_order {
        ensure!(offset.is_multiple_of(alignment as u64), "the offset of tensor {name:?} is not aligned to {alignment}");
        ensure!(*offset >= end, "tensor {name:?} overlaps the one before it");
        end = offset.saturating_add(*len as u64);
    }
    Ok(())
}

/// What a tensor adds to a header: its name with a length, its rank and shape, its type and its offset.
pub(super) fn entry_len(tensor: &TensorInfo) -> usize {
    8 + tensor.name.len() + 4 + 8 * tensor.shape.len() + 4 + 8
}

/// The header of a file with these contents, without its padding.
pub(super) fn write(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Vec<u8>> {
    let offsets = lay_out(tensors, alignment(metadata)?)?;
    let mut out = MAGIC.to_vec();
    WRITTEN_VERSION.write(&mut out);
    (tensors.len() as u64).write(&mut out);
    within_limit("metadata keys", metadata.len() as u64, MAX_KEYS)?;
    (metadata.len() as u64).write(&mut out);
    for (key, value) in metadata.iter() {
        key.to_owned().write(&mut out);
        value.write(&mut out);
    }
    for (TensorInfo { name, format, shape }, offset) in tensors.iter().zip(offsets) {
        check_name_and_rank(name, shape.len()).map_err(|error| error.in_tensor(name))?;
        name.write(&mut out);
        (shape.len() as u32).write(&mut out);
        shape.iter().rev().for_each(|&dim| (dim as u64).write(&mut out));
        let id = format.ggml_id().ok_or_else(|| Error::Unsupported(format!("{format} in a GGUF file")).in_tensor(name));
        id?.write(&mut out);
        (offset as u64).write(&mut out);
    }
    Ok(out)
}
