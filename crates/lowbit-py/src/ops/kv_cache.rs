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
/// A pair is channels `i` and `i + rotary_dim / 2`, or with `interleaved` two neighbours. `base` is 10,000 unless it is
/// given. `factors` divide the pairs' frequencies, and `magnitude` multiplies the cosines and sines. `cos` and `sin`,
/// `[positions, rotary_dim / 2]`, are a table that replaces `base` and `factors`. Without one, positions on a GPU are not
/// checked: a negative one counts as a very large one.
///
/// `norm`, `[d]`, is the weight of an RMS norm that comes first, in the same launch.
#[pyfunction]
#[pyo3(signature = (
    x, position = Place::Number(0), base = None, *, interleaved = false, rotary_dim = None, factors = None,
    magnitude = None, cos = None, sin = None, norm = None, eps = 1e-6, device = None, out = None
))]
pub fn rope<'py>(
    x: Array<'py>,
    position: Place<'py>,
    base: Option<f32>,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Array<'py>>,
    magnitude: Option<f32>,
    cos: Option<Array<'py>>,
    sin: Option<Array<'py>>,
    norm: Option<Array<'py>>,
    eps: f32,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Returned<'py> {
    const OP: &str = "rope";
    let mut call = Call::new(OP, &x, chosen(device))?.with_out(&out);
    let (input, norm) = (call.input("x", &x)?, call.optional("norm", &norm)?);
    let factors = call.optional("factors", &factors)?;
    let (cos, sin) = (call.optional("cos", &cos)?, call.optional("sin", &sin)?);
    let position = checked_position(OP, &mut call, &position)?;
    let settings = RopeSettings { base, interleaved, rotary_dim, factors, magnitude, cos, sin };
    let op = settings.op(OP)?;
    call.produce(Kind::Same, &x.shape, |stream, mut out| match &norm {
        Some(weight) => {
            let norm = RmsNorm::new(eps).weight(weight.view());
            CacheWrite::new(position.position()).rope(op).query_norm(norm).run_queries(stream, input.view(), out)
        }
        None => {
            lowbit::copy(stream, input.view(), &mut out)?;
            op.run_in_place(stream, position.position(), out)
        }
    })
}

/// Writes `k` and `v`, `[tokens, heads, d]`, into their caches, in one launch and in the caches' types.
///
/// A cache is `[capacity, heads, d]`, or as `attention` reads it, `[pages, heads, page length, d]`. One of uint8 holds
/// blocks: `q8_0` if a head has `d / 32 * 34` bytes, and `q4_0` if it has `d / 32 * 18`. `slots` is the first token's
/// place in it, counted through the pages, or an array of each one's. A token whose slot is negative is not cached.
///
/// The same launch can prepare the heads. `q_norm`, `k_norm` and `v_norm`, `[d]`, are the weights of RMS norms. After
/// them, `position` switches on `rope`, whose settings the others are. Given `q`, `[tokens, query heads, d]`, the result
/// is the prepared queries.
#[pyfunction]
#[pyo3(signature = (
    k, v, k_cache, v_cache, slots, *, q = None, q_norm = None, k_norm = None, v_norm = None, eps = 1e-6,
    position = None, base = None, interleaved = false, rotary_dim = None, factors = None, magnitude = None, cos = None,
    sin = None, device = None, out = None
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
    v_norm: Option<Array<'py>>,
    eps: f32,
    position: Option<Place<'py>>,
    base: Option<f32>,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Array<'py>>,
    magnitude: Option<f32>,
    cos: Option<Array<'py>>,
    sin: Option<Array<'py>>,
    device: OnDevice,
    out: Option<Array<'py>>,
) -> Result<Option<Bound<'py, PyAny>>> {
    const OP: &str = "cache_write";
    require!(q.is_some() || (q_norm.is_none() && out.is_none()), PyValueError, "{OP}: q_norm and out need q");

    let mut call = Call::new(OP, q.as_ref().unwrap_or(&k), chosen(device))?.with_out(&out);
    let d = k.shape.last().copied().unwrap_or(0);
    let (new_keys, new_values) = (call.input("k", &k)?, call.input("v", &v)?);
    let (mut keys, mut values) = (call.cache("k_cache", &k_cache, d, true)?, call.cache("v_cache", &v_cache, d, true)?);
    let (q_norm, k_norm) = (call.optional("q_norm", &q_norm)?, call.optional("k_norm", &k_norm)?);
    let (v_norm, factors) = (call.optional("v_norm", &v_norm)?, call.optional("factors", &factors)?);
    let (cos, sin) = (call.optional("cos", &cos)?, call.optional("sin", &sin)?);
    let settings = RopeSettings { base, interleaved, rotary_dim, factors, magnitude, cos, sin };
    require!(position.is_some() || !settings.are_given(), PyValueError, "{OP}: the settings of RoPE need a position");
    let position = position.as_ref().map(|position| checked_position(OP, &mut call, position)).transpose()?;
    let slots = match &slots {
        Place::Number(first) => Placed::Number(*first),
        // A larger one would read as negative, and be skipped where it should be reported.
        Place::Array(slots) => Placed::Array(Box::new(call.indices_up_to("slots", slots, i32::MAX as u32)?)),
    };

    let op = match &position {
        None => CacheWrite::new(0),
        Some(position) => CacheWrite::new(position.position()).rope(settings.op(OP)?),
    };
    let norms = [&q_norm, &k_norm, &v_norm];
    let [q_norm, k_norm, v_norm] = norms.map(|norm| Some(RmsNorm::new(eps).weight(norm.as_ref()?.view())));
    let op = with(op.slots(slots.position()), q_norm, CacheWrite::query_norm);
    let op = with(op, k_norm, CacheWrite::key_norm);
    let op = with(op, v_norm, CacheWrite::value_norm);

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

/// The arguments that `rope` and `cache_write` share.
struct RopeSettings {
    base: Option<f32>,
    interleaved: bool,
    rotary_dim: Option<usize>,
    factors: Option<Operand>,
    magnitude: Option<f32>,
    cos: Option<Operand>,
    sin: Option<Operand>,
}

impl RopeSettings {
    fn are_given(&self) -> bool {
        let has_arrays = self.factors.is_some() || self.cos.is_some() || self.sin.is_some();
        has_arrays || self.base.is_some() || self.interleaved || self.rotary_dim.is_some() || self.magnitude.is_some()
    }

    fn op(&self, name: &str) -> Result<Rope<'_>> {
        require!(self.cos.is_some() == self.sin.is_some(), PyValueError, "{name}: a table needs both cos and sin");
        require!(self.cos.is_none() || self.base.is_none(), PyValueError, "{name}: a table excludes a base");
        let op = match (&self.cos, &self.sin) {
            (Some(cos), Some(sin)) => Rope::from_table(cos.view(), sin.view()),
            _ => Rope::new(self.base.unwrap_or(10_000.0)),
        };
        let op = op.pairing(if self.interleaved { Pairing::Interleaved } else { Pairing::HalfSplit });
        let op = with(op, self.rotary_dim, Rope::rotary_dim);
        let op = with(op, self.magnitude, Rope::magnitude);
        Ok(with(op, self.factors.as_ref().map(Operand::view), Rope::factors))
    }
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
