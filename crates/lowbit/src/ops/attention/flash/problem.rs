//! A call of attention, checked.

use super::{Attention, Keys};
use crate::error::require;
use crate::ops::require_alike;
use crate::weight::MAX_EXTENT;
use crate::{Position, Result, Stream, View, ViewMut};

pub(super) const OP: &str = "attention";
const MAX_HEAD_SIZE: usize = 512;

/// A mask's value below this hides its key. Libraries fill masks with the lowest float, which base 2 cannot hold.
pub(super) const HIDING_BIAS: f32 = -1e38;

/// The queries of the heads that share keys are counted together as *rows*: row `r` is query `r / group` of the
/// group's head `r % group`. Neighbouring rows then read the same keys, even when there is one query.
pub(super) struct Problem<'a> {
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    /// Of `q`'s shape, with the keys in place of its last dimension.
    pub mask: Option<View<'a>>,
    pub sinks: Option<View<'a>>,
    pub starts: Option<View<'a>>,
    pub table: Option<View<'a>>,
    /// The bits of a key's index that are its place in a page. Without a table, a sequence is one page.
    pub page_bits: u32,
    pub batch: usize,
    pub kv_heads: usize,
    pub group: usize,
    /// The most queries that a sequence may have, and the most keys.
    pub queries: usize,
    pub capacity: usize,
    pub d: usize,
    pub key_len: Position<'a>,
    /// Whether a sequence's queries are added to `key_len`.
    pub adds_queries: bool,
    /// How many keys a query sees on each side of its own.
    pub before: usize,
    pub after: usize,
    pub scale: f32,
    pub cap: Option<f32>,
}

pub(super) struct Outputs<'a> {
    pub out: ViewMut<'a>,
    /// Once checked, it has rows of one value.
    pub log_sum_exp: Option<ViewMut<'a>>,
}

impl<'a> Problem<'a> {
    pub fn new(op: &Attention<'a>, stream: &Stream, [q, k, v]: [View<'a>; 3]) -> Result<Self> {
        q.require_floats(stream, OP, "q")?;
        let keys = k.cache_shape(stream, OP, "k")?;
        let values = v.cache_shape(stream, OP, "v")?;
        require!(values == keys, Shape, OP, "v is {values:?}, but k is {keys:?}");
        let shapes = |rule| format!("q is {:?} and k is {keys:?}, but {rule}", q.shape());
        let (&[outer, heads, all_queries, d], &[pages, kv_heads, page_len, k_d]) = (q.shape(), &keys[..]) else {
            return Err(crate::Error::Shape { op: OP, reason: shapes("both must be [batch, heads, len, d]") });
        };
        let (batch, queries) = sequences(op, stream, q)?;
        let agree = d == k_d && (pages == batch || op.table.is_some());
        require!(agree, Shape, OP, "{}", shapes("they must agree in batch and d"));
        require!(heads.is_multiple_of(kv_heads), Shape, OP, "{}", shapes("k's heads must divide q's"));
        let fits = d.is_multiple_of(8) && d <= MAX_HEAD_SIZE;
        require!(fits, Shape, OP, "the head size is {d}, not a multiple of 8 up to {MAX_HEAD_SIZE}");

        let (capacity, page_bits) = match op.table {
            None => (page_len, MAX_EXTENT.ilog2()),
            Some(table) => (paged_capacity(stream, table, batch, [pages, page_len])?, page_len.ilog2()),
        };
        let most = capacity.max(page_len).max(pages).max(heads * all_queries);
        require!(most <= MAX_EXTENT, Shape, OP, "{most} keys, pages or queries are over the limit of {MAX_EXTENT}");
        let (key_len, adds_queries) = match op.keys {
            Keys::All => (capacity.into(), false),
            Keys::Before(len) => (len, false),
            Keys::ThroughQueriesAt(first) => (first, true),
        };
        let least = key_len.host.saturating_add(if adds_queries && op.ragged.is_none() { queries } else { 0 });
        require!(least <= capacity, Argument, OP, "the key length {least} is past the {capacity} keys given");

        if let Some(sinks) = op.sinks {
            sinks.require_floats(stream, OP, "sinks")?;
            require!(sinks.shape() == [heads], Shape, OP, "sinks is {:?}, but there are {heads} heads", sinks.shape());
        }
        let scale = op.scale.unwrap_or(1.0 / (d.max(1) as f32).sqrt());
        require!(scale.is_finite(), Argument, OP, "the scale is not finite");
        let cap = op.soft_cap.unwrap_or(1.0);
        require!((1e-20..=1e20).contains(&cap), Argument, OP, "the soft cap is {cap}, not from 1e-20 to 1e20");
        require!(op.window != Some(0), Argument, OP, "a window of 0 holds no key");
        let before = op.window.unwrap_or(usize::MAX).min(MAX_EXTENT) - 1;

        Ok(Self {
            q,
            k,
            v,
            mask: op.mask.map(|mask| whole_mask(stream, mask, [outer, heads, all_queries, capacity])).transpose()?,
            sinks: op.sinks,
            starts: op.ragged.map(|(starts, _)| starts),
            table: op.table,
            page_bits,
            batch,
            kv_heads,
            group: heads / kv_heads.max(1),
            queries,
            capacity,
            d,
            key_len: key_len.checked(stream, OP, batch)?,
            adds_queries,
            before,
            after: if op.causal { 0 } else { before },
            scale,
            cap: op.soft_cap,
        })
    }
}

