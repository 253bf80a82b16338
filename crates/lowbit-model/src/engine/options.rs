//! The sizes of an engine, and their defaults.

use lowbit::{DeviceKind, Stream};

use super::allocator::Capacity;
use super::cache::Footprint;
use crate::layers::Span;
use crate::memory::{free_memory, mebibytes};
use crate::{Config, Error, Model, Result};

/// The most sequences that an engine runs at once.
const MAX_PARALLEL: usize = 1024;
/// For each sequence that can run, the most windows or states that are kept for later ones to go on from.
const KEPT_FOR_EACH: usize = 2;
/// What a GPU keeps free for kernels, graphs and scratch memory.
const GPU_RESERVE: u64 = 768 << 20;

/// How large an [`Engine`](super::Engine) is.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineOptions {
    context: Option<usize>,
    parallel: Option<usize>,
    cache_tokens: Option<usize>,
    total_tokens: Option<usize>,
    step_tokens: Option<usize>,
}

impl EngineOptions {
    /// Sets the most tokens in a sequence. It is otherwise the model's context, or what the cache holds if that is less.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Sets the most sequences that run at once, up to 1,024. It is otherwise 128 on a GPU and 16 on the CPU.
    ///
    /// Each has memory of its own for the layers with a window or a recurrent state. Fewer run if that would take over
    /// half of what is free for the cache.
    pub fn parallel(self, sequences: usize) -> Self {
        Self { parallel: Some(sequences), ..self }
    }

    /// Sets the tokens that the KV cache holds. It otherwise takes what the context and the sequences can use, up to
    /// nine tenths of a GPU's free memory or half of the host's.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// Says how many tokens all the requests will have together, so that the KV cache takes no more than those need.
    pub fn total_tokens(self, tokens: usize) -> Self {
        Self { total_tokens: Some(tokens), ..self }
    }

    /// Sets the most tokens in a step, which bounds how long a prompt can hold up the sequences that are decoding. It is
    /// otherwise 2,048 on a GPU and 512 on the CPU, and never fewer than the sequences.
    pub fn step_tokens(self, tokens: usize) -> Self {
        Self { step_tokens: Some(tokens), ..self }
    }

    /// Refuses the sizes that no device can give a model, which needs no weights to be loaded.
    pub fn check(&self, config: &Config) -> Result<()> {
        let context = self.context.unwrap_or(config.context);
        config.require_room(context)?;
        if context < 2 {
            return Err(Error::Argument(format!("a context of {context} has no room for a prompt and a reply")));
        }
        if let Some(tokens) = self.cache_tokens.filter(|&tokens| tokens < self.context.unwrap_or(1)) {
            return Err(Error::Argument(format!("a KV cache of {tokens} tokens cannot hold a context of {context}")));
        }
        match self.parallel {
            Some(parallel) if !(1..=MAX_PARALLEL).contains(&parallel) => {
                Err(Error::Argument(format!("1 to {MAX_PARALLEL} sequences can run at once, not {parallel}")))
            }
            _ => Ok(()),
        }
    }

    /// The sizes that do not depend on the free memory.
    pub(super) fn sizes(&self, model: &Model, stream: &Stream) -> Result<Sizes> {
        self.check(model.config())?;
        let on_cpu = stream.device().kind() == DeviceKind::Cpu;
        let context = self.context.unwrap_or(model.config().context);
        let parallel = self.parallel.unwrap_or(if on_cpu { 16 } else { 128 });
        let step_tokens = self.step_tokens.unwrap_or(pass_tokens(stream));
        Ok(Sizes {
            context,
            parallel,
            step_tokens: step_tokens.min(parallel * context).max(parallel),
            page_len: page_len(stream),
        })
    }

    /// The size of the cache, once all else is allocated. The sequences that run at once, and a context that was not
    /// asked for, shrink to fit it.
    pub(super) fn capacity(&self, model: &Model, stream: &Stream, sizes: &mut Sizes) -> Result<Capacity> {
        let Sizes { context, page_len, step_tokens, .. } = *sizes;
        let Footprint { token, state } = Footprint::of(model);
        let [page_bytes, window_page_bytes] = Span::ALL.map(|span| token[span as usize] * page_len as u64);
        let free = free_memory(stream.device())?.unwrap_or(u64::MAX);
        let share = match stream.device().kind() {
            DeviceKind::Cpu => free / 2,
            _ => (free / 10 * 9).min(free.saturating_sub(GPU_RESERVE)),
        };
        let pages_each = context.div_ceil(page_len);
        // The last page of each sequence may be nearly empty.
        let usable = |parallel: usize| {
            (parallel * pages_each).min(self.total_tokens.map_or(usize::MAX, |tokens| tokens / page_len + parallel))
        };

        // A window may begin and end inside a page, and reaches back from the first token of a piece.
        let window = model.spec.window();
        let window_pages = |parallel: usize, kept: usize| {
            let Some(window) = window else { return 0 };
            let windows = (parallel + kept) * (window.div_ceil(page_len) + 2);
            (windows + step_tokens.div_ceil(page_len)).min(parallel * pages_each)
        };
        let snapshots = |parallel: usize, kept: usize| if state == 0 { 0 } else { parallel + kept + 1 };
        let bytes_for = |parallel, kept| {
            let states = parallel + snapshots(parallel, kept);
            window_pages(parallel, kept) as u64 * window_page_bytes + states as u64 * state
        };
        let parallel = (1..=sizes.parallel).rfind(|&parallel| bytes_for(parallel, 0) <= share / 2).unwrap_or(1);
        // A known set of requests has no later ones.
        let most_kept = if self.total_tokens.is_some() { 0 } else { KEPT_FOR_EACH * parallel };
        let kept = (0..=most_kept).rfind(|&kept| bytes_for(parallel, kept) <= share / 2).unwrap_or(0);
        let own_bytes = bytes_for(parallel, kept);

        let pages = match self.cache_tokens {
            Some(tokens) => tokens.div_ceil(page_len),
            None => share.saturating_sub(own_bytes).checked_div(page_bytes).map_or(usize::MAX, |pages| pages as usize),
        };
        let least = if self.context.is_some() { pages_each } else { 1 };
        let pages = pages.min(usable(parallel)).max(least);
        let (tokens, bytes) = (pages * page_len, pages as u64 * page_bytes + own_bytes);
        if bytes > free {
            let what = format!("a KV cache of {tokens} tokens");
            return Err(Error::OutOfMemory { what, needed_mib: mebibytes(bytes), free_mib: mebibytes(free) });
        }
        (sizes.context, sizes.parallel) = (context.min(tokens), parallel);
        let window = window.map(|window| (window, window_pages(parallel, kept)));
        Ok(Capacity { page_len, pages, window, snapshots: snapshots(parallel, kept) })
    }
}

/// The most tokens in one pass, by default. It takes as many for a GPU to give each of an MoE's experts a full tile.
pub(super) fn pass_tokens(stream: &Stream) -> usize {
    if stream.device().kind() == DeviceKind::Cpu { 512 } else { 2048 }
}

/// A page is one tile of attention's keys.
pub(super) fn page_len(stream: &Stream) -> usize {
    if stream.device().kind() == DeviceKind::Cpu { 64 } else { 128 }
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub context: usize,
    pub parallel: usize,
    pub step_tokens: usize,
    pub page_len: usize,
}
