//! The ops of recurrent layers, which update a state for each sequence.

use lowbit::{DeltaRule, RmsNorm, ShortConv, Slots};
use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen, with};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::library::Kind;

/// The arguments that say which tokens belong to which sequence, and where its state is.
struct Sequences {
    slots: Operand,
    starts: Option<Operand>,
    longest: usize,
}

impl Sequences {
    fn new<'a, 'py>(
        call: &mut Call<'a, 'py>,
        (slots, starts): (&'a Array<'py>, &'a Option<Array<'py>>),
        max_tokens: Option<usize>,
        out: &mut Operand,
    ) -> Result<Self> {
        // A slot past the range of an i32 must not pass for padding.
        let slots = call.indices_up_to("slots", slots, i32::MAX as u32)?;
        let starts = call.optional_indices("starts", starts)?;
        if starts.is_some() {
            // The op leaves alone the tokens that belong to no sequence.
            call.run(|stream| lowbit::fill(stream, 0f32, out.view_mut()?))?;
        }
        Ok(Self { slots, starts, longest: max_tokens.unwrap_or(usize::MAX) })
    }

    fn slots(&self) -> Slots<'_> {
        let slots = Slots::new(self.slots.view());
        with(slots, self.starts.as_ref(), |slots, starts| slots.starts(starts.view(), self.longest))
    }
}

/// The gated delta rule: for each token, `S = exp(g) * S`, then `S += beta * outer(v - S @ k, k)`, and the result is
/// `scale * S @ q`.
///
/// `q` and `k` are `[tokens, key heads, dk]`, `v` is `[tokens, value heads, dv]`, and `g` and `beta` are
/// `[tokens, value heads]`. `state` is float32 `[slots, value heads, dv, dk]`, zeros at first, and is updated in place.
/// `slots` is `[sequences]`: each one's place in `state`, or a negative number for padding. The sequences share the tokens
/// equally, unless `starts`, `[sequences + 1]`, says where each begins; `max_tokens` then bounds the length of one.
///
/// `l2_norm` first divides `q` and `k` by `sqrt(sum(x²) + eps)`. With `a` and `dt_bias`, both `[value heads]`, the rule
/// has `a * softplus(g + dt_bias)` and `sigmoid(beta)`. With `tiled_heads`, value head `h` has key head `h % key heads`.
#[pyfunction]
#[pyo3(signature = (
    q, k, v, g, beta, state, slots, *, starts = None, max_tokens = None, scale = None, l2_norm = false, eps = 1e-6,
    a = None, dt_bias = None, tiled_heads = false, device = None, out = None
))]
pub fn delta_rule<'py>(
    q: Array<'py>,
    k: Array<'py>,
    v: Array<'py>,
    g: Array<'py>,
    beta: Array<'py>,
    state: Array<'py>,
    slots: Array<'py>,
    starts: Option<Array<'py>>,
    max_tokens: Option<usize>,
    scale: Option<f32>,
    l2_norm: bool,
    eps: f32,
    a: Option<Array<'py>>,
    dt_bias: Option<Array<'py>>,
    tiled_heads: bool,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    require!(a.is_some() == dt_bias.is_some(), PyValueError, "delta_rule: give both a and dt_bias, or neither");
    let mut call = Call::new("delta_rule", &q, chosen(device))?.with_out(&out);
    let mut out = call.result(Kind::Same, &v.shape)?;
    let (q, k, v) = (call.input("q", &q)?, call.input("k", &k)?, call.input("v", &v)?);
    let (g, beta) = (call.input("g", &g)?, call.input("beta", &beta)?);
    let gates = call.optional("a", &a)?.zip(call.optional("dt_bias", &dt_bias)?);
    let mut state = call.in_place("state", &state)?;
    let sequences = Sequences::new(&mut call, (&slots, &starts), max_tokens, &mut out)?;

    let op = if tiled_heads { DeltaRule::new().tiled_heads() } else { DeltaRule::new() };
    let op = with(op, scale, DeltaRule::scale);
    let op = with(op, l2_norm.then_some(eps), DeltaRule::l2_norm);
    let op = with(op, gates.as_ref(), |op, (a, dt_bias)| op.gates(a.view(), dt_bias.view()));
    call.run(|stream| {
        let qkv = (q.view(), k.view(), v.view());
        op.run(stream, sequences.slots(), qkv, (g.view(), beta.view()), state.view_mut()?, out.view_mut()?)
    })?;
    call.write_back(state)?;
    call.finish(out)
}