/// How many sequences there are, and the most queries that one may have.
fn sequences(op: &Attention, stream: &Stream, q: View) -> Result<(usize, usize)> {
    let Some((starts, longest)) = op.ragged else { return Ok((q.shape()[0], q.shape()[2])) };
    starts.require_indices(stream, OP, "starts")?;
    require!(matches!(starts.shape(), &[len] if len > 0), Shape, OP, "starts is {:?}, not [batch + 1]", starts.shape());
    require!(q.shape()[0] == 1, Shape, OP, "q is {:?}, but ragged queries are [1, heads, all queries, d]", q.shape());
    require!(longest > 0, Argument, OP, "the longest sequence is given as 0 queries");
    Ok((starts.shape()[0] - 1, longest.min(q.shape()[2])))
}

/// The keys that a row of the table stands for.
fn paged_capacity(stream: &Stream, table: View, batch: usize, [pages, page_len]: [usize; 2]) -> Result<usize> {
    table.require_indices(stream, OP, "the page table")?;
    let shape = table.shape();
    require!(shape.len() == 2 && shape[0] == batch, Shape, OP, "the page table is {shape:?}, not [{batch}, entries]");
    require!(pages > 0, Shape, OP, "a paged cache has no pages");
    require!(page_len.is_power_of_two(), Shape, OP, "a page holds {page_len} keys, which is not a power of two");
    Ok(shape[1].saturating_mul(page_len))
}

fn whole_mask<'a>(stream: &Stream, mask: View<'a>, shape: [usize; 4]) -> Result<View<'a>> {
    let dtype = mask.dtype();
    mask.require_on(stream, OP, "the mask")?;
    require!(dtype.is_float() || dtype == crate::DType::U8, DType, OP, "the mask is {dtype}, not u8 or a float type");
    let reason = || format!("the mask is {:?}, but each of its dimensions must be 1 or as in {shape:?}", mask.shape());
    mask.broadcast(shape)
        .ok()
        .filter(|_| mask.shape().len() == 4)
        .ok_or_else(|| crate::Error::Shape { op: OP, reason: reason() })
}

impl Outputs<'_> {
    pub fn checked(self, stream: &Stream, q: View) -> Result<Self> {
        require_alike(OP, stream, ["q", "out"], &[Some(q), Some(self.out.view())])?;
        let Some(log_sum_exp) = self.log_sum_exp else { return Ok(self) };
        log_sum_exp.require_floats(stream, OP, "log_sum_exp")?;
        let rows = &q.shape()[..3];
        require!(
            log_sum_exp.shape() == rows,
            Shape,
            OP,
            "log_sum_exp is {:?}, but q is {:?}",
            log_sum_exp.shape(),
            q.shape()
        );
        Ok(Self { out: self.out, log_sum_exp: Some(log_sum_exp.reshape([rows[0], rows[1], rows[2], 1])?) })
    }
}
