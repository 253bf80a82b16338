//! Safetensors files, whole or sharded.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use ::safetensors::tensor::{self as header, Dtype};

use crate::error::{Error, Result, ensure, expect_len, in_file, within_limit};
use crate::input::{self, Cursor, MAX_TENSORS};
use crate::output::{Declared, Output, lay_out};
use crate::store::{Entry, Store, tensor_methods};
use crate::tensor::value_count;
use crate::{Format, TensorData, TensorInfo};

/// An open safetensors file, or all the shards of a model.
#[derive(Debug)]
pub struct File {
    store: Store,
}

/// Maps a `.safetensors` file, or the shards that a `.json` index lists, or a folder's model: its `model.safetensors`,
/// else its `model.safetensors.index.json`.
///
/// The files must not be changed in place while they are open.
pub fn open(path: impl AsRef<Path>) -> Result<File> {
    let path = &in_file(path.as_ref(), || find_model(path.as_ref()))?;
    let mut store = Store::default();
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        let index = in_file(path, || read_index(path))?;
        for shard in index.iter().map(|(_, shard)| shard).collect::<BTreeSet<_>>() {
            read_shard(&path.with_file_name(shard), &mut store)?;
        }
        if let Some((name, shard)) = index.into_iter().find(|(name, _)| !store.contains(name)) {
            return in_file(&path.with_file_name(shard), || Err(Error::MissingTensor(name)));
        }
    } else {
        read_shard(path, &mut store)?;
    }
    Ok(File { store })
}

impl File {
    tensor_methods!();

    /// The type and shape of the tensor of this name, whichever type that is.
    pub fn raw_info(&self, name: &str) -> Result<RawInfo> {
        self.store.raw(name).map(|(dtype, shape, _)| RawInfo::new(name, dtype, shape))
    }

    /// The bytes of a tensor, which must have just this type and shape.
    pub fn raw(&self, tensor: &RawInfo) -> Result<&[u8]> {
        let RawInfo { name, dtype: wanted, shape: expected } = tensor;
        let (dtype, shape, bytes) = self.store.raw(name)?;
        ensure!(
            dtype == wanted && shape == expected,
            "tensor {name:?} is {dtype} {shape:?}, not {wanted} {expected:?}"
        );
        expect_len("bytes", tensor.byte_len()?, bytes.len()).map_err(|error| error.in_tensor(name))?;
        Ok(bytes)
    }
}

fn find_model(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let names @ [whole, index] = ["model.safetensors", "model.safetensors.index.json"];
    let found = names.iter().map(|name| path.join(name)).find(|path| path.exists());
    found.ok_or_else(|| Error::Invalid(format!("the folder has neither {whole} nor {index}")))
}

/// Each tensor's name and shard.
fn read_index(path: &Path) -> Result<Vec<(String, PathBuf)>> {
    let map = input::map(path)?;
    let text = Cursor::new(&map).text(map.len() as u64)?.trim_start_matches('\u{FEFF}');
    let index: serde_json::Value =
        serde_json::from_str(text).map_err(|error| Error::Invalid(format!("the index is not JSON: {error}")))?;
    let shards = index["weight_map"].as_object().ok_or_else(|| Error::Invalid("the index has no weight_map".into()))?;
    let entry = |(name, shard): (&String, &serde_json::Value)| {
        let path = Path::new(shard.as_str().unwrap_or_default());
        let inside = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside && path.file_name().is_some(), "the shard {shard} is not a file in the model's folder");
        Ok((name.clone(), path.into()))
    };
    shards.iter().map(entry).collect()
}

fn read_shard(path: &Path, store: &mut Store) -> Result<()> {
    in_file(path, || {
        let map = input::map(path)?;
        let mut input = Cursor::new(&map);
        let len = input.u64()?;
        ensure!(map.get(8).is_none_or(|byte| b"{ \t\r\n".contains(byte)), "this is not a safetensors file");
        let header: header::Metadata = serde_json::from_slice(input.take("the header", len)?)
            .map_err(|error| Error::Invalid(format!("the safetensors header is invalid: {error}")))?;
        let mut entries: Vec<_> = header.tensors().into_iter().map(|(name, info)| entry(name, info)).collect();
        within_limit("tensors", entries.len() as u64, MAX_TENSORS)?;
        entries.sort_by(|a, b| (a.offset, a.len, &a.name).cmp(&(b.offset, b.len, &b.name)));
        let data_start = input.position();
        store.add(path, map, data_start, entries)
    })
}

