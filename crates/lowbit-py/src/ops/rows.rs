//! Norms, softmax and activations.

use lowbit::{FatRelu, Gelu, LayerNorm, RmsNorm, Softmax, SwiGlu};
use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen, with};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::require;
use crate::library::Kind;

/// The rest of a call of either norm, which have methods of the same names.
macro_rules! normalize {
    ($call:ident, $op:ident, $x:ident, $residual:ident) => {{
        let (input, mut y) = ($call.rows("x", &$x)?, $call.result(Kind::Same, &$x.shape)?);
        let mut sum = $residual.as_ref().map(|residual| $call.in_place("residual", residual)).transpose()?;
        $call.run(|stream| match &mut sum {
            None => $op.run(stream, input.view(), y.view_mut()?),
            Some(sum) => $op.run_with_residual(stream, input.view(), sum.view_mut()?, y.view_mut()?),
        })?;
        sum.map(|sum| $call.write_back(sum)).transpose()?;
        $call.finish(y)
    }};
}

/// `x / sqrt(mean(x²) + eps) * weight`, over the last dimension.
///
/// With `residual`, `x` is first added to that array, in place, and the result is the norm of the sum.
#[pyfunction]
#[pyo3(signature = (x, weight = None, eps = 1e-6, *, residual = None, device = None, out = None))]
pub fn rms_norm<'py>(
    x: Array<'py>,
    weight: Option<Array<'py>>,
    eps: f32,
    residual: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("rms_norm", &x, chosen(device))?.with_out(&out);
    let weight = call.optional("weight", &weight)?;
    let op = with(RmsNorm::new(eps), weight.as_ref().map(Operand::view), RmsNorm::weight);
    normalize!(call, op, x, residual)
}

/// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension. `residual` is as in `rms_norm`.
#[pyfunction]
#[pyo3(signature = (x, weight = None, bias = None, eps = 1e-5, *, residual = None, device = None, out = None))]
pub fn layer_norm<'py>(
    x: Array<'py>,
    weight: Option<Array<'py>>,
    bias: Option<Array<'py>>,
    eps: f32,
    residual: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("layer_norm", &x, chosen(device))?.with_out(&out);
    let (weight, bias) = (call.optional("weight", &weight)?, call.optional("bias", &bias)?);
    let op = with(LayerNorm::new(eps), weight.as_ref().map(Operand::view), LayerNorm::weight);
    let op = with(op, bias.as_ref().map(Operand::view), LayerNorm::bias);
    normalize!(call, op, x, residual)
}

/// `softmax(scale * x)` over the last dimension. With `causal`, `x` is `[..., queries, keys]`, and the keys after each
/// query count for nothing.
#[pyfunction]
#[pyo3(signature = (x, *, scale = 1.0, causal = false, device = None, out = None))]
pub fn softmax<'py>(
    x: Array<'py>,
    scale: f32,
    causal: bool,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("softmax", &x, chosen(device))?.with_out(&out);
    let (input, op) = (call.rows("x", &x)?, if causal { Softmax::new().causal() } else { Softmax::new() });
    call.produce(Kind::Same, &x.shape, |stream, y| op.scale(scale).run(stream, input.view(), y))
}

/// `silu(gate) * up`.
#[pyfunction]
#[pyo3(signature = (gate, up, *, device = None, out = None))]
pub fn swiglu<'py>(gate: Array<'py>, up: Array<'py>, device: OnDevice, out: Option<Array<'py>>) -> Returned<'py> {
    let mut call = Call::new("swiglu", &gate, chosen(device))?.with_out(&out);
    let (input, up) = (call.input("gate", &gate)?, call.input("up", &up)?);
    call.produce(Kind::Same, &gate.shape, |stream, out| SwiGlu::new().run(stream, input.view(), up.view(), out))
}

/// A whole call of an activation that may be gated.
macro_rules! activate {
    ($name:literal, $op:expr, $x:ident, $up:ident, $device:ident, $out:ident) => {{
        let mut call = Call::new($name, &$x, chosen($device))?.with_out(&$out);
        let (op, input, up) = ($op, call.input("x", &$x)?, call.optional("up", &$up)?);
        call.produce(Kind::Same, &$x.shape, |stream, out| match &up {
            None => op.run(stream, input.view(), out),
            Some(up) => op.run_gated(stream, input.view(), up.view(), out),
        })
    }};
}

/// `gelu(x)`, times `up` if that is given. `approximate` is `"none"` or `"tanh"`.
#[pyfunction]
#[pyo3(signature = (x, up = None, *, approximate = "none", device = None, out = None))]
pub fn gelu<'py>(
    x: Array<'py>,
    up: Option<Array<'py>>,
    approximate: &str,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let form = approximate.to_ascii_lowercase();
    require!(form == "none" || form == "tanh", PyValueError, "gelu: approximate is `{approximate}`, not none or tanh");
    activate!("gelu", if form == "tanh" { Gelu::Tanh } else { Gelu::Erf }, x, up, device, out)
}

/// `x` where it is above `threshold` and zero elsewhere, times `up` if that is given.
#[pyfunction]
#[pyo3(signature = (x, up = None, *, threshold = 0.0, device = None, out = None))]
pub fn fat_relu<'py>(
    x: Array<'py>,
    up: Option<Array<'py>>,
    threshold: f32,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    activate!("fat_relu", FatRelu::new(threshold), x, up, device, out)
}
