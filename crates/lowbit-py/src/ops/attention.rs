//! Attention, and linear attention.

use lowbit::{Attention, LinearAttention, View};
use pyo3::prelude::*;

use super::place::{Place, Placed};
use super::{OnDevice, Returned, chosen, with};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::library::Kind;

/// `softmax(scale * q @ k.T) @ v`. Operands are `[batch, heads, len, d]`, and `k` and `v` may have fewer heads.
///
/// With `causal`, the last query is aligned with the last key. `mask` broadcasts to `[batch, heads, queries, keys]`: a
/// boolean one is true where a key is visible, and one of floats is added to the scores. `window` hides the keys that
/// far or further from a query. `soft_cap` and `sinks`, `[heads]`, are as in Gemma 2 and gpt-oss. `key_len` is the
/// number of keys in use, or each sequence's. With `pages`, `[batch, entries]`, `k` and `v` are
/// `[pages, kv_heads, page length, d]`. With `query_starts`, `[batch + 1]`, the sequences' queries lie one after another
/// in a `q` whose batch is 1, and `max_queries` bounds the length of one. `log_sum_exp` is an array of
/// `[batch, heads, queries]` to fill. `k` and `v` may be caches of `q8_0` or `q4_0`, as `cache_write` describes them.
#[pyfunction]
#[pyo3(signature = (
    q, k, v, causal = false, scale = None, mask = None, device = None, *, window = None, soft_cap = None, sinks = None,
    key_len = None, pages = None, query_starts = None, max_queries = None, log_sum_exp = None, out = None
))]
pub fn attention<'py>(
    q: Array<'py>,
    k: Array<'py>,
    v: Array<'py>,
    causal: bool,
    scale: Option<f32>,
    mask: Option<Array<'py>>,
    device: OnDevice,
    window: Option<usize>,
    soft_cap: Option<f32>,
    sinks: Option<Array<'py>>,
    key_len: Option<Place<'py>>,
    pages: Option<Array<'py>>,
    query_starts: Option<Array<'py>>,
    max_queries: Option<usize>,
    log_sum_exp: Option<Array<'py>>,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let (mut call, shape) = (Call::new("attention", &q, chosen(device))?.with_out(&out), &q.shape);
    let d = shape.last().copied().unwrap_or(0);
    let (q, k, v) = (call.input("q", &q)?, call.cache("k", &k, d, false)?, call.cache("v", &v, d, false)?);
    let (mask, sinks) = (call.optional("mask", &mask)?, call.optional("sinks", &sinks)?);
    let key_len = key_len.as_ref().map(|len| len.operand(&mut call, "key_len")).transpose()?;
    let (pages, starts) =
        (call.optional_indices("pages", &pages)?, call.optional_indices("query_starts", &query_starts)?);
    let mut sums = log_sum_exp.as_ref().map(|sums| call.in_place("log_sum_exp", sums)).transpose()?;
    let mut out = call.result(Kind::Same, shape)?;

    let op = if causal { Attention::new().causal() } else { Attention::new() };
    let op = with(with(with(op, scale, Attention::scale), window, Attention::window), soft_cap, Attention::soft_cap);
    let op = with(op, mask.as_ref().map(|mask| with_rank_4(mask.view())).transpose()?, Attention::mask);
    let op = with(op, sinks.as_ref().map(Operand::view), Attention::sinks);
    let op = with(op, key_len.as_ref().map(Placed::position), Attention::key_len);
    let op = with(op, pages.as_ref().map(Operand::view), Attention::pages);
    let longest = max_queries.or(shape.get(2).copied()).unwrap_or(0);
    let op = with(op, starts.as_ref(), |op, starts| op.query_starts(starts.view(), longest));
    if starts.is_some() {
        // The op leaves alone the queries that belong to no sequence.
        call.run(|stream| lowbit::fill(stream, 0f32, out.view_mut()?))?;
    }
    call.run(|stream| match (q.view(), k.view(), v.view(), out.view_mut()?, &mut sums) {
        (q, k, v, out, None) => op.run(stream, q, k, v, out),
        (q, k, v, out, Some(sums)) => op.run_with_log_sum_exp(stream, q, k, v, (out, sums.view_mut()?)),
    })?;
    sums.map(|sums| call.write_back(sums)).transpose()?;
    call.finish(out)
}

fn with_rank_4(mask: View) -> lowbit::Result<View> {
    mask.broadcast([&[1; 4][mask.shape().len().min(4)..], mask.shape()].concat())
}

/// Attention with `elu(x) + 1` in place of the exponential, in linear time. Operands are `[batch, heads, len, d]`.
///
/// `state` is float32 `[batch, heads, d of v + 1, d]`, zeros at first, and carries the sums to the next call.
#[pyfunction]
#[pyo3(signature = (q, k, v, *, causal = false, state = None, device = None, out = None))]
pub fn linear_attention<'py>(
    q: Array<'py>,
    k: Array<'py>,
    v: Array<'py>,
    causal: bool,
    state: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("linear_attention", &q, chosen(device))?.with_out(&out);
    let mut out = call.result(Kind::Same, &q.with_columns(v.shape.last().copied().unwrap_or(0)))?;
    let (q, k, v) = (call.input("q", &q)?, call.input("k", &k)?, call.input("v", &v)?);
    let mut state = state.as_ref().map(|state| call.in_place("state", state)).transpose()?;
    let op = if causal { LinearAttention::new().causal() } else { LinearAttention::new() };
    call.run(|stream| match (q.view(), k.view(), v.view(), out.view_mut()?, &mut state) {
        (q, k, v, out, None) => op.run(stream, q, k, v, out),
        (q, k, v, out, Some(state)) => op.run_with_state(stream, q, k, v, (out, state.view_mut()?)),
    })?;
    state.map(|state| call.write_back(state)).transpose()?;
    call.finish(out)
}
