//! From a checkpoint to packed weights, a tensor at a time.

use lowbit::{Activations, Format, Gate, Rotation, Stream, Tensor, TensorData, Weight};

use super::linear::{ColumnOrder, Part, Projection};
use crate::checkpoint::{Bytes, Entry};
use crate::schema::{Role, bias_name, full_name, weight_name};
use crate::spec::ModelSpec;
use crate::{Checkpoint, Error, Progress, Recipe, Result};

/// [`Weight::load_gated`] interleaves a gate and an up projection in runs of this many rows.
const GATED_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub stream: &'a Stream,
    pub checkpoint: &'a Checkpoint,
    /// What the weights are encoded as, unless they keep their formats.
    pub recipe: Option<Recipe>,
    pub activations: Activations,
    /// The most tokens that a sequence will have.
    pub context: usize,
    pub progress: &'a dyn Progress,
    /// The layer whose tensors a stem names.
    pub layer: Option<usize>,
    /// What every tensor is read as on a stand-in.
    pub zeros: &'a [u8],
}

/// A linear layer's stem, such as `attn_q`, and whether it has a bias.
pub(crate) type LinearName = (&'static str, bool);

#[derive(Clone, Copy)]
struct LinearEntries<'a> {
    weight: &'a Entry,
    bias: Option<&'a Entry>,
}

