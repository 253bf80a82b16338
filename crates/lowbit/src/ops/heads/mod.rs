//! What happens to each head of a token between its projection and attention: a norm, RoPE and the write to a cache.
//!
//! [`Rope`] and [`CacheWrite`] are one pass with different parts switched on.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod rope;
mod write;

pub use rope::{Pairing, Rope};
pub use write::CacheWrite;

use super::norm::Norm;
use crate::error::require;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Position, Result, Stream, View, ViewMut};

/// The queries, the keys or the values. Views are `[tokens, heads, d]`, or `[capacity, heads, d]` for a cache.
struct Part<'a> {
    /// Without it, the input is `out`.
    x: Option<View<'a>>,
    out: ViewMut<'a>,
    norm: Option<Norm<'a>>,
    rotated: bool,
    /// Whether a token's row of `out` is its position.
    cached: bool,
}

/// One launch, over parts that have been checked to agree in `tokens` and `d`.
struct Pass<'a, 'b> {
    parts: &'b mut [Part<'a>],
    tokens: usize,
    d: usize,
    rope: Option<Rope<'a>>,
    position: Position<'a>,
    /// The first position that is out of range.
    limit: usize,
}

impl Pass<'_, '_> {
    fn run(mut self, op: &'static str, stream: &Stream) -> Result<()> {
        let Self { tokens, d, limit, .. } = self;
        self.position = self.position.checked(stream, op, tokens)?;
        let first = self.position.host;
        let fits = self.position.tensor.is_some() || first.saturating_add(tokens) <= limit;
        require!(fits, Argument, op, "{tokens} tokens from position {first} do not fit in {limit} positions");
        self.rope.map_or(Ok(()), |rope| rope.check(op, stream, d))?;
        self.parts.iter().filter_map(|part| part.norm).try_for_each(|norm| norm.check(op, stream, d))?;
        let heads = self.heads();
        require!(heads.max(d) <= MAX_EXTENT, Shape, op, "{heads} heads of {d} are over the limit of {MAX_EXTENT}");
        match &stream.queue {
            _ if tokens == 0 || heads == 0 || d == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => gpu::run(queue, self),
        }
    }

    fn heads(&self) -> usize {
        self.parts.iter().map(|part| part.out.shape()[1]).sum()
    }

    /// What each token adds to the position that it reads: 1 if all share the first token's, and otherwise 0.
    fn step(&self) -> usize {
        usize::from(self.position.stride() == 0)
    }
}

/// Refuses anything but floats of three dimensions, and gives those.
fn dimensions(op: &'static str, stream: &Stream, name: &'static str, view: View) -> Result<[usize; 3]> {
    view.require_floats(stream, op, name)?;
    require!(view.shape().len() == 3, Shape, op, "{name} is {:?}, not [tokens, heads, d]", view.shape());
    Ok(std::array::from_fn(|dim| view.shape()[dim]))
}
