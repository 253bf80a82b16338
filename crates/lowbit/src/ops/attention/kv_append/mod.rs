//! What happens to each head of a token between its projection and attention: a norm, RoPE and the append to the KV cache.
//!
//! [`Rope`] and [`CacheWrite`] are one pass with different parts switched on.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
#[cfg(feature = "diagnostics")]
pub(super) mod encoded_cases;
pub(super) mod gpu;
mod rope;
mod write;

pub use rope::{Pairing, Rope};
pub use write::CacheWrite;

use crate::error::require;
use crate::ops::norm::Norm;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Position, Result, Stream, View, ViewMut};

/// The first position that is out of range.
const POSITIONS: usize = 1 << 32;

/// The queries, the keys or the values. Views are `[pages, lines, heads, d]`, and all but a cache have one page, whose
/// lines are the tokens.
struct Part<'a> {
    /// Without it, the input is `out`.
    x: Option<View<'a>>,
    out: ViewMut<'a>,
    norm: Option<Norm<'a>>,
    rotated: bool,
    /// Whether a token's row of `out` is its slot.
    cached: bool,
}

/// One launch, over parts that have been checked to agree in `tokens` and `d`.
struct Pass<'a, 'b> {
    parts: &'b mut [Part<'a>],
    tokens: usize,
    d: usize,
    rope: Option<Rope<'a>>,
    position: Position<'a>,
    /// Without them, a token's slot is its position.
    slots: Option<Position<'a>>,
    /// The first slot that is out of range.
    limit: usize,
}

impl<'a> Pass<'a, '_> {
    fn run(mut self, op: &'static str, stream: &Stream) -> Result<()> {
        self.check(op, stream)?;
        match &stream.queue {
            _ if self.tokens == 0 || self.heads() == 0 || self.d == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => gpu::run(queue, self),
        }
    }

    /// This also makes the positions and the slots vectors.
    fn check(&mut self, op: &'static str, stream: &Stream) -> Result<()> {
        let Self { tokens, d, limit, .. } = *self;
        self.rope.map_or(Ok(()), |rope| rope.check(op, stream, d))?;
        let checked = |position: Position<'a>, what, limit| {
            let first = position.host;
            let fits = position.tensor.is_some() || first.saturating_add(tokens) <= limit;
            require!(fits, Argument, op, "{tokens} tokens from {what} {first} do not fit in {limit} {what}s");
            position.checked(stream, op, tokens)
        };
        self.position = checked(self.position, "position", self.position_limit())?;
        self.slots = self.slots.map(|slots| checked(slots, "slot", limit)).transpose()?;
        self.parts.iter().filter_map(|part| part.norm).try_for_each(|norm| norm.check(op, stream, d))?;
        let heads = self.heads();
        require!(heads.max(d) <= MAX_EXTENT, Shape, op, "{heads} heads of {d} are over the limit of {MAX_EXTENT}");
        Ok(())
    }

    fn heads(&self) -> usize {
        self.parts.iter().map(|part| part.out.shape()[2]).sum()
    }

    /// Whether the slots are read as i32, of which a negative one marks a token that is not cached.
    fn has_signed_slots(&self) -> bool {
        self.slots.is_some_and(|slots| slots.tensor.is_some())
    }

    fn position_limit(&self) -> usize {
        let limit = if self.slots.is_some() { POSITIONS } else { self.limit };
        self.rope.map_or(limit, |rope| limit.min(rope.position_limit()))
    }
}

/// What each token adds to the value that it reads: 1 if all share the first token's, and otherwise 0.
fn step(position: Position) -> usize {
    usize::from(position.stride() == 0)
}

/// The shape of `[lines, heads, d]` as one page, or that of pages as it is.
fn as_pages(shape: &[usize]) -> [usize; 4] {
    let mut pages = [1; 4];
    pages[4 - shape.len()..].copy_from_slice(shape);
    pages
}

/// Refuses anything but floats of three dimensions, and gives those.
fn dimensions(op: &'static str, stream: &Stream, name: &'static str, view: View) -> Result<[usize; 3]> {
    view.require_floats(stream, op, name)?;
    require!(view.shape().len() == 3, Shape, op, "{name} is {:?}, not [tokens, heads, d]", view.shape());
    Ok(std::array::from_fn(|dim| view.shape()[dim]))
}
