//! Encoding arrays of floats.

use lowbit::{Format, RotationData, TensorData, View};
use lowbit_formats::Error::Unencodable;
use lowbit_formats::nvfp4;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::Call;
use crate::error::{Error, Result, require};
use crate::experts::Experts;
use crate::host::{dense_format, narrowed, to_f32};
use crate::named::{Named, Where};
use crate::rotation::Rotation;
use crate::streams::encoders;
use crate::weight::Weight;

const OP: &str = "quantize";
/// The values that a thread encodes between two looks for Ctrl-C: a fraction of a second in the slowest format.
const STRIP_VALUES: usize = 1 << 16;

/// Encodes floats and packs them: `[N, K]` as a `Weight`, and `[E, N, K]` as `Experts`. K is a whole number of the
/// format's blocks. For `nvfp4` the result is in `nvfp4_scaled`, unless the values need no scale.
///
/// `importance` gives each column's weight in the error: the mean square of the activations that multiply it. For
/// experts it may have a row for each. With `rotation`, the result is for `linear` with the same rotation.
#[pyfunction]
#[pyo3(signature = (array, format, device = Where::cpu(), *, importance = None, rotation = None))]
pub fn quantize<'py>(
    array: Array<'py>,
    format: Named<Format>,
    device: Where,
    importance: Option<Array>,
    rotation: Option<&Rotation>,
) -> Result<Bound<'py, PyAny>> {
    let (py, shape) = (array.object.py(), &array.shape);
    let dense = dense_format(OP, array.dtype)?;
    require!(matches!(shape.len(), 2 | 3), PyValueError, "{OP}: the array is {shape:?}, not [N, K] or [E, N, K]");
    let importance = importance.map(|array| to_f32(OP, &array)).transpose()?;
    let rotation = rotation.map(|rotation| &rotation.data);
    let encode = |format| Encoder { dense, format, rotation }.encode(&array, importance.as_deref());
    let (format, blocks) = nvfp4::scaled_if_needed(format.0, encode)?;
    let data = TensorData::new("weight", format, shape, &blocks)?;
    Ok(match shape.len() {
        2 => Bound::new(py, Weight::load(py, &device.0, data, None)?)?.into_any(),
        _ => Bound::new(py, Experts::load(py, &device.0, data, None)?)?.into_any(),
    })
}

struct Encoder<'a> {
    dense: Format,
    format: Format,
    rotation: Option<&'a RotationData>,
}

impl Encoder<'_> {
    /// Encodes a strip of rows at a time, so that the array is never copied whole and Python can handle its signals.
    fn encode(&self, array: &Array, importance: Option<&[f32]>) -> Result<Vec<u8>> {
        let py = array.object.py();
        let (stack, &[rows, columns]) = array.shape.split_last_chunk().expect("the rank was checked");
        let matrices: usize = stack.iter().product();
        if let Some(len) = importance.map(<[f32]>::len) {
            let fits = len == columns || len == matrices * columns;
            require!(fits, PyValueError, "{OP}: there are {len} importance values for {columns} columns");
        }
        let mut blocks = Vec::new();
        let bytes = (matrices * rows).saturating_mul(self.format.row_bytes(columns)?);
        require!(blocks.try_reserve_exact(bytes).is_ok(), PyMemoryError, "{OP}: there is no memory for {bytes} bytes");
        if bytes == 0 {
            return Ok(blocks);
        }

        let threads = encoders(py)?;
        let step = (STRIP_VALUES * threads.current_num_threads()).div_ceil(columns);
        let mut call = Call::new(OP, array, None)?;
        let input = call.input("the array", array)?;
        for index in 0..matrices {
            let matrix: View = if stack.is_empty() { input.view() } else { input.view().select(0, index)? };
            let importance = importance.map(|all| &all[index * columns % all.len()..][..columns]);
            for first in (0..rows).step_by(step) {
                py.check_signals()?;
                let strip = first..rows.min(first + step);
                let values = narrowed(array.dtype, call.download(matrix.narrow(0, strip.clone())?)?);
                let values = TensorData::new("weight", self.dense, &[strip.len(), columns], &values)?;
                let encoded = py.detach(|| threads.install(|| self.encode_strip(values, importance)));
                blocks.extend(encoded.map_err(|error| located(error, (index * rows + first) * columns))?);
            }
        }
        Ok(blocks)
    }

    fn encode_strip(&self, values: TensorData, importance: Option<&[f32]>) -> lowbit_formats::Result<Vec<u8>> {
        match (self.rotation, importance) {
            (Some(rotation), _) => Ok(rotation.encode(values, self.format, importance)?.into_bytes()),
            (None, Some(importance)) => values.encode_with_importance(self.format, importance),
            (None, None) => values.encode(self.format),
        }
    }
}

/// Counts the place of a bad value from the start of the array, and not from `first`, that of its strip.
fn located(error: lowbit_formats::Error, first: usize) -> Error {
    let Unencodable { format, index, value, .. } = error.root() else { return error.into() };
    PyValueError::new_err(format!("{OP}: value {} is {value}, which {format} cannot hold", first + index)).into()
}
