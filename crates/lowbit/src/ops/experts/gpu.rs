//! On a GPU the product's main loops do the work. A few routes are a job each; many are first grouped by expert.

use lowbit_gpu::{In, Out, Stream, Template, kernel_args, source};

use super::Operands;
use crate::error::Fault;
use crate::ops::linear::gpu::{LinearArgs, Operand, Problem, ROUTES, Routing, Rows, Tiling, launch};
use crate::weight::MAX_EXPERTS;
use crate::weight::gpu::{Packed, TILE_ROWS};
use crate::{Experts, Result, View};

kernel_args! {
    struct GroupArgs {
        ids: In,
        segments: Out,
        routes: Out,
        fault_word: Out,
        id_strides: [u64; 2],
        m: u32,
        top: u32,
        fan_out: u32,
        experts: u32,
        segment_tokens: u32,
        fault: u32,
    }
}

static GROUP: Template = Template { name: "Group", sources: &[ROUTES, source!("group.cu")], args: GroupArgs::DECL };

/// The sizes of `Segment` and `Route` in routes.cuh.
const SEGMENT_BYTES: usize = 16;
const ROUTE_BYTES: usize = 8;

pub(super) fn problem(stream: &Stream, weight: &Packed, experts: &Experts, ids: View, operand: Operand) -> Problem {
    let routing = Some(Routing { experts: experts.count(), top: ids.shape()[1] });
    let dense = Problem::new(stream.gpu(), weight, ids.layout.count(), operand);
    Problem { routing, row_tiles: experts.stride / TILE_ROWS, ..dense }
}

pub(super) fn run(stream: &Stream, weight: &Packed, operands: Operands, tiling: Option<Tiling>) -> Result<()> {
    let Operands { experts, x, ids, y, fan_out, int8 } = operands;
    let problem = problem(stream, weight, experts, ids, Operand::choose(experts.format(), x.view.dtype(), int8));
    let tiling = tiling.unwrap_or_else(|| problem.choose());

    // The scratch holds the segments after their count, then the routes, then any copy of x.
    let is_grouped = tiling.tokens() > 1;
    let routes_at = (1 + problem.segments(tiling.tokens())) * SEGMENT_BYTES;
    let tables = if is_grouped { routes_at + problem.m * ROUTE_BYTES } else { 0 };
    let (x, scratch) = Rows::prepared(stream, x, problem.operand, tables)?;
    let mut args = LinearArgs {
        n: experts.rows() as u32,
        ids: ids.input(stream),
        fault_word: stream.fault_word(),
        id_strides: [ids.strides()[0] as u64, ids.strides()[1] as u64],
        top: ids.shape()[1] as u32,
        fan_out: fan_out as u32,
        experts: experts.count() as u32,
        gated: experts.gated.into(),
        fault: Fault::Expert as u32,
        ..LinearArgs::new(stream, weight, &problem, &x, &y)
    };
    if let Some(scratch) = scratch.filter(|_| is_grouped) {
        let LinearArgs { ids, fault_word, id_strides, m, top, fan_out, experts, fault, .. } = args;
        let [segments, routes] = [0, routes_at].map(|at| stream.output(&scratch, at));
        let segment_tokens = tiling.tokens() as u32;
        let group = GroupArgs {
            ids,
            segments,
            routes,
            fault_word,
            id_strides,
            m,
            top,
            fan_out,
            experts,
            segment_tokens,
            fault,
        };
        // SAFETY: the kernel reads `ids` within its shape, and writes at most `m` routes and `problem.segments` segments.
        unsafe { stream.launch(&stream.gpu().kernel(&GROUP, &[MAX_EXPERTS.into()])?, 1, &group) }?;
        (args.segments, args.routes) = (segments.into(), routes.into());
    }
    // SAFETY: the arguments describe the checked operands, and the tables that `Group` makes for this tiling.
    unsafe { launch(stream, weight, &problem, tiling, &x, &y, args) }
}
