use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use super::Sample;
use crate::kernel::strided::Strided;
use crate::kernel::template;
use crate::{Result, View, ViewMut};

kernel_args! {
    /// The strides are those between rows of u32, in words.
    struct SampleArgs {
        logits: Strided,
        log_probs: Strided,
        tokens: Out,
        settings: In,
        masks: In,
        counts: Out,
        summaries: Out,
        token_stride: u64,
        settings_stride: u64,
        mask_stride: u64,
        count_stride: u64,
        mask_slots: u64,
        count_slots: u64,
        vocab: u32,
        parts: u32,
        max_alternatives: u32,
    }
}

/// As in row.cuh and summarize.cu: the tokens in a part of a row, the size of its summary, and the parts of a block.
const PART: usize = 256;
const SUMMARY_BYTES: usize = 32;
const BLOCK_PARTS: usize = 8;

static SUMMARIZE: Template = template("Summarize", "ops/sampling/summarize.cu", SampleArgs::DECL);
static SAMPLE: Template = template("Sample", "ops/sampling/sample.cu", SampleArgs::DECL);

pub(super) fn run(stream: &Stream, op: Sample, logits: View, tokens: ViewMut, log_probs: ViewMut) -> Result<()> {
    let summarize = stream.gpu().kernel(&SUMMARIZE, &[logits.dtype().into()])?;
    let sample = stream.gpu().kernel(&SAMPLE, &[logits.dtype().into()])?;
    let (masks, counts) = (op.masks, op.counts.as_ref().map(ViewMut::view));
    let stride = |view: View| view.strides()[0] as u64;
    let slots = |view: View| view.shape()[0] as u64;
    let (rows, vocab) = (logits.shape()[0], logits.shape()[1]);
    let parts = vocab.div_ceil(PART);
    let summaries = stream.scratch(rows * parts * SUMMARY_BYTES)?;
    let args = SampleArgs {
        logits: Strided::input(stream, logits),
        log_probs: Strided::output(stream, &log_probs),
        tokens: tokens.output(stream),
        settings: op.settings.input(stream),
        masks: masks.map_or(In::NULL, |masks| masks.input(stream)),
        counts: op.counts.as_ref().map_or(Out::NULL, |counts| counts.output(stream)),
        summaries: stream.output(&summaries, 0),
        token_stride: stride(tokens.view()),
        settings_stride: stride(op.settings),
        mask_stride: masks.map_or(0, stride),
        count_stride: counts.map_or(0, stride),
        mask_slots: masks.map_or(0, slots),
        count_slots: counts.map_or(0, slots),
        vocab: vocab as u32,
        parts: parts as u32,
        max_alternatives: (tokens.shape()[1] - 1).min(vocab) as u32,
    };
    // SAFETY: a block touches its own row of the logits, the settings, the summaries and the outputs, within their
    // shapes, and the mask and counts of a slot only after holding it against the number of those.
    unsafe {
        stream.launch(&summarize, (rows * parts.div_ceil(BLOCK_PARTS)) as u64, &args)?;
        Ok(stream.launch(&sample, rows as u64, &args)?)
    }
}
