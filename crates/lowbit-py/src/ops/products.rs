//! Ops with a weight, the encoding of activations, and the routing of experts.

use lowbit::{Activations, DType, Embedding, ExpertLinear, Linear, Router, ScaleRule};
use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen, with};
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
/// `activations` is what `x` is rounded to, after any `rotation`: `"native"`, `"int8"`, `"int8_group"`, `"int8_token"`,
/// `"fp8"`, `"fp8_token"` or `"mxfp4"`. `"auto"` is `"int8"` on the CPU and `"native"` on a GPU.
#[pyfunction]
#[pyo3(signature = (x, weight, bias = None, activations = Named(Activations::Auto), *, rotation = None, dtype = None))]
pub fn linear<'py>(
    x: Array<'py>,
    weight: &Weight,
    bias: Option<Array<'py>>,
    activations: Named<Activations>,
    rotation: Option<&Rotation>,
    dtype: Option<Bound<'py, PyAny>>,
) -> Returned<'py> {
    let mut call = Call::new("linear", &x, Some(weight.0.device()))?;
    let (input, bias) = (call.rows("x", &x)?, call.optional("bias", &bias)?);
    let op = with(Linear::new(&weight.0).activations(activations.0), bias.as_ref().map(Operand::view), Linear::bias);
    let op = with(op, rotation.map(|rotation| &rotation.0), Linear::rotation);
    call.produce((&dtype).into(), &x.with_columns(weight.0.rows()), |stream, y| op.run(stream, input.view(), y))
}

/// Encodes `x`, `[..., K]`, as MXFP4: uint8 codes `[..., K / 2]`, with even columns in the low nibbles, and uint8 scales
/// `[..., K / 32]`. `rule` is `"rounded"` or `"floor"`.
#[pyfunction]
#[pyo3(signature = (x, rule = Named(ScaleRule::Rounded), device = None))]
pub fn mxfp4_encode<'py>(
    x: Array<'py>,
    rule: Named<ScaleRule>,
    device: OnDevice,
) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (mut call, columns) = (Call::new("mxfp4_encode", &x, chosen(device))?, x.shape.last().copied().unwrap_or(0));
    let input = call.rows("x", &x)?;
    let mut codes = call.output(Kind::Fixed(DType::U8), &x.with_columns(columns / 2))?;
    let mut scales = call.output(Kind::Fixed(DType::U8), &x.with_columns(columns / 32))?;
    call.run(|stream| lowbit::mxfp4_encode(stream, input.view(), rule.0, codes.view_mut()?, scales.view_mut()?))?;
    Ok((call.finish(codes)?, call.finish(scales)?))
}

/// The rows of a weight that `ids` name, as float32 or `dtype`.
#[pyfunction]
#[pyo3(signature = (ids, weight, *, dtype = None))]
pub fn embedding<'py>(ids: Array<'py>, weight: &Weight, dtype: Option<Bound<'py, PyAny>>) -> Returned<'py> {
    let mut call = Call::new("embedding", &ids, Some(weight.0.device()))?;
    let (input, shape) = (call.indices("ids", &ids)?, [&ids.shape[..], &[weight.0.columns()]].concat());
    let kind = dtype.as_ref().map_or(Kind::Fixed(DType::F32), Kind::Given);
    call.produce(kind, &shape, |stream, out| Embedding::new(&weight.0).run(stream, input.view(), out))
}

/// Each token's `k` best experts, from `logits` of `[tokens, experts]`: their int32 ids and their softmax weights.
#[pyfunction]
#[pyo3(signature = (logits, k, *, renormalize = false, device = None))]
pub fn route<'py>(
    logits: Array<'py>,
    k: usize,
    renormalize: bool,
    device: OnDevice,
) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let experts = logits.shape.last().copied().unwrap_or(0);
    require!(k <= experts, PyValueError, "route: cannot choose {k} of {experts} experts");
    let mut call = Call::new("route", &logits, chosen(device))?;
    let (input, shape) = (call.input("logits", &logits)?, logits.with_columns(k));
    let mut ids = call.output(Kind::Fixed(DType::U32), &shape)?;
    let mut weights = call.output(Kind::Fixed(DType::F32), &shape)?;
    let op = if renormalize { Router::new().renormalize() } else { Router::new() };
    call.run(|stream| op.run(stream, input.view(), ids.view_mut()?, weights.view_mut()?))?;
    Ok((call.finish(ids)?, call.finish(weights)?))
}

/// Each token times each of its experts: `[tokens, k, N]`. `ids` is `[tokens, k]`, and `x` is `[tokens, K]` or
/// `[tokens, k, K]`. `activations` and `rotation` are as in `linear`.
#[pyfunction]
#[pyo3(signature = (x, experts, ids, *, activations = Named(Activations::Auto), rotation = None))]
pub fn expert_linear<'py>(
    x: Array<'py>,
    experts: &Experts,
    ids: Array<'py>,
    activations: Named<Activations>,
    rotation: Option<&Rotation>,
) -> Returned<'py> {
    let mut call = Call::new("expert_linear", &x, Some(experts.0.device()))?;
    let (input, choice) = (call.rows("x", &x)?, call.indices("ids", &ids)?);
    let op = ExpertLinear::new(&experts.0).activations(activations.0);
    let op = with(op, rotation.map(|rotation| &rotation.0), ExpertLinear::rotation);
    let shape = [&ids.shape[..], &[experts.0.rows()]].concat();
    call.produce(Kind::Same, &shape, |stream, y| op.run(stream, input.view(), choice.view(), y))
}

/// The sum of each token's `outputs`, `[tokens, k, N]`, times its `weights`, `[tokens, k]`.
#[pyfunction]
#[pyo3(signature = (outputs, weights, *, device = None))]
pub fn combine<'py>(outputs: Array<'py>, weights: Array<'py>, device: OnDevice) -> Returned<'py> {
    let shape = &outputs.shape;
    require!(shape.len() == 3, PyValueError, "combine: the outputs are {shape:?}, not [tokens, k, N]");
    let mut call = Call::new("combine", &outputs, chosen(device))?;
    let (parts, weights) = (call.input("outputs", &outputs)?, call.input("weights", &weights)?);
    call.produce(Kind::Same, &[shape[0], shape[2]], |stream, y| {
        lowbit::combine(stream, parts.view(), weights.view(), y)
    })
}