fn entry(name: String, info: &header::TensorInfo) -> Entry {
    let format = match info.dtype {
        Dtype::F32 => Ok(Format::F32),
        Dtype::F16 => Ok(Format::F16),
        Dtype::BF16 => Ok(Format::Bf16),
        other => Err(other.to_string().to_lowercase()),
    };
    let (start, end) = info.data_offsets;
    Entry { name, format, shape: info.shape.clone(), offset: start as u64, len: end.saturating_sub(start) }
}

/// A tensor of any of safetensors' types, such as the integers that hold a quantized checkpoint's codes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawInfo {
    /// Unique in the file.
    pub name: String,
    /// The name of its type in lower case, such as `i32`.
    pub dtype: String,
    /// Slowest first.
    pub shape: Vec<usize>,
}

impl RawInfo {
    /// `dtype` is read in any case.
    pub fn new(name: impl Into<String>, dtype: &str, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype: dtype.to_lowercase(), shape: shape.into() }
    }

    /// The bytes that the tensor takes. Fails on an unknown type.
    pub fn byte_len(&self) -> Result<usize> {
        let dtype = serde_json::from_value::<Dtype>(self.dtype.to_uppercase().into()).ok();
        let size = dtype.map(|dtype| dtype.bitsize() / 8).filter(|&size| size > 0);
        let size = size.ok_or_else(|| Error::Unsupported(format!("type {}", self.dtype)));
        size.and_then(|size| Ok(size * value_count(&self.shape)?)).map_err(|error| error.in_tensor(&self.name))
    }
}

impl Declared for RawInfo {
    fn name_and_shape(&self) -> (&str, &[usize]) {
        (&self.name, &self.shape)
    }

    fn size(&self) -> Result<usize> {
        self.byte_len()
    }
}

/// Writes tensors a piece at a time: those of any format as f32, or bytes of any type as they are.
///
/// Nothing appears at the path, and a file that is there stays as it was, until [`finish`](Self::finish) succeeds.
#[derive(Debug)]
#[must_use = "the file appears only when `finish` is called"]
pub struct Writer(Output<RawInfo>);

impl Writer {
    /// Starts a file that will hold f32 tensors of these names and shapes, in that order, whatever their formats.
    pub fn create(path: impl AsRef<Path>, tensors: impl IntoIterator<Item = TensorInfo>) -> Result<Self> {
        Self::create_raw(path, tensors.into_iter().map(as_f32))
    }

    /// Starts a file that will hold just these tensors, in that order.
    pub fn create_raw(path: impl AsRef<Path>, tensors: impl IntoIterator<Item = RawInfo>) -> Result<Self> {
        let path = path.as_ref();
        let tensors = Vec::from_iter(tensors);
        in_file(path, || Output::create(path, &write_header(&tensors)?, tensors, 1).map(Self))
    }

    /// Decodes and appends a tensor, which must have the name and shape of the next one declared.
    pub fn write(&mut self, tensor: TensorData) -> Result<()> {
        if let Some(joined) = tensor.joined() {
            return self.write(joined.data());
        }
        let to_bytes = |values: Vec<f32>| values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>();
        self.0.write(&as_f32(tensor.into()), tensor.decoded_pieces().map(to_bytes))
    }

    /// Appends the bytes of the next tensor declared.
    pub fn write_raw(&mut self, tensor: &RawInfo, bytes: &[u8]) -> Result<()> {
        self.0.write(tensor, [bytes])
    }

    /// Flushes the file to disk and moves it into place. Fails if a tensor is still to be written.
    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }
}

fn as_f32(tensor: TensorInfo) -> RawInfo {
    RawInfo::new(tensor.name, "f32", &tensor.shape)
}

fn write_header(tensors: &[RawInfo]) -> Result<Vec<u8>> {
    let mut header = serde_json::Map::new();
    for (tensor, start) in tensors.iter().zip(lay_out(tensors, 1)?) {
        ensure!(tensor.name != "__metadata__", "safetensors reserves the name __metadata__");
        let offsets = [start, start + tensor.byte_len()?];
        let info =
            serde_json::json!({ "dtype": tensor.dtype.to_uppercase(), "shape": tensor.shape, "data_offsets": offsets });
        header.insert(tensor.name.clone(), info);
    }
    let mut json = serde_json::Value::Object(header).to_string().into_bytes();
    // Other readers take the data in place, so it must be aligned.
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
