//! RoPE, and the write to a KV cache.

use lowbit::{CacheWrite, DType, Pairing, RmsNorm, Rope};
use pyo3::prelude::*;

use super::place::{Place, Placed};
use super::{OnDevice, Returned, chosen, with};
use crate::array::{Array, Order};
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::library::Kind;

/// Rotary position embedding of `x`, `[tokens, heads, d]`. `position` is the first token's, or an array of each one's.
///
/// A pair is channels `i` and `i + rotary_dim / 2`, or with `interleaved` two neighbours. `factors` divide the pairs'
/// frequencies. Positions on a GPU are not checked: a negative one counts as a very large one.
#[pyfunction]
#[pyo3(signature = (
    x, position = Place::Number(0), base = 10_000.0, *, interleaved = false, rotary_dim = None, factors = None,
    device = None, out = None
))]
pub fn rope<'py>(
    x: Array<'py>,
    position: Place<'py>,
    base: f32,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    let mut call = Call::new("rope", &x, chosen(device))?.with_out(&out);
    let (input, factors) = (call.input("x", &x)?, call.optional("factors", &factors)?);
    let position = checked_position("rope", &mut call, &position)?;
    let op = rope_op(base, interleaved, rotary_dim, &factors);
    call.produce(Kind::Same, &x.shape, |stream, mut out| {
        lowbit::copy(stream, input.view(), &mut out)?;
        op.run_in_place(stream, position.position(), out)
    })
}

/// Writes `k` and `v`, `[tokens, heads, d]`, into their caches, in one launch and in the caches' types.
///
/// A cache is `[capacity, heads, d]`, or as `attention` reads it, `[pages, heads, page length, d]`. One of uint8 holds
/// blocks: `q8_0` if a head has `d / 32 * 34` bytes, and `q4_0` if it has `d / 32 * 18`. `slots` is the first token's
/// place in it, counted through the pages, or an array of each one's. A token whose slot is negative is not cached.
///
/// The same launch can prepare the heads. `q_norm` and `k_norm`, `[d]`, are the weights of RMS norms. After them,
/// `position` switches on `rope`, whose settings the others are. Given `q`, `[tokens, query heads, d]`, the result is the
/// prepared queries.
#[pyfunction]
#[pyo3(signature = (
    k, v, k_cache, v_cache, slots, *, q = None, q_norm = None, k_norm = None, eps = 1e-6, position = None, base = None,
    interleaved = false, rotary_dim = None, factors = None, device = None, out = None
))]
pub fn cache_write<'py>(
    k: Array<'py>,
    v: Array<'py>,
    k_cache: Array<'py>,
    v_cache: Array<'py>,
    slots: Place<'py>,
    q: Option<Array<'py>>,
    q_norm: Option<Array<'py>>,
    k_norm: Option<Array<'py>>,
    eps: f32,
    position: Option<Place<'py>>,
    base: Option<f32>,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Result<Option<Bound<'py, PyAny>>> {
    const OP: &str = "cache_write";
    let sets_rope = base.is_some() || interleaved || rotary_dim.is_some() || factors.is_some();
    require!(position.is_some() || !sets_rope, PyValueError, "{OP}: the settings of RoPE need a position");
    require!(q.is_some() || (q_norm.is_none() && out.is_none()), PyValueError, "{OP}: q_norm and out need q");

    let mut call = Call::new(OP, q.as_ref().unwrap_or(&k), chosen(device))?.with_out(&out);
    let d = k.shape.last().copied().unwrap_or(0);
    let (new_keys, new_values) = (call.input("k", &k)?, call.input("v", &v)?);
    let (mut keys, mut values) = (call.cache("k_cache", &k_cache, d, true)?, call.cache("v_cache", &v_cache, d, true)?);
    let (q_norm, k_norm) = (call.optional("q_norm", &q_norm)?, call.optional("k_norm", &k_norm)?);
    let factors = call.optional("factors", &factors)?;
    let position = position.as_ref().map(|position| checked_position(OP, &mut call, position)).transpose()?;
    let slots = match &slots {
        Place::Number(first) => Placed::Number(*first),
        // A larger one would read as negative, and be skipped where it should be reported.
        Place::Array(slots) => Placed::Array(Box::new(call.indices_up_to("slots", slots, i32::MAX as u32)?)),
    };

    let op = match &position {
        None => CacheWrite::new(0),
        Some(position) => CacheWrite::new(position.position()).rope(rope_op(
            base.unwrap_or(10_000.0),
            interleaved,
            rotary_dim,
            &factors,
        )),
    };
    let [q_norm, k_norm] = [&q_norm, &k_norm].map(|norm| Some(RmsNorm::new(eps).weight(norm.as_ref()?.view())));
    let op = with(with(op.slots(slots.position()), q_norm, CacheWrite::query_norm), k_norm, CacheWrite::key_norm);

    let (k, v) = (new_keys.view(), new_values.view());
    let queries = if let Some(q) = &q {
        let (input, mut out) = (call.input("q", q)?, call.result(Kind::Same, &q.shape)?);
        call.run(|stream| {
            op.run_with_queries(stream, (input.view(), k, v), (out.view_mut()?, keys.view_mut()?, values.view_mut()?))
        })?;
        Some(call.finish(out)?)
    } else {
        call.run(|stream| op.run(stream, (k, v), (keys.view_mut()?, values.view_mut()?)))?;
        None
    };
    call.write_back(keys)?;
    call.write_back(values)?;
    Ok(queries)
}

fn rope_op(base: f32, interleaved: bool, rotary_dim: Option<usize>, factors: &Option<Operand>) -> Rope<'_> {
    let op = Rope::new(base).pairing(if interleaved { Pairing::Interleaved } else { Pairing::HalfSplit });
    with(with(op, rotary_dim, Rope::rotary_dim), factors.as_ref().map(Operand::view), Rope::factors)
}

/// To RoPE every u32 is a position, so only the host can see that one was negative or too large.
fn checked_position<'a, 'py>(op: &str, call: &mut Call<'a, 'py>, position: &'a Place<'py>) -> Result<Placed> {
    let placed = position.operand(call, "position")?;
    if let Place::Array(array) = position
        && array.order == Order::Host
        && array.dtype != DType::U32
        && !array.span().is_empty()
    {
        let [least, greatest] = ["min", "max"].map(|end| array.object.call_method0(end)?.extract::<i64>());
        require!(least? >= 0 && greatest? <= u32::MAX.into(), PyIndexError, "{op}: a position is out of range");
    }
    Ok(placed)
}
