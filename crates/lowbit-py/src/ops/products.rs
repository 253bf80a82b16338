//! Ops with a weight, the encoding of activations, and the routing of experts.

use lowbit::{Activations, DType, Embedding, ExpertLinear, Linear, MergedLinear, Router, ScaleRule};
use pyo3::prelude::*;

use super::gate::Gate;
use super::producer::{Producer, ProducerArrays};
use super::{OnDevice, Returned, Type, chosen, with};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::experts::Experts;
use crate::library::Kind;
use crate::named::Named;
use crate::rotation::Rotation;
use crate::weight::Weight;

/// `x @ weight.T + bias`, on the weight's device. `x` is `[..., K]`, and the result has its type or `dtype`.
///
/// `activations` is what `x` is rounded to, after any `producer` and `rotation`: `"native"`, `"int8"`, `"int8_group"`,
/// `"int8_token"`, `"fp8"`, `"fp8_token"`, `"mxfp4"` or `"int8_hadamard"`. `"auto"` is `"int8"` on the CPU and `"native"` on
/// a GPU. `gate` replaces SwiGLU for a weight that was made with `up`.
#[pyfunction]
#[pyo3(signature = (
    x, weight, bias = None, activations = Named(Activations::Auto), *, rotation = None, gate = None, producer = None,
    dtype = None, out = None
))]
pub fn linear<'py>(
    x: Array<'py>,
    weight: &Weight,
    bias: Option<Array<'py>>,
    activations: Named<Activations>,
    rotation: Option<&Rotation>,
    gate: Option<&Gate>,
    producer: Option<&Producer>,
    dtype: Type<'py>,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let producer = producer.map(|producer| producer.arrays(x.object.py())).transpose()?;
    let mut call = Call::new("linear", &x, Some(weight.0.device()))?.with_out(&out);
    let bias = call.optional("bias", &bias)?;
    let parts = [part(weight, &bias, rotation, activations.0).gate(Gate::or_swiglu(gate))];
    multiply(call, &x, producer.as_ref(), MergedLinear::new(&parts), weight.0.rows(), &dtype)
}

/// `linear` of one `x` with up to three weights, such as those of the queries, keys and values. The results lie side by
/// side in one array, and on a GPU usually take one launch.
///
/// `biases` and `rotations` have an entry, or `None`, for each weight. With `gated`, there are two weights of one shape,
/// and the result is `silu(first) * second`, or what another `gate` makes of them.
#[pyfunction]
#[pyo3(signature = (
    x, weights, biases = None, activations = Named(Activations::Auto), *, rotations = None, gated = false,
    gate = None, producer = None, dtype = None, out = None
))]
pub fn merged_linear<'py>(
    x: Array<'py>,
    weights: Vec<PyRef<'py, Weight>>,
    biases: Option<Vec<Option<Array<'py>>>>,
    activations: Named<Activations>,
    rotations: Option<Vec<Option<PyRef<'py, Rotation>>>>,
    gated: bool,
    gate: Option<&Gate>,
    producer: Option<&Producer>,
    dtype: Type<'py>,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    const OP: &str = "merged_linear";
    require!(!weights.is_empty(), PyValueError, "{OP}: there are no weights");
    let biases = one_for_each(weights.len(), "biases", biases)?;
    let rotations = one_for_each(weights.len(), "rotations", rotations)?;
    let producer = producer.map(|producer| producer.arrays(x.object.py())).transpose()?;
    let mut call = Call::new(OP, &x, Some(weights[0].0.device()))?.with_out(&out);
    let biases = biases.iter().map(|bias| call.optional("a bias", bias)).collect::<Result<Vec<_>>>()?;
    let parts = Vec::from_iter(
        (0..weights.len()).map(|i| part(&weights[i], &biases[i], rotations[i].as_deref(), activations.0)),
    );
    let (op, columns) = match gated {
        true => (MergedLinear::new(&parts).gated(), weights[0].0.rows()),
        false => (MergedLinear::new(&parts), weights.iter().map(|weight| weight.0.rows()).sum()),
    };
    multiply(call, &x, producer.as_ref(), op.gate(Gate::or_swiglu(gate)), columns, &dtype)
}