/// A depthwise causal convolution of `x`, `[tokens, channels]`, with `weight`, `[channels, width]`.
///
/// `state` is float32 `[slots, width - 1, channels]`, zeros at first, and keeps each sequence's last inputs. `slots`,
/// `starts` and `max_tokens` are as in `delta_rule`. `input_gate` first multiplies `x`, and `output_gate` multiplies the
/// result after `bias` and `silu`.
#[pyfunction]
#[pyo3(signature = (
    x, weight, state, slots, *, starts = None, max_tokens = None, bias = None, silu = false, input_gate = None,
    output_gate = None, device = None, out = None
))]
pub fn short_conv<'py>(
    x: Array<'py>,
    weight: Array<'py>,
    state: Array<'py>,
    slots: Array<'py>,
    starts: Option<Array<'py>>,
    max_tokens: Option<usize>,
    bias: Option<Array<'py>>,
    silu: bool,
    input_gate: Option<Array<'py>>,
    output_gate: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("short_conv", &x, chosen(device))?.with_out(&out);
    let mut out = call.result(Kind::Same, &x.shape)?;
    let (x, weight, bias) = (call.input("x", &x)?, call.input("weight", &weight)?, call.optional("bias", &bias)?);
    let input_gate = call.optional("input_gate", &input_gate)?;
    let output_gate = call.optional("output_gate", &output_gate)?;
    let mut state = call.in_place("state", &state)?;
    let sequences = Sequences::new(&mut call, (&slots, &starts), max_tokens, &mut out)?;

    let op = with(ShortConv::new(weight.view()), bias.as_ref().map(Operand::view), ShortConv::bias);
    let op = if silu { op.silu() } else { op };
    let op = with(op, input_gate.as_ref().map(Operand::view), ShortConv::input_gate);
    let op = with(op, output_gate.as_ref().map(Operand::view), ShortConv::output_gate);
    call.run(|stream| op.run(stream, sequences.slots(), x.view(), state.view_mut()?, out.view_mut()?))?;
    call.write_back(state)?;
    call.finish(out)
}

/// `rms_norm(x, weight, eps) * silu(gate)`, or with `activation="sigmoid"` times `sigmoid(gate)`.
#[pyfunction]
#[pyo3(signature = (x, gate, weight = None, eps = 1e-6, *, activation = "silu", device = None, out = None))]
pub fn gated_rms_norm<'py>(
    x: Array<'py>,
    gate: Array<'py>,
    weight: Option<Array<'py>>,
    eps: f32,
    activation: &str,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let is_known = activation == "silu" || activation == "sigmoid";
    require!(is_known, PyValueError, "gated_rms_norm: activation is `{activation}`, not silu or sigmoid");
    let mut call = Call::new("gated_rms_norm", &x, chosen(device))?.with_out(&out);
    let (input, gate, weight) = (call.input("x", &x)?, call.input("gate", &gate)?, call.optional("weight", &weight)?);
    let op = with(RmsNorm::new(eps), weight.as_ref().map(Operand::view), RmsNorm::weight);
    let op = if activation == "sigmoid" { op.sigmoid_gate() } else { op };
    call.produce(Kind::Same, &x.shape, |stream, y| op.run_gated(stream, input.view(), gate.view(), y))
}
