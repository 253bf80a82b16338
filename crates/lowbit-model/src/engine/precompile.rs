//! Compiles an engine's kernels before its first request, so that no step has to wait for one.

use std::iter;

use lowbit::{DType, SampleSettings, Stream, Tensor};

use super::Engine;
use super::batch::Piece;
use super::options::Sizes;
use super::runner::Runner;
use super::sampling::Sampling;
use crate::Result;

impl Engine<'_> {
    /// Compiles, on all cores, the kernels of every step that it may run. Otherwise a step of a new size compiles its own.
    pub fn precompile(&mut self) -> Result<()> {
        self.runner.stream.precompile(|stream| self.rehearse(stream))?;
        self.runner.is_precompiled = true;
        Ok(())
    }

    fn rehearse(&self, stream: &Stream) -> Result<()> {
        let Sizes { context, parallel, step_tokens, page_len } = self.sizes;
        let runner = self.runner.stand_in(stream)?;
        let mut steps = Steps { runner, zeros: vec![0; step_tokens.max(context.div_ceil(page_len))] };

        // A GEMM's kernel may change with any number of tokens, and the output matrix's with any number of sequences.
        for tokens in 1..=step_tokens {
            steps.run(0, (1, tokens), tokens)?;
        }
        for decodes in 1..=parallel {
            steps.run(decodes, (0, 0), 1)?;
            steps.run(decodes, (1, 2), 2)?;
        }
        // A mixer's changes only with their orders of magnitude.
        for keys in powers(4, context) {
            for sequences in powers(2, parallel) {
                steps.run(sequences, (0, 0), keys)?;
                for len in powers(2, keys.min(step_tokens / sequences)) {
                    steps.run(0, (sequences, len), keys)?;
                }
            }
        }
        // But decoding's attention changes with each power of two, and is another kernel beside a prompt.
        for pages in powers(2, context.div_ceil(page_len)) {
            for decodes in powers(2, parallel) {
                let keys = context.min(pages * page_len).max(2);
                steps.run(decodes, (0, 0), keys)?;
                steps.run(decodes, (1, 2), keys)?;
            }
        }
        self.rehearse_draws(&mut steps.runner)
    }

    /// What comes between two passes.
    fn rehearse_draws(&self, runner: &mut Runner) -> Result<()> {
        let (stream, parallel) = (runner.stream, self.sizes.parallel);
        runner.save(0, 0)?;
        runner.restore(0, Some(0))?;
        runner.restore(0, None)?;
        let mut sampling = Sampling::new(stream, runner.model.config().vocab, parallel, 1)?;
        for (rows, alternatives) in (1..=parallel).flat_map(|rows| [(rows, 0), (rows, 1)]) {
            let mut settings = SampleSettings::default();
            settings.alternatives = alternatives;
            sampling.run(stream, runner.logits(rows)?, &vec![settings; rows])?;
            let zeros = || Tensor::zeros(stream, DType::U32, [rows]);
            lowbit::index_select(stream, sampling.drawn()?, 0, &zeros()?, &mut zeros()?)?;
        }
        Ok(())
    }
}

struct Steps<'a> {
    runner: Runner<'a>,
    /// Any tokens, and any page table.
    zeros: Vec<u32>,
}

impl Steps<'_> {
    /// A pass over pieces of one token and then so many of a greater length, in sequences of `keys` tokens.
    fn run(&mut self, decodes: usize, (prefills, len): (usize, usize), keys: usize) -> Result<()> {
        let piece = |len: usize, logits| Piece {
            tokens: &self.zeros[..len],
            start: keys - len,
            pages: [&self.zeros[..]; 2],
            state_slot: 0,
            logits,
        };
        let mut pieces = vec![piece(1, 1); decodes];
        pieces.extend(iter::repeat_n(piece(len, usize::from(decodes == 0)), prefills));
        self.runner.run(&pieces)
    }
}

/// The powers of `base` below `last`, and then that.
fn powers(base: usize, last: usize) -> impl Iterator<Item = usize> {
    iter::successors(Some(1), move |power| Some(power * base)).take_while(move |&power| power < last).chain([last])
}
