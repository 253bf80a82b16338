//! The sequences of a call of a recurrent op, and the slots that hold their states.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;

use std::collections::HashSet;
use std::ops::Range;

use lowbit_gpu::kernel_args;

use super::position::{Bounded, Position};
use crate::cpu::Cpu;
use crate::error::{Fault, require};
use crate::weight::MAX_EXTENT;
use crate::{DType, Result, Stream, View};

/// Which tokens of a call belong to which sequence, and which slot of the state each sequence has.
///
/// Both are read on the device when the op runs, so a replayed graph sees what the tensors hold then. A sequence whose
/// slot or tokens are out of range is left out, and the stream's next synchronization says so.
#[derive(Clone, Copy, Debug)]
pub struct Slots<'a> {
    slots: View<'a>,
    ragged: Option<(View<'a>, usize)>,
}

impl<'a> Slots<'a> {
    /// `slots` is `[sequences]` of u32. The sequences lie one after another, and share the tokens equally.
    ///
    /// Slots must be distinct: the CPU reports one that is not, and a GPU leaves arbitrary values in it. A slot that is
    /// negative as an i32 marks padding, which has no state and gives zeros.
    pub fn new(slots: impl Into<View<'a>>) -> Self {
        Self { slots: slots.into(), ragged: None }
    }

    /// Lets sequences differ in their number of tokens, from none up to `longest`. `starts` is `[sequences + 1]` of u32:
    /// sequence `i` has `starts[i]..starts[i + 1]`. The output is left alone for tokens of no sequence.
    pub fn starts(self, starts: impl Into<View<'a>>, longest: usize) -> Self {
        Self { ragged: Some((starts.into(), longest)), ..self }
    }

    /// Holds this against a call's number of tokens, and against its state, whose first dimension is the slots.
    pub(super) fn checked(self, stream: &Stream, op: &'static str, tokens: usize, state: View) -> Result<Batch<'a>> {
        require!(state.dtype() == DType::F32, DType, op, "state is {}, not f32", state.dtype());
        state.require_on(stream, op, "state")?;
        self.slots.require_indices(stream, op, "slots")?;
        require!(self.slots.shape().len() == 1, Shape, op, "slots is {:?}, not [sequences]", self.slots.shape());
        let sequences = self.slots.shape()[0];
        let capacity = state.shape()[0];
        let most = tokens.max(sequences).max(capacity);
        require!(most <= MAX_EXTENT, Shape, op, "{most} tokens, sequences or slots are over the limit of {MAX_EXTENT}");

        let longest = match self.ragged {
            Some((starts, longest)) => {
                starts.require_indices(stream, op, "starts")?;
                let shape = [sequences + 1];
                require!(starts.shape() == shape, Shape, op, "starts is {:?}, not {shape:?}", starts.shape());
                require!(longest > 0 || tokens == 0, Argument, op, "the longest sequence is given as 0 tokens");
                longest.min(tokens)
            }
            None => {
                let divides = tokens.is_multiple_of(sequences);
                require!(divides, Shape, op, "{sequences} sequences cannot share {tokens} tokens equally: give starts");
                tokens / sequences.max(1)
            }
        };
        let starts = self.ragged.map(|(starts, _)| starts.into());
        Ok(Batch { slots: self.slots.into(), starts, sequences, longest, tokens, capacity })
    }
}

/// Slots that fit their call.
pub(super) struct Batch<'a> {
    slots: Position<'a>,
    starts: Option<Position<'a>>,
    pub sequences: usize,
    /// The most tokens that a sequence may have. Without `starts`, all have so many.
    pub longest: usize,
    pub tokens: usize,
    /// The slots that the state has.
    capacity: usize,
}

kernel_args! {
    /// sequence.cuh reads it.
    pub(super) struct BatchArgs { slots: Bounded, starts: Bounded, longest: u32 }
}

/// A sequence of a call on the CPU.
pub(super) struct Sequence {
    pub tokens: Range<usize>,
    /// Padding has none.
    pub slot: Option<usize>,
}

impl Batch<'_> {
    pub fn is_empty(&self) -> bool {
        self.sequences == 0 || self.longest == 0
    }

    /// Whether sequence `i` has token `i`, and no other.
    pub fn is_decode_step(&self) -> bool {
        self.starts.is_none() && self.longest == 1
    }

    pub fn args(&self, stream: &lowbit_gpu::Stream) -> BatchArgs {
        BatchArgs {
            slots: self.slots.bounded(stream, self.capacity, Fault::State),
            starts: self.starts.unwrap_or(0.into()).bounded(stream, self.tokens + 1, Fault::SequenceStart),
            longest: self.longest as u32,
        }
    }

    /// The sequences that have tokens. No two share a token or a slot: the others are reported and left out.
    pub fn on_cpu(&self, cpu: &Cpu) -> Vec<Sequence> {
        let start_of = |index: usize| self.starts.map_or(index * self.longest, |starts| starts.of(index));
        let mut taken = HashSet::new();
        let mut sequences = Vec::<Sequence>::new();
        for index in 0..self.sequences {
            let tokens = start_of(index)..start_of(index + 1);
            let slot = Some(self.slots.of(index)).filter(|&slot| slot <= i32::MAX as usize);
            let first_free = sequences.last().map_or(0, |last| last.tokens.end);
            let is_in_order = first_free <= tokens.start && tokens.start <= tokens.end;
            if !is_in_order || tokens.end > self.tokens || tokens.len() > self.longest {
                cpu.report(Fault::SequenceStart);
            } else if slot.is_some_and(|slot| slot >= self.capacity || !taken.insert(slot)) {
                cpu.report(Fault::State);
            } else if !tokens.is_empty() {
                sequences.push(Sequence { tokens, slot });
            }
        }
        sequences
    }
}
