//! Long texts in bounded memory.
//!
//! A text is tokenized in windows that overlap. Each is wrong near its edges, where it lacks context, so we pass from
//! one to the next at a seam: a place well inside the overlap around which both have the same tokens, and where one
//! kind of character gives way to another. Pre-tokenizers start afresh at such a place, and a BPE sequence is right if
//! each of its adjacent pairs is, so the result is that of tokenizing the whole text at once.

use std::ops::ControlFlow;

use super::guard::invalid;
use super::pipeline::{Mode, Pipeline, Span};
use crate::Result;

/// The new text in each window, in bytes.
const STEP: usize = 32 << 10;
/// The least distance between a seam and a window's edge. The longest added token comes on top.
const MARGIN: usize = 512;
/// The tokens on each side of a seam that both windows must have.
const SHARED_TOKENS: usize = 2;
/// A window without a seam grows, and the text is refused when it has passed this size. That bounds the memory, and
/// keeps clear of a million characters in one match, where the regex engine gives up without saying so.
const MAX_WINDOW: usize = 576 << 10;

struct Window {
    text: String,
    spans: Vec<Span>,
}

/// Gives `sink` the tokens of the text that `pieces` make up, until it has had enough.
pub(super) fn encode(
    pipeline: &Pipeline,
    pieces: &mut dyn Iterator<Item = Result<String>>,
    mode: Mode,
    sink: &mut dyn FnMut(u32) -> ControlFlow<()>,
) -> Result<()> {
    let mut pieces = pieces.fuse();
    let mut read = |bytes: usize| -> Result<String> {
        let mut text = String::new();
        while text.len() < bytes {
            let Some(piece) = pieces.next() else { break };
            text += &piece?;
        }
        Ok(text)
    };
    let tokenize = |text: String| pipeline.spans(&text, mode).map(|spans| Window { text, spans });
    let added = pipeline.tokenizer.get_added_vocabulary().get_vocab().keys();
    let margin = MARGIN + added.map(String::len).max().unwrap_or(0);

    let mut window = tokenize(read(STEP)?)?;
    // The window's tokens before this one have gone to the sink.
    let mut first = 0;
    loop {
        let more = read(STEP.max(window.text.len() / 2).min(MAX_WINDOW / 2))?;
        if more.is_empty() {
            let _ = window.spans.iter().skip(first).try_for_each(|span| sink(span.id));
            return Ok(());
        }
        let overlap_start = window.text.floor_char_boundary(window.text.len().saturating_sub(6 * margin));
        let next = tokenize([&window.text[overlap_start..], &more].concat())?;
        match find_seam(&window, &next, overlap_start, margin).filter(|&(last, _)| last >= first) {
            Some((last, next_first)) => {
                if window.spans[first..last].iter().try_for_each(|span| sink(span.id)).is_break() {
                    return Ok(());
                }
                window = next;
                first = next_first;
            }
            None if window.text.len() > MAX_WINDOW => {
                return Err(invalid("the text has a run of over 512 KiB of only letters, digits, spaces or signs"));
            }
            None => window = tokenize(window.text + &more)?,
        }
    }
}

/// The index that the first token after a seam has in each window. `next` starts at byte `shift` of `window`.
fn find_seam(window: &Window, next: &Window, shift: usize, margin: usize) -> Option<(usize, usize)> {
    let around = |spans: &'_ [Span], index: usize, shift: usize| -> Option<Vec<Span>> {
        let spans = spans.get(index.checked_sub(SHARED_TOKENS)?..index + SHARED_TOKENS)?;
        Some(spans.iter().map(|span| Span { start: span.start + shift, end: span.end + shift, ..*span }).collect())
    };
    let candidates = next.spans.iter().enumerate().skip_while(|(_, span)| span.start < margin);
    candidates.take_while(|(_, span)| shift + span.start + margin <= window.text.len()).find_map(
        |(next_index, span)| {
            let (before, after) = next.text.split_at_checked(span.start)?;
            let changes_kind = kind(before.chars().next_back()?) != kind(after.chars().next()?);
            let index = window.spans.partition_point(|other| other.start < shift + span.start);
            let agrees = around(&window.spans, index, 0)? == around(&next.spans, next_index, shift)?;
            (changes_kind && agrees).then_some((index, next_index))
        },
    )
}

fn kind(c: char) -> [bool; 3] {
    [c.is_alphabetic(), c.is_numeric(), c.is_whitespace()]
}
