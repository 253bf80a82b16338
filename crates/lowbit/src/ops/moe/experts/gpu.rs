//! On a GPU the product's main loops do the work. A few routes are a job each; many are first grouped by expert.

use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use super::Operands;
use crate::error::Fault;
use crate::kernel::template;
use crate::ops::linear::gpu::{LinearArgs, Problem, Routing, Tiling, launch};
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::Prologue;
use crate::ops::linear::prologue::gpu::staged;
use crate::ops::linear::prologue::prepare::Rows;
use crate::weight::MAX_EXPERTS;
use crate::weight::gpu::{Packed, TILE_ROWS};
use crate::{Experts, Result, View};

kernel_args! {
    struct GroupArgs {
        ids: In,
        x: In,
        segments: Out,
        routes: Out,
        sorted: Out,
        fault_word: Out,
        x_stride: u64,
        row_bytes: u64,
        id_strides: [u64; 2],
        m: u32,
        top: u32,
        fan_out: u32,
        experts: u32,
        segment_tokens: u32,
        /// The routes that a block places.
        share: u32,
        fault: u32,
    }
}

static GROUP: Template = template("Group", "ops/moe/experts/group.cu", GroupArgs::DECL);

/// The size of `Segment` in routes.cuh.
const SEGMENT_BYTES: usize = 16;

pub(super) fn problem(stream: &Stream, weight: &Packed, experts: &Experts, ids: View, operand: Operand) -> Problem {
    let routing = Some(Routing { experts: experts.count(), top: ids.shape()[1] });
    let dense = Problem::new(stream.gpu(), weight, ids.layout.count(), operand);
    Problem { routing, row_tiles: experts.stride / TILE_ROWS, ..dense }
}

pub(super) fn run(
    stream: &Stream,
    weight: &Packed,
    operands: Operands,
    stage: Prologue,
    tiling: Option<Tiling>,
) -> Result<()> {
    let Operands { experts, x, ids, y, fan_out } = operands;
    let operand = Operand::choose(
        stream.gpu().arch(),
        experts.format(),
        x.view.dtype(),
        stage.activations,
        !weight.can_be_rounded(),
    );
    let problem = problem(stream, weight, experts, ids, operand);
    let tiling = tiling.unwrap_or_else(|| problem.choose());

    // To group them, the scratch holds the segments after their count, the sorted routes, and their rows of x.
    let routes_at = (1 + problem.segments(tiling.tokens())) * SEGMENT_BYTES;
    let sorted_at = (routes_at + problem.m * size_of::<u32>()).next_multiple_of(256);
    let is_grouped = tiling.tokens() > 1;
    let reserved = if is_grouped { sorted_at + problem.m * problem.operand.row_bytes(experts.columns()) } else { 0 };
    let (copies, scratch) = staged(stream, (x, None), &[stage], operand, reserved)?;
    let mut x = copies[0];

    let (id_strides, top) = ([ids.strides()[0] as u64, ids.strides()[1] as u64], ids.shape()[1] as u32);
    let (ids, fault_word, fault) = (ids.input(stream), stream.fault_word(), Fault::Expert as u32);
    let (n, gated, experts, fan_out) =
        (experts.rows() as u32, experts.gated.into(), experts.count() as u32, fan_out as u32);
    let (mut segments, mut routes) = (Out::NULL, Out::NULL);
    if let Some(scratch) = scratch.as_ref().filter(|_| is_grouped) {
        let sorted;
        [segments, routes, sorted] = [0, routes_at, sorted_at].map(|at| stream.output(scratch, at));
        let share = problem.m.div_ceil(problem.units);
        let args = GroupArgs {
            ids,
            x: x.start,
            segments,
            routes,
            sorted,
            fault_word,
            x_stride: x.stride as u64,
            row_bytes: x.bytes as u64,
            id_strides,
            m: problem.m as u32,
            top,
            fan_out,
            experts,
            segment_tokens: tiling.tokens() as u32,
            share: share as u32,
            fault,
        };
        let (kernel, blocks) = (stream.gpu().kernel(&GROUP, &[MAX_EXPERTS.into()])?, problem.m.div_ceil(share));
        // SAFETY: the kernel reads `ids` and `x` within their shapes, and writes at most `problem.segments` segments
        // and `m` routes and rows.
        unsafe { stream.launch(&kernel, blocks as u64, &args) }?;
        x = Rows { start: sorted.into(), count: problem.m, stride: x.bytes, bytes: x.bytes };
    }
    let (segments, routes, plain) = (segments.into(), routes.into(), LinearArgs::new(stream, weight, &problem, &x, &y));
    let args =
        LinearArgs { n, ids, segments, routes, fault_word, id_strides, top, fan_out, experts, gated, fault, ..plain };
    // SAFETY: the arguments describe the checked operands, and the tables that `Group` makes for this tiling.
    unsafe { launch(stream, weight, &problem, tiling, &x, &y, args) }
}
