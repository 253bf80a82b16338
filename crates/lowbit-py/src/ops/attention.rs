//! Attention, and the ops that prepare its operands.

use lowbit::{Attention, CacheWrite, DType, LinearAttention, Pairing, Position, Rope, View};
use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen, with};
use crate::array::{Array, Order};
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::library::Kind;

/// A number, or an array that the op reads on its device.
pub enum Place<'py> {
    Number(usize),
    Array(Box<Array<'py>>),
}

enum Placed {
    Number(usize),
    Array(Box<Operand>),
}

impl<'py> FromPyObject<'_, 'py> for Place<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if object.hasattr("__dlpack__")? {
            return Ok(Self::Array(Box::new(object.extract()?)));
        }
        let number: i64 = object.extract()?;
        require!(number >= 0, PyValueError, "a position or a length cannot be {number}");
        Ok(Self::Number(number as usize))
    }
}

impl<'py> Place<'py> {
    fn operand<'a>(&'a self, call: &mut Call<'a, 'py>, name: &'static str) -> Result<Placed> {
        Ok(match self {
            Self::Number(number) => Placed::Number(*number),
            Self::Array(array) => Placed::Array(Box::new(call.indices(name, array)?)),
        })
    }
}

impl Placed {
    fn position(&self) -> Position<'_> {
        match self {
            Self::Number(number) => (*number).into(),
            Self::Array(array) => array.view().into(),
        }
    }
}

/// `softmax(scale * q @ k.T) @ v`. Operands are `[batch, heads, len, d]`, and `k` and `v` may have fewer heads.
///
/// With `causal`, the last query is aligned with the last key. `mask` broadcasts to `[batch, heads, queries, keys]`: a
/// boolean one is true where a key is visible, and one of floats is added to the scores. `window` hides the keys that
/// far or further from a query. `soft_cap` and `sinks`, `[heads]`, are as in Gemma 2 and gpt-oss. `key_len` is the
/// number of keys in use, or each sequence's. With `pages`, `[batch, entries]`, `k` and `v` are
/// `[pages, kv_heads, page length, d]`. With `query_starts`, `[batch + 1]`, the sequences' queries lie one after another
/// in a `q` whose batch is 1, and `max_queries` bounds the length of one. `log_sum_exp` is an array of
/// `[batch, heads, queries]` to fill.
#[pyfunction]
#[pyo3(signature = (
    q, k, v, causal = false, scale = None, mask = None, device = None, *, window = None, soft_cap = None, sinks = None,
    key_len = None, pages = None, query_starts = None, max_queries = None, log_sum_exp = None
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
) -> Returned<'py> {
    let (mut call, shape) = (Call::new("attention", &q, chosen(device))?, &q.shape);
    let (q, k, v) = (call.input("q", &q)?, call.input("k", &k)?, call.input("v", &v)?);
    let (mask, sinks) = (call.optional("mask", &mask)?, call.optional("sinks", &sinks)?);
    let key_len = key_len.as_ref().map(|len| len.operand(&mut call, "key_len")).transpose()?;
    let (pages, starts) =
        (call.optional_indices("pages", &pages)?, call.optional_indices("query_starts", &query_starts)?);
    let mut sums = log_sum_exp.as_ref().map(|sums| call.in_place("log_sum_exp", sums)).transpose()?;
    let mut out = call.output(Kind::Same, shape)?;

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
#[pyo3(signature = (q, k, v, *, causal = false, state = None, device = None))]
pub fn linear_attention<'py>(
    q: Array<'py>,
    k: Array<'py>,
    v: Array<'py>,
    causal: bool,
    state: Option<Array<'py>>,
    device: OnDevice,
) -> Returned<'py> {
    let mut call = Call::new("linear_attention", &q, chosen(device))?;
    let mut out = call.output(Kind::Same, &q.with_columns(v.shape.last().copied().unwrap_or(0)))?;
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

/// Rotary position embedding of `x`, `[tokens, heads, d]`. `position` is the first token's, or an array of each one's.
///
/// A pair is channels `i` and `i + rotary_dim / 2`, or with `interleaved` two neighbours. `factors` divide the pairs'
/// frequencies. Positions on a GPU are not checked: a negative one counts as a very large one.
#[pyfunction]
#[pyo3(signature = (
    x, position = Place::Number(0), base = 10_000.0, *, interleaved = false, rotary_dim = None, factors = None,
    device = None
))]
pub fn rope<'py>(
    x: Array<'py>,
    position: Place<'py>,
    base: f32,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Array<'py>>,
    device: OnDevice,
) -> Returned<'py> {
    let mut call = Call::new("rope", &x, chosen(device))?;
    let (input, factors) = (call.input("x", &x)?, call.optional("factors", &factors)?);
    let placed = position.operand(&mut call, "position")?;
    if let Place::Array(array) = &position
        && array.order == Order::Host
        && array.dtype != DType::U32
        && !array.span().is_empty()
    {
        let [least, greatest] = ["min", "max"].map(|end| array.object.call_method0(end)?.extract::<i64>());
        require!(least? >= 0 && greatest? <= u32::MAX.into(), PyIndexError, "rope: a position is out of range");
    }
    let op = Rope::new(base).pairing(if interleaved { Pairing::Interleaved } else { Pairing::HalfSplit });
    let op = with(with(op, rotary_dim, Rope::rotary_dim), factors.as_ref().map(Operand::view), Rope::factors);
    call.produce(Kind::Same, &x.shape, |stream, mut out| {
        lowbit::copy(stream, input.view(), &mut out)?;
        op.run_in_place(stream, placed.position(), out)
    })
}

/// Writes `k` and `v`, `[tokens, heads, d]`, into their caches, in one launch and in the caches' types.
///
/// A cache is `[capacity, heads, d]`, or as `attention` reads it, `[pages, heads, page length, d]`. `slots` is the first
/// token's place in it, counted through the pages, or an array of each one's.
#[pyfunction]
#[pyo3(signature = (k, v, k_cache, v_cache, slots, *, device = None))]
pub fn cache_write<'py>(
    k: Array<'py>,
    v: Array<'py>,
    k_cache: Array<'py>,
    v_cache: Array<'py>,
    slots: Place<'py>,
    device: OnDevice,
) -> Result<()> {
    let mut call = Call::new("cache_write", &k, chosen(device))?;
    let (k, v, slots) = (call.input("k", &k)?, call.input("v", &v)?, slots.operand(&mut call, "slots")?);
    let (mut keys, mut values) = (call.in_place("k_cache", &k_cache)?, call.in_place("v_cache", &v_cache)?);
    let op = CacheWrite::new(slots.position());
    call.run(|stream| op.run(stream, (k.view(), v.view()), (keys.view_mut()?, values.view_mut()?)))?;
    call.write_back(keys)?;
    call.write_back(values)
}
