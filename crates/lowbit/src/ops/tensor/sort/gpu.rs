use lowbit_gpu::{Buffer, In, Out, Stream, Template, kernel_args};

use super::{Call, Size};
use crate::Result;
use crate::kernel::elements::device::{DeviceWalk, Divisor, Operand};
use crate::kernel::template;

kernel_args! {
    struct SortArgs {
        x: Operand,
        places: Operand,
        /// Entries, `len` for each row. The last launch has no `to`, and writes `places`.
        from: In,
        to: Out,
        len: u32,
        kept: u32,
        descending: u32,
        /// The length of a run, the runs in a row, and the entries that are kept of a whole one.
        span: u32,
        runs: Divisor,
        slots: Divisor,
        rows: DeviceWalk,
    }
}

static SORT: Template = template("SortRuns", "ops/tensor/sort/sort.cu", SortArgs::DECL);
static MERGE: Template = template("MergeRuns", "ops/tensor/sort/sort.cu", SortArgs::DECL);

/// The entries that a block sorts.
const TILE: usize = 1024;

/// The bytes that a sort works in: two arrays of entries, unless a block holds a whole row.
pub(in crate::ops) fn room(Size { rows, len, compute }: Size) -> usize {
    if len > TILE { 2 * rows * len * 2 * compute.size() } else { 0 }
}

pub(in crate::ops) fn run(stream: &Stream, call: Call, size: Size, scratch: &Buffer) -> Result<()> {
    let Call { descending, x, places, rows, steps, len, kept } = call;
    // Where in the scratch the last launch left its entries. Its two halves are written in turn.
    let mut half = 0;
    // Launches over runs of `span`, and says whether that left whole rows.
    let mut pass = |span: usize, merges: bool| -> Result<bool> {
        let runs = len.div_ceil(span);
        let slots = span.min(kept);
        let last = len <= if merges { 2 * span } else { span };
        let kernel = stream.gpu().kernel(if merges { &MERGE } else { &SORT }, &[size.compute.into(), TILE.into()])?;
        let from = half;
        let to = room(size) / 2 - half;
        half = to;
        let args = SortArgs {
            x: Operand { step: steps[0] as u64, ..Operand::input(stream, x) },
            places: Operand { step: steps[1] as u64, ..Operand::output(stream, &places) },
            from: if merges { stream.input(scratch, from) } else { In::NULL },
            to: if last { Out::NULL } else { stream.output(scratch, to) },
            len: len as u32,
            kept: kept as u32,
            descending: descending.into(),
            span: span as u32,
            runs: Divisor::new(runs),
            slots: Divisor::new(slots),
            rows: rows.on_device(1),
        };
        let (each, block) = if merges { (slots, kernel.threads() as usize) } else { (span, TILE) };
        // SAFETY: the kernels touch the rows of the walk, which was made from these views, and `room` bytes of scratch.
        unsafe { stream.launch(&kernel, (size.rows * runs * each).div_ceil(block) as u64, &args) }?;
        Ok(last)
    };
    let mut span = len.next_power_of_two().min(TILE);
    let mut done = pass(span, false)?;
    while !done {
        done = pass(span, true)?;
        span *= 2;
    }
    Ok(())
}