fn one_for_each<T>(weights: usize, name: &str, given: Option<Vec<Option<T>>>) -> Result<Vec<Option<T>>> {
    let entries = given.unwrap_or_else(|| (0..weights).map(|_| None).collect());
    let count = entries.len();
    require!(count == weights, PyValueError, "merged_linear: there are {count} {name} for {weights} weights");
    Ok(entries)
}

fn part<'a>(
    weight: &'a Weight,
    bias: &'a Option<Operand>,
    rotation: Option<&'a Rotation>,
    activations: Activations,
) -> Linear<'a> {
    let op = with(Linear::new(&weight.0).activations(activations), bias.as_ref().map(Operand::view), Linear::bias);
    with(op, rotation.map(|rotation| &rotation.loaded), Linear::rotation)
}

/// The rest of a call of `op`, whose result has `columns`.
fn multiply<'a, 'py>(
    mut call: Call<'a, 'py>,
    x: &'a Array<'py>,
    producer: Option<&'a ProducerArrays<'py>>,
    op: MergedLinear,
    columns: usize,
    dtype: &Type<'py>,
) -> Returned<'py> {
    let (input, shape) = (call.rows("x", x)?, x.with_columns(columns));
    let Some(producer) = producer else {
        return call.produce(dtype.into(), &shape, |stream, y| op.run(stream, input.view(), y));
    };
    let mut producer = producer.operands(&mut call)?;
    let mut produced = call.output(Kind::Same, &x.shape)?;
    let mut y = call.result(dtype.into(), &shape)?;
    call.run(|stream| {
        producer
            .apply(stream, input.view(), |producer| op.run_after(stream, producer, produced.view_mut()?, y.view_mut()?))
    })?;
    producer.write_back(&mut call)?;
    call.finish(y)
}

/// Encodes `x`, `[..., K]`, as MXFP4: uint8 codes `[..., K / 2]`, with even columns in the low nibbles, and uint8 scales
/// `[..., K / 32]`. `rule` is `"rounded"` or `"floor"`.
///
/// With `shuffle`, the scales are as AITER's `e8m0_shuffle` gives them: one matrix for all the rows, padded with 127 to
/// multiples of 256 rows and of 8 columns.
#[pyfunction]
#[pyo3(signature = (x, rule = Named(ScaleRule::Rounded), device = None, *, shuffle = false))]
pub fn mxfp4_encode<'py>(
    x: Array<'py>,
    rule: Named<ScaleRule>,
    device: OnDevice,
    shuffle: bool,
) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (mut call, columns) = (Call::new("mxfp4_encode", &x, chosen(device))?, x.shape.last().copied().unwrap_or(0));
    let input = call.rows("x", &x)?;
    let mut codes = call.output(Kind::Fixed(DType::U8), &x.with_columns(columns / 2))?;
    let rows: usize = x.shape.iter().rev().skip(1).product();
    let padded = [rows.next_multiple_of(256), (columns / 32).next_multiple_of(8)];
    let plain = x.with_columns(columns / 32);
    let mut scales = call.output(Kind::Fixed(DType::U8), if shuffle { &padded } else { &plain[..] })?;
    let encode = if shuffle { lowbit::mxfp4_encode_shuffled } else { lowbit::mxfp4_encode };
    call.run(|stream| encode(stream, input.view(), rule.0, codes.view_mut()?, scales.view_mut()?))?;
    Ok((call.finish(codes)?, call.finish(scales)?))
}

/// The rows of a weight that `ids` name, as float32 or `dtype`.
#[pyfunction]
#[pyo3(signature = (ids, weight, *, dtype = None, out = None))]
pub fn embedding<'py>(ids: Array<'py>, weight: &Weight, dtype: Type<'py>, out: Option<Array<'py>>) -> Returned<'py> {
    let mut call = Call::new("embedding", &ids, Some(weight.0.device()))?.with_out(&out);
    let (input, shape) = (call.indices("ids", &ids)?, [&ids.shape[..], &[weight.0.columns()]].concat());
    let kind = dtype.as_ref().map_or(Kind::Fixed(DType::F32), Kind::Given);
    call.produce(kind, &shape, |stream, out| Embedding::new(&weight.0).run(stream, input.view(), out))
}

