//! The ops without a weight. A result has the type of the first operand. Where an op of lowbit's has settings, the
//! function takes that op.

use candle_core::{D, Result, Tensor};
use lowbit::{Attention, FatRelu, Gelu, LayerNorm, LinearAttention, RmsNorm, Rope, Softmax, SwiGlu};

use crate::bridge::{as_rows, produce, with, with_columns};

/// Attention over `[batch, heads, len, d]`, where `k` and `v` may have fewer heads.
///
/// `mask` broadcasts to `[batch, heads, queries, keys]`. One of u8 hides a key where it is zero, and one of floats is
/// added to the scores.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let x = Tensor::ones((1, 5, 2, 16), DType::F16, &Device::Cpu)?.transpose(1, 2)?;
/// let out = lowbit_candle::attention(&x, &x, &x, None, lowbit::Attention::new().causal())?;
/// assert_eq!(out.dims(), [1, 2, 5, 16]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<&Tensor>, op: Attention) -> Result<Tensor> {
    produce("attention", ([q, k, v], [mask]), (q.dtype(), q.dims()), |stream, [q, k, v], [mask], out| {
        let Some(mask) = mask else { return op.run(stream, q, k, v, out) };
        let mut shape = vec![1; 4usize.saturating_sub(mask.shape().len())];
        shape.extend(mask.shape());
        op.mask(mask.broadcast(shape)?).run(stream, q, k, v, out)
    })
}

/// Linear attention over `[batch, heads, len, d]`.
pub fn linear_attention(q: &Tensor, k: &Tensor, v: &Tensor, op: LinearAttention) -> Result<Tensor> {
    let shape = with_columns(q, v.dim(D::Minus1)?);
    produce("linear_attention", ([q, k, v], []), (q.dtype(), &shape), |stream, [q, k, v], [], out| {
        op.run(stream, q, k, v, out)
    })
}

/// Applies RoPE to `x`, which is `[tokens, heads, d]`. `position` is u32: each token's, or the first one's.
pub fn rope(x: &Tensor, position: &Tensor, op: Rope) -> Result<Tensor> {
    produce("rope", ([x, position], []), (x.dtype(), x.dims()), |stream, [x, position], [], mut out| {
        lowbit::copy(stream, x, &mut out)?;
        op.run_in_place(stream, position, out)
    })
}

/// RMSNorm over the last dimension.
pub fn rms_norm(x: &Tensor, weight: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    produce("rms_norm", ([&as_rows(x)?], [weight]), (x.dtype(), x.dims()), |stream, [x], [weight], y| {
        with(RmsNorm::new(epsilon), weight, RmsNorm::weight).run(stream, x, y)
    })
}

/// `x + residual`, and the RMSNorm of that sum. candle's tensors do not change, so this is two launches.
pub fn add_rms_norm(x: &Tensor, residual: &Tensor, weight: Option<&Tensor>, epsilon: f32) -> Result<(Tensor, Tensor)> {
    let sum = produce("add", ([x, residual], []), (x.dtype(), x.dims()), |stream, [x, residual], [], sum| {
        lowbit::add(stream, x, residual, sum)
    })?;
    rms_norm(&sum, weight, epsilon).map(|y| (sum, y))
}

/// LayerNorm over the last dimension.
pub fn layer_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    produce("layer_norm", ([&as_rows(x)?], [weight, bias]), (x.dtype(), x.dims()), |stream, [x], [weight, bias], y| {
        with(with(LayerNorm::new(epsilon), weight, LayerNorm::weight), bias, LayerNorm::bias).run(stream, x, y)
    })
}

/// Softmax over the last dimension.
pub fn softmax(x: &Tensor, op: Softmax) -> Result<Tensor> {
    produce("softmax", ([&as_rows(x)?], []), (x.dtype(), x.dims()), |stream, [x], [], y| op.run(stream, x, y))
}

/// `silu(gate) · up`.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    produce("swiglu", ([gate, up], []), (gate.dtype(), gate.dims()), |stream, [gate, up], [], out| {
        SwiGlu::new().run(stream, gate, up, out)
    })
}

/// `gelu(x)`, times `up` if that is given.
pub fn gelu(x: &Tensor, up: Option<&Tensor>, op: Gelu) -> Result<Tensor> {
    produce("gelu", ([x], [up]), (x.dtype(), x.dims()), |stream, [x], [up], out| match up {
        None => op.run(stream, x, out),
        Some(up) => op.run_gated(stream, x, up, out),
    })
}

/// `x` where it is above the threshold and zero elsewhere, times `up` if that is given.
pub fn fat_relu(x: &Tensor, up: Option<&Tensor>, op: FatRelu) -> Result<Tensor> {
    produce("fat_relu", ([x], [up]), (x.dtype(), x.dims()), |stream, [x], [up], out| match up {
        None => op.run(stream, x, out),
        Some(up) => op.run_gated(stream, x, up, out),
    })
}