impl<'a> Loader<'a> {
    pub fn spec(&self) -> &'a ModelSpec {
        self.checkpoint.spec()
    }

    /// What loading reports as progress in all: the bytes of the packed matrices.
    pub fn total_bytes(&self) -> u64 {
        let matrices = self.checkpoint.entries().iter().filter(|entry| entry.slot.role != Role::Vector);
        matrices.map(|entry| self.size(entry)).sum()
    }

    /// Enough [`zeros`](Self::zeros) for any tensor. An allocator would spend time clearing them for each.
    pub fn allocate_zeros(&self) -> Vec<u8> {
        let entries = self.checkpoint.entries().iter().filter(|_| self.stream.is_stand_in());
        vec![0; entries.map(|entry| self.size(entry)).max().unwrap_or(0) as usize]
    }

    /// The first layer, which has no update to add before its norm, and after it one of each kind.
    pub fn distinct_layers(&self) -> Vec<usize> {
        let mut kinds = Vec::from_iter(self.spec().layers.iter().map(|spec| (spec, Vec::new())));
        for entry in self.checkpoint.entries() {
            if let Some(layer) = entry.slot.layer {
                kinds[layer].1.push((self.format(entry), self.is_rotated(entry)));
            }
        }
        (0..kinds.len()).filter(|&layer| layer == 0 || !kinds[1..layer].contains(&kinds[layer])).collect()
    }

    pub fn entry(&self, name: &str) -> Result<&'a Entry> {
        self.checkpoint.entry(name).ok_or_else(|| Error::Invalid(format!("the tensor {name} is missing")))
    }

    pub fn weight(&self, stem: &str) -> Result<&'a Entry> {
        self.entry(&weight_name(self.layer, stem))
    }

    pub fn bias(&self, stem: &str) -> Result<&'a Entry> {
        self.entry(&bias_name(self.layer, stem))
    }

    /// A tensor of this layer that is neither a weight nor its bias.
    pub fn named(&self, name: &str) -> Result<&'a Entry> {
        self.entry(&full_name(self.layer, name))
    }

    /// A small tensor on the device, in f32.
    pub fn vector(&self, entry: &Entry) -> Result<Tensor> {
        self.scaled_vector(entry, 1.0)
    }

    pub fn scaled_vector(&self, entry: &Entry, factor: f32) -> Result<Tensor> {
        let values = Vec::from_iter(self.values(entry)?.into_iter().map(|value| value * factor));
        Ok(Tensor::from_slice(self.stream, &values, &entry.slot.shape)?)
    }

    /// A vector's values.
    pub fn values(&self, entry: &Entry) -> Result<Vec<f32>> {
        Ok(self.checkpoint.read(entry)?.data()?.to_f32())
    }

    pub fn upload(&self, values: &[f32]) -> Result<Tensor> {
        Ok(Tensor::from_slice(self.stream, values, [values.len()])?)
    }

    /// A matrix whose rows are looked up.
    pub fn table(&self, stem: &str) -> Result<Weight> {
        self.stack(&[self.weight(stem)?])
    }

    /// Linear layers of one input.
    pub fn projection(&self, names: &[LinearName]) -> Result<Projection> {
        let linears = names.iter().map(|&name| self.linear(name)).collect::<Result<Vec<_>>>()?;
        let parts = linears.chunk_by(|a, b| self.can_merge(a, b)).map(|linears| self.part(linears));
        let entries = Vec::from_iter(linears.iter().map(|linear| linear.weight));
        Ok(projection(&entries, parts.collect::<Result<_>>()?, None))
    }

    /// A linear layer whose outputs are its weight's rows in another order.
    pub fn reordered_projection(&self, stem: &str, stored_row: impl Fn(usize) -> usize) -> Result<Projection> {
        let entry = self.weight(stem)?;
        let (parts, rotation) = self.read_together(&[entry])?;
        let stored = parts[0].data()?;
        let rows = Vec::from_iter(stored.bytes().chunks(stored.bytes().len() / stored.shape()[0]));
        let bytes = Vec::from_iter((0..rows.len()).map(|row| rows[stored_row(row)])).concat();
        let weight =
            Weight::load(self.stream, TensorData::new(stored.name(), stored.format(), stored.shape(), &bytes)?)?;
        Ok(projection(&[entry], vec![Part { rotation, ..self.stored_part(entry, weight)? }], None))
    }

    /// A router with one more output, whose weights are a vector.
    pub fn router_with_row(&self, stem: &str, row_stem: &str) -> Result<Projection> {
        let entry = self.weight(stem)?;
        let values = [self.values(entry)?, self.values(self.weight(row_stem)?)?].concat();
        let [rows, columns] = entry.slot.matrix();
        let weight = Weight::quantize(self.stream, &values, [rows + 1, columns], Format::F32)?;
        self.progress.advance(self.size(entry));
        Ok(projection(&[entry], vec![self.plain_part(weight)], None))
    }

    /// The projection to the logits, whose weight is the embedding if the model is `tied`.
    pub fn output(&self, tied: bool, has_bias: bool) -> Result<Projection> {
        let weight = self.weight(if tied { "token_embd" } else { "output" })?;
        let bias = has_bias.then(|| self.bias("output")).transpose()?;
        // The rows share a large common part, which cancels among the logits but whose rounding errors would not.
        let part = Part { exact: true, ..self.part(&[LinearEntries { weight, bias }])? };
        Ok(projection(&[weight], vec![part], None))
    }

    /// A gate and an up projection, whose result is a function of the two.
    pub fn gated_projection(&self, gate: LinearName, up: LinearName, function: Gate) -> Result<Projection> {
        let (gate, up) = (self.linear(gate)?, self.linear(up)?);
        let is_one_weight =
            self.can_merge(&gate, &up) && gate.bias.is_none() && gate.weight.slot.shape[0].is_multiple_of(GATED_ROWS);
        let parts = if is_one_weight {
            let (gates, ups) = (self.read(gate.weight)?, self.read(up.weight)?);
            vec![self.stored_part(gate.weight, Weight::load_gated(self.stream, gates.data()?, ups.data()?)?)?]
        } else if self.column_order(gate.weight) != self.column_order(up.weight) {
            let name = &gate.weight.slot.name;
            return Err(Error::Unsupported(format!("act-order in which {name} and its up projection differ")));
        } else {
            vec![self.part(&[gate])?, self.part(&[up])?]
        };
        Ok(projection(&[gate.weight, up.weight], parts, Some(function)))
    }

    /// The SwiGLU of a weight's two halves, if they can be packed as one gated weight.
    pub fn gated_halves(&self, stem: &str) -> Result<Option<Projection>> {
        let entry = self.weight(stem)?;
        let [rows, columns] = entry.slot.matrix();
        if self.is_rotated(entry) || !rows.is_multiple_of(2 * GATED_ROWS) {
            return Ok(None);
        }
        let read = self.read(entry)?;
        let both = read.data()?;
        let (gate, up) = both.bytes().split_at(both.bytes().len() / 2);
        let [gate, up] = [gate, up].map(|half| TensorData::new(both.name(), both.format(), &[rows / 2, columns], half));
        let part = self.stored_part(entry, Weight::load_gated(self.stream, gate?, up?)?)?;
        Ok(Some(projection(&[entry], vec![part], Some(Gate::SwiGlu))))
    }

    /// What a GEMM with a weight in this format rounds its input to.
    pub fn activations(&self, format: Format) -> Activations {
        let lacks_integers = self.activations == Activations::Int8 && !format.has_integer_codes();
        if format.is_dense() || lacks_integers { Activations::Native } else { self.activations }
    }

    /// The input that each column of the entry's weight takes, if they are not in order.
    pub fn column_order<'e>(&self, entry: &'e Entry) -> Option<&'e [u32]> {
        entry.column_order().filter(|_| self.recipe.is_none())
    }

    pub fn is_rotated(&self, entry: &Entry) -> bool {
        match self.recipe {
            Some(recipe) => recipe.rotates(&entry.slot, self.spec()) && !self.checkpoint.keeps_format(entry, recipe),
            None => entry.is_rotated(),
        }
    }

    pub fn format(&self, entry: &Entry) -> Format {
        self.recipe.map_or(entry.format, |recipe| entry.encoding_for(self.checkpoint.formats(entry, recipe).used))
    }

    /// Tensors of one format, and the rotation that they share if they have one.
    pub fn read_together(&self, entries: &[&'a Entry]) -> Result<(Vec<Bytes<'a>>, Option<Rotation>)> {
        if !self.is_rotated(entries[0]) {
            return Ok((entries.iter().map(|entry| self.read(entry)).collect::<Result<_>>()?, None));
        }
        if self.stream.is_stand_in() {
            return Err(Error::Unsupported("a rotation without its weight's values".into()));
        }
        let (parts, rotation) = if self.recipe.is_some() {
            let (parts, rotation) = self.checkpoint.read_rotated(entries, self.format(entries[0]), None)?;
            (parts, Some(rotation))
        } else {
            let stored = entries.iter().map(|entry| self.checkpoint.read_stored(entry));
            let (parts, mut rotations): (Vec<_>, Vec<_>) = stored.collect::<Result<_>>()?;
            (parts, rotations.swap_remove(0))
        };
        self.progress.advance(entries.iter().map(|entry| self.size(entry)).sum());
        Ok((parts, rotation.map(|data| Rotation::load(self.stream, &data)).transpose()?))
    }

    fn linear(&self, (stem, has_bias): LinearName) -> Result<LinearEntries<'a>> {
        Ok(LinearEntries { weight: self.weight(stem)?, bias: has_bias.then(|| self.bias(stem)).transpose()? })
    }

    /// Whether two linear layers of one input can be one weight.
    fn can_merge(&self, a: &LinearEntries, b: &LinearEntries) -> bool {
        self.format(a.weight) == self.format(b.weight)
            && a.bias.is_some() == b.bias.is_some()
            && self.column_order(a.weight) == self.column_order(b.weight)
            && !self.is_rotated(a.weight)
            && !self.is_rotated(b.weight)
    }

    /// One weight, of linear layers that [can be merged](Self::can_merge).
    fn part(&self, linears: &[LinearEntries<'a>]) -> Result<Part> {
        let entries = Vec::from_iter(linears.iter().map(|linear| linear.weight));
        let (weight, rotation) = if self.is_rotated(entries[0]) {
            let (parts, rotation) = self.read_together(&entries)?;
            (Weight::load(self.stream, parts[0].data()?)?, rotation)
        } else {
            (self.stack(&entries)?, None)
        };
        let mut biases = Vec::new();
        for entry in linears.iter().filter_map(|linear| linear.bias) {
            biases.extend(self.values(entry)?);
        }
        let bias = if biases.is_empty() { None } else { Some(self.upload(&biases)?) };
        Ok(Part { bias, rotation, ..self.stored_part(entries[0], weight)? })
    }

    /// For a weight whose columns are in the entry's order.
    fn stored_part(&self, entry: &Entry, weight: Weight) -> Result<Part> {
        let order = self.column_order(entry).map(|inputs| ColumnOrder::new(self.stream, inputs)).transpose()?;
        Ok(Part { order, ..self.plain_part(weight) })
    }

    fn plain_part(&self, weight: Weight) -> Part {
        Part {
            activations: self.activations(weight.format()),
            weight,
            bias: None,
            rotation: None,
            order: None,
            exact: false,
        }
    }

    /// Matrices of one format and width, one under the other.
    fn stack(&self, entries: &[&'a Entry]) -> Result<Weight> {
        let first = &entries[0].slot;
        let format = self.format(entries[0]);
        let read_whole = |&entry: &&'a Entry| (!entry.gains_by_strips(format)).then(|| self.read(entry)).transpose();
        let wholes = entries.iter().map(read_whole).collect::<Result<Vec<_>>>()?;
        if let [Some(single)] = &wholes[..] {
            return Ok(Weight::load(self.stream, single.data()?)?);
        }
        self.checkpoint.release();
        let shape = [entries.iter().map(|entry| entry.slot.shape[0]).sum(), first.shape[1]];
        let row_bytes = format.row_bytes(shape[1])?;
        Weight::load_strips(self.stream, &first.name, format, shape, |rows| {
            let mut blocks = Vec::with_capacity(rows.len() * row_bytes);
            let mut top = 0;
            for (entry, whole) in entries.iter().zip(&wholes) {
                let bottom = top + entry.slot.shape[0];
                let [start, end] = [rows.start, rows.end].map(|row| row.clamp(top, bottom) - top);
                if let Some(whole) = whole {
                    blocks.extend(&whole.data()?.bytes()[start * row_bytes..end * row_bytes]);
                } else if start < end {
                    let importance = self.importance(entry)?;
                    blocks.extend(self.checkpoint.read_strip(entry, start..end, format, importance.as_deref())?);
                    self.progress.advance(((end - start) * row_bytes) as u64);
                }
                top = bottom;
            }
            Ok(blocks)
        })
    }

    fn read(&self, entry: &'a Entry) -> Result<Bytes<'a>> {
        let format = self.format(entry);
        if self.stream.is_stand_in() {
            return Ok(Bytes::zeros(entry, format, self.zeros));
        }
        // Or the whole model would be resident twice.
        self.checkpoint.release();
        let is_for_plain_inputs = !entry.is_rotated() && entry.column_order().is_none();
        let bytes = if format != entry.format || (self.recipe.is_some() && !is_for_plain_inputs) {
            self.checkpoint.read_as(entry, format, self.importance(entry)?.as_deref())?
        } else if entry.column_order().is_some() {
            self.checkpoint.read_stored(entry)?.0
        } else {
            self.checkpoint.read(entry)?
        };
        self.progress.advance(self.size(entry));
        Ok(bytes)
    }

    fn importance(&self, entry: &Entry) -> Result<Option<Vec<f32>>> {
        self.recipe.map_or(Ok(None), |recipe| self.checkpoint.guessed_importance(&entry.slot, recipe))
    }

    fn size(&self, entry: &Entry) -> u64 {
        entry.slot.bytes(self.format(entry)) as u64
    }
}

fn projection(entries: &[&Entry], parts: Vec<Part>, function: Option<Gate>) -> Projection {
    Projection { slots: entries.iter().map(|entry| entry.slot.clone()).collect(), parts, function }
}
