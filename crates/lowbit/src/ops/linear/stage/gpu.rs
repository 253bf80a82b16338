//! On a GPU one launch stages the activations of all the parts of a product.

use lowbit_formats::paro::GROUP;
use lowbit_gpu::{In, Out, Scratch, Stream, Template, kernel_args, source};

use super::Stage;
use crate::error::require;
use crate::ops::grid::{GRID, Grid};
use crate::ops::linear::MAX_PARTS;
use crate::ops::linear::gpu::{INT8, Operand, Rows};
use crate::{Input, Result, View};

kernel_args! {
    struct StageArgs {
        x: In,
        out: Out,
        tables: [In; MAX_PARTS],
        /// In elements.
        strides: [u64; 2],
        /// In bytes.
        out_stride: u64,
        /// Its `largest` is zero if nothing is rounded.
        grid: Grid,
        stages: [u32; MAX_PARTS],
        m: u32,
        k: u32,
        part_blocks: u32,
        aligned: u32,
    }
}

static STAGE: Template =
    Template { name: "Stage", sources: &[INT8, GRID, source!("turn.cuh"), source!("stage.cu")], args: StageArgs::DECL };

/// The lanes that take a group.
const TEAM: usize = 32;

/// As [`Rows::prepared`], for each of up to [`MAX_PARTS`] stages of one kind of activations. Those with one rotation
/// share their rows.
pub(crate) fn staged<'a>(
    stream: &Stream,
    x: Input,
    stages: &[Stage<'a>],
    operand: Operand,
    reserved: usize,
) -> Result<(Vec<Rows>, Option<Scratch>)> {
    if stages.iter().all(|stage| !stage.is_needed) {
        return Rows::prepared(stream, x, operand, reserved).map(|(rows, scratch)| (vec![rows; stages.len()], scratch));
    }
    let mut distinct = Vec::<Stage>::new();
    let mut copy_of = |&stage: &Stage<'a>| {
        let address = |stage: &Stage| stage.rotation.map(std::ptr::from_ref);
        distinct.iter().position(|other| address(other) == address(&stage)).unwrap_or_else(|| {
            distinct.push(stage);
            distinct.len() - 1
        })
    };
    let copies = Vec::from_iter(stages.iter().map(&mut copy_of));
    let (count, bytes) = (x.view.shape()[0], row_bytes(operand, x.view.shape()[1]));
    let start = |copy: usize| reserved.next_multiple_of(256) + copy * count * bytes;
    let scratch = stream.scratch(start(distinct.len()))?;
    // SAFETY: the scratch was sized for it.
    unsafe { launch(stream, x.view, &distinct, operand, stream.output(&scratch, start(0))) }?;
    let rows = |copy| Rows { start: stream.output(&scratch, start(copy)).into(), count, stride: bytes, bytes };
    Ok((copies.into_iter().map(rows).collect(), Some(scratch)))
}

/// K is whole spans of 32, since it takes a block format or a rotation to need a stage.
fn row_bytes(operand: Operand, k: usize) -> usize {
    operand.float().map_or(operand.row_bytes(k), |dtype| k * dtype.size())
}

/// Writes a copy of the matrix `x` for each stage, one after another.
///
/// # Safety
/// `out` is this stream's address of that many rows of `row_bytes`, aligned to 16. 32 divides K, and any rotation has
/// K channels.
pub(crate) unsafe fn launch(stream: &Stream, x: View, stages: &[Stage], operand: Operand, out: Out) -> Result<()> {
    let ([m, k], grid) = ([x.shape()[0], x.shape()[1]], Grid::of(stages[0].activations));
    if k == 0 {
        return Ok(());
    }
    // Several tokens share the reading of a table, once there are enough of them to fill the chip.
    let by_token = grid.is_some_and(|grid| grid.span == 0);
    let tokens: usize = if m > if by_token { 256 } else { 64 } { 4 } else { 1 };
    let kernel = stream.gpu().kernel(&STAGE, &[x.dtype().into(), operand.element(), tokens.into(), by_token.into()])?;
    let jobs = m.div_ceil(tokens) * if by_token { 1 } else { k.div_ceil(GROUP) };
    require!(jobs <= 1 << 30, Shape, "linear", "x is {:?}, which is too large to round or rotate", x.shape());
    let part_blocks = if by_token { jobs } else { jobs.div_ceil(kernel.threads() as usize / TEAM) };

    let mut args = StageArgs {
        x: x.input(stream),
        out,
        tables: [In::NULL; MAX_PARTS],
        strides: [x.strides()[0] as u64, x.strides()[1] as u64],
        out_stride: row_bytes(operand, k) as u64,
        grid: grid.unwrap_or(Grid::NONE),
        stages: [0; MAX_PARTS],
        m: m as u32,
        k: k as u32,
        part_blocks: part_blocks as u32,
        aligned: Rows::of(&x, x.input(stream)).is_some().into(),
    };
    for (index, stage) in stages.iter().enumerate() {
        (args.tables[index], args.stages[index]) = stage.rotation.map_or((In::NULL, 0), |it| it.tables(stream));
    }
    // SAFETY: the kernel reads `x` within its shape and the tables of its groups, and writes the caller's rows.
    Ok(unsafe { stream.launch(&kernel, (stages.len() * part_blocks) as u64, &args) }?)
}