/// Each token's `k` best experts, from `logits` of `[tokens, experts]`: their int32 ids and their weights.
///
/// The scores are a softmax, or each logit's `sigmoid`. The choice is by score plus `selection_bias`, `[experts]`. A weight
/// is its score, with `renormalize` over the sum of the chosen plus `eps`, times `scale` and its one of `expert_scales`.
#[pyfunction]
#[pyo3(signature = (
    logits, k, *, sigmoid = false, selection_bias = None, renormalize = false, eps = 0.0, scale = 1.0,
    expert_scales = None, device = None
))]
pub fn route<'py>(
    logits: Array<'py>,
    k: usize,
    sigmoid: bool,
    selection_bias: Option<Array<'py>>,
    renormalize: bool,
    eps: f32,
    scale: f32,
    expert_scales: Option<Array<'py>>,
    device: OnDevice,
) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let experts = logits.shape.last().copied().unwrap_or(0);
    require!(k <= experts, PyValueError, "route: cannot choose {k} of {experts} experts");
    let mut call = Call::new("route", &logits, chosen(device))?;
    let (input, shape) = (call.input("logits", &logits)?, logits.with_columns(k));
    let mut ids = call.output(Kind::Fixed(DType::U32), &shape)?;
    let mut weights = call.output(Kind::Fixed(DType::F32), &shape)?;
    let bias = call.optional("selection_bias", &selection_bias)?;
    let scales = call.optional("expert_scales", &expert_scales)?;
    let op = Router::new().epsilon(eps).scale(scale);
    let op = if sigmoid { op.sigmoid() } else { op };
    let op = if renormalize { op.renormalize() } else { op };
    let op = with(op, bias.as_ref().map(Operand::view), Router::selection_bias);
    let op = with(op, scales.as_ref().map(Operand::view), Router::expert_scales);
    call.run(|stream| op.run(stream, input.view(), ids.view_mut()?, weights.view_mut()?))?;
    Ok((call.finish(ids)?, call.finish(weights)?))
}

/// Each token times each of its experts: `[tokens, k, N]`. `ids` is `[tokens, k]`, and `x` is `[tokens, K]` or
/// `[tokens, k, K]`. `activations`, `rotation` and `gate` are as in `linear`.
///
/// `bias` is `[E, N]`, or for gated experts `[E, 2, N]`: the gate's and then the up projection's. With `skip_absent`, an
/// id that names no expert, such as -1, is no error, and leaves its row of `out` as it was.
#[pyfunction]
#[pyo3(signature = (
    x, experts, ids, *, bias = None, activations = Named(Activations::Auto), rotation = None, gate = None,
    skip_absent = false, out = None
))]
pub fn expert_linear<'py>(
    x: Array<'py>,
    experts: &Experts,
    ids: Array<'py>,
    bias: Option<Array<'py>>,
    activations: Named<Activations>,
    rotation: Option<&Rotation>,
    gate: Option<&Gate>,
    skip_absent: bool,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    require!(!skip_absent || out.is_some(), PyValueError, "expert_linear: skip_absent needs out");
    let mut call = Call::new("expert_linear", &x, Some(experts.0.device()))?.with_out(&out);
    let (input, choice) = (call.rows("x", &x)?, call.indices("ids", &ids)?);
    let bias = call.optional("bias", &bias)?;
    let op = ExpertLinear::new(&experts.0).activations(activations.0).gate(Gate::or_swiglu(gate));
    let op = with(op, bias.as_ref().map(Operand::view), ExpertLinear::bias);
    let op = with(op, rotation.map(|rotation| &rotation.loaded), ExpertLinear::rotation);
    let op = if skip_absent { op.skip_absent() } else { op };
    let shape = [&ids.shape[..], &[experts.0.rows()]].concat();
    call.produce(Kind::Same, &shape, |stream, y| op.run(stream, input.view(), choice.view(), y))
}

/// The sum of each token's `outputs`, `[tokens, k, N]`, times its `weights`, `[tokens, k]`.
#[pyfunction]
#[pyo3(signature = (outputs, weights, *, device = None, out = None))]
pub fn combine<'py>(
    outputs: Array<'py>,
    weights: Array<'py>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let shape = &outputs.shape;
    require!(shape.len() == 3, PyValueError, "combine: the outputs are {shape:?}, not [tokens, k, N]");
    let mut call = Call::new("combine", &outputs, chosen(device))?.with_out(&out);
    let (parts, weights) = (call.input("outputs", &outputs)?, call.input("weights", &weights)?);
    call.produce(Kind::Same, &[shape[0], shape[2]], |stream, y| {
        lowbit::combine(stream, parts.view(), weights.view(), y)
    })
}
